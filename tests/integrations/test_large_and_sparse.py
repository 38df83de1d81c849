"""Gemma 4, whose global layers have heads of 512, and the models whose indexers pick keys for each query."""

from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import harken
from integrations.models import (
    Target,
    assert_matches_eager,
    forced_logits,
    gradients,
    padding_mask,
    random_tokens,
    tiny,
)

SPARSE = ["deepseek_v32", "glm_moe_dsa", "hy_v4", "qwen4_text"]
MODELS = ["gemma4_text", *SPARSE]
LENGTHS = [19, 4, 12]
# In bfloat16, rounding changes which keys an indexer picks.
FLOAT32 = Target("cpu", torch.float32)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_tiny_models_have_large_heads_or_fewer_indices_than_keys(name: str, monkeypatch: Any) -> None:
    calls, attend = [], harken.flash_attn_func
    monkeypatch.setattr(
        harken, "flash_attn_func", lambda *qkv, **rest: calls.append((qkv, rest)) or attend(*qkv, **rest)
    )
    tiny(name)(random_tokens(1, 19))
    (q, _, v), options = calls[-1]
    assert options["key_indices"].shape[-1] < 8 if name in SPARSE else q.shape[-1] == v.shape[-1] == 512


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name: str, side: str) -> None:
    tokens, mask = random_tokens(3, 19), padding_mask(LENGTHS, side)
    weights = torch.randn(3, 19, 97)

    def logits(model: Any) -> Tensor:
        return model(tokens, attention_mask=mask, use_cache=False).logits

    assert_matches_eager(name, FLOAT32, logits)
    assert_matches_eager(name, FLOAT32, lambda model: gradients(model, (logits(model) * weights).sum()))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", MODELS)
def test_generate(name: str, cache: str) -> None:
    prompt, mask, following = random_tokens(3, 9), padding_mask([9, 1, 4], "left"), random_tokens(3, 4)
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_matches_eager(name, FLOAT32, lambda model: forced_logits(model, prompt, mask, following, **options))


@torch.no_grad()
def test_large_heads_in_bfloat16() -> None:
    tokens = random_tokens(2, 19)
    assert_matches_eager("gemma4_text", Target("cpu", torch.bfloat16), lambda model: model(tokens).logits)


@torch.no_grad()
def test_a_sparse_model_compiles_whole() -> None:
    tokens, positions = random_tokens(2, 19), torch.arange(19)[None]

    def logits(model: Any, wrap: Any = lambda model: model) -> Tensor:
        return wrap(model)(tokens, position_ids=positions, use_cache=False).logits

    torch.compiler.reset()
    whole = partial(torch.compile, fullgraph=True, backend="eager")
    assert_matches_eager("glm_moe_dsa", FLOAT32, partial(logits, wrap=whole), logits)


@pytest.mark.parametrize("name", ["deepseek_v32", "qwen4_text"])
@torch.no_grad()
def test_an_indexer_keeps_packed_samples_apart_only_by_their_lengths(name: str) -> None:
    tokens, positions = random_tokens(1, 19), torch.cat([torch.arange(7), torch.arange(12)])[None]
    with pytest.raises(harken.Unsupported, match="indexer picks keys from all of them"):
        tiny(name)(tokens, position_ids=positions, use_cache=False)
    lengths = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 7, 19], dtype=torch.int32))
    assert_matches_eager(
        name,
        FLOAT32,
        lambda model: model(tokens, position_ids=positions, use_cache=False, **lengths).logits[:, 7:],
        lambda model: model(tokens[:, 7:]).logits,
    )


def test_indices_that_no_indexer_has_picked_are_refused() -> None:
    with pytest.raises(harken.Unsupported, match="LlamaAttention passes indices"):
        tiny("llama")(random_tokens(1, 4), indices=torch.zeros(1, 4, 2, dtype=torch.int32))
