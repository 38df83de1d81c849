"""The private passes as torch.compile sees them. flash-attn's are operators, so callers compile around them."""

from typing import Any

import torch
from torch import Tensor

from flash_attn._checks import require_shape
from harken import InvalidArgument
from harken._backward import Results
from harken._forward import MAX_SEQLEN_Q, OUT, SLOPES, Options
from harken.torch import _operators
from harken.torch._tracing import _SEED_LIMIT, _hint


def _call(options: Options, deterministic: bool, tensors: tuple[Any, ...], seed: Tensor | None) -> tuple[Any, ...]:
    """The fields of harken's AttentionCall."""
    maxima = [_hint(x) for x in tensors[MAX_SEQLEN_Q:]] or [0, 0]
    return (
        *tensors[:OUT], *tensors[SLOPES:MAX_SEQLEN_Q], *maxima, seed, *options[:6], options.form, options.dropout_p,
        options.wants_s_dmask and seed is not None, deterministic, None,
    )  # fmt: skip


def forward(options: Options, tensors: tuple[Any, ...]) -> Results:
    seed = torch.randint(_SEED_LIMIT, (2,), device=tensors[0].device) if options.dropout_p else None
    out, lse, s_dmask = _operators.attention(*_call(options, False, tensors, seed))
    return Results(out, lse, s_dmask, seed)


def backward_into(
    buffers: tuple[Tensor | None, ...],
    options: Options,
    deterministic: bool,
    tensors: tuple[Any, ...],
    results: Results,
    dout: Tensor,
) -> None:
    call = _call(options, deterministic, tensors, results.seed)
    gradients = _operators.attention_backward(dout, None, results.out, results.lse, *call)
    for name, buffer, gradient in zip(("dq", "dk", "dv"), buffers, gradients[:3], strict=True):
        if buffer is not None:
            require_shape(name, buffer, *gradient.shape)  # copy_ alone would broadcast and convert.
            if buffer.dtype != gradient.dtype or buffer.device != gradient.device:
                raise InvalidArgument(f"{name} has the wrong dtype or device; expected q's")
            buffer.copy_(gradient)
