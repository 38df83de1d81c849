"""Attention and its gradients on PyTorch tensors, without autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_legacy_batchedtensor

from harken import _native
from harken._errors import Unsupported
from harken._forward import OUT, Options
from harken._frameworks import Framework, framework_of
from harken._traced import is_traced


class Results(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    s_dmask: torch.Tensor | None = None
    seed: torch.Tensor | None = None


class Gradients(NamedTuple):
    """In the inputs' form: for a stacked qkv, `q` is the whole gradient, and `k` and `v` are None."""

    q: torch.Tensor
    k: torch.Tensor | None
    v: torch.Tensor | None
    sink: torch.Tensor | None  # In float32.


def out_shape(q: torch.Tensor, k: torch.Tensor | None, v: torch.Tensor | None) -> tuple[int, ...]:
    """The values are in the last tensor given, and q is a stacked qkv if it is the only one."""
    if k is None:
        return (*q.shape[:-3], *q.shape[-2:])
    return (*q.shape[:-1], (k if v is None else v).shape[-1])


def is_rounded(q: torch.Tensor) -> bool:
    """Whether `out` drops bits that the backward pass needs. Its remainder, a byte for each element, keeps them."""
    return q.dtype in (torch.bfloat16, torch.float16)


def empty_remainder(q: torch.Tensor, k: torch.Tensor | None, v: torch.Tensor | None) -> torch.Tensor:
    return q.new_empty(out_shape(q, k, v), dtype=torch.uint8)


def merge_remainders(
    framework_of: Callable[[type], Framework], states: tuple[Any, ...], provider: str | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The merged out, lse and remainder, from out_a, lse_a, out_b, lse_b and the two remainders."""
    remainder = states[0].new_empty(states[0].shape, dtype=torch.uint8)
    return *_native.merge(framework_of, (*states, remainder), provider), remainder


@dataclass(frozen=True)
class Attention:
    """A dense or packed call, apart from its tensors. _native.pyi gives their order; here `out` is None."""

    options: Options
    provider: str | None
    deterministic: bool
    framework_of: Callable[[type], Framework] = framework_of

    def require_backward(self, tensors: tuple[Any, ...]) -> None:
        """Raises now whatever the backward pass would raise after a whole forward pass of a model."""
        _native.backward(self.framework_of, tensors, self.options, self.provider, None)

    def has_backward(self, tensors: tuple[Any, ...]) -> bool:
        try:
            self.require_backward(tensors)
        except Unsupported:
            return False
        return True

    def forward(self, tensors: tuple[Any, ...], remainder: torch.Tensor | None = None) -> Results:
        """Fills `remainder`, if it is given."""
        return Results(*_native.forward(self.framework_of, tensors, self.options, self.provider, False, remainder))

    def forward_with_remainder(self, tensors: tuple[Any, ...]) -> tuple[Results, torch.Tensor | None]:
        """For a call that is known to be valid."""
        if self._is_traced(tensors[0], tensors):
            from harken.torch import _tracing  # It imports this module.

            return _tracing.forward_pass(tensors, self.options, self.provider, self.deterministic, True)
        remainder = empty_remainder(*tensors[:OUT]) if is_rounded(tensors[0]) else None
        return self.forward(tensors, remainder), remainder

    def backward(
        self,
        tensors: tuple[Any, ...],
        results: Results,
        dout: torch.Tensor,
        dlse: torch.Tensor | None = None,
        remainder: torch.Tensor | None = None,
    ) -> Gradients:
        """The out and lse of `results` may have been merged over further keys. `remainder` is that very out's."""
        if self._is_traced(dout, tensors) or is_legacy_batchedtensor(dout):  # As from is_grads_batched.
            from harken.torch import _tracing  # It imports this module.

            call = _tracing.attention_call(tensors, self.options, self.provider, self.deterministic, results.seed)
            return _tracing.backward_pass(call, results, dout, dlse, remainder)
        q, k, v, _, _, sink, *_ = tensors
        dk, dv = (None if x is None else q.new_empty(x.shape) for x in (k, v))
        dsink = None if sink is None else q.new_empty(sink.shape, dtype=torch.float32)
        gradients = Gradients(q.new_empty(q.shape), dk, dv, dsink)
        self.backward_into(gradients, tensors, results, dout, dlse, remainder)
        return gradients

    def backward_into(
        self,
        gradients: Gradients,
        tensors: tuple[Any, ...],
        results: Results,
        dout: torch.Tensor,
        dlse: torch.Tensor | None,
        remainder: torch.Tensor | None = None,
    ) -> None:
        # A saved tensor may come back from a hook, or from vmap, as a slice of another.
        if remainder is not None and (remainder.storage_offset() % 8 or not remainder.is_contiguous()):
            remainder = remainder.clone(memory_format=torch.contiguous_format)
        deterministic = self.deterministic or torch.are_deterministic_algorithms_enabled()
        stacked = [x for x in gradients[:3] if x is not None]
        parts = stacked if len(stacked) == 3 else (*stacked[:-1], *stacked[-1].unbind(-3))
        arguments = (results.lse, results.seed, dout, dlse, *parts, gradients.sink, deterministic, remainder)
        inputs = (*tensors[:OUT], results.out, *tensors[OUT + 1 :])
        _native.backward(self.framework_of, inputs, self.options, self.provider, arguments)

    def _is_traced(self, tensor: torch.Tensor, others: tuple[Any, ...]) -> bool:
        """An operator's kernel has a `framework_of` of its own, and has been seen already."""
        return self.framework_of is framework_of and is_traced(tensor, others)
