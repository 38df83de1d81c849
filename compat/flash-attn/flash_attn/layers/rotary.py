"""Rotary position embeddings, in plain PyTorch on any device."""

import traceback
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from flash_attn._checks import require_integers, require_shape
from harken import InvalidArgument, _arguments

Device = torch.device | str | None
_BUFFERS = "inv_freq", "scale"


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of columns by a right angle. Pair i is (2i, 2i + 1) if interleaved, and else (i, i + pairs)."""
    axis = -1 if interleaved else -2
    first, second = torch.unflatten(x, -1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns x [..., S, H, D] by its tokens' own cos and sin [..., S, pairs], in the tensors' types."""
    require_shape("sin", sin, *cos.shape)
    columns = 2 * cos.shape[-1]
    if not 0 < columns <= x.shape[-1]:
        raise InvalidArgument(f"cos has {cos.shape[-1]} pairs; expected 1 to {x.shape[-1] // 2}, half of the head size")
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    turning = x[..., :columns]
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, x[..., columns:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns the first 2 * pairs columns of x by each token's position, in float32 or better, and rounds once.

    Args:
        x: [B, S, H, D], or with `cu_seqlens` [total, H, D].
        cos: [positions, pairs]. A position outside it raises; on a GPU, where checking would mean waiting, one that
            comes from a tensor gives NaN.
        sin: As cos.
        interleaved: As for `rotate_half`.
        inplace: Write the result into x too. A gradient is right only through the tensor that is returned.
        seqlen_offsets: [B], or one int for all: the position of each sequence's first token.
        cu_seqlens: [B + 1]. Rows past its last entry stay as they are.
        max_seqlen: A hint, which never changes the result.
    """
    require_shape("x", x, *(("B", "S") if cu_seqlens is None else ("total",)), "H", "D")
    require_shape("cos", cos, "positions", "pairs")
    require_shape("sin", sin, *cos.shape)
    _arguments.hint("max_seqlen", max_seqlen)
    if cu_seqlens is None and isinstance(seqlen_offsets, int | Integral):
        rows = slice(int(seqlen_offsets), int(seqlen_offsets) + x.shape[1])
        if rows.start < 0 or rows.stop > len(cos):
            raise _outside(cos, rows.start, rows.stop - 1)
        cos, sin = cos[rows], sin[rows]
    else:
        cos, sin = _look_up(cos, sin, *_positions(x, seqlen_offsets, cu_seqlens))
    exact = torch.promote_types(x.dtype, torch.float32)
    widened = x.to(exact, copy=cos.requires_grad or sin.requires_grad)  # Their gradients need x as it is now.
    rotated = apply_rotary_emb_torch(widened, cos.to(exact), sin.to(exact), interleaved).to(x.dtype)
    return _overwrite(x, (slice(None), rotated)) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def _overwrite(x: Tensor, *parts: tuple[int | slice, Tensor]) -> Tensor:
    """Writes each part at its place on x's third axis.

    Callers turn leaves and the pieces of a `split` in place, which autograd forbids but does not see flash-attn do. So
    a copy carries the gradient, and x is written unseen.
    """
    result = x.clone() if torch.is_grad_enabled() and any(part.requires_grad for _, part in parts) else x
    for place, part in parts:
        result[:, :, place] = part
    if result is not x:
        x.data.copy_(result.detach())
    return result


def _outside(cos: Tensor, first: int, last: int) -> InvalidArgument:
    return InvalidArgument(f"cos has {len(cos)} positions, but x and seqlen_offsets need {first} to {last}")


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's position, and whether it is in a sequence."""
    if cu_seqlens is not None:
        require_integers("cu_seqlens", cu_seqlens, "B + 1")
    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(offsets, int | Integral):
        offsets = torch.full((batch,), int(offsets), device=x.device)
    require_integers("seqlen_offsets", offsets, batch)
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return offsets[:, None] + tokens, torch.ones_like(tokens, dtype=torch.bool)
    sequence = torch.bucketize(tokens, cu_seqlens[1:-1].contiguous(), right=True)
    inside = (cu_seqlens[0] <= tokens) & (tokens < cu_seqlens[-1])
    return (tokens - cu_seqlens[sequence] + offsets[sequence]) * inside, inside


def _look_up(cos: Tensor, sin: Tensor, positions: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    rows = positions.clamp(0, len(cos) - 1)
    missing = rows != positions
    if missing.is_cpu and not torch.compiler.is_compiling() and missing.any():
        raise _outside(cos, int(positions.min()), int(positions.max()))
    inside = inside[..., None]
    return cos[rows].masked_fill(missing[..., None], torch.nan).where(inside, 1), sin[rows].where(inside, 0)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place in qkv [B, S, 3, H, D], or [B, S, num_heads_q + 2 * Hkv, D]. k may have its own tables."""
    places: tuple[int, int] | tuple[slice, slice] = 0, 1
    if qkv.ndim == 4:
        rest = qkv.shape[2] - (num_heads_q or 0)
        if num_heads_q is None or num_heads_q < 1 or rest < 2 or rest % 2:
            raise InvalidArgument(
                f"num_heads_q is {num_heads_q}; expected what k and v, equal in number, leave of {qkv.shape[2]} heads"
            )
        places = slice(num_heads_q), slice(num_heads_q, num_heads_q + rest // 2)
    else:
        require_shape("qkv", qkv, "B", "S", 3, num_heads_q or "H", "D")
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(qkv[:, :, places[0]], cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(qkv[:, :, places[1]], cos_k, sin_k, interleaved, False, seqlen_offsets)
    return _overwrite(qkv, (places[0], q), (places[1], k))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place in kv [B, S, 2, H, D]."""
    require_shape("kv", kv, "B", "S", 2, "H", "D")
    return _overwrite(kv, (0, apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)))


def _is_placeholder(value: Tensor) -> bool:
    """transformers replaces each buffer that no checkpoint holds by uninitialised memory. Only the stack shows that."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("_move_missing_keys_from_meta") for name in callers) or bool(value.isnan().all())


class RotaryEmbedding(torch.nn.Module):
    """Keeps tables for the first `dim` columns, and turns q and k by them. `scale_base` adds xPos's decay.

    Callers hand `_cos_cached` and `_sin_cached` to `flash_attn_with_kvcache`, and subclasses build them in their own
    way, so the private names are flash-attn's. `inv_freq` and `scale` stay float32, and no checkpoint holds them.
    Callers of older versions pass `pos_idx_in_fp32`. Positions are float32 whatever it says.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Device = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if dim < 2 or dim % 2:
            raise InvalidArgument(f"dim is {dim}; expected a positive even number")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decays(device), persistent=False)
        self._stock: dict[str, Tensor] = {}  # The buffers on the meta device that stand for their formulas.
        self._lost: set[str] = set()  # Those that left it with values of the caller's own, and are NaN until filled.
        for name in _BUFFERS:
            if (buffer := self._buffers[name]) is not None and buffer.is_meta:
                self._buffers[name] = self._stock_on_meta(name)
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Device) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Device = None) -> Tensor:
        return self.base ** -self._fractions(device)

    def _decays(self, device: Device) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _formula(self, name: str, device: Device) -> Tensor:
        return self._compute_inv_freq(device) if name == "inv_freq" else self._decays(device)

    def _stock_on_meta(self, name: str) -> Tensor:
        with torch.inference_mode(False):  # Its version shows a later change in place.
            self._stock[name] = self._formula(name, "meta").clone()
        return self._stock[name]

    def _is_stock(self, name: str, buffer: Tensor) -> bool:
        return buffer is self._stock.get(name) and (torch.compiler.is_compiling() or buffer._version == 0)

    def _holds_formula(self, name: str, buffer: Tensor) -> Tensor:
        """Whether it holds its formula, as nearly as its type can. A tensor, as reading one waits for the GPU."""
        formula, limits = self._formula(name, buffer.device).float(), torch.finfo(buffer.dtype)
        return buffer.float().isclose(formula, max(limits.eps, 1e-6), limits.tiny * limits.eps).all()

    def _exact(self, name: str, buffer: Tensor, device: torch.device) -> Tensor:
        """The buffer in float32 on that device. A formula is computed anew if it has no values, or was rounded."""
        if device.type == "meta":
            is_stock = self._is_stock(name, buffer) if buffer.is_meta else self._holds_formula(name, buffer)
            return self._stock_on_meta(name) if is_stock else buffer.to(device, torch.float32)
        if not buffer.is_meta:
            values = buffer.to(device, torch.float32)
            is_coarse = buffer.dtype not in (torch.float32, torch.float64)
            return (
                self._formula(name, device).where(self._holds_formula(name, buffer.to(device)), values)
                if is_coarse
                else values
            )
        if self._is_stock(name, buffer):
            return self._formula(name, device)
        self._lost.add(name)
        return torch.full(buffer.shape, torch.nan, dtype=torch.float32, device=device)

    def _values(self, name: str, device: torch.device) -> Tensor:
        buffer: Tensor = getattr(self, name)
        if device.type == "meta":
            return buffer.to(device)
        values = self._exact(name, buffer, device)
        if name in self._lost and values.isnan().any():
            raise InvalidArgument(
                f"{name} was changed on the meta device or moved there, which keeps no values; "
                "load or assign it once the module has left that device"
            )
        self._lost.discard(name)
        return values

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryEmbedding":
        """`to_empty` and `half` come through here, and would lose values that loading a checkpoint cannot restore."""
        before = {name: self._buffers.get(name) for name in _BUFFERS}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, buffer in before.items():
            if buffer is not None:
                self._buffers[name] = self._exact(name, buffer, getattr(self, name).device)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        old = self._buffers.get(name) if name in _BUFFERS else None
        if (
            old is not None
            and old.is_meta
            and isinstance(value, Tensor)
            and not value.is_meta
            and _is_placeholder(value)
        ):
            value = self._exact(name, old, value.device)
        super().__setattr__(name, value)

    def _update_cos_sin_cache(self, seqlen: int, device: Device = None, dtype: torch.dtype | None = None) -> None:
        old = self._cos_cached
        if old is not None and self._seq_len_cached >= seqlen and (old.device, old.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):  # Training may follow, and cannot save an inference tensor.
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles = positions * self._values("inv_freq", positions.device)
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                steps = (positions - seqlen // 2) / self.scale_base
                decay = self._values("scale", positions.device) ** steps
                self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype=dtype), (sin / decay).to(dtype=dtype)
                cos, sin = cos * decay, sin * decay
            self._cos_cached, self._sin_cached = cos.to(dtype=dtype), sin.to(dtype=dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns qkv in place and returns it; with kv, the first argument is q alone, and both are returned.

        The tables grow to `max_seqlen`. Offsets in a tensor are not read for that, so their first call needs it.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is None and not self._seq_len_cached:
            raise InvalidArgument("max_seqlen is None; expected the tables' length, since seqlen_offset is a tensor")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, qkv.device, qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
