"""One attention layer: a call that stores the step's keys and values, and one that attends.

Neither slices nor copies. harken takes the rows past the last request as padding, and any strides.
"""

from typing import Any, Literal

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

from harken import Unsupported, flash_attn_varlen_func, reshape_and_cache_flash
from harken.integrations.vllm.metadata import HarkenMetadata

Tensor = torch.Tensor

# What the bytes of a cache are, where vLLM allocates it as uint8.
CACHE_TYPES = {
    **dict.fromkeys(["auto", "bfloat16", "float16"]),
    **dict.fromkeys(["fp8", "fp8_e4m3"], torch.float8_e4m3fn),
    "fp8_e5m2": torch.float8_e5m2,
}


class HarkenImpl(AttentionImpl[HarkenMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        config = get_current_vllm_config()
        if given := [name for name, value in unknown.items() if value is not None]:
            raise Unsupported(f"harken cannot serve this model: its attention takes {', '.join(given)}")
        if kv_cache_dtype not in CACHE_TYPES:  # Some models take a back end without validating it.
            raise Unsupported(f"harken cannot serve this model: its KV cache is {kv_cache_dtype}")
        if config.model_config.is_diffusion:
            raise Unsupported("harken cannot serve a diffusion model, which mixes causal and bidirectional requests")

        # vLLM and its models read these.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap = float(scale), float(logits_soft_cap or 0)
        self.alibi_slopes, self.sinks = alibi_slopes, sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # Both sides, as a causal call hides the right one anyway.
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, sliding_window - 1)

        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._fp8 = CACHE_TYPES[kv_cache_dtype]
        self._invariance: Literal["batch", "token"] = "token" if envs.VLLM_BATCH_INVARIANT else "batch"
        self._shares_prefixes = config.cache_config.enable_prefix_caching
        all_to_all = config.parallel_config.dcp_comm_backend == "a2a"
        self._combine_ranks = dcp_a2a_lse_reduce if all_to_all else cp_lse_ag_out_rs
        self._slopes: Tensor | None = None
        self._kv_view_cache: tuple[Tensor, Tensor, Tensor] | None = None  # vLLM clears this name to free a cache.

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if self._has_cache and self.kv_sharing_target_layer_name is None:
            reshape_and_cache_flash(key, value, *self._pages(kv_cache), slots, **self._descales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: HarkenMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise Unsupported("harken does not quantise its output")
        if self.alibi_slopes is not None and self._slopes is None:
            # Not earlier: vLLM's sleep mode discards what is allocated with the weights, and reloads only those.
            self._slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=query.device)
        if (batch := attn_metadata) is None:  # vLLM is measuring its memory.
            return output.zero_()

        if not self._has_cache:
            self._attend(query, key, value, batch, None, out=output, learnable_sink=self.sinks)
        elif batch.local_context_lens is None:
            options = {"causal": batch.causal, "out": output, "learnable_sink": self.sinks, **self._descales(layer)}
            if batch.spans is not None and layer.use_mm_prefix:
                is_clipped = layer.mm_prefix_clamp_sliding_window
                ranges = batch.spans.key_ranges(self.sliding_window[0], is_clipped, len(query))
                options |= {"causal": False, "window_size": (-1, -1), "key_ranges": ranges}
            self._attend(query, *self._pages(kv_cache), batch, batch.seq_lens, **options)
        else:
            self._attend_across_ranks(layer, query, key, value, kv_cache, batch, output)
        return output

    def check_sharded_cache(self, layer: Any) -> None:
        """Refuses what would go wrong when a rank holds only every so many of a request's keys."""
        needs = {
            "a sliding window": self.sliding_window != (-1, -1),
            "chunked local attention": hasattr(layer, "attention_chunk_size"),
            "ALiBi": self.alibi_slopes is not None,
            "cross attention": self.attn_type == AttentionType.ENCODER_DECODER,
            "a layer that shares another's KV cache": self.kv_sharing_target_layer_name is not None,
            "VLLM_BATCH_INVARIANT=1": self._invariance == "token",
        }
        if found := [name for name, needed in needs.items() if needed]:
            raise Unsupported(f"harken cannot combine decode context parallelism with {' or '.join(found)}")

    def _attend_across_ranks(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        batch: HarkenMetadata,
        output: Tensor,
    ) -> None:
        """Each rank attends with every rank's heads over its share of the earlier keys, and with its own heads over the
        step's new keys. The sink counts once, with the new keys."""
        group = get_dcp_group()
        all_heads = group.all_gather(query.contiguous(), dim=1)
        share, share_lse = self._attend(
            all_heads,
            *self._pages(kv_cache),
            batch,
            batch.local_context_lens,
            return_softmax_lse=True,
            **self._descales(layer),
        )
        earlier, earlier_lse = self._combine_ranks(share, share_lse.T, group, return_lse=True)
        _, new_lse = self._attend(
            query, key, value, batch, None, causal=batch.causal, out=output, learnable_sink=self.sinks,
            return_softmax_lse=True,
        )  # fmt: skip
        merge_attn_states(output, output, new_lse, earlier, earlier_lse.T.contiguous())

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: HarkenMetadata, cached: Tensor | None, **options: Any
    ) -> Any:
        """Over the first `cached` keys of each request's pages or, if that is None, over keys packed as q is."""
        starts, packed = batch.query_start_loc, cached is None
        return flash_attn_varlen_func(
            q,
            k,
            v,
            starts,
            starts if packed else None,
            batch.max_query_len,
            batch.max_query_len if packed else batch.max_seq_len,
            softmax_scale=self.scale,
            softcap=self.logits_soft_cap,
            alibi_slopes=self._slopes,
            block_table=None if packed else batch.block_table,
            seqused_k=cached,
            share_prefixes=self._shares_prefixes,
            invariance=self._invariance,
            **{"window_size": self.sliding_window, **options},
        )

    def _descales(self, layer: Any) -> dict[str, Any]:
        """One number each, or one for each KV head."""
        return {} if self._fp8 is None else {"k_descale": layer._k_scale, "v_descale": layer._v_scale}

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """K and V in a cache of [pages, Hkv, page_size, D + Dv]. The views are kept, as they take microseconds."""
        views = self._kv_view_cache
        if views is None or views[0] is not kv_cache:
            rows = (kv_cache if self._fp8 is None else kv_cache.view(self._fp8)).transpose(1, 2)
            views = self._kv_view_cache = kv_cache, rows[..., : self.head_size], rows[..., self.head_size :]
        return views[1], views[2]
