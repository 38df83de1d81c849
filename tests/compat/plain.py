"""Inputs, and plain attention in float64 to hold the stand-in's results to."""

from itertools import pairwise

import torch
from contract.gradients import plain_scores

from harken.check.accuracy import EPSILON


def inputs(q_tokens, k_tokens, device="cpu", dtype=torch.bfloat16):
    """q, k, v and dout, with grouped heads."""
    shapes = (*q_tokens, 4, 32), (*k_tokens, 2, 32), (*k_tokens, 2, 32), (*q_tokens, 4, 32)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def expected(q, k, v, dout, q_starts=None, k_starts=None, alibi_slopes=None, kept=1.0, **options):
    """out, lse, dq, dk and dv on the CPU, dense or packed. `kept` multiplies the weights."""
    leaves = [x.detach().cpu().double().requires_grad_() for x in (q, k, v)]
    if q_starts is None:
        q_starts, k_starts = (range(0, x.shape[:2].numel() + 1, x.shape[1]) for x in (q, k))
    queries, keys, values = (x.flatten(0, -3) for x in leaves)
    values = values.repeat_interleave(q.shape[-2] // v.shape[-2], 1)
    slopes = torch.zeros(q.shape[-2]) if alibi_slopes is None else alibi_slopes.cpu()
    outs, lses = [], []
    for rows, columns in zip(pairwise(q_starts), pairwise(k_starts), strict=True):
        scores = plain_scores(queries[slice(*rows)], keys[slice(*columns)], slopes, options)
        outs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1) * kept, values[slice(*columns)]))
        lses.append(scores.logsumexp(-1).T)
    out = torch.cat(outs).reshape(q.shape)
    gradients = torch.autograd.grad(out, leaves, dout.cpu().double())
    return out.detach(), torch.cat(lses).detach().reshape(q.shape[:-1]).mT, *gradients


def assert_near(found, want, dtype=torch.bfloat16):
    """Each whole tensor is within the contract's ε for the type."""
    for place, (x, y) in enumerate(zip(found, want, strict=True)):
        assert x.shape == y.shape
        error = (x.detach().cpu() - y).norm() / y.norm()
        assert error <= EPSILON[str(dtype).removeprefix("torch.")], f"result {place} is off by {error:.2g}"


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_lse(found, want):
    torch.testing.assert_close(found.cpu(), want.float(), atol=5e-3, rtol=1e-4)
