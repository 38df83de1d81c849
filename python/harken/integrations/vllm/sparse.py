"""Sparse MLA, as in DeepSeek-V3.2. vLLM's indexer lists each query's keys by their positions in the request, which is
what `key_indices` takes. So a whole step, prefill included, is one call over the latent cache."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from harken import Unsupported
from harken.integrations.vllm.mla import DecodeMetadata, HarkenMLABackend, HarkenMLAImpl

Tensor = torch.Tensor


class HarkenSparseMetadataBuilder(AttentionMetadataBuilder[MLACommonMetadata]):
    """Counts every request as a decode, which is vLLM's word for one that takes the latent form."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # It is abstract.

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLACommonMetadata:
        batch, requests = common_attn_metadata, common_attn_metadata.num_reqs
        cache = {"block_table": batch.block_table_tensor[:requests], "seq_lens": batch.seq_lens[:requests]}
        lengths = {
            "query_start_loc": batch.query_start_loc[: requests + 1],
            "max_query_len": batch.max_query_len,
            "max_seq_len": batch.max_seq_len,
        }
        return MLACommonMetadata(
            num_reqs=requests,
            num_actual_tokens=batch.num_actual_tokens,
            slot_mapping=batch.slot_mapping,
            num_decodes=requests,
            num_decode_tokens=batch.num_actual_tokens,
            num_prefills=0,
            decode=DecodeMetadata(**cache, **lengths, dcp_tot_seq_lens=None),
            **lengths,
        )

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """Nothing is derived from the lengths, which the drafter advances in place."""


class HarkenSparseImpl(HarkenMLAImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        topk_indices_buffer: Tensor | None,
        index_group_builder: Any = None,  # It lets layers share a conversion to slots, and there is none here.
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> None:
        if arguments["kv_sharing_target_layer_name"] is not None:
            raise Unsupported("harken cannot serve this model: its sparse layers share a latent cache")
        super().__init__(**arguments)
        self.init_topk_indices_buffer(self.indexer, topk_indices_buffer)
        self.sinks = sinks

    def record_logical_topk_ready(self) -> None:
        """Models call this after the indexer. Attention follows on the same stream, so it needs no event."""

    def _softmax_options(self, tokens: int) -> dict[str, Any]:
        """As in vLLM's own kernels, the lists are the only mask."""
        lists = self.topk_indices_buffer[:tokens, None]
        if self._invariance == "token":  # The bits depend on a list's order, which vLLM's top-k kernels do not fix.
            lists = lists.sort(descending=True).values
        return {"key_indices": lists, "learnable_sink": self.sinks}


class HarkenSparseBackend(HarkenMLABackend):
    @staticmethod
    def get_impl_cls() -> type[HarkenSparseImpl]:
        return HarkenSparseImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return HarkenSparseMetadataBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        """Without this, HY-V4 may drop its sinks with only a warning."""
        return True
