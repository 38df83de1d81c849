"""The bound passes honest rounding and nothing much more."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from harken.check import formula
from harken.check.accuracy import EPSILON, FP8_PRODUCTS, Expected, row_bounds, worst_lse_share, worst_out_share
from harken.check.formula import attend

ONE_ROW = Expected(np.array([[3.0, 4.0]]), np.array([2.0]), spread=np.array([1.0]), largest_score=np.array([7.0]))


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize(("dtype", "epsilon"), [("bfloat16", 1e-2), ("float16", 1.5e-3), ("float32", 5e-5)])
def test_the_share_is_the_error_norm_over_the_bound(dtype, epsilon):
    assert worst_out_share([[3.03, 4.04]], ONE_ROW, dtype) == pytest.approx(0.05 / (epsilon * 6), rel=1e-4)


def test_epsilon_grows_once_scores_pass_100():
    bounds = [row_bounds(replace(ONE_ROW, largest_score=np.array([s])), "bfloat16")[0] for s in (1.0, 100.0, 300.0)]
    assert bounds == pytest.approx([0.06, 0.06, 0.18])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_never_passes(value):
    assert worst_out_share([[3.0, value]], ONE_ROW, "bfloat16") == np.inf
    assert worst_lse_share([value], ONE_ROW.lse) == np.inf


def test_only_minus_infinity_matches_the_lse_of_a_row_without_keys():
    shares = [worst_lse_share([value], np.array([-np.inf])) for value in (-np.inf, -1e38, np.inf, np.nan)]
    assert shares == [0, np.inf, np.inf, np.inf]


def test_the_lse_bound():
    assert worst_lse_share([-100.03], np.array([-100.0])) == pytest.approx(2)


def test_a_result_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \[2\]; expected \[1, 2\]"):
        worst_out_share([3.0, 4.0], ONE_ROW, "float32")


def rounded(x, dtype):
    if dtype != FP8_PRODUCTS:
        return x.astype(getattr(ml_dtypes, dtype, dtype))
    fraction, exponent = np.frexp(x)  # e4m3's precision, without its narrow range.
    return np.ldexp(fraction.astype(ml_dtypes.float8_e4m3fn).astype(np.float64), exponent)


@pytest.mark.parametrize("dtype", EPSILON)
@pytest.mark.parametrize("scale", [0.0, 0.35, 3.0])
def test_over_a_long_sequence_rounding_passes_and_zeros_do_not(dtype, scale):
    expected = attend(*normal((1, 1, 8), (200_000, 1, 8), (200_000, 1, 8)), softmax_scale=scale)
    assert worst_out_share(rounded(expected.out, dtype), expected, dtype) < 0.5
    # Zeros are wholly wrong, which is at most 1 / epsilon times the bound.
    assert worst_out_share(np.zeros_like(expected.out), expected, dtype) > (3 if dtype == FP8_PRODUCTS else 10)


def test_the_floor_covers_tiny_float16_outputs():
    q, k, v = normal((4, 1, 8), (50, 1, 8), (50, 1, 8))
    expected = attend(q, k, v * 1e-6)
    assert 0.1 < worst_out_share(expected.out.astype(np.float16), expected, "float16") <= 1


def test_the_floor_covers_weights_that_underflow_in_float16():
    """One key with no value outweighs the rest, whose weights are subnormal once rounded."""
    scores, v = np.array([0.0] + [-16.0] * 999), np.array([0.0] + [100.0] * 999)
    expected = attend(np.ones((1, 1, 1)), scores[:, None, None], v[:, None, None], softmax_scale=1.0)
    out = [[[np.exp(scores).astype(np.float16).astype(np.float64) @ v / np.exp(scores).sum()]]]
    assert worst_out_share(out, expected, "float16") < 1
    assert worst_out_share(out, replace(expected, underflow=0.0), "float16") > 1
    assert worst_out_share([[[0.0]]], expected, "float16") > 1


def test_the_formula_on_a_case_worked_by_hand():
    """Weights 1 : 3 and a sink of 4. The first query is left of every key."""
    q, k, v = np.ones((3, 1, 1)), np.array([0, math.log(3)]).reshape(2, 1, 1), np.array([8.0, 16.0]).reshape(2, 1, 1)
    result = attend(q, k, v, causal=True, learnable_sink=[math.log(4)])
    assert result.out.ravel() == pytest.approx([0, 8 / 5, 7])
    assert np.exp(result.lse.ravel()) == pytest.approx([4, 5, 8])
    assert result.spread.ravel() == pytest.approx([0, 8 / 5, math.hypot(1, 6)])


def test_far_keys_under_alibi_do_not_widen_the_bound():
    expected = attend(*normal((1, 1, 8), (5000, 1, 8), (5000, 1, 8)), alibi_slopes=[1.0])
    assert expected.largest_score.max() < 20


def test_the_formula_gives_the_same_in_blocks(monkeypatch):
    tensors = normal((9, 4, 8), (12, 2, 8), (12, 2, 5))
    whole = attend(*tensors, window_size=(3, 1))
    monkeypatch.setattr(formula, "SCORES_AT_ONCE", 100)
    np.testing.assert_allclose(attend(*tensors, window_size=(3, 1)).out, whole.out, atol=1e-14)
