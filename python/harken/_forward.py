"""The one path from the attention functions to the library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from harken import _arguments, _native
from harken._frameworks import framework_of
from harken._traced import is_traced

NO_WINDOW = (-1, -1)
_DEFAULT_INVARIANCE = "batch"
_PLAIN_BOUND = 2**30
OUT, SLOPES, SINK, BLOCK_TABLE, MAX_SEQLEN_Q = 3, 4, 5, 6, 11  # Places among a call's tensors.


class Options(NamedTuple):
    """What the native module takes. A plain tuple of the same fields is quicker to make."""

    softmax_scale: float | None
    softcap: float
    causal: bool
    left: int = -1
    right: int = -1
    invariance: int = 0
    wants_lse: bool = False
    form: int = 0
    dropout_p: float = 0.0
    wants_s_dmask: bool = False


@dataclass(frozen=True)
class DryRun:
    """Given as `provider`, makes a call return the name of the provider that would run it."""

    provider: object


def _window(value: Any) -> tuple[int, int]:
    """Plain bounds pass unconverted. That is quicker, and lets a compiler keep them symbolic."""
    if type(value) is tuple and len(value) == 2:
        left, right = value
        if type(left) is type(right) is int and -1 <= left < _PLAIN_BOUND and -1 <= right < _PLAIN_BOUND:
            return left, right
    return _arguments.window(value)


def forward(
    native: Callable[..., Any],
    form: int,
    tensors: tuple[Any, ...],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: object,
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
    return_softmax_lse: bool,
    invariance: str,
    provider: Any,
) -> Any:
    """`native` is _native.forward or _native.kvcache. _native.pyi gives the meaning of `form` and the tensors' order.

    A GPU call has microseconds to spend here, so the usual types and values pass without a function call.
    """
    traced = is_traced(tensors[0], tensors)
    if softmax_scale is not None and type(softmax_scale) is not float:
        softmax_scale = _arguments.number("softmax_scale", softmax_scale)
    if type(softcap) is not float:
        softcap = _arguments.number("softcap", softcap)
    if not (type(causal) is type(deterministic) is type(return_attn_probs) is type(return_softmax_lse) is bool):
        causal = _arguments.flag("causal", causal)
        deterministic = _arguments.flag("deterministic", deterministic)
        return_attn_probs = _arguments.flag("return_attn_probs", return_attn_probs)
        return_softmax_lse = _arguments.flag("return_softmax_lse", return_softmax_lse)
    if not traced and window_size is NO_WINDOW:  # PyTorch 2.11 cannot trace `is` between tuples.
        left = right = -1
    else:
        left, right = _window(window_size)
    invariance_code = 0 if invariance is _DEFAULT_INVARIANCE else _arguments.invariance(invariance)
    if type(dropout_p) is not float or dropout_p:
        dropout_p = _arguments.probability("dropout_p", dropout_p)
        if dropout_p and return_attn_probs and len(tensors) > MAX_SEQLEN_Q:
            maxima = map(_arguments.true_maximum, ("max_seqlen_q", "max_seqlen_k"), tensors[MAX_SEQLEN_Q:])
            tensors = (*tensors[:MAX_SEQLEN_Q], *maxima)
    dry_run = False
    if provider is not None:
        if isinstance(provider, DryRun):
            dry_run, provider = True, provider.provider
        provider = None if provider is None else _arguments.provider(provider)

    wants_lse = return_softmax_lse or return_attn_probs
    options = (
        softmax_scale,
        softcap,
        causal,
        left,
        right,
        invariance_code,
        wants_lse,
        form,
        dropout_p,
        return_attn_probs,
    )
    if traced and not dry_run:
        from harken.torch import _tracing  # It imports PyTorch.

        if native is _native.forward:
            result = _tracing.attend(tensors, Options(*options), provider, deterministic)
        else:
            result = _tracing.attend_to_cache(tensors, Options(*options), provider)
        return result[: 3 if return_attn_probs else 2] if wants_lse else result[0]
    needs_gradient = False
    if native is _native.forward and tensors[BLOCK_TABLE] is None:
        framework = framework_of(type(tensors[0]))
        if framework.is_autocasting() and tensors[OUT] is None:  # A given `out` fixes the type.
            tensors = framework.autocast(*tensors[:OUT]) + tensors[OUT:]
        needs_gradient = framework.records(tensors[0], tensors[1], tensors[2], tensors[SINK])
    if needs_gradient:
        from harken import _autograd  # It imports PyTorch.

        result = _autograd.attend(tensors, Options(*options), provider, deterministic, dry_run)
    else:
        result = native(framework_of, tensors, options, provider, dry_run)
    if dry_run:
        return result
    return result[: 3 if return_attn_probs else 2] if wants_lse else result[0]
