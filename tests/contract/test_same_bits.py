"""A sequence's bits depend on that sequence and the options alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import harken
from contract.calls import (
    INF,
    NAN,
    dense,
    every_option,
    fetch,
    launch,
    packed,
    paged,
    random_batch,
    run,
    same_bits,
    sinks,
    slopes,
    to_device,
)
from contract.formula import check
from contract.strides import head_major, restrided, unaligned

KINDS = {
    "full": {"heads": (2, 2), "dims": (64, 64)},
    "causal": {"heads": (4, 1), "dims": (128, 128), "causal": True},
    "window": {"heads": (3, 1), "dims": (256, 256), "window_size": (150, 0)},
    "modified": {"heads": (4, 1), "dims": (64, 64), "causal": True, "softcap": 5.0, "alibi_slopes": slopes(4)},
    "every-option": {"heads": (6, 2), "dims": (96, 96), **every_option(6)},
}


@pytest.fixture(params=KINDS)
def batch(request, target):
    lengths = (
        [(1, 2500), (300, 700), (0, 3), (7, 7), (90, 40)] if target.on_gpu else [(1, 300), (9, 170), (0, 3), (7, 4)]
    )
    return random_batch(target, lengths, **KINDS[request.param])


def test_alone_or_anywhere_in_any_batch(target, batch):
    whole = check(target, batch)
    indices = list(range(len(batch.q_lens)))
    for order in [*([index] for index in indices), indices[::-1], [3] * 150 + indices + [0, 1]]:
        other = batch.select(order)
        result = run(target, packed(other))
        for place, index in enumerate(order):
            assert result.rows(other.q_rows(place)).same_bits(whole.rows(batch.q_rows(index))), (len(order), place)


def test_in_any_storage(target, batch):
    first = run(target, packed(batch))
    calls = {f"pages of {size}": paged(batch, size) for size in (1, 3, 16, 24, 64, 256, 1000)} | {
        "two wide tables": paged(batch, v_table=True, width=900),
        "gaps and padding": packed(batch, gap=11, padding=500),
        "head-major": restrided(paged(batch), head_major),
        "unaligned": restrided(packed(batch), unaligned),
    }
    assert not [
        name for name, call in calls.items() if not run(target, call).rows(slice(len(batch.q))).same_bits(first)
    ]


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256), (576, 512)], ids=str)
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (70, 0)}], ids=str)
def test_a_value_that_is_not_finite_spoils_the_same_rows_everywhere(target, dims, options):
    """A row that does not see it is spoilt if it gives it a weight of zero, so all must walk the same keys."""
    batch = random_batch(target, [(1, 5), (280, 280)], (1, 1), dims, **options)
    for column, key in enumerate(range(20, 280, 25)):
        batch.v[5 + key, 0, column] = (NAN, INF)[column % 2]
    alone, crowd = batch.select([1]), batch.select([0] * 300 + [1])
    first = run(target, packed(alone))
    assert not first.out[20:80, 0, 0].isfinite().any()
    assert first.out[..., 11:].isfinite().all()
    calls = {
        "among decodes": packed(crowd),
        "pages of 16": paged(alone),
        "pages of 1": paged(alone, 1),
        "unaligned": restrided(packed(alone), unaligned),
    }
    assert not [name for name, call in calls.items() if not run(target, call).rows(slice(-280, None)).same_bits(first)]
    few, many = (run(target, dense(batch.select([1] * count))) for count in (1, 100 if target.on_gpu else 2))
    assert many.rows(slice(280)).same_bits(few)


@pytest.mark.parametrize(
    ("lengths", "heads", "dims", "options"),
    [
        ((130, 700), (2, 2), (64, 64), {}),
        ((300, 300), (4, 1), (40, 64), {"causal": True, "learnable_sink": sinks(4)}),
        ((300, 140), (2, 1), (128, 128), {"causal": True}),
        ((70, 400), (8, 1), (120, 72), {"window_size": (-1, 20)}),
        ((1, 513), (4, 2), (128, 64), {}),
        ((40, 1100), (2, 1), (64, 64), {"causal": True}),
    ],
    ids=str,
)
def test_dense_or_packed(target, lengths, heads, dims, options):
    batch = random_batch(target, [lengths] * 2, heads, dims, **options)
    assert check(target, batch, dense(batch)).same_bits(run(target, packed(batch)))


def test_with_any_hints(target, batch):
    first = run(target, packed(batch))
    for hint in (0, 1, -1, 2**40, torch.tensor(3)):
        assert run(target, packed(batch) | {"max_seqlen_q": hint, "max_seqlen_k": hint}).same_bits(first), hint


def test_whether_or_not_lse_is_asked_for(target, batch):
    out = harken.flash_attn_varlen_func(**to_device(target, packed(batch)))
    assert same_bits(out.cpu(), run(target, packed(batch)).out)


def test_in_every_run_on_any_thread(target, batch):
    first = run(target, paged(batch))

    def repeat(own_stream):
        with torch.cuda.stream(torch.cuda.Stream()) if own_stream and target.on_gpu else nullcontext():
            call = to_device(target, paged(batch) | {"out": None})
            results = [launch(call) for _ in range(20 if target.on_gpu else 2)]
            return all(fetch(*result).same_bits(first) for result in results)

    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(repeat, [True, True, True, False, False]))


def test_waiving_invariance_keeps_the_accuracy(target, batch):
    check(target, batch, packed(batch) | {"invariance": "none", "deterministic": True})
