"""Quantises attention's inputs to FP8."""

from typing import Any

import torch
from torch import Tensor

from harken._errors import InvalidArgument

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max


def _quantize(name: str, x: Tensor, kv_heads: int, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    rank, layout = (4, "[B, S, H, D]") if starts is None else (3, "[total, H, D] with cu_seqlens")
    if x.ndim != rank or x.shape[-2] % kv_heads != 0:
        raise InvalidArgument(f"{name} has shape {list(x.shape)}; expected {layout}, H a multiple of {kv_heads}")
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise InvalidArgument(f"{name} has dtype {x.dtype}; expected bfloat16, float16 or float32")
    groups = torch.unflatten(x, -2, (kv_heads, -1))
    # Padding may hold NaN and infinities, which must not set a descale.
    of_tokens = groups.nan_to_num(0, 0, 0).abs().amax((-2, -1)).float()
    if starts is None:
        largest = torch.nn.functional.pad(of_tokens, (0, 0, 0, 1)).amax(1)
    else:
        # Rows before the first sequence and after the last count as two more.
        sequence = torch.searchsorted(starts.contiguous(), torch.arange(len(x), device=x.device), right=True)
        largest = of_tokens.new_zeros(len(starts) + 1, kv_heads)
        largest = largest.scatter_reduce(0, sequence[:, None].expand_as(of_tokens), of_tokens, "amax")
    descale = (largest / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    of_tokens = descale[:, None] if starts is None else descale[sequence]
    quantized = (groups / of_tokens[..., None, None]).clamp(-_LARGEST, _LARGEST).to(_E4M3).flatten(-3, -2)
    return quantized, descale if starts is None else descale[1:-1]


def quantize_fp8(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None
) -> dict[str, Any]:
    """Rounds dense or packed q, k and v to float8_e4m3fn, with a descale for each sequence and KV head.

    Each descale maps its largest magnitude to e4m3's, so a sequence's values do not depend on its batch.

    Returns:
        q, k, v, q_descale, k_descale and v_descale by name, to be passed on as keyword arguments.
    """
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise InvalidArgument("only one of cu_seqlens_q and cu_seqlens_k is given; expected both or neither")
    if k.ndim < 3 or k.shape[-2] == 0:
        raise InvalidArgument(f"k has shape {list(k.shape)}; expected [..., Hkv, D] with at least one head")
    arguments = {}
    for name, x, starts in (("q", q, cu_seqlens_q), ("k", k, cu_seqlens_k), ("v", v, cu_seqlens_k)):
        arguments[name], arguments[f"{name}_descale"] = _quantize(name, x, k.shape[-2], starts)
    return arguments
