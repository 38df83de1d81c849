"""Layers whose indexer picks the keys of each query, as in DeepSeek-V3.2."""

from typing import Any

import torch
from torch import Tensor

from harken.integrations.transformers import _calls, _leaks, _samples
from harken.integrations.transformers._layout import Shape


def take_indices(module: torch.nn.Module, keywords: dict[str, Any]) -> Tensor | None:
    """In a layer without an indexer they are only a keyword of the model's call, which no mask restates."""
    return keywords.pop("indices", None) if hasattr(module, "indexer") else None


def key_indices(module: torch.nn.Module, indices: Tensor, size: Shape, has_lengths: bool) -> Tensor:
    """harken's form of `indices`, [B, Sq, n].

    The indexer has applied causality, padding and `cu_seq_lens_q`, and the layer's mask only restates its choice.
    """
    call = _calls.running(getattr(module, "config", None))
    if call is not None and call.positions is not None and size[1] > 1 and not (has_lengths or call.has_own_mask):
        picked = (indices >= 0).sum(-1)
        if (opens := _samples.restarts(call.positions, size, picked > 0, cached=size[2] > size[1])) is not None:
            _leaks.refuse_indices(picked, opens)
    return indices[:, :, None]
