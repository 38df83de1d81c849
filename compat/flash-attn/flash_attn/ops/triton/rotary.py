"""The rotation under flash-attn's kernel's name, which programs import once they find the package."""

from torch import Tensor

from flash_attn._checks import require_shape
from flash_attn.layers.rotary import apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` with its arguments in another order. `conjugate` turns the other way, as gradients do."""
    require_shape("sin", sin, "positions", "pairs")
    rotated = apply_rotary_emb(
        x, cos, -sin if conjugate else sin, interleaved, False, seqlen_offsets, cu_seqlens, max_seqlen
    )
    if not inplace:
        return rotated
    x.data.copy_(rotated.detach())  # Callers' own autograd functions count on a write that autograd does not see.
    return rotated if rotated.requires_grad else x
