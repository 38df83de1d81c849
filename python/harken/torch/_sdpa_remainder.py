"""Carries out's remainder between aten's two flash operators, in the storage behind their 0-d `unused` tensor.

The backward operator may be handed an out and lse that were merged over further keys, or another block's `unused`. So
each row travels with a signature, its lse and its first elements, and gets its remainder only if they still match.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_SIGNED_COLUMNS = 8
_ALIGNMENT = 16


def _signature_parts(out: Tensor, lse: Tensor) -> list[Tensor]:
    return [lse.mT.unsqueeze(-1).view(torch.int16), out[..., :_SIGNED_COLUMNS].view(torch.int16)]


def _layout(out: Tensor) -> tuple[int, tuple[int, ...], int]:
    """Where the signatures start, their shape, and all the bytes. `unused` comes first, and then the remainder."""
    start = _ALIGNMENT + -(-out.numel() // _ALIGNMENT) * _ALIGNMENT
    shape = torch.Size((*out.shape[:-1], 2 + min(out.shape[-1], _SIGNED_COLUMNS)))
    return start, shape, start + 2 * shape.numel()


@dataclass(frozen=True)
class Carrier:
    memory: Tensor
    remainder: Tensor
    signatures: Tensor

    @staticmethod
    def _of(memory: Tensor, out: Tensor) -> "Carrier":
        start, shape, _ = _layout(out)
        remainder = memory[_ALIGNMENT : _ALIGNMENT + out.numel()].view(out.shape)
        return Carrier(memory, remainder, memory[start:].view(torch.int16).view(shape))

    @staticmethod
    def empty(out: Tensor) -> "Carrier":
        return Carrier._of(out.new_empty(_layout(out)[2], dtype=torch.uint8), out)

    @staticmethod
    def behind(unused: Tensor | None, out: Tensor) -> "Carrier | None":
        """None if `unused` is a copy, or comes from a call that kept no remainder or had another shape."""
        if unused is None or unused.device != out.device or unused.untyped_storage().nbytes() != _layout(out)[2]:
            return None
        return Carrier._of(out.new_empty(0, dtype=torch.uint8).set_(unused.untyped_storage()), out)

    def seal(self, out: Tensor, lse: Tensor) -> Tensor:
        """Signs the remainder that was written with these, and returns `unused`."""
        torch.cat(_signature_parts(out, lse), -1, out=self.signatures)
        return out.new_empty(0, dtype=torch.uint64).set_(self.memory.untyped_storage(), 0, ())

    def remainder_for(self, out: Tensor, lse: Tensor) -> Tensor:
        """Chooses on the device, since the host must not wait."""
        is_own = (torch.cat(_signature_parts(out, lse), -1) == self.signatures).all(-1, keepdim=True)
        # A remainder's top bit repeats its element's last one. With no other bit set, it leaves the element as it is.
        low_bytes = out.unsqueeze(-1).view(torch.uint8)[..., 0]
        return torch.where(is_own, self.remainder, low_bytes * 128)
