"""`attention_chunk` as key_ranges: a query sees only the chunk of keys that holds its own position."""

from typing import Any

import torch
from torch import Tensor

from flash_attn_3._checks import INTEGERS, require
from flash_attn_3._layouts import places
from harken import InvalidArgument


def dense_chunks(chunk: int, q: Tensor, keys: int | Tensor, seqused_q: Tensor | None = None) -> dict[str, Any]:
    """The option for q [B, Sq, ...]. `keys` is the number of keys, of all sequences or of each."""
    if not chunk:
        return {}
    ahead = keys - used("seqused_q", seqused_q, q.shape[1], q.shape[0], q)
    return _ranges(chunk, (torch.arange(q.shape[1], device=q.device)[:, None] + ahead).T)


def packed_chunks(
    chunk: int, q: Tensor, starts: Tensor, keys: Tensor, seqused_q: Tensor | None = None
) -> dict[str, Any]:
    """The option for q [total_q, ...]. `keys` is each sequence's number of keys."""
    if not chunk or keys.shape[0] == 0:
        return {}
    sequence, place = places(starts, q.shape[0])
    ahead = keys - used("seqused_q", seqused_q, starts.diff(), keys.shape[0], q)
    return _ranges(chunk, place + ahead[sequence])


def used(name: str, counts: Tensor | None, rows: Any, batch: int, like: Tensor) -> Any:
    """A `seqused`, or without one all the rows."""
    return rows if counts is None else require(name, counts, (batch,), INTEGERS, like)


def _ranges(chunk: int, positions: Tensor) -> dict[str, Any]:
    if not isinstance(chunk, int) or chunk < 0:
        raise InvalidArgument(f"attention_chunk is {chunk}; expected a positive integer, or 0 for none")
    first = positions // chunk * chunk
    return {"key_ranges": torch.stack([first, first + chunk], -1)}
