"""Checks on the arguments that are not tensors, each of which returns its value in the type that is usual for it.

The native module comes here only with a value of another type. A traced call checks all of its own here.
"""

import contextlib
import numbers
import operator
import reprlib
from collections.abc import Callable
from typing import Any, TypeGuard

from harken._errors import InvalidArgument
from harken._fields import INVARIANCES, KINDS, Call
from harken._frameworks import framework_of

_PLAIN_BOUND = 2**30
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
    if type(value) is float:
        return value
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


def descale(name: str, value: Any) -> Any:
    if value is None or isinstance(value, numbers.Real):
        return None if value is None else number(name, value)
    if not hasattr(value, "__dlpack__"):
        raise _wrong(name, value, "a number or a float32 tensor")
    return value


def flag(name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    value = _scalar(name, value)
    if not (isinstance(value, numbers.Integral) and int(value) in (0, 1)):
        raise _wrong(name, value, "True or False")
    return bool(value)


def window(name: str, value: Any) -> tuple[int, int]:
    if type(value) is tuple and len(value) == 2:  # Plain bounds pass unconverted, so a compiler keeps them symbolic.
        left, right = value
        if _is_int(left) and _is_int(right) and -1 <= left < _PLAIN_BOUND and -1 <= right < _PLAIN_BOUND:
            return left, right
    if isinstance(value, tuple | list) or getattr(value, "ndim", None) == 1:
        try:
            left, right = map(operator.index, value)
            return max(-1, min(left, _LARGEST_BOUND)), max(-1, min(right, _LARGEST_BOUND))
        except (TypeError, ValueError):
            pass
    raise _wrong(name, value, "two integers, (left, right)")


def block_size(name: str, value: Any) -> tuple[int, int]:
    if isinstance(value, tuple | list) and len(value) == 2:
        queries, keys = value
        if _is_int(queries) and _is_int(keys):  # Unconverted, so a compiler keeps them symbolic.
            return queries, keys
        with contextlib.suppress(TypeError):
            return operator.index(queries), operator.index(keys)
    raise _wrong(name, value, "two integers, (queries, keys)")


def _is_int(value: object) -> TypeGuard[int]:
    """torch.export passes a dynamic size as a SymInt, which converting would make a constant."""
    return type(value) is int or type(value).__name__ == "SymInt"


def hint(name: str, value: object) -> int:
    """Looks at the type alone, since reading a tensor's value would wait for its device."""
    if _is_int(value):
        return value
    if not (value is None or isinstance(value, numbers.Integral) or getattr(value, "shape", None) in ((), (1,))):
        raise _wrong(name, value, "an integer or a 0-d tensor")
    return 0


def true_maximum(name: str, value: Any) -> int:
    """A hint's value, where a result's shape depends on it."""
    with contextlib.suppress(TypeError):
        if (maximum := operator.index(value)) < 2**31:
            return max(0, maximum)
    raise _wrong(name, value, "the greatest length, which gives s_dmask its shape")


def cache_lengths(value: object) -> tuple[object, int | None]:
    """The fields cache_seqlens and cache_seqlen: any kind of integer is the second, and all else a tensor."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = int(value)
    if _is_int(value):
        return None, max(-1, min(value, _LARGEST_BOUND))
    if value is not None and not hasattr(value, "__dlpack__"):
        raise _wrong("cache_seqlens", value, "None, an integer or a tensor of shape [B]")
    return value, None


def invariance(name: str, value: object) -> str:
    if not isinstance(value, str) or value not in INVARIANCES:
        raise _wrong(name, value, "'batch', 'token' or 'none'")
    return INVARIANCES[INVARIANCES.index(value)]


def provider(name: str, value: object) -> str | None:
    if value is not None and (not isinstance(value, str) or not value or not value.isprintable()):
        raise _wrong(name, value, "None or a name from harken.providers()")
    return value


def lengths(name: str, value: object) -> None:
    """Without this tensor the library would take the call for a dense one."""
    if value is None:
        raise _wrong(name, value, "a tensor of shape [B + 1]")


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "kDescale": descale,
    "kFlag": flag,
    "kNumber": number,
    "kOptionalNumber": lambda name, value: None if value is None else number(name, value),
    "kProbability": probability,
    "kHint": hint,
    "kOptionalInteger": lambda _name, value: value if value is None or _is_int(value) else operator.index(value),
    "kWindow": window,
    "kBlockSize": block_size,
    "kInvariance": invariance,
    "kProvider": provider,
}
_CHECK_OF = {name: _CHECKS[kind] for name, kind in KINDS.items() if kind in _CHECKS}


def check(name: str, value: object) -> Any:
    return _CHECK_OF[name](name, value)


def checked(call: Call) -> Call:
    result = {name: _CHECK_OF[name](name, value) if name in _CHECK_OF else value for name, value in call.items()}
    if result.get("dropout_p") and result.get("return_attn_probs") and call.get("cu_seqlens_q") is not None:
        for name in ("max_seqlen_q", "max_seqlen_k"):
            result[name] = true_maximum(name, call[name])
    return result
