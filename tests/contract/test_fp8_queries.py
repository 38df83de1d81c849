"""What can go wrong where an FP8 q is multiplied in FP8. Providers that widen it keep their tighter bound here."""

import pytest
import torch

from contract.calls import dense, packed, paged, run, seeded
from contract.formula import check
from contract.fp8 import E4M3, fp8_batch, rounded


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_weight_meets_its_own_key_s_values(target, dim):
    """Each query picks one key, so its output is that key's value, exactly."""
    batch = fp8_batch(target, "e4m3 q", [(300, 300)], (1, 1), (dim, dim), softmax_scale=8.0)
    batch.options |= dict.fromkeys(["q_descale", "k_descale", "v_descale"], 1.0)
    picks = torch.randperm(300, generator=seeded())
    signs = batch.k.float().sign()
    batch.q, batch.k = signs[picks].to(E4M3), signs.to(E4M3)
    result = check(target, batch, exact_scores=True)
    torch.testing.assert_close(result.out.float(), batch.v.float()[picks], rtol=1e-3, atol=0)


def test_exact_scores_give_an_lse_as_exact_as_any(target):
    batch = fp8_batch(target, "e4m3 q", [(1, 700), (200, 300)], causal=True)
    batch.q, batch.k = (x.float().sign().to(E4M3) for x in (batch.q, batch.k))
    batch.options["k_descale"] = 3.0
    check(target, batch, exact_scores=True)


@pytest.mark.parametrize("dim", [128, 256])
def test_rows_that_see_different_tiles(target, dim):
    batch = fp8_batch(target, "e4m3 q", [(500, 600)] * 2, (1, 1), (dim, dim), window_size=(130, 10))
    result = check(target, batch, dense(batch))
    assert run(target, paged(batch, 5)).same_bits(result)


@pytest.mark.parametrize("factor", [-1.0, 0.0, 2.0**-50, 2.0**50, 300.0, 2.0**30])
def test_descales_of_any_sign_and_size(target, factor):
    batch = fp8_batch(target, "e4m3 q", [(1, 300), (40, 200)], causal=True)
    batch.options["k_descale"] *= factor
    if factor in (2.0**-50, 2.0**50):
        batch.options["softmax_scale"] = 0.125 / factor
    check(target, batch)


def test_a_long_tail_behind_a_leading_key_is_not_lost(target):
    """Its weights are 2^-13 of the first key's, and together outweigh it. A sum of 14 bits would drop them."""
    batch = fp8_batch(target, "e4m3 q", [(20, 32768)], (1, 1), (16, 16), softmax_scale=1.0)
    batch.options |= dict.fromkeys(["q_descale", "k_descale", "v_descale"], 1.0)
    k, v = torch.zeros(batch.k.shape), batch.v.float() + 1
    k[0, 0, 0], v[0] = 9, 4
    batch.q, batch.k, batch.v = torch.ones(batch.q.shape).to(E4M3), k.to(E4M3), rounded(v, E4M3)
    check(target, batch, packed(batch), exact_scores=True)
