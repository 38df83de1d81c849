"""Gradients where K and V have a mean, which multiplies whatever error `out` has."""

import torch

from harken.check.accuracy import EPSILON

HALVES = [torch.bfloat16, torch.float16]


def inputs(dtype, device="cpu", queries=128, keys=2048):
    """q, k, v and dout."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries, 0), (keys, 2), (keys, 2), (queries, 0)]
    q, k, v, dout = ((torch.randn(1, n, 2, 64, generator=generator) + mean).to(device, dtype) for n, mean in shapes)
    return q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), dout


def plain(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2)


def gradients(attend, q, k, v, dout):
    return torch.autograd.grad(attend(q, k, v), (q, k, v), dout)


def shares_of_bound(found, q, k, v, dout, rows=slice(None)):
    """The errors of dq and dk, over the larger of 2 eps and twice plain attention's error in the same type."""
    exact = gradients(plain, *(x.detach().double().requires_grad_() for x in (q, k, v)), dout.double())
    epsilon, shares = EPSILON[str(q.dtype).removeprefix("torch.")], []
    for mine, theirs, right in zip(found[:2], gradients(plain, q, k, v, dout), exact, strict=False):
        theirs, right = theirs[:, rows], right[:, rows]
        shares.append(float((mine - right).norm() / (2 * max(epsilon * right.norm(), (theirs - right).norm()))))
    return shares


def assert_accurate(attend, dtype, device="cpu"):
    tensors = inputs(dtype, device)
    assert max(shares_of_bound(gradients(attend, *tensors), *tensors)) <= 1
