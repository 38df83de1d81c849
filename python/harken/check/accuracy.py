"""The contract's accuracy bound. Errors are shares of it: at most 1 passes, and a NaN is an infinite share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

FP8_PRODUCTS = "FP8 products"  # It stands for the type in the bound of a call that has them.
EPSILON = {"bfloat16": 1e-2, "float16": 1.5e-3, "float32": 5e-5, FP8_PRODUCTS: 6e-2}
# The step between a type's tiniest values. Kernels may flush the subnormals of the two wide-ranged types.
SMALLEST_STEP = {"bfloat16": 2.0**-126, "float16": 2.0**-24, "float32": 2.0**-126, FP8_PRODUCTS: 2.0**-24}
LARGE_SCORE = 100.0


@dataclass(frozen=True)
class Expected:
    """A float64 result with the terms of its bound. `out` is [..., Dv]; the others are [...], one per row and head."""

    out: Floats
    lse: Floats
    spread: Floats  # sqrt(sum p^2 |v|^2)
    largest_score: Floats  # The largest |score| among the visible keys.
    underflow: Floats | float = 0.0  # See `float16_underflow`.


def float16_underflow(weights: Floats, value_norms: Floats) -> Floats:
    """How far float16's subnormal weights can move a row. The arguments broadcast to [..., keys].

    Kernels round the weights, scaled so that the largest is 1, to the input type. One under 2^-14 is then off by at
    most half a subnormal step, 2^-25, and never by more than itself.
    """
    largest = weights.max(axis=-1, keepdims=True, initial=0.0)
    lost = np.where(weights < 2.0**-14 * largest, np.minimum(weights, 2.0**-25 * largest), 0.0)
    return np.asarray((lost * value_norms).sum(axis=-1))


def has_fp8_products(provider: str, has_fp8_q: bool, invariance: str = "batch") -> bool:
    return provider == "hopper" and has_fp8_q and invariance != "token"


def fp8_score_error(q: ArrayLike, k: ArrayLike, scale: float | None) -> float:
    """The most that FP8 products can move any score of these rows. Each of its D terms is cut to 14 bits of the sum."""
    q_norm, k_norm = (np.linalg.norm(np.asarray(x, np.float64), axis=-1).max(initial=0.0) for x in (q, k))
    head_dim = np.shape(q)[-1]
    return float(head_dim * 2.0**-13 * abs(head_dim**-0.5 if scale is None else scale) * q_norm * k_norm)


def row_bounds(expected: Expected, dtype: str) -> Floats:
    """The largest error norm allowed for each row and head, for inputs of the named type."""
    epsilon = EPSILON[dtype] * np.maximum(1.0, expected.largest_score / LARGE_SCORE)
    floor = SMALLEST_STEP[dtype] * np.sqrt(expected.out.shape[-1]) + (expected.underflow if dtype == "float16" else 0.0)
    return np.asarray(epsilon * (np.linalg.norm(expected.out, axis=-1) + expected.spread) + floor)


def out_shares(out: ArrayLike, expected: Expected, dtype: str) -> Floats:
    """Each row and head's error as a share of its bound."""
    error = np.linalg.norm(_as_float64(out, expected.out.shape) - expected.out, axis=-1)
    return _nan_is_infinite(error / row_bounds(expected, dtype))


def lse_shares(lse: ArrayLike, expected_lse: Floats, score_error: float = 0.0) -> Floats:
    """Each log-sum-exp's error as a share of its bound. Only -inf matches -inf."""
    actual = _as_float64(lse, expected_lse.shape)
    with np.errstate(invalid="ignore"):
        shares = np.abs(actual - expected_lse) / (5e-3 + 1e-4 * np.abs(expected_lse) + score_error)
    return _nan_is_infinite(np.where(actual == expected_lse, 0.0, shares))


def worst_out_share(out: ArrayLike, expected: Expected, dtype: str) -> float:
    return float(out_shares(out, expected, dtype).max(initial=0.0))


def worst_lse_share(lse: ArrayLike, expected_lse: Floats, score_error: float = 0.0) -> float:
    return float(lse_shares(lse, expected_lse, score_error).max(initial=0.0))


def _as_float64(actual: ArrayLike, shape: tuple[int, ...]) -> Floats:
    array = np.asarray(actual, dtype=np.float64)
    if array.shape != shape:  # Broadcasting could hide a missing row.
        raise ValueError(f"the result has shape {list(array.shape)}; expected {list(shape)}")
    return array


def _nan_is_infinite(shares: Floats) -> Floats:
    return np.where(np.isnan(shares), np.inf, shares)
