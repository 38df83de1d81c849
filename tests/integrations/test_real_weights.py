"""Published models in float32 on the CPU, against SDPA. They are downloaded on first use."""

import pytest
import torch
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from integrations.example import engine as example
from integrations.example import load
from integrations.models import relative_error

TEXTS = [
    "The sea is salty because",
    "The tide comes in and the tide goes out. The tide comes in and the tide goes out. The tide",
    "def median(values):\n    values = sorted(",
]
NEW_TOKENS = 12


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_greedy_tokens(name: str) -> None:
    prompts = AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="harken")
    assert model.config._attn_implementation == "harken"
    ours = example.generate_plainly(model, prompts, NEW_TOKENS, [])

    model.set_attn_implementation("sdpa")
    expected = example.generate_plainly(model, prompts, NEW_TOKENS, [])
    assert ours == expected

    engine = example.Engine(model, pages=8, chunk=16)
    assert [request.output for request in engine.generate(prompts, NEW_TOKENS)] == expected
    assert engine.counts["accepted"] > 0


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@torch.no_grad()
def test_perplexity_with_an_fp8_cache(dtype) -> None:
    fp8 = load("fp8_error")
    model = AutoModelForCausalLM.from_pretrained(fp8.MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(fp8.MODEL)(fp8.TEXT[:2000], return_tensors="pt").input_ids[:, :256]

    caches = []

    def perplexity(attention):
        model.set_attn_implementation(attention)
        return float(model(tokens, labels=tokens, use_cache=False).loss.exp())

    def store(q, k, v):
        caches.append(fp8.as_cache(dtype)(q, k, v))
        return caches[-1]

    # Rounding anew would not do: one value that rounds the other way changes the rounding in every later layer.
    def on_stored(module, q, _k, _v, *args, **kwargs):
        k, v = (caches[module.layer_idx][name].float().transpose(1, 2) for name in "kv")
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("sdpa_on_stored", on_stored)
    ours, _ = fp8.measure(model, tokens, store)
    assert ours == pytest.approx(perplexity("sdpa_on_stored"), rel=2e-5)
    assert ours == pytest.approx(perplexity("sdpa"), rel=0.1)


@torch.no_grad()
def test_embeddings() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    ours, expected = (
        AutoModel.from_pretrained(name, attn_implementation=attention)(**batch).last_hidden_state
        for attention in ("harken", "sdpa")
    )
    assert relative_error(ours, expected) < 5e-5
