"""Whether anything of PyTorch's is watching this thread's operators."""

import torch
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from harken._fields import Call

STAND_INS = FakeTensor, FunctionalTensor
is_transforming = torch._C._are_functorch_transforms_active


def is_traced(tensor: object, call: Call) -> bool:
    """Whether PyTorch must see, as an operator, a call that has this tensor."""
    if not isinstance(tensor, torch.Tensor):
        return False
    return torch.compiler.is_dynamo_compiling() or isinstance(tensor, STAND_INS) or is_watched(call)


def is_watched(call: Call) -> bool:
    """Every eager call asks, so the usual answer takes only the quickest of PyTorch's tests."""
    if not (
        _len_torch_dispatch_stack()
        or is_transforming()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or (_is_torch_function_mode_enabled() and not _only_sets_the_default_device())
    ):
        return False
    # An operator takes only PyTorch's tensors. Better that a profile lacks a call than that the call fails.
    is_mixed = any(hasattr(x, "__dlpack__") and not isinstance(x, torch.Tensor) for x in call.values())
    return not is_mixed or must_see_calls()


def _only_sets_the_default_device() -> bool:
    """torch.set_default_device leaves a mode on for good."""
    return torch._C._len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext


def must_see_calls() -> bool:
    """Whether missing a call would make a result or a trace wrong."""
    is_tracer = any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
    is_pre_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return is_tracer or is_pre_dispatch or is_transforming() or _is_tracing() or forward_ad._current_level >= 0
