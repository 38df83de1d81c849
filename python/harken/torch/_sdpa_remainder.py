"""Carries out's remainder between aten's two flash operators, in the storage behind one of the forward one's results.

A dense call's is behind the 0-d `unused`. A packed call's is behind lse, since varlen_attn drops `unused`.

The backward operator may be handed an out and lse that were merged over further keys, or another block's `unused`. So
each row travels with a signature, its lse and its first elements, and gets its remainder only if they still match.
"""

import torch
from torch import Tensor

_SIGNED_COLUMNS = 8
_ALIGNMENT = 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _signature_parts(out: Tensor, lse: Tensor) -> list[Tensor]:
    return [lse.mT.unsqueeze(-1).view(torch.int16), out[..., :_SIGNED_COLUMNS].view(torch.int16)]


class Carrier:
    """One storage: the result that carries it, then the remainder, then the signatures."""

    def __init__(self, out: Tensor, lse: Tensor | None = None, unused: Tensor | None = None) -> None:
        """Without the last two, or if they are copies or another shape's, it is new and `is_filled` is false."""
        self._is_packed = out.ndim == 3
        rows = out.shape[:-1]
        shape = torch.Size((*rows, 2 + min(out.shape[-1], _SIGNED_COLUMNS)))
        remainder_start = _aligned(4 * rows.numel() if self._is_packed else 8)
        signatures_start = remainder_start + _aligned(out.numel())
        size = signatures_start + 2 * shape.numel()

        given = lse if self._is_packed else unused
        self.is_filled = given is not None and given.device == out.device and given.untyped_storage().nbytes() == size
        self._memory = out.new_empty(0 if self.is_filled else size, dtype=torch.uint8)
        if given is not None and self.is_filled:
            self._memory.set_(given.untyped_storage())
        self.remainder = self._memory[remainder_start : remainder_start + out.numel()].view(out.shape)
        self._signatures = self._memory[signatures_start:].view(torch.int16).view(shape)

    def seal(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Signs the remainder that was written with these, and returns the operator's lse and `unused`."""
        torch.cat(_signature_parts(out, lse), -1, out=self._signatures)
        unused = out.new_empty((), dtype=torch.uint64)
        return (self._in_front(lse).copy_(lse), unused) if self._is_packed else (lse, self._in_front(unused))

    def _in_front(self, like: Tensor) -> Tensor:
        return like.new_empty(0).set_(self._memory.untyped_storage(), 0, like.shape, like.stride())

    def remainder_for(self, out: Tensor, lse: Tensor) -> Tensor:
        """Chooses on the device, since the host must not wait."""
        is_own = (torch.cat(_signature_parts(out, lse), -1) == self._signatures).all(-1, keepdim=True)
        words = self.remainder.view(torch.int64) if out.shape[-1] % 8 == 0 else self.remainder  # Bytes are slow.
        return (words * is_own).view(torch.uint8)  # A remainder of 0 changes nothing.
