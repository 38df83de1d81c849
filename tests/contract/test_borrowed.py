"""What the other tests cannot show of aten and linked. Collected only where one is available."""

import functools

import pytest
import torch

import harken
from contract.caches import paged_cache
from contract.calls import NAN, dense, fetch, launch, packed, paged, random_batch, run, slopes, to_device
from contract.dropout import assert_dropped_out, assert_signed_weights, with_s_dmask
from contract.formula import assert_right, check
from contract.gradients import gradients, incoming
from contract.strides import head_major, restrided

MASKS = [{}, {"causal": True}, {"window_size": (40, 0)}, {"window_size": (-1, 60)}, {"window_size": (7, -1)}]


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
        with pytest.raises(harken.Unsupported, match="dropout_p of 0"):
            run(borrowed, call)
    with pytest.raises(harken.Unsupported, match="no backward pass"):
        gradients(borrowed, packed(batch) | {"dropout_p": 0.0}, *incoming(batch))


def test_hints_may_be_tensors_or_too_large(borrowed):
    batch = random_batch(borrowed, causal=True)
    for hint in (torch.tensor(1), 2**40):
        check(borrowed, batch, packed(batch) | {"max_seqlen_q": hint, "max_seqlen_k": hint})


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
