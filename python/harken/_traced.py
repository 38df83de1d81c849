"""Tells a call that PyTorch is tracing from one that is to run, without importing PyTorch."""

from sys import modules

_STAND_INS = (
    ("torch._subclasses.fake_tensor", "FakeTensor"),
    ("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_real_kinds: set[type] = set()


def is_traced(tensor: object) -> bool:
    """torch.compile reads this function's code; torch.export and make_fx run it, on tensors that have no memory."""
    try:
        if modules["torch.compiler"].is_dynamo_compiling():
            return isinstance(tensor, modules["torch"].Tensor)
    except (KeyError, AttributeError):  # It is not imported, or another thread is still importing it.
        pass
    if type(tensor) in _real_kinds:
        return False
    if any(isinstance(tensor, getattr(modules.get(module), name, ())) for module, name in _STAND_INS):
        return True
    _real_kinds.add(type(tensor))
    return False
