"""Runs a problem on providers, and measures their errors against the bound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

import harken
from harken.check.accuracy import (
    FP8_PRODUCTS,
    Expected,
    fp8_score_error,
    has_fp8_products,
    out_shares,
    row_bounds,
    worst_lse_share,
)
from harken.check.memory import memory_for
from harken.check.problem import PACKED, Array, Layout, Problem

REFERENCE = "reference"
TENSOR_CORES = ("hopper", "ampere")
BORROWED = ("aten", "linked")


@dataclass(frozen=True)
class Outcome:
    """One call's worst row. A call that raised has a `failure` and an infinite share."""

    problem: str
    provider: str
    dtype: str
    layout: str
    share: float = np.inf
    error: float = np.nan
    bound: float = np.nan
    where: str = ""
    lse_share: float | None = None
    failure: str = ""

    @property
    def missed(self) -> bool:
        return self.share > 1 or (self.lse_share or 0.0) > 1


def compare(problem: Problem, providers: Sequence[str], seed: int) -> Iterator[Outcome]:
    """The reference is held to the formula, and every other provider to the reference."""
    formula = problem.by_formula()
    for provider in providers:
        expected = formula if provider == REFERENCE else _by_reference(problem, formula)
        for layout in problem.layouts:
            outcome = Outcome(problem.name, provider, problem.dtype, layout.name)
            try:
                yield _measure(outcome, problem, *_run(problem, layout, provider, seed), expected)
            except harken.Error as error:
                if not (isinstance(error, harken.Unsupported) and _may_refuse(provider, problem)):
                    yield replace(outcome, failure=f"{type(error).__name__}: {error}")


def _may_refuse(provider: str, problem: Problem) -> bool:
    return provider in BORROWED or (provider in TENSOR_CORES and problem.dtype == "float32")


def _by_reference(problem: Problem, formula: Expected) -> Expected:
    """In float32, so that the reference's own rounding takes nothing from a 16-bit type's bound."""
    out, lse = _run(problem.widened(), PACKED, REFERENCE, seed=0)
    return replace(formula, out=out.astype(np.float64), lse=np.asarray(lse, np.float64))


def _run(problem: Problem, layout: Layout, provider: str, seed: int) -> tuple[Array, Array | None]:
    """out [total_q, Hq, Dv] and, where it can be had, lse [total_q, Hq]."""
    arguments, memory = problem.arguments(layout, seed), memory_for(provider)
    placed = {
        name: memory.place(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }
    if problem.latent:
        keys, values = ("k_cache", "v_cache") if layout.appended else ("k", "v")
        placed |= {"v": None, values: memory.first_columns(placed[keys], problem.v.shape[-1])}
    result = layout.function(**placed, return_softmax_lse=memory.has_lse, provider=provider)
    out = memory.fetch(placed["out"]).reshape(len(problem.q), *arguments["out"].shape[-2:])
    return out, memory.fetch(result[1]).swapaxes(-1, -2).reshape(out.shape[:2]) if memory.has_lse else None


def _measure(outcome: Outcome, problem: Problem, out: Array, lse: Array | None, expected: Expected) -> Outcome:
    dtype, score_error = outcome.dtype, 0.0
    if has_fp8_products(outcome.provider, problem.q.itemsize == 1):
        wide = problem.widened()
        dtype, score_error = FP8_PRODUCTS, fp8_score_error(wide.q, wide.k, wide.options.get("softmax_scale"))
    shares = out_shares(out, expected, dtype)
    row, head = np.unravel_index(shares.argmax(), shares.shape)
    return replace(
        outcome,
        share=float(shares[row, head]),
        error=float(np.linalg.norm(out[row, head].astype(np.float64) - expected.out[row, head])),
        bound=float(row_bounds(expected, dtype)[row, head]),
        where=f"row {row}, head {head}",
        lse_share=None if lse is None else worst_lse_share(lse, expected.lse, score_error),
    )
