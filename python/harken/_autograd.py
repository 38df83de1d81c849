"""Attention and merging under PyTorch's autograd. Only calls that need a gradient come here."""

from collections.abc import Callable
from typing import Any

import torch

from harken import _native
from harken._backward import Attention, Results
from harken._errors import InvalidArgument, Unsupported
from harken._forward import MAX_SEQLEN_Q, OUT, SINK, SLOPES, Options
from harken._frameworks import framework_of


def first_order(body: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Makes a Function's backward of `body(ctx, saved_tensors, *incoming)`, whose own derivative is an error.

    PyTorch's once_differentiable gives zeros instead, unless an incoming gradient happens to require a gradient.
    """

    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            gradients = body(ctx, saved, *(None if x is None else _in_memory(x) for x in incoming))
        if not torch.is_grad_enabled():
            return gradients
        return tuple(None if x is None else _NoDerivative.apply(x, *saved, *incoming) for x in gradients)

    return backward


def _in_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Autograd also passes sparse gradients, lazily negated ones, and zeros without storage."""
    if gradient.layout is not torch.strided:  # vmap has no rule for to_dense, even of a dense tensor.
        gradient = gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def refuse_second_derivative(ctx: Any, *_incoming: Any) -> Any:
    raise Unsupported("harken has no second derivatives, and this result depends on the gradient of attention")


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, gradient: torch.Tensor, *_sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    backward = staticmethod(refuse_second_derivative)


def attend(tensors: tuple[Any, ...], options: Options, provider: str | None, deterministic: bool, dry_run: bool) -> Any:
    """As _native.forward, for a call whose inputs require a gradient."""
    attention, out, slopes = (
        Attention(options._replace(wants_lse=True), provider, deterministic),
        tensors[OUT],
        tensors[SLOPES],
    )
    if isinstance(slopes, torch.Tensor):
        framework_of(torch.Tensor).check("alibi_slopes", slopes)
    if out is not None and not isinstance(out, torch.Tensor):
        raise InvalidArgument(f"out is of type {type(out).__name__}; expected a PyTorch tensor, to carry a gradient")
    with torch.no_grad():
        attention.require_backward(tensors)
        if dry_run or out is not None:  # Only the forward pass knows that it writes `out`, which may overlap an input.
            chosen = _native.forward(framework_of, tensors, options, provider, True)
            if dry_run:
                return chosen
    results = _Attend.apply(attention, *tensors[:OUT], None, *tensors[OUT + 1 :])
    # Autograd lets a function write into a view only if it has no other result.
    return results if out is None else (out.copy_(results[0]), *results[1:])


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
        results, remainder = attention.forward_with_remainder(arguments)
        # Lengths' maxima are hints, which may be tensors but are never read.
        is_saved = [isinstance(x, torch.Tensor) and place < MAX_SEQLEN_Q for place, x in enumerate(arguments)]
        tensors = (x if saved else None for x, saved in zip(arguments, is_saved, strict=True))
        ctx.save_for_backward(results.out, results.lse, remainder, *tensors, results.seed)
        ctx.attention = attention
        ctx.others = [None if saved else x for x, saved in zip(arguments, is_saved, strict=True)]
        ctx.set_materialize_grads(False)
        if results.s_dmask is not None:
            ctx.mark_non_differentiable(results.s_dmask)
        return results.out, results.lse, results.s_dmask

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None, _: None
    ) -> tuple[Any, ...]:
        out, lse, remainder, *tensors, seed = saved
        arguments = tuple(
            other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)
        )
        dout = out.new_zeros(()).expand_as(out) if dout is None else dout
        dq, dk, dv, dsink = ctx.attention.backward(arguments, Results(out, lse, seed=seed), dout, dlse, remainder)
        by_place = {0: dq, 1: dk, 2: dv, SINK: dsink}
        return None, *(by_place[place] if needed else None for place, needed in enumerate(ctx.needs_input_grad[1:]))


class Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, provider: str | None, *states: Any) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = _native.merge(framework_of, states, provider)
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else torch.as_tensor(x) for x in states))
        return out, lse

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, dout: torch.Tensor, dlse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = merge_gradients(saved, dout, dlse)
        return None, *(x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad[1:], strict=True))


def merge_gradients(states: Any, dout: torch.Tensor, dlse: torch.Tensor) -> tuple[torch.Tensor, ...]:
    out_a, lse_a, out_b, lse_b = states
    # A side that has seen nothing has no weight, and its `out` may hold anything.
    seen_a, seen_b = lse_a != -torch.inf, lse_b != -torch.inf
    weight_a, weight_b = (lse_a - lse_b).sigmoid().where(seen_a, 0), (lse_b - lse_a).sigmoid().where(seen_b, 0)
    gap = (dout * (out_a.float() - out_b)).sum(-1).mT
    shift = (weight_a * weight_b * gap).where(seen_a & seen_b, 0)
    dout_a, dout_b = (dout * weight.mT[..., None] for weight in (weight_a, weight_b))
    return dout_a, weight_a * dlse + shift, dout_b, weight_b * dlse - shift
