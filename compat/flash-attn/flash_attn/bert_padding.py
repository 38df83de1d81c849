"""Between padded batches [B, S, ...] and packed ones [total, ...]. Gradients flow through all of these."""

import torch
from einops import rearrange, repeat
from torch import Tensor
from torch.nn.functional import pad

from flash_attn._checks import require_integers, require_shape
from harken import InvalidArgument

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "repeat",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` of `input`."""
    require_integers("indices", indices, "total")
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows, and the whole input for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """A tensor of `first_axis_dim` rows, with `values` at `indices` and zeros elsewhere."""
    require_integers("indices", indices, values.shape[0])
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for padding."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that are nonzero in either mask [B, S]. Those of `unused_mask` only take up room.

    Returns the tokens, their places among the B * S, cu_seqlens, the greatest length, and each sequence's used tokens.
    """
    require_shape("hidden_states", hidden_states, "B", "S", "...")
    require_shape("attention_mask", attention_mask, *hidden_states.shape[:2])
    kept = used = attention_mask != 0
    if unused_mask is not None:
        require_shape("unused_mask", unused_mask, *used.shape)
        kept = used | (unused_mask != 0)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences end to end. The mask [B, S] lists each row's lengths, and then zeros.

    Returns the first four results of `unpad_input`.
    """
    require_shape("hidden_states", hidden_states, "B", "S", "...")
    lengths, width = attention_mask_in_length, hidden_states.shape[1]
    require_shape("attention_mask_in_length", lengths, *hidden_states.shape[:2])
    filled = lengths.sum(1, keepdim=True)
    if (lengths < 0).any() | (filled > width).any():
        raise InvalidArgument(f"attention_mask_in_length has a negative length, or a row that sums to over {width}")
    return _pack(hidden_states, torch.arange(width, device=lengths.device) < filled, lengths[lengths != 0])


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, lengths = kept.flatten().nonzero()[:, 0], pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
