"""Attention over FP8 keys and values meets the bound of out's type on the values that they stand for."""

from dataclasses import replace

import pytest
import torch

import harken
from contract.caches import contiguous_cache, paged_cache
from contract.calls import dense, every_option, launch, packed, paged, run, seeded, sinks, to_device
from contract.formula import check
from contract.fp8 import E4M3, E5M2, KINDS, fp8_batch, rounded

every_kind = pytest.mark.parametrize("kind", KINDS)
DECODES = [(1, 1), (1, 700), (1, 0), (1, 129)]


@every_kind
def test_packed_and_paged_keys_give_the_same_bits(target, kind):
    batch = fp8_batch(target, kind, varied=True, causal=True)
    result = check(target, batch, packed(batch, gap=3, padding=2))
    assert run(target, paged(batch, 16, v_table=True, padding=2)).same_bits(result)
    assert run(target, paged(batch, 3, padding=2)).same_bits(result)


@every_kind
def test_dense_and_cache_calls(target, kind):
    batch = fp8_batch(target, kind, [(40, 130)] * 2, **every_option())
    check(target, batch, dense(batch))
    batch = fp8_batch(target, kind, DECODES, (8, 2), (128, 128), varied=True)
    check(target, batch, contiguous_cache(batch, rows=[2, 0, 4, 1], left_pads=[0, 5, 1, 70]))
    check(target, batch, paged_cache(batch))


@pytest.mark.parametrize("dims", [(1, 7), (24, 40), (96, 96), (192, 128), (48, 256), (256, 256)], ids=str)
def test_head_sizes(target, dims):
    for kind in ("e5m2", "e4m3 q"):
        check(target, fp8_batch(target, kind, [(1, 150), (40, 70)], (3, 1), dims, causal=True))


def test_strides(target):
    batch = fp8_batch(target, "e4m3 q", [(2, 50), (40, 70)])
    call, want = packed(batch), check(target, batch)
    every_other = {name: call[name].view(torch.uint8).repeat_interleave(2, -1).view(E4M3)[..., 1::2] for name in "qkv"}
    assert run(target, call | every_other).same_bits(want)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_stored_value_is_read_exactly(target, dtype):
    """Each sequence has one key, so its output is that key's value, and its lse that key's first column."""
    stored = torch.arange(256, dtype=torch.uint8).view(dtype)
    for queries in (1, 40):
        batch = fp8_batch(target, "e4m3", [(queries, 1)] * 256, (1, 1), (16, 16), softmax_scale=1.0)
        batch.q = torch.eye(16)[:1].expand(256 * queries, 1, 16).to(target.dtype)
        batch.options |= {"k_descale": 1.0, "v_descale": 1.0}
        ones, all_values = torch.ones(256, 1, 16).to(dtype), stored[:, None, None].expand(256, 1, 16)
        want, is_finite = (
            stored.float().repeat_interleave(queries),
            stored.float().isfinite().repeat_interleave(queries),
        )
        out = run(target, packed(replace(batch, k=ones, v=all_values))).out[:, 0].float()
        assert torch.equal(out[is_finite], want[is_finite, None].expand(-1, 16))
        assert not out[~is_finite].isfinite().any()
        lse = run(target, packed(replace(batch, k=all_values, v=ones))).lse[:, 0]
        torch.testing.assert_close(lse[is_finite], want[is_finite], rtol=1e-5, atol=1e-7)
        assert not lse[~is_finite].isfinite().any()


@pytest.mark.parametrize("shape", [(), (1,), (2,), (1, 2), (3, 1), (3, 2)], ids=str)
def test_descales_broadcast(target, shape):
    batch = fp8_batch(target, "e4m3 q", [(1, 30), (40, 40), (2, 9)])
    factors = torch.linspace(1.5, 0.5, torch.Size(shape).numel()).view(shape)
    batch.options = {name: descale * factors for name, descale in batch.options.items()}
    result = check(target, batch)
    whole = {name: descale.expand(3, 2).contiguous() for name, descale in batch.options.items()}
    assert run(target, packed(batch) | whole).same_bits(result)


def test_a_number_is_as_a_tensor_and_the_default_is_one(target):
    batch = fp8_batch(target, "e4m3 q", [(1, 30), (40, 40)])
    as_tensors = {name: torch.tensor([descale]) for name, descale in batch.options.items()}
    assert run(target, packed(batch) | as_tensors).same_bits(run(target, packed(batch)))
    check(target, replace(batch, options={"softmax_scale": 0.002}))


@pytest.mark.parametrize(("kind", "dim"), [("e4m3", 128), ("e5m2", 64), ("e4m3 q", 256)])
def test_a_sequence_has_the_same_bits_in_any_batch(target, kind, dim):
    batch = fp8_batch(target, kind, [(1, 1500), (50, 300), (3, 700)], dims=(dim, dim), causal=True)
    together = check(target, batch, paged(batch))
    for index in range(3):
        assert run(target, paged(batch.select([index]))).same_bits(together.rows(batch.q_rows(index)))


@pytest.mark.parametrize(
    ("kind", "heads", "dims"),
    [
        ("e4m3", (4, 2), (128, 128)),
        ("e5m2", (5, 1), (48, 64)),
        ("e4m3", (8, 1), (256, 144)),
        ("e5m2", (3, 3), (80, 256)),
    ],
    ids=str,
)
def test_decodes_have_the_same_bits_beside_a_prefill(target, kind, heads, dims):
    """Alone, with a few more rows and beside a prefill, they take three kernels."""
    group = heads[0] // heads[1]
    lengths = [(1, 1400), (16 // group, 700), (1, 3), (1, 0), (16 // group + 1, 300), (70, 90)]
    batch = fp8_batch(target, kind, lengths, heads, dims, causal=True, learnable_sink=sinks(heads[0]))
    together = check(target, batch, paged(batch))
    for count in (1, 4, 5):
        some = batch.select(list(range(count)))
        assert run(target, paged(some)).same_bits(together.rows(slice(len(some.q))))
    assert run(target, paged(batch) | {"max_seqlen_q": 1}).same_bits(together)


@every_kind
def test_a_decode_step_has_the_bits_of_its_prefill(target, kind):
    batch = fp8_batch(target, kind, [(40, 2100)], (2, 1), causal=True, invariance="token")
    prefill = check(target, batch)
    for query in (0, 39):
        keys = 2061 + query
        lengths = {"q_lens": torch.tensor([1]), "k_lens": torch.tensor([keys])}
        step = replace(batch, q=batch.q[query : query + 1], k=batch.k[:keys], v=batch.v[:keys], **lengths)
        assert run(target, paged_cache(step)).same_bits(prefill.rows(slice(query, query + 1)))


@pytest.mark.parametrize("kind", ["e4m3", "e4m3 q"])
def test_a_top_score_that_rises_a_little_between_tiles(target, kind):
    """Under a deferred rescale such weights are above 1, and overflow e4m3 if they are scaled to fill its range."""
    rises = [(keys, rise) for keys in range(127, 131) for rise in (1.0, 1.75, 2.5)]
    batch = fp8_batch(target, kind, [(33, keys) for keys, _ in rises], (2, 1), softmax_scale=1.0)
    batch.options |= {name: 1.0 for name in ("q_descale", "k_descale") if name in batch.options}
    k = torch.zeros(batch.k.shape)
    k[batch.k_lens.cumsum(0) - 1, 0, 0] = torch.tensor([rise for _, rise in rises])
    batch.q, batch.k = torch.ones(batch.q.shape).to(batch.q.dtype), k.to(E4M3)
    check(target, batch)


@pytest.mark.parametrize("kind", ["e4m3", "e4m3 q"])
def test_a_long_row_whose_values_have_a_mean(target, kind):
    batch = fp8_batch(target, kind, [(1, 131072)], (1, 1), (16, 16))
    batch.v = rounded(batch.v.float() + 0.5, E4M3)
    check(target, batch, paged(batch, 256))


def test_queries_far_from_1_lose_nothing(target):
    """A kernel that multiplies in float16 must bring a bfloat16 q into that type's range."""
    for size in (2.0**-12, 2.0**12) if target.dtype == torch.float16 else (2.0**-60, 2.0**60):
        batch = fp8_batch(target, "e4m3", [(1, 200), (40, 70)])
        batch.q = (batch.q.float() * size).to(target.dtype)
        batch.options["k_descale"] /= size
        check(target, batch)


def test_rows_of_q_keep_their_own_sizes(target):
    """Such a kernel scales each row by itself."""
    batch = fp8_batch(target, "e4m3", [(1, 200), (40, 70)], dims=(128, 128))
    batch.q *= 2.0 ** torch.randint(-6, 4, (41, 4, 1), generator=seeded())
    batch.q[3] = 0
    check(target, batch)


def test_a_result_beyond_the_type_of_out_is_not_finite(target):
    batch = fp8_batch(target, "e4m3", [(1, 1), (40, 3)])
    batch.v = torch.full(batch.v.shape, -448.0).to(E4M3)
    fits = torch.finfo(target.dtype).max / 512
    check(target, replace(batch, options=batch.options | {"v_descale": min(fits, 1e20)}))
    assert not run(target, packed(batch) | {"v_descale": 2 * fits}).out.isfinite().any()


def test_unused_queries(target):
    batch = fp8_batch(target, "e4m3 q", [(40, 70)] * 2, causal=True)
    result = run(target, dense(batch) | {"seqused_q": torch.tensor([40, 0])})
    assert result.rows(slice(40)).same_bits(run(target, dense(batch)).rows(slice(40)))
    assert not result.out[40:].any()


def test_out_is_bfloat16_for_an_fp8_q_unless_it_is_given(target):
    call = to_device(target, packed(fp8_batch(target, "e4m3 q", [(5, 70)])))
    given, allocated = launch(call)[0], launch(call | {"out": None})[0]
    assert (given.dtype, allocated.dtype) == (target.dtype, torch.bfloat16)
    torch.testing.assert_close(allocated, given.bfloat16())


@pytest.mark.parametrize("kind", ["e4m3", "e4m3 q"])
def test_dropout_drops_what_it_would_on_the_wide_values(trainer, kind):
    batch = fp8_batch(trainer, kind, [(20, 150)])
    if kind == "e4m3 q":  # Equal weights, which FP8 products do not round.
        batch.q = torch.zeros_like(batch.q)
    call, results = dense(batch) | {"dropout_p": 0.5, "return_attn_probs": not trainer.on_gpu}, []
    # With powers of two, the wide values are exact in 16 bits.
    descales = {"q_descale": 2.0**-1, "k_descale": 2.0**-5, "v_descale": 2.0**3}
    call |= {name: descales[name] for name in batch.options}
    dtype = torch.float16 if trainer.on_gpu else trainer.dtype  # The one that the FP8 call rounds its weights to.
    wide = {x: (call[x].float() * call.get(f"{x}_descale", 1)).to(dtype) for x in "qkv"} | {"out": None}
    for arguments in (call, call | wide | dict.fromkeys(batch.options)):
        torch.manual_seed(0)
        results.append(harken.flash_attn_func(**to_device(trainer, arguments)))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3, check_dtype=False)
