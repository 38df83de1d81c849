"""The private backward pass as tracers see it. flash-attn's is an operator, so callers compile around it."""

from flash_attn._checks import require_shape
from harken import InvalidArgument
from harken._fields import Call
from harken.torch import _passes
from harken.torch._overlap import require_writable


def backward_into(call: Call, buffers: Call) -> None:
    gradients, others = _passes.backward(call, as_operator=True), {**call}
    for name in ("dq", "dk", "dv"):
        buffer, gradient = buffers[name], gradients[name[1:]]
        if buffer is not None:
            require_shape(name, buffer, *gradient.shape)  # copy_ alone would broadcast and convert.
            if buffer.dtype != gradient.dtype or buffer.device != gradient.device:
                raise InvalidArgument(f"{name} has the wrong dtype or device; expected q's")
            require_writable(name, buffer, others)
            others[name] = buffer.copy_(gradient)
