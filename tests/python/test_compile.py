"""torch.compile and torch.export around the public functions."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_calls import (
    LENGTHS,
    NAMES,
    SLICINGS,
    assert_same_bits,
    check_dropout,
    check_one_graph_serves_all_lengths,
    check_sliced_cache,
    effects,
    fresh_compiler,  # noqa: F401 - A fixture.
    make,
)

import harken
from harken import flash_attn_func, flash_attn_with_kvcache


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


@pytest.fixture
def qkv():
    return {name: torch.randn(2, 9, 4, 8, requires_grad=True) for name in "qkv"}


@pytest.mark.parametrize("name", NAMES)
def test_one_graph_gives_eager_bits_at_every_length(name):
    check_one_graph_serves_all_lengths(name, "aot_eager")


def test_inductor_trains():
    function, keywords = make("varlen", LENGTHS[0])
    assert_same_bits(effects(compiled(function, "inductor"), keywords), effects(function, keywords))


@pytest.mark.parametrize("slicing", ["inside", "layer_outside", "rows_of_a_layer"])
def test_inductor_writes_into_slices_of_a_cache_without_copying_it(slicing):
    code = check_sliced_cache(*SLICINGS[slicing])
    assert code.count("empty_strided_cpu(") == 1  # For out.
    assert "cpp_fused" not in code


def test_a_read_sees_the_writes_before_it_and_none_after():
    def step(cache, new, slots):
        before = flash_attn_with_kvcache(new[None], cache[0], cache[1])
        harken.reshape_and_cache_flash(new, new, cache[0], cache[1], slots)
        return before, flash_attn_with_kvcache(new[None], cache[0], cache[1])

    mine = {"cache": torch.randn(2, 1, 7, 2, 8), "new": torch.randn(3, 2, 8), "slots": torch.tensor([0, 5, -1])}
    want = effects(step, {name: x.clone() for name, x in mine.items()})
    assert not torch.equal(*want["results"])
    assert_same_bits(effects(compiled(step, "inductor"), mine), want)


def test_out_may_be_a_slice_of_an_input_that_is_a_slice():
    def attend(q, rows):
        flash_attn_func(q, q, q, out=rows[:3])

    q, found, want = torch.randn(3, 5, 2, 8), torch.zeros(9, 5, 2, 8), torch.zeros(9, 5, 2, 8)
    compiled(attend)(q, found[2:])
    attend(q, want[2:])
    assert_same_bits(found, want)


def test_out_carries_the_gradient(qkv):
    def attend(q, k, v):
        both = q.new_zeros(2, *q.shape)
        flash_attn_func(q, k, v, out=both[1])
        return both

    assert_same_bits(effects(compiled(attend), qkv), effects(attend, qkv))


def test_changed_options_are_not_served_by_an_old_graph(qkv):
    attend = compiled(flash_attn_func, "eager", dynamic=True)
    for options in ({"softmax_scale": 0.3, "window_size": (2, 3)}, {"softmax_scale": 0.7, "window_size": (4, -1)}):
        assert_same_bits(effects(attend, qkv | options), effects(flash_attn_func, qkv | options))


def test_options_may_come_from_sizes_and_values():
    def attend(q, starts):
        longest = starts.diff().max().item()
        options = {"softmax_scale": q.shape[-1] ** -0.4, "window_size": (q.shape[0] // 4, 0)}
        return harken.flash_attn_varlen_func(q, q, q, starts, starts, longest, longest, **options)

    fast = compiled(attend, dynamic=True)
    for length in LENGTHS:
        arguments = torch.randn(length, 2, 8), torch.tensor([0, 5, length])
        with torch.compiler.set_stance("default" if length == LENGTHS[0] else "fail_on_recompile"):
            assert_same_bits(fast(*arguments), attend(*arguments))


def test_autocast(qkv):
    with torch.autocast("cpu", torch.bfloat16):
        found, want = effects(compiled(flash_attn_func), qkv), effects(flash_attn_func, qkv)
    assert found["results"].dtype == torch.bfloat16
    assert_same_bits(found, want)


def test_dropout_has_a_new_mask_in_each_call_and_the_same_in_both_passes():
    check_dropout(compiled(flash_attn_func))


def checkpointed(*qkv, **options):
    return checkpoint(flash_attn_func, *qkv, use_reentrant=False, **options)


def test_checkpointing_repeats_the_mask():
    check_dropout(compiled(checkpointed))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("budget", [0.0, 0.01])
def test_a_memory_budget_keeps_the_mask(budget, backend):
    with torch._functorch.config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        check_dropout(compiled(flash_attn_func, backend))
        check_dropout(compiled(checkpointed, backend))


@pytest.mark.parametrize("v2", [False, True])
def test_a_memory_budget_keeps_the_mask_of_a_call_into_out(v2):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 8, 2, 16), torch.ones(1, 8, 2, 16, requires_grad=True)

    def layer(x, weight):
        return flash_attn_func(x, x, x, 0.5, out=torch.empty_like(x)) * weight

    with (
        torch._functorch.config.patch(activation_memory_budget=0, enable_autograd_cache=False),
        torch._inductor.config.patch(enable_auto_functionalized_v2=v2),
    ):
        out = compiled(layer, "aot_eager_decomp_partition")(x, weight)
        assert_same_bits(torch.autograd.grad(out.sum(), weight)[0], out.detach())


def test_a_0d_tensor_as_an_option_is_read_in_each_call(qkv):
    attend = compiled(flash_attn_func, fullgraph=False)
    for scale in (0.25, 0.5):
        found = attend(**qkv, softmax_scale=torch.tensor(scale))
        assert_same_bits(found, flash_attn_func(**qkv, softmax_scale=scale))


def test_other_operators_are_compiled_as_if_harken_were_not_there():
    """PyTorch's own results, right or wrong, before harken's first compiled call, after it and beside it."""
    code = """
import torch, harken
from torch._inductor import config
config.compile_threads, config.cpp.vec_isa_ok, config.force_disable_caches = 1, False, True

@torch.library.custom_op("other::fill", mutates_args=["x"])
def fill(x: torch.Tensor) -> None:
    x.fill_(1)

def written(view, backend, beside):
    def step(rows, q, outs):
        fill(view(rows))
        if beside:
            harken.flash_attn_func(q, q, q, out=outs[1])

    torch.compiler.reset()
    rows, q, outs = torch.zeros(9, 11), torch.ones(1, 4, 2, 8), torch.zeros(3, 1, 4, 2, 8)
    torch.compile(step, backend=backend, dynamic=True, fullgraph=True)(rows[2:], q, outs)
    assert outs.sum((1, 2, 3, 4)).tolist() == [0, 64 * beside, 0]
    return rows.tolist()

cases = [(lambda rows: rows[:3], "aot_eager"), (lambda rows: rows[1], "inductor")]
before, beside, after = ([written(*case, beside) for case in cases] for beside in (False, True, False))
print(before == beside == after)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=600) == "True\n"


def test_equal_calls_get_different_masks_that_follow_the_seed():
    def twice(q):
        return [flash_attn_func(q, q, q, 0.5, return_attn_probs=True)[2] for _ in range(2)]

    fast, q, runs = compiled(twice), torch.randn(1, 130, 2, 8), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(fast(q))
    assert_same_bits(*runs)
    assert not torch.equal(*runs[0])
    assert_same_bits(runs[0][0].abs(), twice(q)[0].abs())


@pytest.mark.parametrize("name", ["dense", "cache_append"])
def test_export(name):
    function, keywords = make(name, LENGTHS[0])
    options = {name: x for name, x in keywords.items() if not torch.is_tensor(x)}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return function(**tensors, **options)

    def tensors_of(keywords):
        return {name: x for name, x in keywords.items() if name not in options}

    sizes = {name: [torch.export.Dim.AUTO] * x.ndim for name, x in tensors_of(keywords).items()}
    program = torch.export.export(Model(), (tensors_of(keywords),), dynamic_shapes=(sizes,)).module()
    found = effects(lambda **keywords: program(tensors_of(keywords)), make(name, LENGTHS[1])[1])
    assert_same_bits(found, effects(*make(name, LENGTHS[1])))


def test_export_with_lengths_that_come_from_dynamic_sizes():
    class Model(torch.nn.Module):
        def forward(self, x, starts):
            len_x = x.shape[0]
            packed = harken.flash_attn_varlen_func(x, x, x, starts, starts, len_x, len_x, window_size=(len_x // 2, 0))
            return packed, harken.flash_attn_with_kvcache(x[None, :1], x[None], x[None], cache_seqlens=len_x - 2)

    first, second = ((torch.randn(tokens, 2, 8), torch.tensor([0, 3, tokens])) for tokens in (9, 14))
    program = torch.export.export(Model(), first, dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None)).module()
    assert_same_bits(program(*second), Model()(*second))


X = torch.zeros(1, 4, 2, 8)
LEAF = X.clone().requires_grad_()
WRONG_CALLS = {
    "q has 3 dimensions": lambda: flash_attn_func(X[0], X, X),
    "k is None": lambda: flash_attn_func(X, None, X),
    "v is of type ndarray": lambda: flash_attn_func(X, X, np.zeros(X.shape, np.float32)),
    "invariance is 'all'": lambda: flash_attn_func(X, X, X, invariance="all"),
    "dropout_p is 1.0": lambda: flash_attn_func(X, X, X, 1.0),
    "out has the wrong shape": lambda: flash_attn_func(LEAF, X, X, out=torch.zeros(2, 4, 2, 8)),
    "k_cache requires a gradient": lambda: flash_attn_with_kvcache(X, LEAF, X),
    "alibi_slopes requires a gradient": lambda: flash_attn_func(X, X, X, alibi_slopes=LEAF[0, 0, :, 0]),
}


@pytest.mark.parametrize("cause", WRONG_CALLS)
def test_a_call_that_cannot_be_traced_names_its_cause(cause):
    # PyTorch wraps the error. Its own text quotes source lines, none of which holds a cause.
    with pytest.raises(RuntimeError, match=cause):
        compiled(WRONG_CALLS[cause], "eager")()


def test_without_fullgraph_the_error_is_harkens():
    with pytest.raises(harken.InvalidArgument, match="dropout_p is 1"):
        compiled(WRONG_CALLS["dropout_p is 1.0"], "eager", fullgraph=False)()


def test_the_library_checks_the_rest_when_the_graph_runs():
    with pytest.raises(harken.InvalidArgument, match="q has 3 heads, not a multiple of k's 2"):
        compiled(flash_attn_func)(torch.zeros(1, 4, 3, 8), X, X)


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    code = """
import sys, harken, torch
x = torch.randn(1, 4, 2, 8)
fast = torch.compile(harken.flash_attn_func, backend="eager", fullgraph=True)
assert "harken.torch" not in sys.modules
first, want = fast(x, x, x), harken.flash_attn_func(x, x, x)
with torch.compiler.set_stance("fail_on_recompile"):
    print(torch.equal(first, want), torch.equal(fast(x, x, x), want))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "True True\n"
