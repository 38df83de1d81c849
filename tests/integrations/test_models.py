"""Tiny seeded models on harken, against the same models on eager attention."""

from functools import partial
from itertools import accumulate
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig

import harken
from harken.integrations.transformers import configured_window
from integrations.models import (
    DECODERS,
    Target,
    assert_batching_matches_eager,
    assert_matches_eager,
    forced_logits,
    gradients,
    padding_mask,
    random_tokens,
    relative_error,
    tiny,
)

LENGTHS = [19, 4, 1, 12]


@pytest.mark.parametrize(
    ("name", "owner", "option"),
    [("gemma2", "self_attn", "attn_logit_softcapping"), ("gpt_oss", "self_attn", "sinks"), ("mistral", "config", "")],
)
def test_the_tiny_models_depend_on_their_options(name: str, owner: str, option: str) -> None:
    model, tokens = tiny(name), random_tokens(2, 19)
    before = model(tokens).logits
    if owner == "config":
        model.config.sliding_window += 1
    else:
        for layer in model.model.layers:
            setattr(layer.self_attn, option, None)
    assert relative_error(model(tokens).logits, before) > 0.2


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "llama4_text", "bert", "modernbert"])
@torch.no_grad()
def test_padded_batch(target: Target, name: str, side: str) -> None:
    tokens = random_tokens(4, 19, device=target.device)
    mask = None if side == "none" else padding_mask(LENGTHS, side, target.device)
    assert_matches_eager(name, target, lambda model: model(tokens, attention_mask=mask)[0])


@pytest.mark.parametrize("decoder_length", [5, 19])
@torch.no_grad()
def test_cross_attention_pads_keys_and_not_queries(target: Target, decoder_length: int) -> None:
    tokens, decoded = random_tokens(4, 19, device=target.device), random_tokens(4, decoder_length, device=target.device)
    mask = padding_mask(LENGTHS, "right", target.device)
    assert_matches_eager("bart", target, lambda model: model(tokens, mask, decoder_input_ids=decoded)[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate_from_left_padding(target: Target, name: str, cache: str) -> None:
    """The prompts are shorter than the window, and the outputs outgrow it."""
    prompt, mask = random_tokens(3, 4, device=target.device), padding_mask([4, 1, 3], "left", target.device)
    following, options = random_tokens(3, 7), {"cache_implementation": cache, "disable_compile": True}
    assert_matches_eager(name, target, lambda model: forced_logits(model, prompt, mask, following, **options))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_from_right_padding(target: Target, name: str, cache: str) -> None:
    """The padding becomes a hole in the cache. The first logits are those of padding, so they are left out."""
    prompt, mask = random_tokens(3, 9, device=target.device), padding_mask([9, 2, 7], "right", target.device)
    following, options = random_tokens(3, 5), {"cache_implementation": cache, "disable_compile": True}
    assert_matches_eager(name, target, lambda model: forced_logits(model, prompt, mask, following, **options)[:, 1:])


@pytest.mark.parametrize(("name", "cache"), [("gemma2", "dynamic"), ("gemma2", "static"), ("lfm2", "dynamic")])
def test_chunked_prefill(target: Target, name: str, cache: str) -> None:
    prompt, mask = random_tokens(4, 19, device=target.device), padding_mask(LENGTHS, "left", target.device)
    following = random_tokens(4, 2)
    options = {"cache_implementation": cache, "disable_compile": True, "prefill_chunk_size": 8}
    assert_matches_eager(name, target, lambda model: forced_logits(model, prompt, mask, following, **options))


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_a_static_cache_compiles_once_and_whole(device: str) -> None:
    prompt, mask = random_tokens(3, 4, device=device), padding_mask([4, 1, 3], "left", device)
    following = random_tokens(3, 6)
    config = CompileConfig(fullgraph=True, **({"backend": "eager", "mode": None} if device == "cpu" else {}))
    config._compile_all_devices = True

    def compiled(model: Any) -> Tensor:
        torch.compiler.reset()
        with torch._dynamo.config.patch(error_on_recompile=True):
            return forced_logits(model, prompt, mask, following, cache_implementation="static", compile_config=config)

    target = Target(device, torch.float32 if device == "cpu" else torch.bfloat16)
    assert_matches_eager("llama", target, compiled, lambda model: forced_logits(model, prompt, mask, following))


@pytest.mark.parametrize(("name", "has_head"), [("llama", True), ("llama", False), ("bert", False)])
def test_a_padded_batch_compiles_whole(target: Target, name: str, has_head: bool) -> None:
    tokens = random_tokens(8, 19, device=target.device)
    mask = torch.cat([padding_mask(LENGTHS, side, target.device) for side in ("left", "right")])
    weights = torch.randn(8, 19, 97 if has_head else 64).to(target.device)

    def run(model: Any, wrap: Any = lambda model: model) -> Tensor:
        hidden = wrap(model if has_head else model.base_model)(tokens, attention_mask=mask, use_cache=False)[0]
        return torch.cat([hidden.flatten().float(), gradients(model, (hidden * weights).sum())])

    torch.compiler.reset()
    whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_matches_eager(name, target, partial(run, wrap=whole), run)


def test_a_compiled_static_cache_outgrows_its_window() -> None:
    """On a GPU `generate` compiles the step unasked."""
    prompt, mask, following = random_tokens(3, 4), padding_mask([4, 1, 3], "left"), random_tokens(3, 6)
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    assert_matches_eager(
        "mistral",
        Target("cpu", torch.float32),
        lambda model: forced_logits(
            model, prompt, mask, following, cache_implementation="static", compile_config=config
        ),
        lambda model: forced_logits(model, prompt, mask, following),
    )


@pytest.mark.parametrize("marks", ["positions", "offsets", "both"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_packed_sequences_and_their_gradients(target: Target, name: str, marks: str) -> None:
    tokens = random_tokens(1, sum(LENGTHS), device=target.device)
    options: dict[str, Any] = {"position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None].to(target.device)}
    options["use_cache"] = marks == "offsets"  # Without a cache, transformers' own mask keeps the samples apart.
    if marks != "positions":
        starts = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32, device=target.device)
        options |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 19, "max_length_k": 19}

    def packed(model: Any) -> Tensor:
        return model(tokens, **options).logits

    def apart(model: Any) -> Tensor:
        return torch.cat([model(part).logits for part in tokens.split(LENGTHS, 1)], 1)

    assert_matches_eager(name, target, packed, apart)
    weights = torch.randn(sum(LENGTHS), 97).to(target.device)
    assert_matches_eager(
        name,
        target,
        lambda model: gradients(model, (packed(model) * weights).sum()),
        lambda model: gradients(model, (apart(model) * weights).sum()),
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_gradients_of_a_padded_batch_with_checkpointing(target: Target, name: str, side: str) -> None:
    tokens, mask = random_tokens(4, 19, device=target.device), padding_mask(LENGTHS, side, target.device)
    weights = torch.randn(4, 19, 64 if name == "bert" else 97).to(target.device)

    def run(model: Any) -> Tensor:
        model.activation_checkpointing_enable()
        for module in model.train().modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        hidden = model(tokens, attention_mask=mask, use_cache=False)[0]
        return gradients(model, (hidden * weights).sum())

    assert_matches_eager(name, target, run)


@torch.no_grad()
def test_attention_dropout_follows_the_seed(target: Target) -> None:
    model, tokens = tiny("bert", "harken", *target).train(), random_tokens(4, 19, device=target.device)
    mask = padding_mask(LENGTHS, "right", target.device)
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5 if key.endswith("self.dropout") else 0.0

    def run(seed: int) -> Tensor:
        torch.manual_seed(seed)
        return model(tokens, mask)[0]

    assert torch.equal(run(1), run(1))
    assert relative_error(run(1), run(2).float()) > 0.2


def test_autocast_over_a_padded_cache(target: Target) -> None:
    prompt, mask = random_tokens(3, 4, device=target.device), padding_mask([4, 1, 3], "left", target.device)
    following = random_tokens(3, 3)

    def run(model: Any) -> Tensor:
        with torch.autocast(target.device, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            return forced_logits(model.float(), prompt, mask, following)

    assert_matches_eager("llama", target, run)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_continuous_batching(target: Target, name: str) -> None:
    """gpt-oss's eager experts wait for the GPU, which a graph cannot."""
    assert_batching_matches_eager(name, target, "harken", graphs=target.device == "cuda" and name != "gpt_oss")


@pytest.mark.parametrize("name", ["phimoe", "qwen2_moe"])
def test_continuous_batching_keeps_a_window_that_only_the_masks_state(name: str) -> None:
    assert_batching_matches_eager(name, Target("cpu", torch.float32), "harken", graphs=False)


def test_a_layer_that_needs_its_mask_has_no_window() -> None:
    with pytest.raises(harken.Unsupported, match="layer 0 is chunked_attention"):
        configured_window(tiny("llama4_text").model.layers[0].self_attn)


def test_continuous_batching_still_chooses_for_other_models() -> None:
    model = tiny("llama", "eager")
    model.init_continuous_batching(GenerationConfig(eos_token_id=-1))
    assert model.config._attn_implementation == "paged|eager"
