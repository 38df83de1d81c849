"""The compiler, its CUDA graphs, the operators and SDPA on a GPU."""

import pytest
import torch
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves
from torch_calls import (
    LENGTHS,
    NAMES,
    OPERATORS,
    SLICINGS,
    assert_same_bits,
    check_dropout,
    check_one_graph_serves_all_lengths,
    check_operators,
    check_sliced_cache,
    effects,
    fresh_compiler,  # noqa: F401 - A fixture.
    make,
    spy_on_passes,
)

import harken
import harken.torch
from harken.check.accuracy import EPSILON

GPU = "cuda"
HAS_GPU = any(provider.available for provider in harken.providers() if provider.name in ("hopper", "ampere"))
pytestmark = pytest.mark.skipif(not (HAS_GPU and torch.cuda.is_available()), reason="needs a tensor-core provider")


def random(*shape):
    return torch.randn(shape, device=GPU, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", NAMES)
def test_one_graph_gives_eager_bits_at_every_length(name):
    # Inductor would fuse the arithmetic of merge's backward pass, and round it differently.
    check_one_graph_serves_all_lengths(name, "aot_eager" if name == "merge" else "inductor", GPU)


@pytest.mark.parametrize("slicing", SLICINGS)
def test_inductor_writes_into_slices_of_a_cache(slicing):
    check_sliced_cache(*SLICINGS[slicing], GPU)


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    check_operators(*make(name, LENGTHS[-1], GPU), OPERATORS[name])


@pytest.fixture
def replays(monkeypatch):
    """The CUDA graphs that have been replayed. The compiler would otherwise go without them silently."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(graph), replay(graph))[1])
    return replayed


def test_graphs_decode_into_a_cache(replays):
    # So long a cache that its keys are split, and the workspace is in use.
    (function, mine), (_, eager) = (make("cache_append", 3000, GPU) for _ in range(2))
    for name in ("k_cache", "v_cache"):
        torch._dynamo.mark_static_address(mine[name])
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        tokens = {name: torch.randn_like(mine[name]) for name in "qkv"}
        replays.clear()
        assert_same_bits(effects(compiled, mine | tokens), effects(function, eager | tokens))
        mine["cache_seqlens"] += 1
        eager["cache_seqlens"] += 1
    assert replays


def test_graphs_train(replays):
    function, keywords = make("varlen", LENGTHS[1], GPU)
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        keywords["q"] = torch.randn_like(keywords["q"], requires_grad=True)
        replays.clear()
        assert_same_bits(effects(compiled, keywords), effects(function, keywords))
    assert len(replays) >= 2  # Both passes.


def test_each_replay_drops_other_weights(replays):
    check_dropout(torch.compile(harken.flash_attn_func, mode="reduce-overhead", fullgraph=True), GPU, steps=4)
    assert replays


@pytest.fixture
def passes(monkeypatch):
    """Activates harken, and lists the passes that reach it."""
    attention.activate_flash_attention_impl("harken")
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        yield spy_on_passes(monkeypatch)
    if attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()


@pytest.fixture
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def sdpa_inputs(q_len=150, k_len=150, head_size=64):
    shapes = {"query": (4, q_len), "key": (2, k_len), "value": (2, k_len)}
    return {name: random(2, *shape, head_size).requires_grad_() for name, shape in shapes.items()}


def sdpa(query, key, value, **options):
    return scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)


def direct(query, key, value, is_causal=False, scale=None, dropout_p=0.0):
    by_token = (x.transpose(1, 2) for x in (query, key, value))
    return harken.flash_attn_func(*by_token, dropout_p, scale, is_causal, deterministic=True).transpose(1, 2)


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize(
    ("k_len", "options"), [(150, {"is_causal": True}), (70, {"scale": 0.3}), (150, {"dropout_p": 0.3})], ids=str
)
def test_sdpa_runs_on_harken(passes, k_len, options):
    keywords = sdpa_inputs(k_len=k_len) | options
    torch.manual_seed(1)
    found = effects(sdpa, keywords)
    assert passes == ["forward", "backward"]
    torch.manual_seed(1)
    assert_same_bits(found, effects(direct, keywords))


@pytest.mark.usefixtures("_deterministic")
def test_compiled_sdpa_runs_on_harken(passes):
    keywords = sdpa_inputs() | {"is_causal": True}
    found = effects(torch.compile(sdpa, fullgraph=True), keywords)
    assert passes == ["forward", "backward"]
    assert_same_bits(found, effects(direct, keywords))


def test_a_lower_right_mask_runs_on_harken(passes):
    q, k, v = random(2, 4, 9, 64), random(2, 4, 150, 64), random(2, 4, 150, 64)
    found = scaled_dot_product_attention(q, k, v, causal_lower_right(9, 150))
    assert passes == ["forward"]
    assert_same_bits(found, direct(q, k, v, is_causal=True))


def test_an_upper_left_mask_over_more_keys_stays_away(passes):
    q, k, v = random(2, 4, 9, 64), random(2, 4, 150, 64), random(2, 4, 150, 64)
    backends = [attention.SDPBackend.FLASH_ATTENTION, attention.SDPBackend.MATH]
    with attention.sdpa_kernel(backends, set_priority=True):
        found = scaled_dot_product_attention(q, k, v, is_causal=True)
    assert not passes
    assert_same_bits(found[:, :, 0], v[:, :, 0])


@pytest.mark.usefixtures("_deterministic")
def test_varlen_attn_runs_on_harken(passes):
    qkv = {name: random(150, 4, 64).requires_grad_() for name in "qkv"}
    starts = torch.tensor([0, 50, 150], dtype=torch.int32, device=GPU)
    lengths = starts, starts, 100, 100
    found = effects(lambda q, k, v: varlen_attn(q, k, v, *lengths, window_size=(20, 0)), qkv)
    assert passes == ["forward", "backward"]
    options = {"window_size": (20, 0), "deterministic": True}
    assert_same_bits(found, effects(lambda q, k, v: harken.flash_attn_varlen_func(q, k, v, *lengths, **options), qkv))


def test_restoring_gives_pytorch_its_kernels_back(passes):
    keywords = sdpa_inputs(head_size=59) | {"is_causal": True}  # SDPA pads this head size.
    ours = effects(sdpa, keywords)
    attention.restore_flash_attention_impl()
    theirs = effects(sdpa, keywords)
    assert passes == ["forward", "backward"]
    assert attention.current_flash_attention_impl() is None

    for mine, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        assert (mine.float() - other).norm() <= EPSILON["bfloat16"] * other.float().norm()

    attention.activate_flash_attention_impl("harken")
    assert_same_bits(sdpa(**keywords), ours["results"])
