"""Backward cases: the call to time, and the check that its gradients must pass."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch

from harken.bench import masks
from harken.bench.inputs import Inputs, WrongOutputError
from harken.bench.timing import Call
from harken.check.accuracy import EPSILON


def of(forward: Callable[[Inputs], Call], inputs: Inputs) -> Call:
    """Runs the forward pass now, and returns the backward pass alone."""
    leaves = [tensor.requires_grad_() for tensor in (inputs.q, inputs.k, inputs.v)]
    with torch.enable_grad():
        out = forward(inputs)()
    return partial(torch.autograd.grad, out, leaves, inputs.dout, retain_graph=True)


class GradientSample:
    """The float64 gradients of a few KV heads of a few sequences."""

    def __init__(self, inputs: Inputs) -> None:
        case = inputs.case
        q_starts, k_starts = ([0, *accumulate(lens)] for lens in (case.q_lens, case.k_lens))
        q, k, v, dout = (x.detach().flatten(0, -3) for x in (inputs.q, inputs.k, inputs.v, inputs.dout))
        group, longest = case.heads_q // case.heads_kv, case.k_lens.index(inputs.max_k)
        chosen = {
            (0, 0),
            (len(case.q_lens) - 1, case.heads_kv - 1),
            (longest, random.Random(0).randrange(case.heads_kv)),
        }
        self._shapes, self._epsilon = [x.shape for x in (q, k, v)], EPSILON[case.dtype]
        self._parts = []
        for sequence, head in sorted(chosen):
            queries = slice(*q_starts[sequence : sequence + 2]), slice(head * group, (head + 1) * group)
            keys = slice(*k_starts[sequence : sequence + 2]), head
            rows = torch.arange(inputs.max_q, device=q.device)
            biases = masks.biases(case, inputs.masks, rows, queries[1]) if inputs.masks else q.new_zeros(1, 1, 1)
            gradients = _differentiate(q[queries], k[keys], v[keys], dout[queries], case.bounds, biases)
            self._parts.append(((queries, keys, keys), gradients))

    def check(self, pieces: Sequence[torch.Tensor]) -> None:
        """`pieces` is dq, dk and dv, each whole or in as many runs of rows as the others."""
        count = len(pieces) // 3
        for index, (name, shape) in enumerate(zip(("dq", "dk", "dv"), self._shapes, strict=True)):
            gradient = torch.cat([piece.flatten(0, -3) for piece in pieces[index * count : (index + 1) * count]])
            if gradient.shape != shape or not gradient.isfinite().all():
                raise WrongOutputError(f"{name} has the wrong shape, or values that are not finite")
            for places, expected in self._parts:
                bound = 2 * self._epsilon * max(expected[index].norm(), 0.1 * expected[2].norm())
                if (share := (gradient[places[index]] - expected[index]).norm() / bound) > 1:
                    raise WrongOutputError(f"the error of {name} is {share:.3g} times the bound")


def _differentiate(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dout: torch.Tensor, bounds: tuple[int, int], biases: torch.Tensor
) -> list[torch.Tensor]:
    """For one sequence and KV head: q and dout are [Sq, group, D], and k and v [Sk, D]."""
    q, k, v, dout = (x.double() for x in (q, k, v, dout))
    offsets = torch.arange(len(k), device=k.device) - torch.arange(len(k) - len(q), len(k), device=k.device)[:, None]
    hidden, scale = (offsets < -bounds[0]) | (offsets > bounds[1]), q.shape[-1] ** -0.5
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for head, bias in enumerate(biases.expand(q.shape[1], -1, -1)):
        weights = (q[:, head] @ k.T * scale).add_(bias).masked_fill_(hidden, -torch.inf).softmax(-1).nan_to_num_()
        dweights = dout[:, head] @ v.T
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True)) * scale
        dq[:, head] = dscores @ k
        dk += dscores.T @ q[:, head]
        dv += weights.T @ dout[:, head]
    return [dq, dk, dv]
