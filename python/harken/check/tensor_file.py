"""Problems from a user's file: `q`, `k` and `v`, or several sets named like `layer3.q`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import harken
from harken import InvalidArgument
from harken.check import file_formats
from harken.check.problem import DENSE, PACKED, Array, Layout, Problem

FLOATS, INTEGERS = ("bfloat16", "float16", "float32"), ("int32", "int64")
OFFSETS = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k")
TYPES = dict.fromkeys("qkv", FLOATS) | dict.fromkeys(OFFSETS, INTEGERS)
# The names that go for each of those, in lower case.
ROLES = {
    name: word[0]
    for word, plural in (("query", "queries"), ("key", "keys"), ("value", "values"))
    for name in (word[0], f"x{word[0]}", word, plural, f"{word}_states", f"{word}_layer")
} | {name: role for role in OFFSETS for name in (role, role.replace("seqlens", "seq_lens"))}
MOST_LIKELY_HEADS = 256  # A longer axis is taken for tokens.


def _split(name: str) -> tuple[str, str | None]:
    """The set that a tensor belongs to, and its role there."""
    prefix, _, last = name.replace("/", ".").rpartition(".")
    return prefix, ROLES.get(last.lower())


def _attention_inputs(names: list[str]) -> list[str]:
    """Beside a `q`, a tensor named `keys` or `value` is something else."""
    exact = [name for name in names if name.rpartition(".")[2] in TYPES]
    return exact if any(_split(name)[1] == "q" for name in exact) else [x for x in names if _split(x)[1] is not None]


def load(
    path: Path, options: Mapping[str, Any], page_size: int, heads_first: bool | None = None
) -> tuple[list[Problem], str]:
    """The file's problems, and a description that lets the user see how they were read."""
    found, unread = file_formats.read(path, _attention_inputs)
    sets: dict[str, dict[str, Array]] = {}
    names: dict[tuple[str, str], str] = {}
    for name, tensor in found.items():
        prefix, role = _split(name)
        assert role is not None
        if tensor.dtype.name not in TYPES[role]:
            raise InvalidArgument(f"{path}: {name} has dtype {tensor.dtype}; expected {' or '.join(TYPES[role])}")
        if (other := names.setdefault((prefix, role), name)) != name:
            raise InvalidArgument(f"{path}: {other} and {name} could both be {role}; expected only one of them")
        sets.setdefault(prefix, {})[role] = tensor

    shared = {role: tensor for role, tensor in sets.get("", {}).items() if TYPES[role] is INTEGERS}
    prefixes = [prefix for prefix, tensors in sets.items() if tensors.keys() & set("qkv")]
    if not prefixes:
        raise InvalidArgument(f"{path} has no tensors named q, k and v, or like layer0.q; it has {unread[:5]}")
    problems = []
    for prefix in sorted(prefixes, key=_natural_order):
        try:
            tensors = _tokens_first(shared | sets[prefix], heads_first)
            problems.append(_problem(prefix or "qkv", tensors, options, Layout("paged", page_size)))
        except harken.Error as error:
            raise InvalidArgument(": ".join(filter(None, (str(path), prefix, str(error))))) from error
    readings = dict.fromkeys(map(_reading, problems))
    return problems, "\n".join([*readings, *([f"Not read: {', '.join(unread)}"] if unread else [])])


def _reading(problem: Problem) -> str:
    (total_q, heads_q, head_dim), (total_k, heads_kv, value_dim) = problem.q.shape, problem.v.shape
    return (
        f"Read as B = {len(problem.q_lens)}, total_q = {total_q}, total_k = {total_k}, "
        f"Hq = {heads_q}, Hkv = {heads_kv}, D = {head_dim}, Dv = {value_dim}"
    )


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(10), name)


def _tokens_first(tensors: dict[str, Array], heads_first: bool | None) -> dict[str, Array]:
    if missing := [role for role in "qkv" if role not in tensors]:
        raise InvalidArgument(f"there is no tensor named {' or '.join(missing)}")
    q, k = tensors["q"], tensors["k"]
    if q.ndim not in (3, 4):
        raise InvalidArgument(f"q has shape {list(q.shape)}; expected [B, Sq, Hq, D] or [total_q, Hq, D]")
    for role in "kv":
        if tensors[role].ndim != q.ndim:
            raise InvalidArgument(
                f"{role} has shape {list(tensors[role].shape)}; expected {q.ndim} dimensions, as q has"
            )
    if heads_first is None:
        heads_first = not tensors.keys() & OFFSETS and _has_heads_first(q, k)
    return tensors | {role: tensors[role].swapaxes(-2, -3) for role in "qkv"} if heads_first else tensors


def _has_heads_first(q: Array, k: Array) -> bool:
    """Most tensors make a valid call either way, so a guess could check the wrong one and pass."""
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if not 0 < kv_heads <= heads <= MOST_LIKELY_HEADS or heads % kv_heads != 0:
        return False
    if q.shape[-2] > MOST_LIKELY_HEADS:
        return True
    raise InvalidArgument(
        f"q has shape {list(q.shape)}, which may have {q.shape[-2]} heads or {heads}; "
        "say which with --layout bshd (tokens before heads) or --layout bhsd (heads before tokens)"
    )


def _problem(name: str, tensors: Mapping[str, Array], options: Mapping[str, Any], paged: Layout) -> Problem:
    q, k, v = (tensors[role] for role in "qkv")
    if q.ndim == 4:
        if any(TYPES[role] is INTEGERS for role in tensors):
            raise InvalidArgument(f"q has shape {list(q.shape)}; with cu_seqlens, expected [total_q, Hq, D]")
        _validate(harken.flash_attn_func, q, k, v, **options)
        q_lens, k_lens, layouts = [q.shape[1]] * len(q), [k.shape[1]] * len(k), [DENSE, PACKED, paged]
        q, k, v = (tensor.reshape(len(tensor) * tensor.shape[1], *tensor.shape[2:]) for tensor in (q, k, v))
    else:
        q_lens = _lengths(tensors, "q", ["cu_seqlens_q", "cu_seqlens"])
        k_lens = _lengths(tensors, "k", ["cu_seqlens_k", "cu_seqlens", *(["cu_seqlens_q"] if len(k) == len(q) else [])])
        if len(q_lens) != len(k_lens):
            raise InvalidArgument(f"cu_seqlens_q gives {len(q_lens)} sequences but cu_seqlens_k gives {len(k_lens)}")
        offsets = (np.cumsum([0, *lens]) for lens in (q_lens, k_lens))
        _validate(harken.flash_attn_varlen_func, q, k, v, *offsets, 0, 0, **options)
        q, k, v, layouts = q[: sum(q_lens)], k[: sum(k_lens)], v[: sum(k_lens)], [PACKED, paged]  # Without padding.

    for role, tensor in zip("qkv", (q, k, v), strict=True):
        if tensor.size == 0:
            raise InvalidArgument(f"{role} is empty, so there is nothing to check")
        if count := np.count_nonzero(~np.isfinite(tensor)):
            raise InvalidArgument(f"{role} has NaN or infinity in {count} of its values; expected finite ones")
    return Problem(name, q, k, v, q_lens, k_lens, layouts, options)


def _lengths(tensors: Mapping[str, Array], role: str, names: list[str]) -> list[int]:
    """From the first of the named offsets that is there; without any, the tensor is one sequence."""
    rows = len(tensors[role])
    name = next((name for name in names if name in tensors), None)
    if name is None:
        return [rows]
    offsets = tensors[name].tolist()
    if tensors[name].ndim != 1 or len(offsets) < 2:
        raise InvalidArgument(f"{name} has shape {list(tensors[name].shape)}; expected [B + 1]")
    if offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > rows:
        raise InvalidArgument(f"{name} must start at 0, never decrease, and end within {role}'s {rows} rows")
    return list(map(int, np.diff(offsets)))


def _validate(function: Any, *args: Any, **kwargs: Any) -> None:
    """Leaves shapes and options to the library's own checks."""
    explanation = harken.explain(function, *args, **kwargs, provider="reference")
    if explanation.provider is None:
        raise InvalidArgument(explanation.refusals["reference"])
