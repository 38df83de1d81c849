"""The private passes as tracers see them. flash-attn's are operators, so callers compile around them."""

from typing import Any

from torch import Tensor

from flash_attn._checks import require_shape
from harken import InvalidArgument
from harken._backward import Results
from harken._forward import Options
from harken.torch import _tracing
from harken.torch._overlap import require_writable


def forward(options: Options, tensors: tuple[Any, ...]) -> Results:
    return _tracing.forward_pass(tensors, options, None, False, False)[0]


def backward_into(
    buffers: tuple[Tensor | None, ...],
    options: Options,
    deterministic: bool,
    tensors: tuple[Any, ...],
    results: Results,
    dout: Tensor,
) -> None:
    call = _tracing.attention_call(tensors, options, None, deterministic, results.seed)
    gradients: Any = _tracing.backward_pass(call, results, dout, None, None)
    q, k, v, _, slopes = tensors[:5]
    others = {"q": q, "k": k, "v": v, "alibi_slopes": slopes, "out": results.out, "lse": results.lse, "dout": dout}
    for name, buffer, gradient in zip(("dq", "dk", "dv"), buffers, gradients[:3], strict=True):
        if buffer is not None:
            require_shape(name, buffer, *gradient.shape)  # copy_ alone would broadcast and convert.
            if buffer.dtype != gradient.dtype or buffer.device != gradient.device:
                raise InvalidArgument(f"{name} has the wrong dtype or device; expected q's")
            require_writable(name, buffer, others)
            others[name] = buffer.copy_(gradient)
