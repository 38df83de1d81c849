"""The cases that a command line asks for: named suites, shapes and types."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from harken import InvalidArgument
from harken.bench import random_suite
from harken.bench.cases import ELEMENT_BYTES, Case, Mask, Sharing


def suites(file: str = "workloads.json") -> dict[str, list[Case]]:
    by_name: dict[str, list[Case]] = {}
    for entry in json.loads((files("harken.bench") / file).read_text()):
        entry |= {"window": tuple(entry["window"]), "mask": Mask(**entry["mask"]) if "mask" in entry else None}
        entry |= {"sharing": Sharing(*entry["sharing"]) if "sharing" in entry else None}
        by_name.setdefault(entry["suite"], []).append(Case(**entry))
    return by_name


def gpu_suites() -> dict[str, list[Case]]:
    return suites() | suites("models.json") | random_suite.suites()


def cpu_suites() -> dict[str, list[Case]]:
    listed = suites("cpu-workloads.json")
    fp8 = [replace(x, name=f"{x.name}-fp8", suite="cpu-decode-fp8", kv_dtype="fp8") for x in listed["cpu-decode"]]
    return listed | {"cpu-decode-fp8": fp8}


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
    for_cpus = cpu_suites()
    known = gpu_suites() | for_cpus
    if causal and not shapes:
        raise InvalidArgument("--causal applies to --shape; a suite sets its own masks")
    for option, names, expected in (("--suite", suite_names, known), ("--dtype", dtypes, ELEMENT_BYTES)):
        for name in names:
            if name not in expected:
                raise InvalidArgument(f"{option} is {name!r}; expected one of {', '.join(expected)}")
    selected = {name: known[name] for name in suite_names}
    if shapes:
        selected["shapes"] = [from_shape(shape, causal) for shape in dict.fromkeys(shapes)]
    selected = selected or {name: cases for name, cases in suites().items() if not cases[0].backward}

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
