"""Packed samples in models that cut their masks, count chunks by position, or pool their keys."""

from functools import partial
from typing import Any

import pytest
import torch
from transformers import DeepseekV4ForCausalLM, Gemma4ForConditionalGeneration, MiniMaxM3VLForCausalLM

from harken import Unsupported
from integrations.models import Target, assert_matches_eager, gradients, padding_mask, random_tokens, relative_error
from integrations.sweep.runner import _build, _config, _sharpened

EXACT = Target("cpu", torch.float32)
POSITIONS = {"position_ids": torch.cat([torch.arange(7), torch.arange(12)])[None]}
OFFSETS = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 7, 19], dtype=torch.int32))


def shrunk(kind: Any, **settings: Any) -> Any:
    config = _config(kind, 2)
    text = config.get_text_config()
    for name, value in settings.items():
        setattr(text, name, value)
    return _sharpened(_build(kind, config, "harken"))


@torch.no_grad()
def assert_kept_apart(model: Any, **arguments: Any) -> None:
    tokens = random_tokens(1, 19)
    packed = model(input_ids=tokens, **arguments).logits[:, 7:]
    assert relative_error(packed, model(input_ids=tokens[:, 7:]).logits) < 5e-5


def test_gemma_4_cuts_the_mask_of_layers_that_share_their_keys() -> None:
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = shrunk(Gemma4ForConditionalGeneration, **layers, num_kv_shared_layers=2)
    assert_kept_apart(model, **POSITIONS, attention_mask=torch.ones(1, 19, dtype=torch.long))


@pytest.mark.parametrize("packing", [POSITIONS, OFFSETS, POSITIONS | OFFSETS], ids=["positions", "offsets", "both"])
@pytest.mark.parametrize("kind", [DeepseekV4ForCausalLM, MiniMaxM3VLForCausalLM])
@torch.no_grad()
def test_pooled_keys_refuse_samples(kind: Any, packing: dict[str, Any]) -> None:
    with pytest.raises(Unsupported, match="pools the keys of neighbouring tokens"):
        shrunk(kind)(random_tokens(1, 19), use_cache=False, **packing)


def test_deepseek_v4_without_compressors_takes_offsets() -> None:
    layers = ["sliding_attention"] * _config(DeepseekV4ForCausalLM, 2).num_hidden_layers
    assert_kept_apart(shrunk(DeepseekV4ForCausalLM, layer_types=layers), **OFFSETS, use_cache=False)


@torch.no_grad()
def test_llama_4_counts_chunks_by_position_after_a_jump() -> None:
    tokens, positions = random_tokens(1, 19), torch.cat([torch.arange(7), torch.arange(9, 21)])[None]
    assert_matches_eager("llama4_text", EXACT, lambda model: model(tokens, position_ids=positions, use_cache=False)[0])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_left_padding_belongs_to_the_first_sample(name: str, traced: bool) -> None:
    """The last padded position predicts that sample's first token, so a loss reads it."""
    tokens, real = random_tokens(1, 22), padding_mask([19, 22], "left")[:1]
    positions = torch.cat([torch.zeros(1, 3, dtype=torch.long), POSITIONS["position_ids"]], 1)

    def run(model: Any, length: int) -> torch.Tensor:
        torch.compiler.reset()
        forward = torch.compile(model, fullgraph=True, backend="eager") if traced and length == 22 else model
        logits = forward(tokens[:, :length], real[:, :length], positions[:, :length], use_cache=False).logits[:, :10]
        return torch.cat([logits.flatten(), gradients(model, logits.square().sum())])

    assert_matches_eager(name, EXACT, partial(run, length=22), partial(run, length=10))
