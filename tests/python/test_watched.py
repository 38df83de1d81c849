"""An eager call is seen by whatever of PyTorch's is watching, and gives the same bits."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_calls import (
    HEAD_SIZE,
    HEADS,
    LENGTHS,
    NAMES,
    OPERATORS,
    OperatorLog,
    assert_same_bits,
    effects,
    fresh_compiler,  # noqa: F401 - A fixture.
    make,
    spy_on_passes,
)

import harken
from harken import flash_attn_func

LENGTH = LENGTHS[-1]
TRAINED = ["dense", "padded", "qkvpacked", "kvpacked", "varlen", "varlen_qkvpacked", "varlen_kvpacked", "merge"]
WRITTEN = {
    "paged_into_out": ["out"],
    "cache_append": ["k_cache", "v_cache"],
    "paged_append_into_out": ["k_cache", "v_cache", "out"],
    "scatter": ["key_cache", "value_cache"],
}


class Positional:
    """A call as tracers and transforms want it: a function from tensors to tensors."""

    def __init__(self, name):
        self._function, self._keywords = make(name, LENGTH)
        self.names = [name for name, x in self._keywords.items() if torch.is_tensor(x) and x.ndim]

    def __call__(self, *tensors):
        results = self._function(**self._keywords | dict(zip(self.names, tensors, strict=True)))
        return tuple(x for x in tree_leaves(results) if x is not None)

    def tensors(self, factor=1):
        """Fresh ones, whose values differ with `factor`."""
        given = (self._keywords[name] for name in self.names)
        return [(x.detach() * (factor if x.is_floating_point() else 1)).requires_grad_(x.requires_grad) for x in given]

    def effects(self, function, factor=1):
        tensors = dict(zip([f"tensor_{name}" for name in self.names], self.tensors(factor), strict=True))
        return effects(lambda **tensors: tuple(function(*tensors.values())), tensors)


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        self.names.append(str(function))
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("name", OPERATORS)
def test_modes_and_the_profiler_see_each_pass_once(name):
    want, operators = effects(*make(name, LENGTH)), [f"harken::{operator}" for operator in OPERATORS[name]]
    watchers = dispatch, function, profile = OperatorLog(), FunctionLog(), torch.autograd.profiler.profile()
    for watcher in watchers:
        call = make(name, LENGTH)
        with watcher:
            found = effects(*call)
        assert_same_bits(found, want)
    assert [operator.name() for operator, _ in dispatch.calls] == operators
    assert f"harken.{OPERATORS[name][0]}.default" in function.names
    assert [event.name for event in profile.function_events if event.name.startswith("harken::")] == operators


def test_a_default_device_is_no_reason_to_leave_the_fast_path(monkeypatch):
    x = torch.ones(1, 2, 1, 8)
    monkeypatch.setattr("harken.torch._tracing.run", None)
    with torch.device("cpu"):
        assert torch.equal(flash_attn_func(x, x, x), x)


def test_other_frameworks_tensors_run_under_the_profiler_and_are_refused_by_a_tracer():
    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    attend = partial(flash_attn_func, k=x.detach(), v=x.detach().numpy())
    with torch.autograd.profiler.profile():
        found = effects(attend, {"q": x})
    assert_same_bits(found, effects(attend, {"q": x}))
    with pytest.raises(harken.InvalidArgument, match=r"^v is of type ndarray"):
        make_fx(lambda q: attend(q))(x)
    with pytest.raises(harken.InvalidArgument, match=r"^k is being traced"):
        make_fx(lambda k: attend(attend.keywords["v"], k=k))(x.detach())


TRACERS = {
    "real": make_fx,
    "fake": partial(make_fx, tracing_mode="fake"),
    "symbolic": partial(make_fx, tracing_mode="symbolic"),
    "pre_dispatch": partial(make_fx, pre_dispatch=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", OPERATORS)
def test_make_fx_records_the_call(name, tracer):
    call = Positional(name)
    graph = TRACERS[tracer](lambda tensors: call(*tensors))(call.tensors())
    assert_same_bits(call.effects(lambda *tensors: graph(list(tensors)), 0.5), call.effects(call, 0.5))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:.*torch.jit")
@pytest.mark.parametrize("name", OPERATORS)
def test_jit_trace_records_the_call(name):
    call = Positional(name)

    def with_a_result(*tensors):
        return call(*tensors) or (tensors[0] + 1,)

    graph = torch.jit.trace(with_a_result, tuple(call.tensors()))
    assert_same_bits(call.effects(graph, 0.5), call.effects(with_a_result, 0.5))


@pytest.mark.parametrize("name", NAMES)
def test_functionalize(name):
    call = Positional(name)
    functional = torch.func.functionalize(lambda *tensors: call(*tensors))
    assert_same_bits(call.effects(functional), call.effects(call))


@pytest.mark.parametrize("name", NAMES)
def test_vmap_is_a_loop(name):
    call = Positional(name)
    slices = [[x.detach() for x in call.tensors(factor)] for factor in (1, 0.5)]
    stacks = [torch.stack(pair, 1) for pair in zip(*slices, strict=True)]
    found = torch.vmap(lambda *tensors: (*call(*tensors), tensors[0]), 1)(*stacks)[:-1]
    for index, tensors in enumerate(slices):
        assert_same_bits([x[index] for x in found], call(*tensors))
        assert_same_bits([x[:, index] for x in stacks], tensors)


def test_vmap_over_a_cache_alone_and_over_all_but_a_written_one():
    q, caches = torch.randn(1, 1, 2, 8), torch.randn(3, 1, 9, 2, 8)
    attend = partial(harken.flash_attn_with_kvcache, q, v_cache=caches[0])
    assert_same_bits(torch.vmap(lambda cache: attend(cache))(caches), torch.stack([attend(x) for x in caches]))
    with pytest.raises(harken.InvalidArgument, match=r"^v_cache is written under vmap"):
        torch.vmap(lambda cache: attend(cache, k=q, v=q, cache_seqlens=3))(caches)


def test_vmap_follows_its_rule_for_randomness():
    x = torch.randn(1, 16, 2, 8)

    def two(randomness):
        return torch.vmap(lambda _: flash_attn_func(x, x, x, 0.5), randomness=randomness)(torch.ones(2))

    assert torch.equal(*two("same"))
    assert not torch.equal(*two("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        two("error")


@pytest.mark.parametrize("name", TRAINED)
def test_grad_and_vmap_of_grad(name):
    call = Positional(name)
    places = tuple(place for place, x in enumerate(call.tensors()) if x.requires_grad)
    grad = torch.func.grad(lambda *tensors: sum(x.float().sin().sum() for x in call(*tensors)), places)
    slices = [[x.detach() for x in call.tensors(factor)] for factor in (1, 0.5)]
    wants = [list(call.effects(call, factor)["gradients"].values()) for factor in (1, 0.5)]
    assert_same_bits(grad(*slices[0]), wants[0])
    found = torch.vmap(grad)(*map(torch.stack, zip(*slices, strict=True)))
    # A merge's gradient is made of PyTorch's operators, whose last bit depends on an element's place in its tensor.
    compare = torch.testing.assert_close if name == "merge" else assert_same_bits
    compare([[x[index] for x in found] for index in range(2)], wants)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_jacobians_and_vjp(dtype):
    x = torch.randn(1, 3, 1, 3, dtype=dtype)

    def attend(x):
        return flash_attn_func(x, x, x, causal=True)

    want = torch.autograd.functional.jacobian(attend, x)
    assert_same_bits(torch.func.jacrev(attend)(x), want)
    assert_same_bits(torch.autograd.functional.jacobian(attend, x, vectorize=True), want)
    assert_same_bits(torch.func.vjp(attend, x)[1](x)[0], torch.autograd.functional.vjp(attend, x, x)[1])
    compiled = torch.compile(torch.func.grad(lambda x: attend(x)[0, 2, 0, 1]), backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(x), want[0, 2, 0, 1])


def test_nested_transforms_refuse_what_harken_lacks():
    x, func = torch.randn(1, 3, 1, 4), torch.func

    def loss(x):
        return flash_attn_func(x, x, x).square().sum()

    with pytest.raises(harken.Unsupported, match="no second derivatives"):
        func.grad(lambda x: func.grad(loss)(x).sum())(x)
    with pytest.raises(harken.Unsupported, match=r"^q has a tangent"):
        func.hessian(loss)(x)
    with pytest.raises(harken.Unsupported, match=r"^q requires a gradient"):
        func.grad(lambda xs: torch.vmap(harken.flash_attn_with_kvcache)(xs, xs, xs).sum())(x[None])


@pytest.mark.parametrize("name", OPERATORS)
def test_a_tangent_on_any_argument_is_refused_by_name(name):
    call = Positional(name)
    tensors = [x.detach() for x in call.tensors()]
    for place, x in enumerate(tensors):
        if not x.is_floating_point():
            continue

        def of_one(x, place=place):
            return call(*tensors[:place], x, *tensors[place + 1 :])

        refusal = pytest.raises(harken.Unsupported, match=f"^{call.names[place]} has a tangent")
        with refusal:
            torch.func.jvp(of_one, (x,), (x.clone(),))
        with refusal, forward_ad.dual_level():
            of_one(forward_ad.make_dual(x, x.clone()))
    with forward_ad.dual_level():
        assert_same_bits(call.effects(call), call.effects(call))


def test_tangents_and_gradients_in_other_places_are_refused():
    x, one = torch.randn(1, 3, 1, 4, requires_grad=True), torch.ones(())
    out, plain = flash_attn_func(x, x, x), x.detach()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(plain, plain)
        with pytest.raises(harken.Unsupported, match=r"^dout has a tangent"):
            torch.autograd.grad(out, x, dual)
        with pytest.raises(harken.Unsupported, match=r"^softmax_scale has a tangent"):
            flash_attn_func(x, x, x, softmax_scale=forward_ad.make_dual(one, one))
        with pytest.raises(harken.Unsupported, match=r"^k has a tangent"):
            flash_attn_func(plain.numpy(), dual, plain)
        with pytest.raises(harken.InvalidArgument, match=r"^v is of type ndarray"):
            flash_attn_func(plain, dual, plain.numpy())
    with pytest.raises(harken.Unsupported, match=r"^softcap requires a gradient"):
        flash_attn_func(x, x, x, softcap=one.requires_grad_())


def flops(function, keywords):
    with FlopCounterMode(display=False) as counter:
        effects(function, keywords)
    return {str(name): count for name, count in counter.get_flop_counts()["Global"].items()}


def test_flops_are_counted_as_for_pytorchs_own_attention():
    function, keywords = make("dense", LENGTH)
    shapes = [keywords[name].transpose(1, 2).shape for name in "qkv"]
    q, k, v = ((shape[0], HEADS, *shape[2:]) for shape in shapes)
    assert flops(function, keywords) == {
        "harken.attention": torch.utils.flop_counter.sdpa_flop_count(q, k, v),
        "harken.attention_backward": torch.utils.flop_counter.sdpa_backward_flop_count((*q[:3], v[3]), q, k, v),
    }


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("padded", LENGTH * 4 + 9 * (LENGTH - 5)),
        ("varlen_kvpacked", 2 * 5 + (LENGTH - 6) * (LENGTH - 5)),
        ("varlen", 5 * 4 + (LENGTH - 5) ** 2),
        ("varlen_qkvpacked", 5 * 5 + (LENGTH - 5) ** 2),
        ("paged_into_out", 5 * 9 + (LENGTH - 5) * LENGTH),
        ("cache_read", 2 * LENGTH - 3),
        ("cache_append", LENGTH + 1 + 6),
        ("paged_append_into_out", LENGTH + 1),
    ],
)
def test_flops_follow_the_lengths(name, scores):
    assert min(flops(*make(name, LENGTH)).values()) == 4 * scores * HEADS * HEAD_SIZE


def test_the_first_call_of_a_process_may_be_a_counted_one():
    code = """
import harken, torch
from torch.utils.flop_counter import FlopCounterMode
x = torch.ones(1, 8, 2, 16)
with FlopCounterMode(display=False) as counter:
    harken.flash_attn_func(x, x, x)
print(counter.get_total_flops())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == f"{4 * 8 * 8 * 2 * 16}\n"


def test_a_selective_checkpoint_keeps_attention(monkeypatch):
    def policy(_context, operator, *_arguments, **_keywords):
        is_ours = operator is torch.ops.harken.attention.default
        return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(qkv):
        torch.manual_seed(0)
        return harken.flash_attn_qkvpacked_func(qkv.sin(), 0.3).sin()

    keywords = {"qkv": make("qkvpacked", LENGTH)[1]["qkv"]}
    want, passes = effects(layer, keywords), spy_on_passes(monkeypatch)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    assert_same_bits(
        effects(lambda qkv: checkpoint(layer, qkv, use_reentrant=False, context_fn=contexts), keywords), want
    )
    assert passes == ["forward", "backward"]


@pytest.mark.parametrize("watched_pass", [0, 1])
@pytest.mark.parametrize("name", ["dense", "varlen_qkvpacked"])
def test_a_checkpoint_may_be_watched_in_one_pass_only(name, watched_pass):
    function, keywords = make(name, LENGTH)
    keywords["dropout_p"] = 0.3
    leaves = [x for x in keywords.values() if torch.is_tensor(x) and x.requires_grad]
    watchers = [torch.autograd.profiler.profile() if index == watched_pass else nullcontext() for index in range(2)]
    torch.manual_seed(0)
    want = torch.autograd.grad(tree_leaves(function(**keywords))[0].sum(), leaves)
    torch.manual_seed(0)
    with watchers[0]:
        out = tree_leaves(checkpoint(lambda *_: function(**keywords), *leaves, use_reentrant=False))[0]
    with watchers[1]:
        assert_same_bits(torch.autograd.grad(out.sum(), leaves), want)


def profiled(function):
    def run(**keywords):
        with torch.autograd.profiler.profile():
            return function(**keywords)

    return run


WAYS = {
    "eager": lambda function: function,
    "watched": profiled,
    "inference_mode": torch.inference_mode(),
    "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [*WRITTEN, "cache_read"])
def test_a_backward_pass_notices_exactly_the_tensors_that_were_written(name, way):
    function, keywords = make(name, LENGTH)
    weight = torch.ones((), requires_grad=True)
    losses = {name: (weight * x).sum() for name, x in keywords.items() if torch.is_tensor(x)}
    WAYS[way](function)(**keywords)
    for argument, loss in losses.items():
        is_written = argument in WRITTEN.get(name, ())
        with pytest.raises(RuntimeError, match="modified by an inplace operation") if is_written else nullcontext():
            loss.backward()


def test_a_write_is_noticed_inside_a_transform_and_beside_numpy():
    x = torch.randn(1, 3, 1, 4)

    def loss(weight, q):
        out = x * 2
        product = weight * out
        flash_attn_func(q, x, x, out=out)
        return product.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.func.grad(loss)(torch.ones(()), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss(torch.ones((), requires_grad=True), x.numpy()).backward()


@pytest.mark.parametrize("way", ["eager", "watched"])
@pytest.mark.parametrize("name", WRITTEN)
def test_inference_tensors_can_be_written(name, way):
    function, keywords = make(name, LENGTH)
    with torch.inference_mode():
        found = effects(WAYS[way](function), tree_map_only(torch.Tensor, torch.clone, keywords))
    assert_same_bits(found, effects(function, keywords))


def seeded(count, *shape):
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)).clone().unbind())


def into(q, k, v, out):
    return flash_attn_func(q, k, v, out=out)


def test_functionalize_refuses_one_pool_and_takes_its_halves():
    q, k, v = seeded(3, 1, 1, 2, 16)
    tables = {"block_table": torch.tensor([[1]]).int(), "v_block_table": torch.tensor([[2]]).int()}
    functional, pool = torch.func.functionalize, torch.zeros(4, 2, 16, 2, 16)

    def append(k_cache, v_cache):
        return harken.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0, **tables)

    refusal = pytest.raises(harken.Unsupported, match=r"^k_cache overlaps v_cache")
    with refusal:
        functional(lambda pool: append(pool[:, 0], pool[:, 0]))(pool)
    with refusal:
        functional(append)(pool[:, 0], pool[:, 0])
    with refusal:
        functional(lambda pool: append(pool[1:, 0], pool[:3, 0]), remove="mutations_and_views")(pool)
    functional(lambda pool: [append(pool[:, 0], pool[:, 1]) for _ in range(2)])(pool)
    assert_same_bits([pool[1, 0, 0], pool[2, 1, 0]], [k[0, 0], v[0, 0]])


def test_a_watched_call_with_a_gradient_checks_out_for_overlap():
    (q, v), buffer = seeded(2, 1, 8, 2, 16), seeded(1, 1, 8, 2, 2, 16)[0].clone()
    q, k = q.clone().requires_grad_(), buffer[:, :, 0]
    for out in (k.data, k.view(k.shape), torch.from_numpy(k.numpy())):
        with pytest.raises(harken.InvalidArgument, match=r"^out overlaps k"):
            profiled(into)(q=q, k=k, v=v, out=out)
    with pytest.raises(harken.InvalidArgument, match=r"^out overlaps itself"):
        profiled(into)(q=q, k=k, v=v, out=torch.zeros(99).as_strided(q.shape, (1, 1, 1, 1)))
    with pytest.raises(harken.InvalidArgument, match=r"^out overlaps k"):
        torch.func.grad(lambda q, k: into(q, k, v, k.view(k.shape)).sum())(q, k)
    want = flash_attn_func(q, k, v)
    assert_same_bits(profiled(into)(q=q, k=k, v=v, out=buffer[:, :, 1]), want)


def test_vmap_refuses_slices_that_overwrite_each_other():
    q, v, buffer = seeded(3, 4, 1, 8, 2, 16)
    with pytest.raises(harken.InvalidArgument, match=r"^out overlaps k"):
        torch.vmap(into)(q[:3], buffer[:3], v[:3], buffer[1:])
    with pytest.raises(harken.InvalidArgument, match=r"^out overlaps k"):
        torch.vmap(torch.vmap(into))(q[None, :3], buffer[None, :3], v[None, :3], buffer[None, 1:])
    with pytest.raises(harken.InvalidArgument, match=r"^out overlaps itself"):
        torch.vmap(into)(q, q, v, buffer[0].expand_as(q))
    append = torch.vmap(partial(harken.flash_attn_with_kvcache, cache_seqlens=0))
    with pytest.raises(harken.InvalidArgument, match=r"^k_cache overlaps itself"):
        append(q, buffer[0].expand_as(q), torch.zeros_like(q), v, v)
    want = torch.vmap(flash_attn_func)(q[:2], buffer[::2], v[:2])
    assert_same_bits(torch.vmap(into)(q[:2], buffer[::2], v[:2], buffer[1::2]), want)
    append(q, buffer, buffer, v, v)  # One cache for the same keys and values, as in an eager call.
    assert_same_bits(buffer, v)


def test_overlap_agrees_with_a_list_of_elements():
    from harken.torch._overlap import overlap

    torch.manual_seed(0)
    places = torch.arange(200)
    for _ in range(500):
        a, b = (
            places.as_strided(torch.randint(4, (3,)).tolist(), torch.randint(12, (3,)).tolist(), offset)
            for offset in torch.randint(20, (2,)).tolist()
        )
        assert overlap(a, b) == bool(set(a.flatten().tolist()) & set(b.flatten().tolist()))


def test_vmap_over_the_backward_pass_of_an_eager_call():
    (q, k, v), (douts,) = seeded(3, 1, 8, 2, 16), seeded(1, 3, 1, 8, 2, 16)
    out = flash_attn_func(q.requires_grad_(), k, v)

    def dq(dout):
        return torch.autograd.grad(out, q, dout, retain_graph=True)[0]

    assert_same_bits(torch.vmap(dq)(douts), torch.stack([dq(dout) for dout in douts]))


@pytest.mark.parametrize("name", NAMES)
def test_vmap_over_an_empty_axis(name):
    call = Positional(name)
    tensors = [x.detach() for x in call.tensors()]
    found = torch.vmap(lambda *tensors: (*call(*tensors), tensors[0]))(*(x[None][:0] for x in tensors))[:-1]
    assert [(x.shape, x.dtype) for x in found] == [((0, *x.shape), x.dtype) for x in call(*tensors)]


def test_an_empty_vmap_has_a_gradient_of_zeros():
    (k,) = seeded(1, 1, 8, 2, 16)
    dk = torch.func.grad(lambda k: torch.vmap(lambda q: flash_attn_func(q, k, k))(k[None][:0]).sum())(k)
    assert torch.equal(dk, torch.zeros_like(k))


def test_a_gradient_through_vmap_blames_out():
    q, k, out = seeded(3, 2, 1, 8, 2, 16)
    with pytest.raises(harken.Unsupported, match=r"^q requires a gradient, which a call with out="):
        torch.vmap(into)(q.requires_grad_(), k, k, out)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_watched_call_refuses_to_write_a_negated_view(name):
    function, keywords = make(name, LENGTH)
    for written in WRITTEN[name]:
        with pytest.raises(harken.InvalidArgument, match=f"^{written} is a lazily negated view"):
            profiled(function)(**keywords | {written: torch._neg_view(keywords[written])})
