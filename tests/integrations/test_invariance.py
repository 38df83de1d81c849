"""Attention's bits inside a model. Other layers' bits depend on the batch, so q, k and v are given."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache
from transformers import masking_utils as masks

import harken
from harken.integrations.transformers import register
from integrations.models import Target, forced_logits, padding_mask, random_tokens, relative_error, tiny

KINDS = {
    "causal": ("llama", masks.create_causal_mask),
    "sliding": ("mistral", masks.create_sliding_window_causal_mask),
    "chunked": ("llama4_text", masks.create_chunked_causal_mask),
    "full": ("bert", masks.create_bidirectional_mask),
    "full_sliding": ("modernbert", masks.create_bidirectional_sliding_window_mask),
}


@pytest.fixture
def _token_invariance() -> Iterator[None]:
    register(invariance="token")
    yield
    register()


def attend(kind: str, config: Any, qkv: Tensor, padding: Tensor, cache: Any = None) -> Tensor:
    q, k, v = qkv
    mask = KINDS[kind][1](config=config, inputs_embeds=q[:, 0], attention_mask=padding, cache=cache)
    if cache is not None:
        k, v = cache.update(k, v, 0)
    return AttentionInterface()["harken"](torch.nn.Identity(), q, k, v, mask)[0]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_row_has_the_same_bits_alone_and_in_any_batch(target: Target, kind: str, side: str) -> None:
    config, padding = tiny(KINDS[kind][0]).config, padding_mask([1, 2, 7, 11, 12], side, target.device)
    qkv = torch.randn(3, 5, 2, 12, 32).to(*target)
    together = attend(kind, config, qkv, padding)
    for rows in ([0], [1], [2], [3], [0, 1], [3, 0], [4, 1]):
        assert torch.equal(attend(kind, config, qkv[:, rows], padding[rows]), together[rows])


@pytest.mark.usefixtures("_token_invariance")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("form", ["image", "bias", "tensor", "function"])
def test_left_padding_changes_no_bit_of_a_masked_row(target: Target, form: str, trains: bool) -> None:
    """Token invariance, because a padded row has more queries. The keys span several tiles."""
    config, bias = tiny("llama").config, torch.randn(1, 2, 337, 337).to(*target)
    qkv = torch.randn(3, 1, 2, 337, 32).to(*target).requires_grad_(trains)

    def real_rows(pads: int) -> Tensor:
        (q, k, v), token = qkv[..., 37 - pads :, :], torch.arange(-pads, 300, device=target.device)[None]
        overlays = {
            "image": {"block_sequence_ids": (token // 100 == 1).long() - 1},
            "function": {"and_mask_function": lambda row, head, query, key: (query - key) % 3 == 0},
        }
        mask = masks.create_causal_mask(config, q[:, 0], token >= 0, None, **overlays.get(form, {}))
        options = {"position_bias": bias[..., 37 - pads :, 37 - pads :]} if form == "bias" else {}
        mask = mask.tensor() if form == "tensor" else mask
        return AttentionInterface()["harken"](torch.nn.Identity(), q, k, v, mask, **options)[0][:, pads:]

    assert torch.equal(real_rows(37), real_rows(0))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_token_generated_from_padding_ignores_the_other_rows(name: str) -> None:
    prompt, mask, following = random_tokens(3, 5), padding_mask([1, 3, 5], "right"), random_tokens(3, 2)
    model = tiny(name)
    alone = forced_logits(model, prompt[:1], mask[:1], following[:1])
    assert relative_error(forced_logits(model, prompt, mask, following)[:1], alone) < 5e-5


@pytest.mark.usefixtures("_token_invariance")
@pytest.mark.parametrize("lengths", [[700], [700, 433]])
@pytest.mark.parametrize("kind", ["causal", "sliding", "chunked"])
def test_steps_have_the_bits_of_a_whole_prefill(target: Target, kind: str, lengths: list[int]) -> None:
    config, padding = tiny(KINDS[kind][0]).config, padding_mask(lengths, "left", target.device)
    if kind != "causal":
        setattr(config, "sliding_window" if kind == "sliding" else "attention_chunk_size", 300)
    qkv = torch.randn(3, len(lengths), 2, 700, 32).to(*target)
    whole, cache, start = attend(kind, config, qkv, padding), DynamicCache(config=config), 0
    for stop in (290, 291, 450, 451, 697, 698, 700):
        step = attend(kind, config, qkv[..., start:stop, :], padding[:, :stop], cache)
        real = padding[:, start:stop].bool()  # Left padding gives the mean of whatever values its call has.
        assert torch.equal(step[real], whole[:, start:stop][real])
        start = stop


@pytest.mark.usefixtures("_token_invariance")
@pytest.mark.parametrize("kind", ["causal", "sliding"])
def test_steps_after_an_image_have_the_bits_of_a_whole_prefill(target: Target, kind: str) -> None:
    """The prefill passes ranges, and a step does not."""
    config, (q, k, v) = tiny(KINDS[kind][0]).config, torch.randn(3, 1, 2, 500, 32).to(*target)
    config.sliding_window = 300 if kind == "sliding" else None
    image = {"block_sequence_ids": (torch.arange(500, device=target.device)[None] // 100 == 1).long() - 1}

    def step(start: int, stop: int, cache: Any) -> Tensor:
        mask = KINDS[kind][1](config, q[:, 0, start:stop], None, cache, **({} if start else image))
        keys = cache.update(k[:, :, start:stop], v[:, :, start:stop], 0)
        return AttentionInterface()["harken"](torch.nn.Identity(), q[:, :, start:stop], *keys, mask)[0]

    cache = DynamicCache(config=config)
    steps = [step(start, stop, cache) for start, stop in pairwise([0, 250, 498, 499, 500])]
    assert torch.equal(torch.cat(steps, 1), step(0, 500, DynamicCache(config=config)))


@pytest.mark.usefixtures("_token_invariance")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_every_call_asks_for_it_and_results_stay_right(monkeypatch: pytest.MonkeyPatch, cache: str) -> None:
    asked = set()

    def record(run: Any, *args: Any, **options: Any) -> Any:
        asked.add((run, options["invariance"]))
        return run(*args, **options)

    for name in ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"):
        monkeypatch.setattr(harken, name, partial(record, getattr(harken, name)))
    prompt, mask, following = random_tokens(3, 4), padding_mask([4, 1, 3], "left"), random_tokens(3, 7)
    tiny("gemma2")(prompt)
    ours, truth = (
        forced_logits(tiny("gemma2", attention), prompt, mask, following, cache_implementation=cache)
        for attention in ("harken", "eager")
    )
    assert relative_error(ours, truth) < 5e-5
    assert [invariance for _, invariance in asked] == ["token"] * 3


@pytest.mark.usefixtures("_token_invariance")
def test_continuous_batching_refuses_it_in_a_sliding_layer() -> None:
    layer, (q, k, v) = tiny("mistral").model.layers[0].self_attn, torch.randn(3, 1, 2, 4, 32)
    with pytest.raises(harken.Unsupported, match="continuous batching drops in sliding layers"):
        AttentionInterface()["harken"](layer, q, k, v, None, write_index=[])


def test_an_unknown_invariance_is_refused() -> None:
    with pytest.raises(harken.InvalidArgument, match="invariance is"):
        register(invariance="row")
