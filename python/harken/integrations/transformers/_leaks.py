"""Refuses the calls in which samples that share a row would see each other in a way that attention cannot prevent."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing

from harken import Unsupported

# Layers that pool tokens into keys, which their model joins to the mask.
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")
# The attribute of a cache that says whether a row of it holds several samples. It is a tensor, so a graph can set it.
_PACKED = "_is_packed_for_harken"


def compresses(config: Any) -> bool:
    return any(kind in _COMPRESSED for kind in getattr(config, "layer_types", None) or ())


def refuse_pooling(opens: Tensor) -> None:
    """DeepSeek-V4's compressors and MiniMax M3's indexers take no offsets."""
    refuse_if(
        opens.any(),
        "several samples share a row, but this model pools the keys of neighbouring tokens, which would mix them; "
        "give it one sample a row",
    )


def refuse_mask(visible: Tensor, opens: Tensor) -> None:
    """For a mask, [B, Sq, Sk], that the model has built by itself."""
    sees_the_token_before = visible[:, 1:].diagonal(visible.shape[2] - visible.shape[1], 1, 2)
    refuse_if(
        (opens[:, 1:] & sees_the_token_before).any(),
        "position_ids pack several samples into a row, but this model builds its own mask, which lets them see each "
        "other; give it one sample a row",
    )


def refuse_indices(picked: Tensor, opens: Tensor) -> None:
    """For an indexer that has picked so many keys for each query, [B, Sq]. A sample's first token has only itself."""
    refuse_if(
        (opens & (picked > 1)).any(),
        "position_ids pack several samples into a row, but this model's indexer picks keys from all of them; give it "
        "one sample a row, or cu_seq_lens_q too",
    )


def mark_cache(holders: Iterable[object], opens: Tensor) -> None:
    cache = _find_cache(holders)
    if cache is not None and cache.is_compileable and is_tracing(opens):
        # A static cache outlives a CUDA graph's outputs, so it cannot keep one.
        refuse_if(opens.any(), "position_ids pack several samples into a static cache; compile with a dynamic one")
    elif cache is not None:
        setattr(cache, _PACKED, opens.any() | getattr(cache, _PACKED, False))


def refuse_continuing(arguments: Mapping[str, Any]) -> None:
    """A cache does not record where samples start, so a step may only open a sample or go on with a whole row."""
    cache, mask = _find_cache(arguments.values()), arguments.get("attention_mask")
    packed = getattr(cache, _PACKED, None)
    if cache is None or packed is None or (isinstance(mask, Tensor) and mask.ndim == 4):
        return
    cached, positions = cache.get_seq_length(), arguments.get("position_ids")
    continues = packed.logical_and_(torch.as_tensor(cached > 0, device=packed.device))
    if not is_tracing(packed) and not packed:
        delattr(cache, _PACKED)
        return
    if positions is not None:
        first, queries = positions[..., 0].to(packed.device), positions.shape[-1]
        opens = (first == 0) & (queries > 1)
        if isinstance(mask, Tensor):
            opens = opens & mask[:, -queries].to(packed.device).bool()
        continues = packed & ~(opens | (first >= cached)).all()
    refuse_if(
        continues,
        "the cache holds several samples in a row, and this step would continue them all; cut a packed row into steps "
        "only where a sample starts, and generate from one prompt a row, or with generate_batch",
    )


def _find_cache(holders: Iterable[object]) -> Cache | None:
    return next((x for x in holders if isinstance(x, Cache)), None)


def refuse_if(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(~condition, message)
    elif condition:
        raise Unsupported(message)
