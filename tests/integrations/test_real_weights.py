"""Published models in float32 on the CPU, against SDPA. They are downloaded on first use."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from integrations.example import engine as example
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


@torch.no_grad()
def test_embeddings() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    ours, expected = (
        AutoModel.from_pretrained(name, attn_implementation=attention)(**batch).last_hidden_state
        for attention in ("harken", "sdpa")
    )
    assert relative_error(ours, expected) < 5e-5
