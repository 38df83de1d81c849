"""A call is a dict from the names of fields to their values. The table of fields is src/core/fields.hpp."""

from typing import Any, TypeAlias

from harken import _native

Call: TypeAlias = dict[str, Any]  # A field that it lacks is at its default. Results come back by name too.

KINDS = {name: kind for name, kind, *_ in _native.FIELDS}
TENSOR_KINDS = ("kFloats", "kIntegers", "kLengths", "kDescale", "kMask", "kBytes")
TENSORS = tuple(name for name, kind in KINDS.items() if kind in TENSOR_KINDS)
DESCALES = tuple(name for name, kind in KINDS.items() if kind == "kDescale")
INVARIANCES = ("batch", "token", "none")  # In harken_invariance's order.
NO_WINDOW = (-1, -1)
NO_BLOCKS = (1, 1)
# Of the kinds whose default is not None.
_DEFAULTS = {
    "kFlag": False,
    "kNumber": 0.0,
    "kProbability": 0.0,
    "kHint": 0,
    "kWindow": NO_WINDOW,
    "kBlockSize": NO_BLOCKS,
    "kInvariance": "batch",
}
DEFAULTS = {name: _DEFAULTS.get(kind) for name, kind in KINDS.items()}


def read_by(operations: int) -> tuple[str, ...]:
    return tuple(name for name, _, readers, *_ in _native.FIELDS if readers & operations)


def differentiable(operation: int) -> tuple[str, ...]:
    return tuple(name for name, _, readers, _, has_gradient in _native.FIELDS if readers & operation and has_gradient)


def public_name(call: Call, name: str) -> str:
    """What the caller calls a field. With a `form` of 3, q is really qkv; with 2, k is really kv."""
    form = call.get("form")
    return "qkv" if form == 3 and name == "q" else "kv" if form == 2 and name == "k" else name
