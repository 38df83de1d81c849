"""Checks on the arguments that are not tensors. The library checks the rest."""

import contextlib
import numbers
import operator
import reprlib
from typing import Any

from harken._errors import InvalidArgument
from harken._frameworks import framework_of

_INVARIANCES = {"batch": 0, "token": 1, "none": 2}  # harken_invariance
_LARGEST_BOUND = 2**63 - 1


def _wrong(name: str, value: object, expected: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is {reprlib.repr(value)}; expected {expected}")


def _scalar(name: str, value: Any) -> Any:
    """The value of a 0-d tensor or array, and anything else as it is. Reading one from a GPU waits for it."""
    if isinstance(value, numbers.Number) or getattr(value, "shape", None) != () or not hasattr(value, "item"):
        return value
    framework = framework_of(type(value))
    framework.refuse_tangent(name, value)
    framework.refuse_gradient(name, value)
    return value.item()


def number(name: str, value: object) -> float:
    value = _scalar(name, value)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise _wrong(name, value, "a number")
    try:
        return float(value)
    except OverflowError:
        raise _wrong(name, value, "a number that fits in float32") from None


def probability(name: str, value: object) -> float:
    result = number(name, value)
    if not 0 <= result < 1:
        raise _wrong(name, value, "at least 0 and less than 1")
    return result


def flag(name: str, value: object) -> bool:
    value = _scalar(name, value)
    if not (isinstance(value, numbers.Integral) and int(value) in (0, 1)):
        raise _wrong(name, value, "True or False")
    return bool(value)


def window(value: Any) -> tuple[int, int]:
    if isinstance(value, tuple | list) or getattr(value, "ndim", None) == 1:
        try:
            left, right = map(operator.index, value)
            return max(-1, min(left, _LARGEST_BOUND)), max(-1, min(right, _LARGEST_BOUND))
        except (TypeError, ValueError):
            pass
    raise _wrong("window_size", value, "two integers, (left, right)")


def hint(name: str, value: object) -> None:
    """Looks at the type alone, since reading a tensor's value would wait for its device."""
    if not (value is None or isinstance(value, numbers.Integral) or getattr(value, "shape", None) in ((), (1,))):
        raise _wrong(name, value, "an integer or a 0-d tensor")


def true_maximum(name: str, value: Any) -> int:
    """A hint's value, where a result's shape depends on it."""
    with contextlib.suppress(TypeError):
        if (maximum := operator.index(value)) < 2**31:
            return max(0, maximum)
    raise _wrong(name, value, "the greatest length, which gives s_dmask its shape")


def cache_lengths(value: object) -> object:
    """Any kind of integer becomes an int that the library can read. Anything else is taken for a tensor."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return max(-1, min(int(value), _LARGEST_BOUND))
    if value is not None and not hasattr(value, "__dlpack__"):
        raise _wrong("cache_seqlens", value, "None, an integer or a tensor of shape [B]")
    return value


def invariance(value: object) -> int:
    if not isinstance(value, str) or value not in _INVARIANCES:
        raise _wrong("invariance", value, "'batch', 'token' or 'none'")
    return _INVARIANCES[value]


def provider(value: object) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise _wrong("provider", value, "None or a name from harken.providers()")
    return value


def lengths(name: str, value: object) -> None:
    """Without this tensor the library would take the call for a dense one."""
    if value is None:
        raise _wrong(name, value, "a tensor of shape [B + 1]")
