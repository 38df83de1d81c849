"""Attention and its gradients on PyTorch tensors, without autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from harken import _native
from harken._forward import OUT, Options
from harken._frameworks import Framework, framework_of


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

    def forward(self, tensors: tuple[Any, ...]) -> Results:
        return Results(*_native.forward(self.framework_of, tensors, self.options, self.provider, False))

    def backward(
        self, tensors: tuple[Any, ...], results: Results, dout: torch.Tensor, dlse: torch.Tensor | None = None
    ) -> Gradients:
        """The out and lse of `results` may have been merged over further keys."""
        q, k, v, _, _, sink, *_ = tensors
        dk, dv = (None if x is None else q.new_empty(x.shape) for x in (k, v))
        dsink = None if sink is None else q.new_empty(sink.shape, dtype=torch.float32)
        gradients = Gradients(q.new_empty(q.shape), dk, dv, dsink)
        self.backward_into(gradients, tensors, results, dout, dlse)
        return gradients

    def backward_into(
        self,
        gradients: Gradients,
        tensors: tuple[Any, ...],
        results: Results,
        dout: torch.Tensor,
        dlse: torch.Tensor | None,
    ) -> None:
        stacked = [x for x in gradients[:3] if x is not None]
        parts = stacked if len(stacked) == 3 else (*stacked[:-1], *stacked[-1].unbind(-3))
        arguments = (results.lse, results.seed, dout, dlse, *parts, gradients.sink, self.deterministic)
        inputs = (*tensors[:OUT], results.out, *tensors[OUT + 1 :])
        _native.backward(self.framework_of, inputs, self.options, self.provider, arguments)
