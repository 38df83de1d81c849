"""Masks, the options that change scores, and scores of extreme size."""

import pytest
import torch

from contract.calls import INF, MIXED, dense, every_option, packed, paged, random_batch, run, seeded, sinks, slopes
from contract.formula import check

WINDOWS = [(0, 0), (1, 0), (0, 1), (2, 3), (17, -1), (-1, 17), (0, -1), (-1, 0), (127, 0), (128, 128), (-5, -9)]
HUGE_WINDOWS = [(2**31 - 1, 2**31 - 1), (2**31 - 2, 2**31 - 2), (2**32, 2**32 + 1), (2**62, 3)]


@pytest.mark.parametrize("window", WINDOWS + HUGE_WINDOWS, ids=str)
def test_windows(target, window):
    batch = random_batch(target, dims=(32, 32), window_size=window)
    check(target, batch)
    check(target, batch, paged(batch))


@pytest.mark.parametrize("window", [(30, 30), (30, -1), (-1, 30)], ids=str)
def test_causal_closes_the_right_of_a_window(target, window):
    check(target, random_batch(target, causal=True, window_size=window))


@pytest.mark.parametrize("options", [{}, {"causal": True}, every_option()], ids=["full", "causal", "every-option"])
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-30, 0.7])
def test_scales(target, scale, options):
    check(target, random_batch(target, softmax_scale=scale, **options))


@pytest.mark.parametrize("scale", [0.125, 2.0])
@pytest.mark.parametrize("softcap", [0.01, 1.0, 30.0, 50.0, 1e4, 1e5])
def test_softcap(target, softcap, scale):
    check(target, random_batch(target, causal=True, softcap=softcap, softmax_scale=scale))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "values",
    [slopes(4), slopes(len(MIXED), 4), slopes(4).bfloat16(), slopes(4).half(), -slopes(4), slopes(4, len(MIXED)).T],
    ids=["per-head", "per-sequence", "bfloat16", "float16", "negative", "strided"],
)
def test_alibi(target, values, causal):
    check(target, random_batch(target, causal=causal, alibi_slopes=values))


def test_alibi_per_dense_sequence(target):
    batch = random_batch(target, [(40, 90)] * 3, alibi_slopes=slopes(3, 4))
    check(target, batch, dense(batch))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        *(sinks(4).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
        sinks(8)[::2],
        torch.tensor([30.0, 200.0, 1e9, 1e30]),
        torch.tensor([-INF, -1e30, -200.0, 0.0]),
    ],
    ids=["float32", "bfloat16", "float16", "strided", "huge", "very-negative"],
)
def test_sinks(target, values, causal):
    check(target, random_batch(target, causal=causal, learnable_sink=values))


def integer_batch(target, q_range, k_range, **options):
    """Every q.k is an exact integer, so the result is known however much it is scaled."""
    batch = random_batch(target, **options)
    batch.q = torch.randint(*q_range, batch.q.shape, generator=seeded(1)).to(target.dtype)
    batch.k = torch.randint(*k_range, batch.k.shape, generator=seeded(2)).to(target.dtype)
    return batch


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [1e4, 1e9, -1e9, 1e30])
@pytest.mark.edge
def test_huge_scores(target, scale, causal):
    check(target, integer_batch(target, (-3, 4), (-3, 4), softmax_scale=scale, causal=causal), exact_scores=True)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"learnable_sink": sinks(4)}], ids=["full", "causal", "sink"]
)
@pytest.mark.parametrize("scale", [1.0, 1e9, 1e30])
@pytest.mark.edge
def test_very_negative_scores(target, scale, options):
    check(target, integer_batch(target, (1, 4), (-4, -1), softmax_scale=scale, **options), exact_scores=True)


@pytest.mark.parametrize("options", [{}, {"softcap": 20.0}], ids=str)
@pytest.mark.edge
def test_huge_inputs(target, options):
    batch = integer_batch(target, (-3, 4), (-3, 4), causal=True, **options)
    factor = 2.0**14 if target.dtype == torch.float16 else 2.0**50
    batch.q *= factor
    batch.k *= factor
    check(target, batch, exact_scores=True)


@pytest.mark.edge
def test_scores_at_the_limit_of_float32(target):
    batch = integer_batch(target, (-1, 2), (-1, 2), dims=(1, 64), softmax_scale=3e38, causal=True)
    check(target, batch, exact_scores=True)


@pytest.mark.edge
def test_tiny_values_with_small_weights(target):
    """Most of the weight is on keys whose products with their values would be subnormal."""
    batch = random_batch(target, [(1, 2000)], dims=(1, 8), softmax_scale=1.0)
    batch.q.fill_(1)
    batch.k.fill_(-6)[0] = 0
    batch.v.fill_(2.0**-14 if target.dtype == torch.float16 else 2.0**-119)
    check(target, batch)


def test_values_near_the_limit_of_float16(target):
    batch = random_batch(target)
    batch.v = (batch.v.float().abs() * 1e4 + 2e4).clamp(max=6e4).to(target.dtype)
    check(target, batch)


@pytest.mark.edge
def test_a_mean_of_the_largest_float16_is_finite(target):
    """All weights but one round upwards in float16."""
    batch = random_batch(target, [(1, 128)], dims=(1, 8), softmax_scale=1.0)
    batch.q.fill_(1)
    batch.k.fill_(-0.375)[0] = 0
    batch.v.fill_(65504)
    check(target, batch)


def test_an_infinite_value_is_not_hidden(target):
    batch = random_batch(target, [(1, 128)])
    batch.v[5, :, 0] = torch.inf
    assert not run(target, packed(batch)).out[..., 0].isfinite().any()


@pytest.mark.edge
def test_a_softcap_far_below_the_scale(target):
    check(target, integer_batch(target, (-1, 2), (-1, 2), softmax_scale=1e30, softcap=1e-10), exact_scores=True)


@pytest.mark.parametrize("scale", [1.0, 4.0, 100.0])
def test_sharp_scores(target, scale):
    check(target, random_batch(target, softmax_scale=scale, causal=True))


@pytest.mark.parametrize("step", [1 / 256, 1 / 32, 1.0, -1 / 32])
def test_steadily_rising_or_falling_scores(target, step):
    """A running maximum that moves in every tile, by little or by much."""
    batch = random_batch(target, [(20, 2000)], softmax_scale=step, causal=True)
    position = torch.arange(2000)[:, None]
    batch.q[:] = 0
    batch.q[..., 0], batch.q[..., 1] = 64, 1
    batch.k[..., 0], batch.k[..., 1] = position // 64, position % 64
    check(target, batch, exact_scores=True)
