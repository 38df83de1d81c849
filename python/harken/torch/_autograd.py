"""The derivatives of attention and merging. One definition of each serves eager calls and operators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harken import _arguments, _native
from harken._errors import InvalidArgument, Unsupported
from harken._fields import TENSORS, Call, differentiable, read_by
from harken._frameworks import framework_of
from harken._native import BACKWARD, FORWARD, MERGE
from harken.torch import _passes
from harken.torch._shapes import has_remainder, is_rounded


@dataclass(frozen=True)
class Derivative:
    inputs: tuple[str, ...]  # Those that may require a gradient.
    outputs: tuple[str, ...]
    reads: tuple[str, ...]  # The fields and results that `gradients` needs.
    # From those with dout and dlse, and whether the forward pass was an operator, to each input's gradient.
    gradients: Callable[[Call, bool], Call]


def function_of(derivative: Derivative, name: str, is_operator: bool) -> Any:
    """An autograd function whose `apply(run, call, names, *values)` returns the outputs of `run(call)`.

    The values are those of the named fields, given again where autograd sees them. Both kinds of function save the same
    tensors in the same order, since a checkpoint may run one in place of the other.
    """

    def forward(ctx: Any, run: Callable[[Call], Call], call: Call, names: tuple[str, ...], *_values: Any) -> Any:
        results = run(call)
        known = call | results
        if "out_remainder" in known and not has_remainder(call):  # An operator returns an empty one.
            del known["out_remainder"]
        ctx.names, ctx.saved_names = names, [x for x in tensors if isinstance(known.get(x), Tensor)]
        ctx.save_for_backward(*[known.pop(x) for x in ctx.saved_names])
        ctx.others = {x: value for x, value in known.items() if x in fields and not isinstance(value, Tensor)}
        ctx.set_materialize_grads(False)
        if "s_dmask" in results:
            ctx.mark_non_differentiable(results["s_dmask"])
        return tuple(map(results.get, derivative.outputs))

    def differentiate(ctx: Any, saved: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
        call = ctx.others | dict(zip(ctx.saved_names, saved, strict=True)) | {"dout": dout, "dlse": dlse}
        needs = dict(zip(ctx.names, ctx.needs_input_grad[3:], strict=False))
        if needs.get("attn_mask"):
            call["wants_dattn_mask"] = True
        gradients = derivative.gradients(call, is_operator)
        return None, None, None, *(gradients[x] if needed else None for x, needed in needs.items())

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        return differentiate(ctx, ctx.saved_tensors, *map(_in_memory, incoming))

    fields, tensors = frozenset(derivative.reads), [x for x in derivative.reads if x in TENSORS]
    # An operator's, like the node of a built-in one, serves just the transform whose turn it is. Its backward pass is
    # made of operators, which refuse a second derivative themselves.
    base = torch.autograd.function._SingleLevelFunction if is_operator else torch.autograd.Function
    methods: dict[str, Any] = {"forward": forward, "backward": backward if is_operator else first_order(differentiate)}
    return type(name, (base,), {key: staticmethod(method) for key, method in methods.items()})


def first_order(body: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Makes a Function's backward of `body(ctx, saved_tensors, *incoming)`, whose own derivative is an error.

    PyTorch's once_differentiable gives zeros instead, unless an incoming gradient happens to require a gradient.
    """

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            gradients = body(ctx, saved, *map(_in_memory, incoming))
        if not torch.is_grad_enabled():
            return gradients
        return tuple(None if x is None else _NoDerivative.apply(x, *saved, *incoming) for x in gradients)

    return backward


def _in_memory(gradient: Tensor | None) -> Tensor | None:
    """Autograd also passes sparse gradients, lazily negated ones, and zeros without storage."""
    if gradient is None:
        return None
    if gradient.layout is not torch.strided:  # vmap has no rule for to_dense, even of a dense tensor.
        gradient = gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def _refuse_second_derivative(ctx: Any, *_incoming: Any) -> Any:
    raise Unsupported("harken has no second derivatives, and this result depends on the gradient of attention")


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.detach()

    backward = staticmethod(_refuse_second_derivative)


def _attention_gradients(call: Call, is_operator: bool) -> Call:
    if "out_remainder" not in call and is_rounded(call["q"]):  # It was made, or traced, as if it needed no gradient.
        with torch.no_grad():
            call |= _passes.forward_operator(call | {"will_train": True, "out": None})
    if call["dout"] is None:
        call["dout"] = call["out"].new_zeros(()).expand_as(call["out"])
    return _passes.backward(call, is_operator)


def _merge_gradients(call: Call, _is_operator: bool) -> Call:
    out_a, lse_a, out_b, lse_b = (torch.as_tensor(call[name]) for name in ("out_a", "lse_a", "out_b", "lse_b"))
    dout = torch.zeros_like(out_a) if call["dout"] is None else call["dout"]
    dlse = torch.zeros_like(lse_a) if call["dlse"] is None else call["dlse"]
    # A side that has seen nothing has no weight, and its `out` may hold anything.
    seen_a, seen_b = lse_a != -torch.inf, lse_b != -torch.inf
    weight_a, weight_b = (lse_a - lse_b).sigmoid().where(seen_a, 0), (lse_b - lse_a).sigmoid().where(seen_b, 0)
    gap = (dout * (out_a.float() - out_b)).sum(-1).mT
    shift = (weight_a * weight_b * gap).where(seen_a & seen_b, 0)
    dout_a, dout_b = (dout * weight.mT[..., None] for weight in (weight_a, weight_b))
    return {"out_a": dout_a, "lse_a": weight_a * dlse + shift, "out_b": dout_b, "lse_b": weight_b * dlse - shift}


ATTENTION = Derivative(
    differentiable(FORWARD),
    ("out", "lse", "s_dmask", "out_remainder"),
    (*read_by(BACKWARD), "block_table", "v_block_table"),  # With these two, the backward pass fails as it should.
    _attention_gradients,
)
MERGING = Derivative(differentiable(MERGE), ("out", "lse"), read_by(MERGE), _merge_gradients)
ATTENTION_BACKWARD = Derivative(
    ("dout", "dlse", "out", "lse", *ATTENTION.inputs),
    ("dq", "dk", "dv", "dsink", "dattn_mask"),
    (),
    _refuse_second_derivative,
)

_Attend, _Merge = function_of(ATTENTION, "Attention", False), function_of(MERGING, "Merge", False)
_CONSTANTS = [name for name in read_by(FORWARD) if name in TENSORS and name not in ATTENTION.inputs]


def _apply(function: Any, derivative: Derivative, operation: int, call: Call) -> Call:
    run, names = partial(_native.run, framework_of, operation), derivative.inputs
    outputs = function.apply(run, call, names, *map(call.get, names))
    return dict(zip(derivative.outputs, outputs, strict=True))


def check(call: Call) -> None:
    """What the library cannot see of a call that needs a gradient, as it runs with gradients off."""
    for name in _CONSTANTS:
        if isinstance(tensor := call.get(name), Tensor) and tensor.requires_grad:
            framework_of(Tensor).refuse_gradient(name, tensor)
    if (out := call.get("out")) is not None and not isinstance(out, Tensor):
        raise InvalidArgument(f"out is of type {type(out).__name__}; expected a PyTorch tensor, to carry a gradient")


def attend(call: Call) -> Call:
    """An eager call whose inputs require a gradient."""
    check(call)
    call, out = _arguments.checked(call) | {"will_train": True}, call.get("out")
    if out is None:
        return _apply(_Attend, ATTENTION, FORWARD, call)
    with torch.no_grad():
        _native.choose(framework_of, FORWARD, call)  # `out` may overlap an input, or have the wrong shape.
    # Autograd lets a function write into a view only if it has no other result.
    results = _apply(_Attend, ATTENTION, FORWARD, call | {"out": None})
    return results | {"out": out.copy_(results["out"])}


def merge(call: Call) -> Call:
    return _apply(_Merge, MERGING, MERGE, call)
