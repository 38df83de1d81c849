"""The calls to time, and the work that each one stands for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files

import numpy as np

from harken import InvalidArgument

NO_WINDOW = (-1, -1)
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MODIFIERS = ("softcap", "alibi", "sinks")


@dataclass(frozen=True)
class Case:
    name: str
    suite: str
    q_lens: Sequence[int]
    k_lens: Sequence[int]
    heads_q: int
    heads_kv: int
    head_dim: int
    layout: str = "dense"
    page_size: int = 0
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    backward: bool = False
    dtype: str = "bfloat16"
    sharpness: float = 1.0  # The standard deviation of the scores.
    modifier: str = ""  # One of MODIFIERS. The name then ends in a plus sign and that word.

    @property
    def bounds(self) -> tuple[int, int]:
        """How far a query sees to its left and right, as finite numbers."""
        left, right = (max(*self.q_lens, *self.k_lens) if bound < 0 else bound for bound in self.window)
        return left, 0 if self.causal else right

    @cached_property
    def operations(self) -> float:
        left, right = self.bounds
        pairs = 0
        for q_len, k_len in zip(self.q_lens, self.k_lens, strict=True):
            positions = np.arange(k_len - q_len, k_len)
            pairs += int((np.clip(positions + right + 1, 0, k_len) - np.clip(positions - left, 0, k_len)).sum())
        return 4.0 * self.heads_q * self.head_dim * pairs * (2.5 if self.backward else 1.0)

    @cached_property
    def bytes(self) -> int:
        """Q, the output, and the K and V that some query sees, once each; in a backward pass, their gradients too."""
        left, _ = self.bounds
        keys = sum(min(k_len, q_len + left) for q_len, k_len in zip(self.q_lens, self.k_lens, strict=True))
        rows = 2 * sum(self.q_lens) * self.heads_q + 2 * keys * self.heads_kv
        return rows * self.head_dim * ELEMENT_BYTES[self.dtype] * (2 if self.backward else 1)


def suites(file: str = "workloads.json") -> dict[str, list[Case]]:
    by_name: dict[str, list[Case]] = {}
    for entry in json.loads((files("harken.bench") / file).read_text()):
        by_name.setdefault(entry["suite"], []).append(Case(**entry | {"window": tuple(entry["window"])}))
    return by_name


def from_shape(shape: str, causal: bool) -> Case:
    try:
        batch, heads, q_len, k_len, head_dim = sizes = [int(size) for size in shape.split(",")]
    except ValueError:
        raise InvalidArgument(f"--shape is {shape!r}; expected five integers B,H,Sq,Sk,D") from None
    if not all(0 < size < 2**31 for size in (*sizes, batch * q_len, batch * k_len)):
        raise InvalidArgument(f"--shape is {shape!r}; expected positive sizes and fewer than 2^31 tokens")
    name = f"b{batch}-h{heads}-q{q_len}-k{k_len}-d{head_dim}" + ("-causal" if causal else "")
    return Case(name, "shapes", [q_len] * batch, [k_len] * batch, heads, heads, head_dim, causal=causal)


def select(
    suite_names: Sequence[str], shapes: Sequence[str], causal: bool, dtypes: Sequence[str] = ()
) -> dict[str, list[Case]]:
    """The named suites and shapes, or every forward GPU suite if there are none.

    CPU suites come in every type and others in their cases' own, unless `dtypes` says otherwise.
    """
    from harken.bench import random_suite  # It imports this module.

    for_gpus, for_cpus = suites(), suites("cpu-workloads.json")
    known = for_gpus | random_suite.suites() | for_cpus
    if causal and not shapes:
        raise InvalidArgument("--causal applies to --shape; a suite sets its own masks")
    for option, names, expected in (("--suite", suite_names, known), ("--dtype", dtypes, ELEMENT_BYTES)):
        for name in names:
            if name not in expected:
                raise InvalidArgument(f"{option} is {name!r}; expected one of {', '.join(expected)}")
    selected = {name: known[name] for name in suite_names}
    if shapes:
        selected["shapes"] = [from_shape(shape, causal) for shape in dict.fromkeys(shapes)]
    selected = selected or {name: cases for name, cases in for_gpus.items() if not cases[0].backward}

    typed = {}
    for name, cases in selected.items():
        if not dtypes and name not in for_cpus:
            typed[name] = cases
            continue
        for dtype in dtypes or ELEMENT_BYTES:
            suffix = f"-{dtype}" if name in for_cpus or dtype != Case.dtype else ""
            typed[name + suffix] = [
                replace(case, name=case.name + suffix, suite=name + suffix, dtype=dtype) for case in cases
            ]
    return typed


def containing(selected: dict[str, list[Case]], texts: Sequence[str]) -> dict[str, list[Case]]:
    """The cases whose names contain one of the texts, or all if there are none."""
    for text in texts:
        if not any(text in case.name for cases in selected.values() for case in cases):
            raise InvalidArgument(f"--case is {text!r}, which is in the name of no case of {', '.join(selected)}")
    kept = {
        name: [case for case in cases if not texts or any(text in case.name for text in texts)]
        for name, cases in selected.items()
    }
    return {name: cases for name, cases in kept.items() if cases}
