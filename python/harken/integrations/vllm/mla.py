"""Multi-head latent attention. vLLM's shared code splits a step: requests with few queries attend over the latent cache
itself, and the others over keys and values that it has projected up from there."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from _harken_vllm import NAME
from harken import Unsupported, flash_attn_varlen_func, reshape_and_cache_flash
from harken._attention import Invariance
from harken.integrations.vllm.backend import PAGE_MULTIPLE, HarkenBackend
from harken.integrations.vllm.layer import CACHE_TYPES

Tensor = torch.Tensor

# Projecting a key up takes as many operations as it saves about 170 queries, in DeepSeek's sizes.
MOST_LATENT_QUERIES = 128


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    max_seq_len: int


class HarkenMLAMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        # The two forms round differently, so under token invariance every request takes the latent one.
        every_request = vllm_config.scheduler_config.max_num_batched_tokens
        self.reorder_batch_threshold = every_request if envs.VLLM_BATCH_INVARIANT else MOST_LATENT_QUERIES
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> DecodeMetadata:
        cache = {"block_table": block_table_tensor, "seq_lens": seq_lens_device, "dcp_tot_seq_lens": None}
        return DecodeMetadata(
            **cache, query_start_loc=query_start_loc_device, max_query_len=max_query_len, max_seq_len=max_seq_len
        )


class HarkenMLAImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, *, kv_cache_dtype: str, **arguments: Any) -> None:
        if kv_cache_dtype not in HarkenMLABackend.supported_kv_cache_dtypes:
            raise Unsupported(f"harken cannot serve this model: its latent cache is {kv_cache_dtype}")
        super().__init__(kv_cache_dtype=kv_cache_dtype, **arguments)
        self.supports_quant_query_input = False
        self._fp8 = CACHE_TYPES[kv_cache_dtype]
        self._shares_prefixes = get_current_vllm_config().cache_config.enable_prefix_caching
        self._invariance: Invariance = "token" if envs.VLLM_BATCH_INVARIANT else "batch"

    def do_kv_cache_update(
        self, latent: Tensor, rope: Tensor, kv_cache: Tensor, slots: Tensor, _dtype: str, scale: Tensor, *_: Any
    ) -> None:
        """The two parts of a row are stored as a value and a key, which spares joining them."""
        if kv_cache.numel() == 0:  # vLLM is measuring its memory.
            return
        rows, descale, rank = self._rows(kv_cache), None if self._fp8 is None else scale, self.kv_lora_rank
        if self.qk_rope_head_dim == 0:
            reshape_and_cache_flash(latent[:, None], None, rows, None, slots.flatten(), k_descale=descale)
        else:
            parts = rope.view(len(rope), 1, -1), latent[:, None], rows[..., rank:], rows[..., :rank]
            reshape_and_cache_flash(*parts, slots.flatten(), k_descale=descale, v_descale=descale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: MLACommonMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        step, rows, rank = attn_metadata.decode, self._rows(kv_cache), self.kv_lora_rank
        if isinstance(q, tuple) and self.qk_rope_head_dim > 0:
            qv, queries, keys = q[0], q[1], rows[..., rank:]
        else:
            qv, queries, keys = None, q[0] if isinstance(q, tuple) else q, rows
        descale = None if self._fp8 is None else layer._k_scale
        out = flash_attn_varlen_func(
            queries,
            keys,
            rows[..., :rank],
            step.query_start_loc,
            None,
            step.max_query_len,
            step.max_seq_len,
            softmax_scale=self.scale,
            block_table=step.block_table,
            seqused_k=step.seq_lens,
            share_prefixes=self._shares_prefixes,
            qv=qv,
            k_descale=descale,
            v_descale=descale,
            invariance=self._invariance,
            **self._softmax_options(len(queries)),
        )
        return out, None

    def _softmax_options(self, tokens: int) -> dict[str, Any]:
        """What each of a step's queries sees."""
        return {"causal": True}

    def _rows(self, kv_cache: Tensor) -> Tensor:
        """A cache of [pages, page_size, columns], with one KV head."""
        return (kv_cache if self._fp8 is None else kv_cache.view(self._fp8))[:, :, None]


class HarkenMLABackend(MLACommonBackend):
    supported_dtypes = HarkenBackend.supported_dtypes
    # vLLM reads any FP8 latent cache as e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = [name for name in CACHE_TYPES if name != "fp8_e5m2"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[HarkenMLAImpl]:
        return HarkenMLAImpl

    @staticmethod
    def get_builder_cls() -> type[HarkenMLAMetadataBuilder]:
        return HarkenMLAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class HarkenMLAPrefill(MLAPrefillBackend):
    """Attention over projected keys and values. vLLM merges the step's own with each chunk of earlier ones."""

    supported_dtypes = HarkenBackend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise Unsupported("harken does not quantise its output")
        step = self._prefill_metadata
        lengths = step.query_start_loc, step.query_start_loc, step.max_query_len, step.max_query_len
        return flash_attn_varlen_func(
            q, k, v, *lengths, softmax_scale=self.scale, causal=True, out=out, return_softmax_lse=return_softmax_lse
        )

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        lengths = chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len
        return flash_attn_varlen_func(q, k, v, *lengths, softmax_scale=self.scale, out=out, return_softmax_lse=True)
