"""Tells a call that PyTorch must see, as an operator, from one that may run directly. Does not import PyTorch."""

from collections.abc import Callable
from sys import modules
from typing import Any

_STAND_INS = (
    ("torch._subclasses.fake_tensor", "FakeTensor"),
    ("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_tests: dict[type, Callable[[tuple[Any, ...]], bool]] = {}


def is_traced(tensor: object, others: tuple[Any, ...] = ()) -> bool:
    """torch.compile reads this function's code. All else that traces or watches a call runs it."""
    try:
        if modules["torch.compiler"].is_dynamo_compiling():
            return isinstance(tensor, modules["torch"].Tensor)
    except (KeyError, AttributeError):  # It is not imported, or another thread is still importing it.
        pass
    test = _tests.get(type(tensor))
    if test is None:
        test = _tests[type(tensor)] = _test_for(tensor)
    return test(others)


def _test_for(tensor: object) -> Callable[[tuple[Any, ...]], bool]:
    if any(isinstance(tensor, getattr(modules.get(module), name, ())) for module, name in _STAND_INS):
        return lambda _others: True
    if isinstance(tensor, getattr(modules.get("torch"), "Tensor", ())):
        from harken._watched import is_watched  # It imports PyTorch.

        return is_watched
    return lambda _others: False
