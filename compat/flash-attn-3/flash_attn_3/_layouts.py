"""FlashAttention-3 lets queries and keys be dense or packed independently. harken gets such a mix packed."""

from typing import Any

import torch
from torch import Tensor

from flash_attn_3._checks import FLOATS_OR_FP8, INTEGERS, require


def packed(name: str, x: Tensor | None, starts_name: str, starts: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
    """x as [total, H, D], and the rows at which its sequences start."""
    if starts is not None:
        x = require(name, x, ("total", "H", "D"), FLOATS_OR_FP8, like)
        return x, require(starts_name, starts, ("B + 1",), INTEGERS, like)
    x = require(name, x, ("B", "S", "H", "D"), FLOATS_OR_FP8, like)
    return x.flatten(0, 1), torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]


def packed_qv(qv: Tensor | None, q: Tensor) -> Tensor | None:
    """qv, which is laid out as the caller's q, as [total, H, Dv]."""
    return None if qv is None else require("qv", qv, (*q.shape[:-1], "Dv"), (q.dtype,), q).flatten(0, -3)


def places(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each packed row's request, and its distance from that request's first row. Padding joins the nearest request."""
    row = torch.arange(rows, device=starts.device)
    request = torch.searchsorted(starts[1:-1].contiguous(), row, right=True)
    return request, row - starts[request]


def laid_out_as(q: Tensor, result: Any) -> Any:
    """A packed call's out, or its (out, lse), made dense again if q is."""
    if q.ndim == 3:
        return result
    if not isinstance(result, tuple):
        return result.view(*q.shape[:3], result.shape[-1])
    out, lse = result
    return laid_out_as(q, out), lse.view(q.shape[2], *q.shape[:2]).transpose(0, 1).contiguous()
