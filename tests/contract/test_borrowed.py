"""What the other tests cannot show of aten and linked. Collected only where one is available."""

import functools
from dataclasses import replace

import pytest
import torch

import harken
from contract.caches import paged_cache
from contract.calls import INF, NAN, dense, fetch, launch, packed, paged, random_batch, run, slopes, to_device
from contract.dropout import assert_dropped_out, assert_signed_weights, with_s_dmask
from contract.formula import assert_right, check
from contract.gradients import gradients, incoming
from contract.strides import head_major, restrided

MASKS = [{}, {"causal": True}, {"window_size": (40, 0)}, {"window_size": (-1, 60)}, {"window_size": (7, -1)}]

with_gaps = functools.partial(packed, gap=2)
in_pages = functools.partial(paged, page_size=256, width=3, pages=12)
# A layout, the place and value of one bad entry, and the sequence that it spoils.
FAULTS = {
    "queries-past-the-end": (packed, "cu_seqlens_q", -1, 2**32 + 325, 2),
    "queries-before-the-start": (packed, "cu_seqlens_q", 0, -1, 0),
    "paged-queries-past-the-end": (in_pages, "cu_seqlens_q", -1, 400, 2),
    "keys-past-the-end": (packed, "cu_seqlens_k", -1, 421, 2),
    "keys-before-the-start": (packed, "cu_seqlens_k", 0, -1, 0),
    "keys-decreasing": (packed, "cu_seqlens_k", -1, 349, 2),
    "used-negative": (with_gaps, "seqused_k", 1, -1, 1),
    "used-past-the-sequence": (with_gaps, "seqused_k", 1, 323, 1),
    "paged-used-negative": (in_pages, "seqused_k", 2, -300, 2),
    "used-past-the-table": (in_pages, "seqused_k", 1, 769, 1),
    "page-negative": (in_pages, "block_table", (1, 1), -1, 1),
    "page-past-32-bits": (in_pages, "block_table", (0, 0), 2**32, 0),
}


@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.parametrize("lengths", [(1, 300), (129, 129), (200, 37), (37, 200)], ids=str)
def test_dense_and_packed_calls_are_accepted(borrowed, lengths, mask):
    batch = random_batch(borrowed, [lengths] * 3, **mask)
    for call in (dense(batch), restrided(dense(batch), head_major, ["q", "k", "v", "out"]), packed(batch, gap=3)):
        check(borrowed, batch, call)


@pytest.mark.parametrize(
    "options", [{}, {"alibi_slopes": slopes(4)}, {"softcap": 5.0}], ids=["plain", "alibi", "softcap"]
)
@pytest.mark.parametrize("page_size", [256, 512])
def test_linked_takes_pages_and_aten_says_that_it_does_not(borrowed, page_size, options):
    batch = random_batch(borrowed, [(5, 1100), (70, 70), (1, 256), (0, 9)], causal=True, **options)
    if borrowed.provider == "linked":
        check(borrowed, batch, paged(batch, page_size))
    else:
        with pytest.raises(harken.Unsupported, match="block_table"):
            check(borrowed, batch, paged(batch, page_size))


@pytest.mark.parametrize("options", [*MASKS, {"causal": True, "alibi_slopes": slopes(4)}], ids=lambda x: "+".join(x))
@pytest.mark.parametrize("layout", [dense, packed, functools.partial(packed, gap=3)], ids=["dense", "packed", "gaps"])
def test_linked_gives_the_s_dmask_that_its_output_used(linked, layout, options):
    lengths = [(130, 256)] * 2 if layout is dense else [(130, 300), (200, 37), (0, 9), (4, 0), (1, 129)]
    batch = random_batch(linked, lengths, dropout_p=0.3, **options)
    out, lse, s_dmask = with_s_dmask(linked, layout(batch))
    assert s_dmask.shape == (len(lengths), 4, 256, 256 if layout is dense else 384)
    assert_signed_weights(linked, batch, s_dmask)
    assert_dropped_out(linked, batch, out.flatten(0, -3), ~s_dmask.signbit())
    assert s_dmask[s_dmask != 0].signbit().double().mean() == pytest.approx(0.3, abs=0.02)
    torch.testing.assert_close(lse, with_s_dmask(linked, layout(batch) | {"dropout_p": 1e-6})[1])


def test_linked_s_dmask_with_no_keys_or_next_to_no_dropout(linked):
    call = packed(random_batch(linked, [(4, 0)], dropout_p=0.5), padding=3) | {"max_seqlen_k": 0}
    assert with_s_dmask(linked, call)[2].numel() == 0
    batch = random_batch(linked, [(128, 256)], dropout_p=1e-9)
    out, _, s_dmask = with_s_dmask(linked, packed(batch))
    assert_dropped_out(linked, batch, out, ~s_dmask.signbit())
    assert s_dmask.signbit().double().mean() == pytest.approx(1 / 256, rel=0.3)


def test_linked_follows_the_seed(linked):
    call = packed(random_batch(linked, [(20, 40)], dropout_p=0.5))
    shown = with_s_dmask(linked, call, seed=3)[0]
    torch.manual_seed(3)
    first, second = run(linked, call), run(linked, call)
    assert torch.equal(first.out, shown)
    assert not second.same_bits(first)


def test_what_is_refused_with_dropout(borrowed):
    batch = random_batch(borrowed, [(5, 300)], dropout_p=0.5)
    calls = [paged(batch, 256), packed(batch) | {"softcap": 5.0}]
    for call in calls if borrowed.provider == "linked" else [packed(batch)]:
        with pytest.raises(harken.Unsupported, match="dropout_p"):
            run(borrowed, call)
    with pytest.raises(harken.Unsupported, match="no backward pass"):
        gradients(borrowed, packed(batch) | {"dropout_p": 0.0}, *incoming(batch))


def layouts(borrowed):
    return [packed, in_pages] if borrowed.provider == "linked" else [packed]


@pytest.mark.parametrize("options", [*MASKS, {"causal": True, "alibi_slopes": slopes(8, 4)}], ids=lambda x: "+".join(x))
def test_hints_make_no_difference(borrowed, options):
    """The long sequences are also those that are cut into pieces."""
    lengths = [(1, 9), (0, 0), (400, 450), (3, 3), (300, 20), (1, 1), (2, 0), (1, 300)]
    batch = random_batch(borrowed, lengths, **options)
    if borrowed.provider == "aten":
        batch.options.pop("alibi_slopes", None)
    for layout in layouts(borrowed):
        right = check(borrowed, batch, layout(batch))
        for hint in (1, torch.tensor(1), 2**40):
            assert run(borrowed, layout(batch) | {"max_seqlen_q": hint, "max_seqlen_k": hint}).same_bits(right)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_linked_takes_paged_queries_that_see_no_key(linked, mask):
    batch = random_batch(linked, [(3, 300), (200, 5), (70, 0), (65, 1), (64, 1), (130, 7)], **mask)
    check(linked, batch, in_pages(batch))


def test_padding_is_zero(borrowed):
    batch = random_batch(borrowed, [(5, 9), (300, 300), (1, 9), (1, 9), (2, 40)], causal=True)
    for layout in layouts(borrowed):
        call = layout(batch, padding=200)
        right = check(borrowed, batch, call)
        assert not right.out[309:].any()
        assert (right.lse[309:] == -INF).all()
        call["cu_seqlens_q"][0] = 2
        result = run(borrowed, call)
        assert not result.out[:2].any()
        assert (result.lse[:2] == -INF).all()
        torch.testing.assert_close(result.lse[2:], right.lse[2:])


@pytest.mark.parametrize("window", [(0, 0), (40, 0), (7, -1)], ids=str)
def test_keys_left_of_every_window_may_be_nan(borrowed, window):
    batch = replace(random_batch(borrowed, [(20, 300)] * 3, window_size=window), has_edges=True)
    for call in (dense(batch), packed(batch), packed(batch, gap=3)):
        check(borrowed, batch, call)


def test_a_row_of_nan_has_an_lse_of_nan(borrowed):
    """With -inf, a merge would leave it out."""
    batch = random_batch(borrowed, [(5, 9)] * 2)
    batch.q[3] = NAN
    for call in (dense(batch), packed(batch)):
        assert run(borrowed, call).lse.isnan().all(1).tolist() == [row == 3 for row in range(10)]


def run_bad(target, _good, bad):
    """The fake kernels' tests replace this, as a CPU call must be good until the core has checked it."""
    return fetch(*harken.flash_attn_varlen_func(**to_device(target, bad), return_softmax_lse=True)[:2])


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_values_give_nan_in_their_sequence_alone(borrowed, fault):
    layout, argument, place, value, spoilt = FAULTS[fault]
    if layout is in_pages and borrowed.provider == "aten":
        pytest.skip("it has no block_table")
    batch = random_batch(borrowed, [(20, 30), (300, 320), (5, 70)], causal=True)
    good = layout(batch)
    good[argument] = good[argument].long()
    bad = good | {argument: good[argument].clone()}
    bad[argument][place] = value
    result, right = run_bad(borrowed, good, bad), check(borrowed, batch, good)
    for got, want in zip(result, right, strict=True):
        want[batch.q_rows(spoilt)] = NAN
        torch.testing.assert_close(got, want, equal_nan=True)


def test_decreasing_queries_give_nan(borrowed):
    batch = random_batch(borrowed, [(20, 30)] * 3)
    for layout in layouts(borrowed):
        good = layout(batch)
        result = run_bad(borrowed, good, good | {"cu_seqlens_q": torch.tensor([0, 50, 10, 60], dtype=torch.int32)})
        assert result.out.isnan().all()
        assert result.lse.isnan().all()


@pytest.mark.parametrize("argument", ["cu_seqlens_q", "cu_seqlens_k"])
def test_linked_spoils_a_sequence_that_s_dmask_has_no_room_for(linked, argument):
    good = packed(random_batch(linked, [(100, 100)] * 3, dropout_p=0.5)) | {"return_attn_probs": True}
    bad = good | {argument: torch.tensor([0, 100, 101, 300], dtype=torch.int32)}
    out = run_bad(linked, good, bad).out
    first_spoilt = bad["cu_seqlens_q"][2]
    assert out[:first_spoilt].isfinite().all()
    assert out[first_spoilt:].isnan().all()


def test_cache_calls_are_refused(borrowed):
    with pytest.raises(harken.Unsupported, match="no operations on caches"):
        launch(to_device(borrowed, paged_cache(random_batch(borrowed, [(1, 9)]))))


def test_a_call_runs_on_the_current_stream_and_never_waits(borrowed):
    batch = random_batch(borrowed, causal=True)
    call = to_device(borrowed, packed(batch))
    q, stream = call["q"].clone(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), torch.autocast("cuda", torch.float16):
        launch(call)  # Loading a kernel may wait.
        call["q"].fill_(NAN)
        torch.cuda._sleep(400_000_000)
        slept = stream.record_event()
        call["q"].copy_(q)
        result = launch(call)
        assert not slept.query()
        assert torch.cuda.current_stream() == stream
        result = fetch(*result)
    assert_right(borrowed, batch, result)
