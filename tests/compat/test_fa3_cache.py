"""FlashAttention-3's cache call, against a loop that stores and attends one request at a time."""

from itertools import product

import pytest
import torch
from contract.caches import rotary_tables
from contract.gradients import plain_scores

import harken
from compat.plain import assert_lse, assert_near, compiled

CAPACITY, PAGE = 24, 4
FEATURES = "packed_q", "packed_k", "paged", "rows", "pads", "rope", "rope_starts"


def problem(*features, appends=True, **options):
    """Three requests. The packed tensors have a request without rows, and end in two rows of padding."""

    def draw(*shape):
        return torch.randn(shape).bfloat16()

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32)

    rows = 5 if "rows" in features else 3
    pool = (rows * CAPACITY // PAGE, PAGE) if "paged" in features else (rows, CAPACITY)
    call = {"k_cache": draw(*pool, 2, 32), "v_cache": draw(*pool, 2, 16), "cache_seqlens": integers(6, 19, 3)}
    call["q"] = draw(*((8,) if "packed_q" in features else (3, 3)), 4, 32)
    if "packed_q" in features:
        call |= {"cu_seqlens_q": integers(0, 4, 4, 6), "max_seqlen_q": 4}
    if appends:
        tokens = (10,) if "packed_k" in features else (3, 5)
        call |= {"k": draw(*tokens, 2, 32), "v": draw(*tokens, 2, 16)}
    optional = {
        "packed_k": {"cu_seqlens_k_new": integers(0, 3, 8, 8)},
        "paged": {"page_table": torch.randperm(pool[0]).int().view(rows, -1)},
        "rows": {"cache_batch_idx": integers(4, 0, 2)},
        "pads": {"cache_leftpad": integers(5, 9, 0)},
        "rope": rotary_tables(CAPACITY, 8, torch.bfloat16),
        "rope_starts": {"rotary_seqlens": integers(11, 0, 7)},
    }
    return call | {name: x for feature in features for name, x in optional.get(feature, {}).items()} | options


def rotate(x, call, positions):
    pairs = torch.arange(8)
    a, b = (2 * pairs, 2 * pairs + 1) if call.get("rotary_interleaved", True) else (pairs, pairs + 8)
    turn = torch.complex(call["rotary_cos"].double(), call["rotary_sin"].double())[positions, None]
    z, x = torch.complex(x[..., a].double(), x[..., b].double()) * turn, x.clone()
    x[..., a], x[..., b] = z.real.to(x.dtype), z.imag.to(x.dtype)
    return x


def plain(call, queries_advance):
    """out, lse, and the two caches afterwards."""

    def part(x, starts, b):
        return x[call[starts][b] : call[starts][b + 1]] if starts in call else x[b]

    k_cache, v_cache = call["k_cache"].clone(), call["v_cache"].clone()
    out = torch.zeros(*call["q"].shape[:-1], v_cache.shape[-1], dtype=torch.float64)
    lse = torch.full(out.shape[:-1], -torch.inf, dtype=torch.float64)
    for b, length in enumerate(call["cache_seqlens"].tolist()):
        if length < 0:
            continue
        q, row = part(call["q"], "cu_seqlens_q", b), call.get("cache_batch_idx", range(3))[b]
        slots = [(row, i) for i in range(CAPACITY)]
        if "page_table" in call:
            slots = list(product(call["page_table"][row].tolist(), range(PAGE)))
        slots = torch.tensor(slots).T
        if "k" in call:
            k, v = (part(call[name], "cu_seqlens_k_new", b) for name in "kv")
            if "rotary_cos" in call:
                first = call.get("rotary_seqlens", call["cache_seqlens"])[b]
                k = rotate(k, call, first + torch.arange(len(k)))
                q = rotate(q, call, first + torch.arange(len(q)) * queries_advance)
            new = tuple(slots[:, length : length + len(k)])
            k_cache[new], v_cache[new], length = k, v, length + len(k)
        seen = tuple(slots[:, call.get("cache_leftpad", [0] * 3)[b] : length])
        keys = k_cache[seen]
        if "qv" in call:
            q, keys = torch.cat([q, part(call["qv"], "cu_seqlens_q", b)], -1), torch.cat([keys, v_cache[seen]], -1)
        scores = plain_scores(q.double(), keys.double(), torch.zeros(4), call)
        values = v_cache[seen].double().repeat_interleave(2, 1)
        part(out, "cu_seqlens_q", b)[:] = torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), values)
        part(lse, "cu_seqlens_q", b)[:] = scores.logsumexp(-1).T
    return out, lse.mT, k_cache, v_cache


def moved(call, device):
    return {name: x.to(device, copy=True) if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def assert_right(function, call, device, queries_advance=True, **overrides):
    want, call = plain(call, queries_advance), moved(call, device) | overrides
    out, lse, *accumulators = function(**call, return_softmax_lse=True)
    assert_near([out], want[:1])
    assert_lse(lse, want[1])
    assert lse.is_contiguous()
    assert [(x.shape, x.dtype) for x in accumulators] == [((0,), torch.float32)] * 2
    torch.testing.assert_close(call["k_cache"].cpu(), want[2], rtol=2**-7 * ("rotary_cos" in call), atol=1e-6)
    assert torch.equal(call["v_cache"].cpu(), want[3])
    assert torch.equal(function(**call), out)


def subsets(features):
    chosen = [[]]
    for feature in features:
        chosen += [[*others, feature] for others in chosen]
    return pytest.mark.parametrize("features", chosen, ids="+".join)


@subsets(FEATURES)
def test_appending(fa3, device, features):
    assert_right(fa3.flash_attn_with_kvcache, problem(*features, causal=True), device)


@subsets(FEATURES[:5])
def test_reading(fa3, device, features):
    call = problem(*features, appends=False, window_size=(6, 1), softmax_scale=0.3, softcap=2.0)
    assert_right(fa3.flash_attn_with_kvcache, call, device)


@subsets(["packed_q", "paged", "rope"])
def test_qv(fa3, features):
    call = problem(*features, causal=True)
    call["qv"] = torch.randn(*call["q"].shape[:-1], 16).bfloat16()
    assert_right(fa3.flash_attn_with_kvcache, call, "cpu")


@subsets(["packed_q", "rope_starts"])
@pytest.mark.parametrize(
    ("window", "advance"),
    [((-1, -1), False), ((CAPACITY - 2, -1), True), ((-1, 1), True), ((CAPACITY - 1, 3), False)],
)
def test_only_a_window_that_could_hide_a_key_gives_each_query_its_own_position(fa3, device, features, window, advance):
    call = problem("rope", "paged", *features, window_size=window, rotary_interleaved=False)
    assert_right(fa3.flash_attn_with_kvcache, call, device, advance)


@subsets(["packed_q", "paged"])
@pytest.mark.parametrize("length", [7, None])
def test_one_length_for_all(fa3, device, features, length):
    call = problem(*features, appends=length is not None, cache_seqlens=torch.full((3,), length or CAPACITY))
    assert_right(fa3.flash_attn_with_kvcache, call, device, cache_seqlens=length)


@pytest.mark.parametrize("features", [["paged"], FEATURES])
def test_a_negative_length_marks_padding(fa3, device, features):
    call = problem(*features, causal=True, cache_seqlens=torch.tensor([-1, 19, 3]))
    call["page_table"][call.get("cache_batch_idx", [0])[0]] = -1
    assert_right(fa3.flash_attn_with_kvcache, call, device)


@pytest.mark.parametrize("features", [["paged", "rows", "rope"], FEATURES])
def test_it_compiles_into_one_graph(fa3, device, features):
    """Which also shows that it reads no tensor's values on the host."""
    torch.compiler.reset()
    assert_right(compiled(fa3.flash_attn_with_kvcache), problem(*features, causal=True), device)


def test_keys_and_values_may_take_turns_in_one_pool(fa3, device):
    call, pool = problem("paged", causal=True), torch.randn(36, PAGE, 2, 32).bfloat16()
    call |= {"k_cache": pool[:-1], "v_cache": pool[1:], "v": torch.randn_like(call["k"])}
    call["page_table"] *= 2
    out, _, keys, values = plain(call, True)
    pool = pool.to(device)
    assert_near(
        [fa3.flash_attn_with_kvcache(**moved(call, device) | {"k_cache": pool[:-1], "v_cache": pool[1:]})], [out]
    )
    assert torch.equal(pool.cpu(), torch.stack([keys[::2], values[::2]], 1).flatten(0, 1))


def test_autocast_leaves_it_alone(fa3, device):
    call = problem(*FEATURES, causal=True)
    assert_right(torch.autocast(device, torch.float16)(fa3.flash_attn_with_kvcache), call, device)


def test_hints_change_no_bit(fa3, device):
    call = moved(problem("packed_q", "paged", appends=False), device)
    sizes = 3, 4, CAPACITY, 4, 2, 32, call["cache_seqlens"]
    metadata = fa3.get_scheduler_metadata(*sizes, headdim_v=16, cu_seqlens_q=call["cu_seqlens_q"], page_size=PAGE)
    assert (metadata.dtype, metadata.device, metadata.ndim) == (torch.int32, call["q"].device, 1)
    hinted = fa3.flash_attn_with_kvcache(**call, scheduler_metadata=metadata, num_splits=5, pack_gqa=True, sm_margin=8)
    assert torch.equal(hinted, fa3.flash_attn_with_kvcache(**call))


@pytest.mark.parametrize("features", [[], FEATURES])
def test_it_runs_with_autograd_on_and_only_the_backward_pass_is_refused(fa3, device, features):
    call = problem(*features, causal=True)
    leaves = {name: call[name].to(device, copy=True).requires_grad_() for name in "qkv"}
    assert_right(fa3.flash_attn_with_kvcache, call, device, **leaves)
    with pytest.raises(harken.Unsupported, match="flash_attn_with_kvcache has no gradient"):
        fa3.flash_attn_with_kvcache(**moved(call, device) | leaves).sum().backward()


BAD_VALUES = [
    ("cache_seqlens", [22, 19, 3]),
    ("cache_batch_idx", [5, 0, 2]),
    ("cache_batch_idx", [-1, 0, 2]),
    ("cache_leftpad", [7, 9, 0]),
    ("cache_leftpad", [-1, 9, 0]),
    ("rotary_seqlens", [21, 0, 7]),
    ("rotary_seqlens", [-1, 0, 7]),
]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, torch.tensor(values)) for name, values in BAD_VALUES),
        ("cu_seqlens_k_new", torch.tensor([0, 3, 2, 8])),
        ("cu_seqlens_k_new", torch.tensor([0, 3, 8, 11])),
        ("cache_seqlens", torch.tensor([6])),
        ("cache_leftpad", torch.zeros(3)),
        ("rotary_cos", torch.zeros(CAPACITY)),
        *((name, None) for name in ("k", "v", "cache_seqlens", "rotary_sin", "max_seqlen_q")),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_stored(fa3, name, value):
    call = problem(*FEATURES, causal=True) | {name: value}
    before = moved(call, "cpu")
    with pytest.raises(harken.InvalidArgument, match=rf"(^|: |<= ){name} "):
        fa3.flash_attn_with_kvcache(**call)
    assert all(torch.equal(call[cache], before[cache]) for cache in ("k_cache", "v_cache"))


@pytest.mark.parametrize(("name", "values"), BAD_VALUES)
def test_a_fault_that_is_not_looked_for_fails_its_request_and_stores_only_the_others(
    fa3, device, monkeypatch, name, values
):
    call = problem(*FEATURES, causal=True)
    want = plain(call | {"cache_seqlens": torch.tensor([-1, 19, 3])}, True)
    call = moved(call | {name: torch.tensor(values)}, device)
    if device == "cpu":  # Where harken raises for the request that it would answer with NaN on a GPU.
        monkeypatch.setattr("flash_attn_3._cache.faults", lambda is_faulty, _message: is_faulty)
        with pytest.raises(harken.InvalidArgument, match=r"(seqused_k|block_table)\[0"):
            fa3.flash_attn_with_kvcache(**call)
    else:
        out = fa3.flash_attn_with_kvcache(**call)
        assert out[:4].isnan().all()
        assert_near([out[4:]], [want[0][4:]])
    assert torch.equal(call["v_cache"].cpu(), want[3])


def test_left_padding_is_refused_where_the_pool_would_have_to_be_copied(fa3):
    call = problem("paged", "pads")
    call["v_cache"] = call["v_cache"].transpose(1, 2).contiguous().transpose(1, 2)
    with pytest.raises(harken.Unsupported, match="cache_leftpad needs a v_cache"):
        fa3.flash_attn_with_kvcache(**call)
