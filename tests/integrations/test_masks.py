"""A mask is followed exactly."""

from itertools import product
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import create_causal_mask

import harken
from harken.integrations.transformers import _calls, register
from integrations.models import Target, assert_matches_eager, padding_mask, random_tokens, tiny


def keys_seen(mask: Any, size: tuple[int, int, int], **options: Any) -> Tensor:
    """With equal scores and one-hot values, the output is positive in the column of each key that a query sees."""
    batch, queries, keys = size
    q, k, v = torch.zeros(batch, 2, queries, 8), torch.zeros(batch, 1, keys, 8), torch.eye(keys).repeat(batch, 1, 1, 1)
    out, _ = AttentionInterface()["harken"](torch.nn.Identity(), q, k, v, mask, **options)
    return out[:, :, 0] > 0


def or_all(visible: Tensor) -> Tensor:
    """As in eager attention, a query that is left no key weighs them all."""
    return visible | ~visible.any(-1, keepdim=True)


def band(queries: int, keys: int, left: int, right: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + right).triu(keys - queries - left)


def test_every_small_mask_is_followed() -> None:
    for bits in product([False, True], repeat=9):
        mask = torch.tensor(bits).view(1, 3, 3)
        assert torch.equal(keys_seen(mask[:, None], (1, 3, 3)), or_all(mask))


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


@pytest.mark.parametrize("bias", [None, torch.zeros(1, 2, 7, 7)], ids=["plain", "biased"])
@pytest.mark.parametrize("form", ["tensor", "function"])
def test_offsets_and_the_mask_both_cut(form: str, bias: Tensor | None) -> None:
    mask, starts = torch.block_diag(band(4, 4, 9, 0), band(3, 3, 9, 0))[None, None], torch.tensor([0, 2, 7])
    if form == "function":
        mask = create_causal_mask(tiny("llama").config, torch.zeros(1, 7, 64), None, None, torch.arange(7)[None] % 4)
    seen = keys_seen(mask, (1, 7, 7), cu_seq_lens_q=starts, cu_seq_lens_k=starts, position_bias=bias)
    assert torch.equal(seen[0], torch.block_diag(*(band(n, n, 9, 0) for n in (2, 2, 3))))


@pytest.mark.parametrize("hidden", [-torch.inf, -1e9, -1e4, torch.finfo(torch.bfloat16).min])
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
    "offsets_without_a_tensors_padding": (
        {"cu_seq_lens_q": STARTS[:2], "cu_seq_lens_k": STARTS[:2], "attention_mask": CAUSAL},
        "cannot be combined with padding",
    ),
}


@pytest.mark.parametrize(("options", "message"), REFUSALS.values(), ids=REFUSALS.keys())
def test_refusals(options: dict[str, Any], message: str) -> None:
    with pytest.raises(harken.Error, match=message):
        tiny("llama")(random_tokens(1, 8), **options)


def test_a_mask_for_other_lengths_is_refused() -> None:
    mask = create_causal_mask(tiny("llama").config, torch.zeros(1, 6, 64), None, None)
    with pytest.raises(harken.InvalidArgument, match=r"\[1, 1, 6, 6\]; expected \[1, 1, 6, 7\]"):
        keys_seen(mask, (1, 6, 7))


@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (3, 1)])
def test_a_batch_of_one_is_shared(queries: int, keys: int) -> None:
    q, k, v = torch.randn(queries, 2, 4, 8), torch.randn(keys, 2, 7, 8), torch.randn(keys, 2, 7, 8)
    out, _ = AttentionInterface()["harken"](torch.nn.Identity(), q, k, v, None, is_causal=False)
    torch.testing.assert_close(out.transpose(1, 2), (q @ k.mT / 8**0.5).softmax(-1) @ v)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.tensor(mask.size()),
        lambda mask: torch.zeros(1, dtype=mask.dtype),
        lambda mask: mask[:, 0],
        lambda mask: mask.to(torch.float64),
        lambda mask: 1.0 - mask,
        lambda mask: torch.ones(6) + mask,
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: mask == 0,
        lambda mask: mask < 0,
    ],
)
def test_a_model_that_computes_with_its_mask_gets_eager_attentions(use: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_calls, "BOOLEAN_MASKS", set())  # Another test may have built a Llama, which runs on SDPA.
    ours, truth = (
        create_causal_mask(tiny("llama", attention).config, torch.zeros(2, 6, 64), padding_mask([6, 4], "right"), None)
        for attention in ("harken", "eager")
    )
    torch.testing.assert_close(use(ours), use(truth), rtol=0, atol=0)
    assert ours.to("cpu", non_blocking=True) is ours  # As accelerate moves a layer's arguments.


@pytest.mark.parametrize("change", [lambda mask: mask.fill_(0), lambda mask: mask.__setitem__(0, 0)])
def test_a_change_in_place_is_refused(change: Any) -> None:
    with pytest.raises(harken.Unsupported, match="changes its attention mask in place"):
        change(create_causal_mask(tiny("llama").config, torch.zeros(1, 6, 64), None, None))


def test_continuous_batching_that_leaves_its_cache_to_attention_is_refused() -> None:
    with pytest.raises(harken.Unsupported, match="continuous batching on harken needs transformers"):
        keys_seen(None, (1, 4, 4), write_index=[], cache=object())


def test_an_old_transformers_is_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("harken.integrations.transformers.transformers.__version__", "5.3.0")
    with pytest.raises(harken.Unsupported, match=r"version 5\.3\.0; harken needs 5\.4"):
        register()


@torch.no_grad()
def test_an_additive_mask_in_float64() -> None:
    tokens, mask = random_tokens(1, 9), torch.full((1, 1, 9, 9), torch.finfo(torch.float64).min, dtype=torch.float64)
    model = tiny("llama")
    torch.testing.assert_close(model(tokens, attention_mask=mask.triu(1)).logits, model(tokens).logits)
