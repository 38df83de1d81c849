"""share_prefixes changes no bit, whatever is shared."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import harken
from contract.caches import appending, paged_cache, run_cached, same_caches
from contract.calls import NAN, fetch, launch, paged, random_batch, run, sinks, slopes, to_device
from contract.formula import assert_right
from contract.fp8 import fp8_batch
from contract.latent import latent, run_latent, with_qv
from contract.prefixes import paged_with_prefixes, with_prefixes
from contract.strides import head_major, restrided, unaligned

SHARE = {"share_prefixes": True}
# A system prompt, two groups' prompts after it, a pair with a prompt of its own, and two sequences that share nothing.
K_LENS = (2300, 2700, 1500, 2250, 3100, 2049, 700, 2600, 2100, 2048)
PREFIXES = ((1100, (0, 1, 2, 3, 4, 5)), (2048, (0, 3, 5)), (2600, (1, 4)), (2040, (7, 9)))


def nested(make, q_lens=(1,), *arguments, **options):
    lengths = [(q_lens[index % len(q_lens)], keys) for index, keys in enumerate(K_LENS)]
    return with_prefixes(make(lengths, *arguments, **options), PREFIXES)


def nested_batch(target, *arguments, **options):
    return nested(lambda *rest, **named: random_batch(target, *rest, **named), *arguments, **options)


def assert_changes_nothing(target, batch, call, runner=run):
    result = runner(target, call | SHARE)
    assert_right(target, batch, result)
    assert result.same_bits(runner(target, call))


@pytest.mark.smoke
def test_nested_prefixes_in_any_order(target):
    batch = nested_batch(target, (1,), (4, 1), causal=True)
    assert_changes_nothing(target, batch, paged_with_prefixes(batch, PREFIXES))


@pytest.mark.parametrize(
    ("q_lens", "heads", "dims", "options"),
    [
        ((1,), (2, 2), (128, 128), {}),
        ((1, 3, 2), (14, 2), (96, 96), {"causal": True, "learnable_sink": sinks(14)}),
        ((4, 1), (16, 1), (192, 128), {"causal": True}),
        ((1, 40, 0, 2), (4, 1), (40, 24), {"causal": True, "softcap": 5.0}),
        ((16, 7), (1, 1), (64, 64), {"causal": True}),
        ((1, 2), (5, 1), (256, 256), {"window_size": (1700, 0)}),
        ((3, 1), (4, 1), (64, 64), {"window_size": (1600, 1), "learnable_sink": sinks(4)}),
        ((1, 2), (4, 1), (192, 192), {"causal": True, "invariance": "token"}),
        ((1,), (4, 1), (64, 64), {"causal": True, "alibi_slopes": slopes(4)}),
        ((1,), (4, 1), (64, 64), {"softmax_scale": -0.1}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else str(value),
)
def test_any_shape_and_option(target, q_lens, heads, dims, options):
    batch = nested_batch(target, q_lens, heads, dims, **options)
    assert_changes_nothing(target, batch, paged_with_prefixes(batch, PREFIXES))


def test_any_storage(target):
    batch = nested_batch(target, (1, 2), (4, 2), causal=True)
    call = paged_with_prefixes(batch, PREFIXES)
    first = run(target, call)
    calls = {f"pages of {size}": paged_with_prefixes(batch, PREFIXES, size) for size in (1, 24, 256, 1024)} | {
        "two wide tables": paged_with_prefixes(batch, PREFIXES, v_table=True, width=9000),
        "padding": paged_with_prefixes(batch, PREFIXES, padding=9),
        "int64": call | {name: call[name].long() for name in ("block_table", "seqused_k", "cu_seqlens_q")},
        "a table by columns": call | {"block_table": call["block_table"].T.contiguous().T},
        "head-major": restrided(call, head_major),
        "unaligned": restrided(call, unaligned),
        "nothing shared": paged(batch),
    }
    rows = slice(len(batch.q))
    assert not [name for name, call in calls.items() if not run(target, call | SHARE).rows(rows).same_bits(first)]


@pytest.mark.parametrize("table", ["block_table", "v_block_table"])
@pytest.mark.parametrize("column", [0, 17, 31, 40, 127])
def test_tables_that_differ_in_one_page(target, table, column):
    batch = nested_batch(target, (1,), (4, 1))
    call = paged_with_prefixes(batch, PREFIXES, v_table=True)
    shared = run(target, call)
    call[table][3, column] = call[table][8, 0]
    result = run(target, call | SHARE)
    assert result.same_bits(run(target, call))
    assert not result.rows(slice(3, 4)).same_bits(shared.rows(slice(3, 4)))


@pytest.mark.parametrize("varied", [False, True])
@pytest.mark.parametrize(("kind", "dims"), [("e4m3", 128), ("e5m2", 64), ("e4m3", 256), ("e4m3 q", 128)])
def test_fp8_caches(target, kind, dims, varied):
    """With `varied`, the sequences read the same pages with different descales."""
    batch = nested(lambda lengths: fp8_batch(target, kind, lengths, (8, 2), (dims, dims), varied, causal=True), (1, 2))
    assert_changes_nothing(target, batch, paged_with_prefixes(batch, PREFIXES))


@pytest.mark.parametrize("form", ["view", "qv", "apart", "fp8"])
def test_mla(target, form):
    if form == "fp8":
        batch = nested(lambda lengths: fp8_batch(target, "e4m3", lengths, (8, 1), (576, 512), causal=True), (1, 2))
        batch.options["v_descale"] = batch.options["k_descale"]
    else:
        batch = nested_batch(target, (1, 2), (8, 1), {"qv": (64, 512), "apart": (320, 320)}.get(form, (576, 512)))
    batch = {"qv": with_qv, "apart": lambda batch: batch}.get(form, latent)(batch)
    assert_changes_nothing(target, batch, paged_with_prefixes(batch, PREFIXES), run if form == "apart" else run_latent)


def test_a_cache_call_that_appends(target):
    prefixes = [(min(keys, 2032), sequences) for keys, sequences in PREFIXES]  # New keys go to pages of one's own.
    batch = nested_batch(target, (2,), (4, 2), causal=True)
    shared = paged_with_prefixes(batch, prefixes)
    call = paged_cache(batch) | {"k_cache": shared["k"], "v_cache": shared["v"], "block_table": shared["block_table"]}
    (result, caches), (plain, plain_caches) = (run_cached(target, appending(call, 2) | more) for more in (SHARE, {}))
    assert_right(target, batch, result)
    assert result.same_bits(plain)
    assert same_caches(caches, plain_caches)


def test_only_some_queries_used(target):
    batch = nested_batch(target, (3,), (4, 2), causal=True)
    call = paged_with_prefixes(batch, PREFIXES) | {"seqused_q": torch.arange(len(K_LENS)).int() % 4}
    assert run(target, call | SHARE).same_bits(run(target, call))


def test_a_call_that_is_not_paged(target):
    q, k, v = (torch.randn(5, 2, 8).to(target.device, target.dtype) for _ in "qkv")
    starts = torch.tensor([0, 2, 5], device=target.device)
    outs = [
        harken.flash_attn_varlen_func(q, k, v, starts, starts, 3, 3, provider=target.provider, **x) for x in (SHARE, {})
    ]
    assert torch.equal(*outs)


def forest(gpu, generator, requests, heads, width, page_size=16):
    """Each request continues a random part of an earlier one. The pool is small, so later pages repeat by chance."""
    table = torch.randint(2000, (requests, width), dtype=torch.int32, generator=generator)
    choices = random.Random(int(table[0, 0]))
    for request in range(1, requests):
        columns = choices.choice([0, width // 2, choices.randrange(width), width])
        table[request, :columns] = table[choices.randrange(request), :columns]
    q_lens = torch.tensor([choices.choice([1, 1, 1, 1, 2, 4, 0, 30]) for _ in range(requests)])
    k, v, q = (
        torch.randn(*rows, 64, generator=generator).to(gpu.dtype)
        for rows in [(2000, page_size, heads[1])] * 2 + [(requests * 30, heads[0])]
    )
    return {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.full_like(q, NAN),
        "cu_seqlens_q": torch.cat([q_lens.new_zeros(1), q_lens.cumsum(0)]).int(),
        "cu_seqlens_k": None,
        "max_seqlen_q": 30,
        "max_seqlen_k": None,
        "seqused_k": torch.randint(width * page_size + 1, (requests,), dtype=torch.int32, generator=generator),
        "block_table": table[torch.randperm(requests, generator=generator)],
        "causal": True,
    }


@pytest.mark.parametrize(
    ("requests", "heads", "width", "options"),
    [
        (70, (8, 2), 3000, {}),
        (300, (32, 8), 700, {}),
        (1100, (2, 1), 200, {}),
        (1000, (64, 1), 1500, {}),  # Its partials do not all find room.
        (60, (4, 1), 3000, {"window_size": (4095, 0)}),
        (60, (4, 1), 3000, {"invariance": "token"}),
    ],
    ids=str,
)
def test_large_batches(gpu, requests, heads, width, options):
    call = forest(gpu, torch.Generator().manual_seed(requests), requests, heads, width) | options
    want = run(gpu, call)
    assert run(gpu, call | SHARE).same_bits(want)
    # This hint picks the decode kernel, which has an order of its own for requests with the same pages.
    assert run(gpu, call | {"max_seqlen_q": 1}).same_bits(want)


@pytest.mark.parametrize("dims", [(64, 64), (576, 512)], ids=str)
def test_threads_on_one_stream(gpu, dims):
    batch = nested_batch(gpu, (1,), (4, 1), dims)
    calls = [to_device(gpu, call | {"out": None}) for call in (paged_with_prefixes(batch, PREFIXES), paged(batch))]
    right = launch(calls[0])[0]

    def repeat(index):
        return [launch(calls[index % 2] | {"share_prefixes": index < 4})[0] for _ in range(200)]

    with ThreadPoolExecutor(6) as pool:
        assert all((torch.stack(outs) == right).all() for outs in pool.map(repeat, range(6)))


def test_a_graph_whose_tables_change(gpu):
    generator = torch.Generator().manual_seed(0)
    call = to_device(gpu, forest(gpu, generator, 40, (8, 2), 400))
    launch(call | SHARE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = launch(call | SHARE)
    for replay in range(6):
        changed = forest(gpu, generator, 40, (8, 2), 400)
        if replay % 3 == 2:
            changed["block_table"] = torch.randint_like(changed["block_table"], 2000)
        for name in ("block_table", "seqused_k", "cu_seqlens_q"):
            call[name].copy_(changed[name])
        call["out"].fill_(NAN)
        graph.replay()
        assert fetch(*results).same_bits(fetch(*launch(call | {"out": None}))), replay


@pytest.mark.parametrize("dims", [(64, 64), (576, 512)], ids=str)
@pytest.mark.parametrize(
    ("name", "place", "value", "spoilt"),
    [
        ("block_table", (3, 5), -1, [3]),
        ("block_table", (3, 140), 10**6, [3]),
        ("block_table", (slice(6), 31), -1, [0, 1, 2, 3, 4, 5]),
        ("seqused_k", 4, -1, [4]),
    ],
    ids=str,
)
def test_a_bad_page_or_length_spoils_only_its_own_sequence(gpu, monkeypatch, dims, name, place, value, spoilt):
    monkeypatch.delenv("HARKEN_CHECK", raising=False)
    batch = nested_batch(gpu, (1,), (4, 1), dims)
    call = paged_with_prefixes(batch, PREFIXES) | SHARE
    right, broken = run(gpu, call), call[name].clone()
    broken[place] = value
    result = run(gpu, call | {name: broken})
    others = [index for index in range(len(K_LENS)) if index not in spoilt]
    assert result.out[spoilt].isnan().all()
    assert result.lse[spoilt].isnan().all()
    assert result.rows(others).same_bits(right.rows(others))
    assert run(gpu, call).same_bits(right)
