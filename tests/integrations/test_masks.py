"""A mask is followed exactly."""

from itertools import product
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import create_causal_mask

import harken
from harken.integrations.transformers import _layout, _masks, register
from integrations.models import Target, assert_matches_eager, padding_mask, random_tokens, tiny


def keys_seen(mask: Any, size: tuple[int, int, int], **options: Any) -> Tensor:
    """With equal scores and one-hot values, the output is positive in the column of each key that a query sees."""
    batch, queries, keys = size
    q, k, v = torch.zeros(batch, 2, queries, 8), torch.zeros(batch, 1, keys, 8), torch.eye(keys).repeat(batch, 1, 1, 1)
    out, _ = AttentionInterface()["harken"](torch.nn.Identity(), q, k, v, mask, **options)
    return out[:, :, 0] > 0


def band(queries: int, keys: int, left: int, right: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + right).triu(keys - queries - left)


def is_general(mask: Tensor) -> bool:
    """Whether it needs arguments that GPU providers lack."""
    layout = _masks.from_tensor(mask[:, None], tuple(mask.shape), None)
    return layout.ranges is not None or layout.mask is not None


def test_ranges_that_were_made_for_other_keys_are_refused() -> None:
    prefix = band(6, 6, 6, 0) | (torch.arange(6) < 3)
    layout = _masks.from_tensor(prefix[None, None], (1, 6, 6), None)
    assert layout.ranges is not None
    with pytest.raises(harken.InvalidArgument, match=r"is for \(batch, queries, keys\) = \(1, 6, 6\)"):
        keys_seen(layout, (1, 6, 8))


def test_every_small_mask_is_followed() -> None:
    for bits in product([False, True], repeat=9):
        mask = torch.tensor(bits).view(1, 3, 3)
        assert torch.equal(keys_seen(mask[:, None], (1, 3, 3)), mask)
    assert not any(is_general(band(3, 3, left, right)[None]) for left, right in product(range(3), repeat=2))


@pytest.mark.parametrize("seed", range(40))
def test_sequences_with_holes_under_one_window(seed: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_layout, "PIECE", 2000)
    torch.manual_seed(seed)
    left, right = (int(bound) for bound in torch.tensor([0, 1, 3, 99])[torch.randint(4, (2,))])
    mask = torch.zeros(2, 20, 24, dtype=torch.bool)
    for row in mask:
        blocks = torch.block_diag(*(band(q, k, left, right) for q, k in torch.randint(1, 7, (3, 2)).tolist()))
        queries, keys = (torch.randperm(row.shape[axis])[: blocks.shape[axis]].sort().values for axis in (0, 1))
        row[queries[:, None], keys] = blocks
    assert torch.equal(keys_seen(mask[:, None], (2, 20, 24)), mask)
    assert not is_general(mask)
    bias = {"position_bias": torch.zeros(1, 2, 20, 24)}
    assert torch.equal(keys_seen(mask[:, None], (2, 20, 24), **bias), mask)

    mask[tuple(torch.randint(size, ()) for size in mask.shape)] ^= True
    assert torch.equal(keys_seen(mask[:, None], (2, 20, 24)), mask)
    assert torch.equal(keys_seen(mask[:, None], (2, 20, 24), **bias), mask)


def test_a_long_mask_is_read_in_pieces(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_layout, "PIECE", 200)
    tokens, mask = random_tokens(3, 19), padding_mask([19, 4, 12], "right")
    assert_matches_eager("gemma2", Target("cpu", torch.float32), lambda model: model(tokens, mask).logits[mask.bool()])


@pytest.mark.parametrize(
    ("options", "left", "right"),
    [
        ({}, 9, 9),
        ({"is_causal": True}, 9, 0),
        ({"sliding_window": 3, "is_causal": True}, 2, 0),
        ({"sliding_window": 3, "is_causal": False}, 2, 2),
        ({"sliding_window": (3, 1), "is_causal": False}, 3, 1),
    ],
)
def test_without_a_mask_the_keywords_decide(options: dict[str, Any], left: int, right: int) -> None:
    assert torch.equal(keys_seen(None, (1, 7, 7), **options)[0], band(7, 7, left, right))


def test_offsets_and_the_mask_both_cut() -> None:
    mask, starts = torch.block_diag(band(4, 4, 9, 0), band(3, 3, 9, 0)), torch.tensor([0, 2, 7])
    seen = keys_seen(mask[None, None], (1, 7, 7), cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    assert torch.equal(seen[0], torch.block_diag(*(band(n, n, 9, 0) for n in (2, 2, 3))))


@pytest.mark.parametrize("hidden", [-torch.inf, -1e9, torch.finfo(torch.bfloat16).min])
@torch.no_grad()
def test_a_callers_additive_mask(target: Target, hidden: float) -> None:
    tokens = random_tokens(2, 12, device=target.device)
    visible = torch.block_diag(band(7, 7, 3, 0), band(5, 5, 3, 0)).to(target.device)
    mask = torch.where(visible, 0.0, hidden)[None, None]
    assert_matches_eager("llama", target, lambda model: model(tokens, mask.to(model.dtype)).logits)


CAUSAL = band(8, 8, 8, 0)[None, None]
STARTS = torch.tensor([0, 3, 8])
REFUSALS = {
    "integers": ({"attention_mask": CAUSAL.long()}, "dtype torch.int64"),
    "shape": ({"attention_mask": CAUSAL[..., :5]}, r"shape \[1, 1, 8, 5\]; expected \[1, 1, 8, 8\]"),
    "rank": ({"attention_mask": CAUSAL[0]}, "expected 2 or 4 dimensions"),
    "weights": ({"output_attentions": True}, "output_attentions"),
    "one_offset": ({"cu_seq_lens_q": STARTS}, "need each other"),
    "padded_offsets": (
        {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS, "attention_mask": (torch.arange(8) > 0)[None]},
        "cannot be combined with padding",
    ),
    "offsets_and_bias": (
        {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS, "attention_mask": torch.where(CAUSAL, 0.0, -2.0)},
        "cannot be combined with a bias",
    ),
}


@pytest.mark.parametrize(("options", "message"), REFUSALS.values(), ids=REFUSALS.keys())
def test_refusals(options: dict[str, Any], message: str) -> None:
    with pytest.raises(harken.Error, match=message):
        tiny("llama")(random_tokens(1, 8), **options)


def test_a_mask_for_other_lengths_is_refused() -> None:
    mask = create_causal_mask(tiny("llama").config, torch.zeros(1, 6, 64), None, None)
    with pytest.raises(harken.InvalidArgument, match=r"\(1, 6, 6\), not \(1, 6, 7\)"):
        keys_seen(mask, (1, 6, 7))


@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (3, 1)])
def test_a_batch_of_one_is_shared(queries: int, keys: int) -> None:
    q, k, v = torch.randn(queries, 2, 4, 8), torch.randn(keys, 2, 7, 8), torch.randn(keys, 2, 7, 8)
    out, _ = AttentionInterface()["harken"](torch.nn.Identity(), q, k, v, None, is_causal=False)
    torch.testing.assert_close(out.transpose(1, 2), (q @ k.mT / 8**0.5).softmax(-1) @ v)


def test_a_model_with_its_own_attention_is_refused() -> None:
    with pytest.raises(harken.Unsupported, match="outside transformers' attention interface"):
        tiny("bloom")(random_tokens(1, 8))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask.size(),
        lambda mask: mask.dtype,
        lambda mask: mask[:, 0],
        lambda mask: 1.0 - mask,
        lambda mask: ~mask,
        lambda mask: mask == 0,
        lambda mask: mask < 0,
    ],
)
def test_a_mask_used_as_a_tensor_names_the_cause(use: Any) -> None:
    mask = create_causal_mask(tiny("llama").config, torch.zeros(1, 6, 64), None, None)
    with pytest.raises(harken.Unsupported, match="outside transformers' attention interface"):
        use(mask)
    assert not hasattr(mask, "to")  # accelerate asks before it moves a layer's arguments.


def test_an_old_transformers_is_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("harken.integrations.transformers.transformers.__version__", "5.9.0")
    with pytest.raises(harken.Unsupported, match=r"version 5\.9\.0; harken needs 5\.27"):
        register()
