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
} | {
    f"{stem}{side}": f"cu_seqlens{side[:2]}"
    for stem in ("cu_seqlens", "cu_seq_lens")
    for side in ("", "_q", "_k", "_kv")
}
LIKE_LENGTHS = re.compile(r"cu_?\w*lens|seq_?lens|lengths|seqused", re.IGNORECASE)
MOST_LIKELY_HEADS = 256  # A longer axis is taken for tokens.
NAMES_SHOWN = 8

Names = dict[str, str]  # The file's name for each role.


def _by_prefix(names: list[str]) -> dict[str, dict[str, list[str]]]:
    """For each prefix and role, the names that could have it."""
    groups: dict[str, dict[str, list[str]]] = {}
    for name in names:
        prefix, _, last = name.replace("/", ".").rpartition(".")
        if role := ROLES.get(last.lower()):
            groups.setdefault(prefix, {}).setdefault(role, []).append(name)
    return groups


def _sets(path: Path, names: list[str]) -> dict[str, Names]:
    """Each prefix that has a query, with its tensors and the lengths that apply to them."""

    def only(role: str, candidates: list[str]) -> str:
        exact = [name for name in candidates if re.split(r"[./]", name)[-1] == role]
        first, *others = exact or candidates  # Beside a `v`, a tensor named `value` is something else.
        if others:
            raise InvalidArgument(f"{path}: {first} and {others[0]} could both be {role}; expected only one of them")
        return first

    groups, sets = _by_prefix(names), {}
    for prefix in sorted((prefix for prefix in groups if "q" in groups[prefix]), key=_natural_order):
        roles = {role: groups[prefix][role] for role in "qkv" if role in groups[prefix]}
        parts = prefix.split(".")
        for depth in range(len(parts), -1, -1):  # The nearest lengths win, and `cu_seqlens` serves both sides.
            if "cu_seqlens" not in roles:
                outer = groups.get(".".join(parts[:depth]), {})
                roles = {role: outer[role] for role in OFFSETS if role in outer} | roles
        sets[prefix] = {role: only(role, candidates) for role, candidates in roles.items()}
    if not sets:
        raise InvalidArgument(
            f"{path} has no tensors named q, k and v, or like layer0.q; it has {_some(names) or 'no names'}. "
            'Save them by name, as in {"q": q, "k": k, "v": v}'
        )
    return sets


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def load(
    path: Path, options: Mapping[str, Any], page_size: int, heads_first: bool | None = None
) -> tuple[list[Problem], str]:
    """The file's problems, and a description that lets the user see how they were read."""
    sets: dict[str, Names] = {}

    def choose(names: list[str]) -> list[str]:
        sets.update(_sets(path, names))
        return [name for roles in sets.values() for name in roles.values()]

    found, unread = file_formats.read(path, choose)
    problems = []
    for prefix, roles in sets.items():
        try:
            tensors = _typed(roles, found)
            _require_known_lengths(tensors, unread)
            tensors = _tokens_first(tensors, heads_first)
            problems.append(_problem(prefix or "qkv", tensors, options, Layout("paged", page_size)))
        except harken.Error as error:
            raise InvalidArgument(": ".join(filter(None, (str(path), prefix, str(error))))) from error
    readings = dict.fromkeys(map(_reading, problems))
    return problems, "\n".join([*readings, *([f"Not read: {_some(unread)}"] if unread else [])])


def _typed(roles: Names, found: Mapping[str, Array]) -> dict[str, Array]:
    if missing := [role for role in "qkv" if role not in roles]:
        raise InvalidArgument(f"there is no tensor named {' or '.join(missing)}")
    for role, name in roles.items():
        if found[name].dtype.name not in TYPES[role]:
            raise InvalidArgument(f"{name} has dtype {found[name].dtype}; expected {' or '.join(TYPES[role])}")
    return {role: found[name] for role, name in roles.items()}


def _require_known_lengths(tensors: Mapping[str, Array], unread: list[str]) -> None:
    """Packed tensors without their lengths would pass as one long sequence."""
    stray = next(filter(LIKE_LENGTHS.search, unread), None)
    if stray and tensors["q"].ndim == 3 and not tensors.keys() & OFFSETS:
        raise InvalidArgument(
            f"{stray} looks like the sequences' lengths; save their offsets beside q as cu_seqlens, or leave it out"
        )


def _reading(problem: Problem) -> str:
    (total_q, heads_q, head_dim), (total_k, heads_kv, value_dim) = problem.q.shape, problem.v.shape
    return (
        f"Read as B = {len(problem.q_lens)}, total_q = {total_q}, total_k = {total_k}, "
        f"Hq = {heads_q}, Hkv = {heads_kv}, D = {head_dim}, Dv = {value_dim}"
    )


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(10), name)


def _tokens_first(tensors: dict[str, Array], heads_first: bool | None) -> dict[str, Array]:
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
