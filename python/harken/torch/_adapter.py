"""Where a call on PyTorch's tensors goes: straight to the library, through autograd, or to an operator."""

import torch

from harken import _native
from harken._fields import Call
from harken._frameworks import Framework, framework_of
from harken._native import FORWARD, MERGE
from harken.torch import _autograd, _flops, _tracing
from harken.torch._framework import PyTorch
from harken.torch._watching import STAND_INS, is_watched


class Eager(PyTorch):
    def run(self, operation: int, call: Call) -> Call:
        if is_watched(call):
            _flops.teach_counters()
            return _tracing.run(operation, call)
        if operation == FORWARD and call.get("block_table") is None:
            if self.is_autocasting():
                call = self.autocast(call)
            if self.records(call, _autograd.ATTENTION.inputs):
                return _autograd.attend(call)
        elif operation == MERGE and self.records(call, _autograd.MERGING.inputs):
            return _autograd.merge(call)
        return _native.run(framework_of, operation, call)

    def choose(self, operation: int, call: Call) -> str:
        if operation == FORWARD and call.get("block_table") is None:
            call = self.autocast(call)
            if self.records(call, _autograd.ATTENTION.inputs):
                _autograd.check(call)
                with torch.no_grad():
                    return super().choose(operation, call | {"will_train": True})
        return super().choose(operation, call)


class Traced(Eager):
    """For a tracer's stand-ins for tensors."""

    def run(self, operation: int, call: Call) -> Call:
        return _tracing.run(operation, call)


_EAGER, _TRACED = Eager(), Traced()


def adapter_for(kind: type) -> Framework:
    return _TRACED if issubclass(kind, STAND_INS) else _EAGER
