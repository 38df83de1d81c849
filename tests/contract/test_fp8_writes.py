"""Both ways of writing an FP8 cache: rotate, divide by the descale in float32, round to nearest even, and saturate."""

import pytest
import torch

import harken
from contract.caches import CACHES, appending, contiguous_cache, last_slots, paged_cache, run_cached, same_caches
from contract.calls import INF, NAN, run, same_bits, seeded, to_device
from contract.fp8 import E4M3, E5M2, KINDS, fp8_batch, rounded, same_values

both_types = pytest.mark.parametrize("dtype", [E4M3, E5M2])


def scattered(target, key, value, dtype, **descales):
    """The caches, after the rows have gone to their slots in reverse order."""
    call = {"key": key, "value": value, "slot_mapping": torch.arange(len(key)).flip(0), **descales}
    for name in ("key", "value"):
        call[f"{name}_cache"] = torch.zeros(len(key), 1, *call[name].shape[1:]).to(dtype)
    call = to_device(target, call)
    harken.reshape_and_cache_flash(**call)
    return [call[name].cpu().view(torch.uint8)[:, 0].flip(0).view(dtype) for name in ("key_cache", "value_cache")]


@both_types
@pytest.mark.parametrize("columns", [16, 3])
def test_rounding(target, dtype, columns):
    """Every value of the type, every tie and its two neighbours, and outliers."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    ties = ((values[1:] + values[:-1]) / 2).to(target.dtype)
    integers = ties.view(torch.int32 if target.dtype == torch.float32 else torch.int16)
    near = [(integers + step).view(target.dtype).float() for step in (-1, 0, 1)]
    x = torch.cat([values, *near, torch.tensor([449, 465, 480, 500, 61440, 1e30, INF, NAN, 1e-7, 1e-30])])
    x = torch.cat([x, -x]).to(target.dtype)[:, None, None].repeat(1, 1, columns)
    assert all(same_values(cache, rounded(x, dtype)) for cache in scattered(target, x, x, dtype))


@both_types
def test_rows_are_divided_by_their_heads_descale(target, dtype):
    key, value = (torch.randn(40, 3, columns, generator=seeded()).mul(30).to(target.dtype) for columns in (64, 304))
    descale = torch.tensor([0.5, 0.03, 7.0])
    k_cache, v_cache = scattered(target, key, value, dtype, k_descale=descale, v_descale=0.03)
    assert same_bits(k_cache, rounded(key.float() / descale[:, None], dtype))
    assert same_bits(v_cache, rounded(value.float() / torch.tensor([0.03]), dtype))


@both_types
@pytest.mark.parametrize("columns", [16, 1])
def test_fp8_rows_are_stored_bit_for_bit(target, dtype, columns):
    rows = torch.arange(256, dtype=torch.uint8).view(dtype).view(-1, 1, columns)
    assert all(same_bits(cache, rows) for cache in scattered(target, rows, rows, dtype, k_descale=3.0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [contiguous_cache, paged_cache])
def test_appending_equals_reading_what_is_then_stored(target, kind, layout):
    batch = fp8_batch(target, kind, [(2, 9), (2, 0), (2, 150)], varied=True, causal=True)
    whole = layout(batch)
    want, call = run(target, whole), appending(whole, 2)
    # Each is within a rounding of the stored value, which a division by another descale would miss.
    wide = {x: (call[x].float() * call[f"{x}_descale"][:, None, :, None]).to(target.dtype) for x in "kv"}
    for new in ({}, wide):
        result, caches = run_cached(target, call | new)
        assert same_caches(caches, whole)
        assert result.same_bits(want)


def rotated(x, cos, sin, interleaved):
    pairs = cos.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, result = x.float(), x.float().clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (16, True), (5, False)])
@pytest.mark.parametrize("keys_are_fp8", [False, True])
def test_rope_comes_before_the_one_rounding(target, kind, pairs, interleaved, keys_are_fp8):
    batch = fp8_batch(target, kind, [(2, 9), (2, 40)], causal=True)
    call, dtype = appending(contiguous_cache(batch), 2), KINDS[kind][0]
    if not keys_are_fp8:
        call |= dict(
            zip("kv", torch.randn(2, *call["k"].shape, generator=seeded(1)).bfloat16().to(target.dtype), strict=True)
        )
    # With few bits each, float32 rotates exactly, whether or not it fuses.
    tables = torch.randint(-8, 9, (2, 40, pairs), generator=seeded(2)) / 8
    call["q"] = call["q"].bfloat16().to(call["q"].dtype)
    result, caches = run_cached(
        target, call | {"rotary_cos": tables[0], "rotary_sin": tables[1], "rotary_interleaved": interleaved}
    )

    turn = (*tables[:, call["cache_seqlens"][:, None] + torch.arange(2), None], interleaved)
    q, k = rotated(call["q"], *turn), rotated(call["k"], *turn)
    reading = call | caches | {"k": None, "v": None, "cache_seqlens": call["cache_seqlens"] + 2}
    want = rounded(k if keys_are_fp8 else k / torch.tensor([call["k_descale"]]), dtype)
    assert torch.equal(caches[CACHES[0]][last_slots(reading, CACHES[0], 2)[0]].float(), want.float())
    reading["q"] = rounded(q, E4M3) if call["q"].dtype == E4M3 else q.to(target.dtype)
    assert result.same_bits(run(target, reading))
