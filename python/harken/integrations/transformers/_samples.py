"""Finds the samples that are packed into a row."""

import torch
from torch import Tensor

from harken.integrations.transformers._sight import Shape, changes

# A bias as low as this leaves a key no weight in practice, which is how older models hide one.
_WEIGHTLESS = -1e3


def restarts(positions: object, size: Shape, real: Tensor | None, cached: bool | Tensor) -> Tensor | None:
    """[B, Sq]: the tokens that open a sample after another. None if these are not the queries' positions.

    A sample opens at the row's lowest unpadded position, which is 0 in most models and 2 in RoBERTa. After `cached`
    tokens, [B, 1], that lowest position is not in sight, and is taken for 0.
    """
    batch, queries, _ = size
    if not isinstance(positions, Tensor) or queries < 2 or positions.shape[-2:] not in ((batch, queries), (1, queries)):
        return None
    if positions.ndim == 2:
        axes = positions[None]
    elif positions.ndim == 3 and len(positions) >= 3:
        # M-RoPE has time, height and width, of which an image repeats each. A further axis before them counts tokens.
        axes = positions[:1] if len(positions) > 3 else positions
    else:
        return None
    real = torch.ones(batch, queries, dtype=torch.bool, device=axes.device) if real is None else real
    axes, cached = axes.to(real.device), real.new_zeros(batch, 1) | cached
    lowest = axes.where(real, axes.amax()).amin((0, 2))[:, None].where(~cached, 0)
    opens: Tensor = (axes == lowest).all(0) & real & (cached | (real.cumsum(1) > 1))
    return opens


def at_offsets(starts: Tensor, size: Shape) -> Tensor:
    """The same from `cu_seq_lens_q`."""
    tokens = torch.arange(size[0] * size[1], device=starts.device)
    return changes(torch.searchsorted(starts, tokens, right=True).view(size[:2]))


def visible(mask: Tensor) -> Tensor:
    """[B, Sq, Sk]: the keys to which any head of a 4-D mask gives weight."""
    return (mask if mask.dtype == torch.bool else mask > _WEIGHTLESS).any(1)


def chunk_places(place: Tensor, origin: Tensor, opens: Tensor | None, size: int) -> Tensor:
    """[B, Sq]: how far each query is into its chunk. Chunks are counted from `origin`, and anew in each sample."""
    if opens is not None:
        origin = place.where(opens, 0).cummax(1).values.where(opens.cumsum(1) > 0, origin)
    return (place - origin) % size
