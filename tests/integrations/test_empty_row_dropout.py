"""Dropout in the rows of queries that see no key."""

import pytest
import torch

from harken.integrations.transformers import _layer, _masks
from integrations.models import relative_error

KEYS, PADDING, DROPOUT = 32, 20, 0.25


@pytest.mark.parametrize("traced", [False, True])
def test_the_result_and_its_gradients_share_one_mask(traced: bool) -> None:
    """With the identity for V, the result shows which weights were dropped."""
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, 2, KEYS, KEYS)
    inputs = q, k, v = [x.requires_grad_() for x in (q.clone(), k.clone(), torch.eye(KEYS).repeat(1, 2, 1, 1))]
    mask = _masks.from_function("batch", 1, KEYS, KEYS, attention_mask=(torch.arange(KEYS) >= PADDING)[None])
    attend = torch.compile(_layer.attention, fullgraph=True, backend="aot_eager") if traced else _layer.attention
    found = attend("batch", torch.nn.Identity(), q, k, v, mask, DROPOUT)[0].transpose(1, 2)[:, :, :PADDING]
    kept = found.detach() != 0
    assert abs(kept.float().mean() - (1 - DROPOUT)) < 0.05

    scores = q[:, :, :PADDING] @ k.mT * KEYS**-0.5 + torch.finfo(torch.float32).min
    want, weights = (scores.softmax(-1) * kept / (1 - DROPOUT)) @ v, torch.randn_like(found)
    results = [(out, *torch.autograd.grad(out, inputs, weights)) for out in (found, want)]
    assert all(relative_error(ours, truth) < 5e-5 for ours, truth in zip(*results, strict=True))
