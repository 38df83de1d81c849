"""merge_attn_states gives attention over both sets of keys."""

from dataclasses import replace

import pytest
import torch

import harken
from contract.calls import INF, NAN, dense, fetch, launch, packed, random_batch, same_bits, seeded, sinks, to_device
from contract.formula import assert_right
from contract.strides import STRIDES, restrided
from harken import _native
from harken._frameworks import framework_of


def states(dtype, shape=(2, 9, 3, 64)):
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    outs = {f"out_{side}": torch.randn(shape, generator=seeded(seed)).to(dtype) for seed, side in enumerate("ab")}
    return outs | {
        f"lse_{side}": 3 * torch.randn(lse_shape, generator=seeded(seed + 2)) for seed, side in enumerate("ab")
    }


def merged(target, call):
    out, lse = harken.merge_attn_states(**to_device(target, call))
    assert (out.shape, out.dtype) == (call["out_a"].shape, call["out_a"].dtype)
    assert (lse.shape, lse.dtype) == (call["lse_a"].shape, torch.float32)
    return fetch(out, lse)


def side(call, name):
    return fetch(call[f"out_{name}"], call[f"lse_{name}"])


def check_merge(target, call):
    """For finite states. The bound is one rounding to the type, and a few to float32 for each share."""
    result = merged(target, call)
    outs, lses = (torch.stack(pair).double() for pair in zip(side(call, "a"), side(call, "b"), strict=True))
    want = (lses.softmax(0)[..., None] * outs).sum(0)
    kind = torch.finfo(result.out.dtype)
    assert ((result.out - want).abs() <= kind.eps / 2 * (want.abs() + kind.tiny) + 2**-21 * outs.abs().sum(0)).all()
    torch.testing.assert_close(result.lse.double(), lses.logsumexp(0), rtol=2**-22, atol=2**-20)
    return result


@pytest.mark.smoke
@pytest.mark.parametrize("first_keys", [0, 1, 90, 150])
@pytest.mark.parametrize("layout", [dense, packed])
def test_two_parts_of_the_keys_make_the_whole(target, layout, first_keys):
    """The sink is one more logit, so only one side has it."""
    batch = random_batch(target, [(5, 150)] * 2, learnable_sink=sinks(4))
    parts = []
    for keys, options in ((slice(first_keys), {}), (slice(first_keys, None), batch.options)):
        k, v = (x.unflatten(0, (2, 150))[:, keys].flatten(0, 1) for x in (batch.k, batch.v))
        part = replace(batch, k=k, v=v, k_lens=torch.tensor([len(k) // 2] * 2), options=options)
        parts += launch(to_device(target, layout(part)))
    assert_right(target, batch, fetch(*harken.merge_attn_states(*parts, provider=target.provider)))


@pytest.mark.smoke
@pytest.mark.parametrize(
    "shape", [(2, 9, 3, 128), (17, 5, 59), (1, 1, 1), (3, 2, 512), (0, 4, 8), (2, 0, 4, 8)], ids=str
)
def test_shapes(target, shape):
    check_merge(target, states(target.dtype, shape))


def test_float32_on_any_device_and_more_rows_than_a_grid_holds(target):
    check_merge(target, states(torch.float32, (70_000, 4, 4)))


def test_strides_and_the_order_of_the_sides_change_no_bit(target):
    call = states(target.dtype)
    first = check_merge(target, call)
    for change in STRIDES:
        assert merged(target, restrided(call, change, ["out_b", "lse_a"])).same_bits(first), change.__name__
    swapped = {name[:-1] + {"a": "b", "b": "a"}[name[-1]]: tensor for name, tensor in call.items()}
    assert merged(target, swapped).same_bits(first)


@pytest.mark.parametrize("shift", [-1e30, -3e4, 200, 3e38])
def test_any_finite_lse(target, shift):
    call = states(target.dtype)
    check_merge(target, call | {"lse_a": call["lse_a"] + shift})
    check_merge(target, call | {name: call[name] + shift for name in ("lse_a", "lse_b")})


@pytest.mark.parametrize(("empty", "other"), ["ab", "ba"])
def test_an_empty_side_may_hold_anything(target, empty, other):
    call = states(target.dtype)
    call[f"lse_{empty}"][:] = -INF
    call[f"out_{empty}"][0], call[f"out_{empty}"][1] = NAN, INF
    assert merged(target, call).same_bits(side(call, other))
    call[f"lse_{other}"][:] = -INF
    result = merged(target, call)
    assert same_bits(result.out, torch.zeros_like(result.out))
    assert (result.lse == -INF).all()


@pytest.mark.parametrize("other", [0.0, -INF])
def test_a_nan_lse_is_not_hidden(target, other):
    """It marks a sequence with bad lengths or tables."""
    call = states(target.dtype)
    call["lse_a"][:], call["lse_b"][:] = NAN, other
    assert all(tensor.isnan().all() for tensor in merged(target, call))


def with_remainder(exact, dtype):
    """The element, and the eight bits of the float32 from the element's last one on."""
    shift = 6 if dtype == torch.float16 else 9
    return exact.to(dtype), ((exact.view(torch.int32) + 2 ** (shift - 1)) >> shift).to(torch.uint8)


@pytest.mark.parametrize("columns", [64, 27])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_merge_with_remainders_keeps_seven_more_bits(target, dtype, columns):
    exact = torch.rand(2, 5, 3, columns, generator=seeded()) + 1
    lse = torch.randn(2, 3, 5, generator=seeded(1))
    (out_a, remainder_a), (out_b, remainder_b) = (with_remainder(x, dtype) for x in exact)
    states = [x.to(target.device) for x in (out_a, lse[0], out_b, lse[1], remainder_a, remainder_b)]
    call = dict(zip(("out_a", "lse_a", "out_b", "lse_b", "out_a_remainder", "out_b_remainder"), states, strict=True))
    results = _native.run(framework_of, _native.MERGE, call | {"provider": target.provider})
    out, remainder = results["out"], results["out_remainder"]
    want_out, want_remainder = with_remainder((exact * lse.softmax(0).mT[..., None]).sum(0), dtype)
    assert (out.cpu().view(torch.int16) - want_out.view(torch.int16)).abs().max() <= 1
    assert (remainder.cpu() - want_remainder).view(torch.int8).abs().max() <= 1
