"""Models and masks that need key_ranges or attn_mask, on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import harken
from harken.integrations.transformers import register
from integrations.models import (
    COMMON,
    SLIDING,
    Target,
    assert_as_good,
    assert_matches_eager,
    forced_logits,
    padding_mask,
    random_tokens,
    tiny,
)

FLOAT32 = Target("cpu", torch.float32)
CAUSAL = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
MASKS = {
    "prefix": CAUSAL | (torch.arange(8) < 3),
    "tree": CAUSAL & (torch.arange(8) != torch.arange(8)[:, None] - 1),
    "heads": torch.cat([CAUSAL, CAUSAL.mT] * 2, 1),
}
IMAGE = 2
VISION = {"model_type": "siglip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4, "vision_use_head": False}
TEXT = COMMON | SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
WITH_IMAGES = {
    "gemma3": {"text_config": TEXT, "mm_tokens_per_image": 4},
    "paligemma": {"text_config": TEXT | {"model_type": "gemma2"}, "projection_dim": 64, "hidden_size": 64},
}


def compare(factory: Any, name: str, config: dict[str, Any], *runs: Callable[[Any], Tensor]) -> None:
    """Each run's result, and the gradients of the first one's."""
    results = []
    for attention in ("harken", "eager"):
        torch.manual_seed(1)
        model = factory.from_config(AutoConfig.for_model(name, **config), attn_implementation=attention).eval()
        for parameter in model.parameters():  # Biases and projections of images may start as zeros.
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=0.3)
        outputs = [run(model) for run in runs]
        (outputs[0] * torch.randn_like(outputs[0])).sum().backward()
        found = {key: x.grad.flatten() for key, x in model.named_parameters() if x.grad is not None}
        tables = [gradient for key, gradient in found.items() if "relative" in key]
        results.append([*outputs, torch.cat(list(found.values())), *tables])
    for ours, truth in zip(*results, strict=True):
        assert_as_good(ours, truth, truth)


@pytest.mark.parametrize("hidden", [-torch.inf, -1e4, -2.0])
@pytest.mark.parametrize("name", MASKS)
@torch.no_grad()
def test_a_callers_mask(name: str, hidden: float) -> None:
    tokens, mask = random_tokens(2, 8), torch.where(MASKS[name], 0.0, hidden)
    assert_matches_eager("llama", FLOAT32, lambda model: model(tokens, mask).logits)


@torch.no_grad()
def test_a_hole_inside_a_window() -> None:
    tokens, real = random_tokens(1, 16), (torch.arange(16) != 5)[None]
    assert_matches_eager("mistral", FLOAT32, lambda model: model(tokens, real).logits)


def test_token_invariance_is_refused_where_a_cache_may_have_dropped_keys() -> None:
    register(invariance="token")
    with pytest.raises(harken.Unsupported, match="a bias or a mask tensor in a sliding layer"):
        tiny("mistral")(random_tokens(1, 8), MASKS["prefix"])


@pytest.mark.parametrize("name", WITH_IMAGES)
def test_images_and_prefixes(name: str) -> None:
    tokens, real, following = random_tokens(2, 14), padding_mask([14, 11], "left"), random_tokens(2, 3)
    tokens[0, 1:5] = tokens[1, 3:7] = IMAGE
    kinds = tokens == IMAGE if name == "gemma3" else (torch.arange(14) >= 10).expand(2, 14)
    images = {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": kinds.long()}
    compare(
        AutoModelForImageTextToText,
        name,
        WITH_IMAGES[name] | {"vision_config": VISION, "image_token_index": IMAGE},
        lambda model: model(tokens, attention_mask=real, **images).logits,
        lambda model: forced_logits(model, tokens, real, following, **images),
    )


@pytest.mark.parametrize("kind", ["gemma", "gemma2"])
def test_right_padding_in_the_prefix_s_block(kind: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """A tokenizer pads `token_type_ids` with the prefix's zeros. Only a window then needs a mask to be evaluated."""
    if kind == "gemma":
        monkeypatch.delattr("harken.integrations.transformers._masks.sdpa_mask")
    tokens, real = random_tokens(2, 24), padding_mask([24, 16], "right")
    kinds = (torch.arange(24) >= 5) * real.long()
    text = TEXT if kind == "gemma2" else COMMON | {"num_key_value_heads": 2}
    config = WITH_IMAGES["paligemma"] | {"text_config": text | {"model_type": kind}, "vision_config": VISION}
    compare(
        AutoModelForImageTextToText,
        "paligemma",
        config | {"image_token_index": IMAGE},
        lambda model: model(tokens, attention_mask=real, token_type_ids=kinds).logits,
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_t5(side: str) -> None:
    source, real, target = random_tokens(3, 9), padding_mask([9, 2, 5], side), random_tokens(3, 9)
    real_target = padding_mask([4, 9, 7], "right")
    config = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    compare(
        AutoModelForSeq2SeqLM,
        "t5",
        config | {"decoder_start_token_id": 0},
        lambda model: model(source, real, target, real_target).logits[real_target.bool()],
        lambda model: torch.stack(
            model.generate(
                source,
                attention_mask=real,
                min_new_tokens=3,
                max_new_tokens=3,
                output_logits=True,
                return_dict_in_generate=True,
            ).logits
        ),
    )


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_a_window_and_a_bias_compile_whole_with_any_padding(name: str) -> None:
    tokens, real = random_tokens(2, 12), torch.tensor([[0, 0] + [1] * 10, [1] * 5 + [0] + [1] * 5 + [0]])

    def run(model: Any, wrap: Any = lambda model: model) -> Tensor:
        part = model.get_encoder() if name == "t5" else model
        part.config._attn_implementation = model.config._attn_implementation
        return wrap(part)(tokens, attention_mask=real, use_cache=False)[0][real.bool()]

    torch.compiler.reset()
    whole = partial(torch.compile, fullgraph=True, backend="eager")
    assert_matches_eager(name, FLOAT32, partial(run, wrap=whole), run)


def test_swin() -> None:
    pixels = torch.randn(2, 3, 28, 28)
    config = {"image_size": 28, "patch_size": 2, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 7}
    compare(AutoModel, "swin", config | {"initializer_range": 0.15}, lambda model: model(pixels).last_hidden_state)
