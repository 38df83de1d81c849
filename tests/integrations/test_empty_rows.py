"""A query that sees no key gives eager attention's result and gradients."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForSeq2SeqLM, CompileConfig, EncoderDecoderConfig
from transformers import masking_utils as masks

from harken.integrations.transformers import _masks, _packing, _padding
from integrations.models import (
    COMMON,
    CONFIGS,
    SLIDING,
    Target,
    assert_as_good,
    assert_matches_eager,
    padding_mask,
    random_tokens,
    tiny,
)
from integrations.sweep import checks

LENGTHS = [9, 0, 2]  # The last row's final positions are further than a window from its real ones.
ONE_LAYER = COMMON | {"num_hidden_layers": 1}


@cache
def config_of(name: str) -> Any:
    if name == "t5gemma":  # It has a softcap, and a window in its encoder.
        part = ONE_LAYER | SLIDING | {"sliding_window": 2, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
        return AutoConfig.for_model(name, encoder=dict(part), decoder=dict(part), vocab_size=COMMON["vocab_size"])
    if name in ("bart", "t5"):
        return AutoConfig.for_model(name, **ONE_LAYER | CONFIGS[name], num_decoder_layers=1)
    encoder, decoder = (AutoConfig.for_model(part, **COMMON | CONFIGS[part]) for part in name.split("-"))
    return EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)


def assert_all_match(target: Target, run: Callable[[str, Target], dict[str, Tensor]]) -> None:
    truth = run("eager", Target(target.device, torch.float32))
    own = truth if target.dtype == torch.float32 else run("eager", target)
    for part, result in run("harken", target).items():
        assert_as_good(result, truth[part], own[part])


def seeded(name: str, attention: str, target: Target) -> Any:
    torch.manual_seed(1)
    config = type(config_of(name)).from_dict(config_of(name).to_dict())
    return AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention).bfloat16().to(*target).eval()


def assert_trains_as_eager(name: str, target: Target, mask: Tensor, tracer: str | None = None) -> None:
    inputs = {"input_ids": random_tokens(3, 9), "attention_mask": mask, "decoder_input_ids": random_tokens(3, 5)}

    def run(attention: str, target: Target) -> dict[str, Tensor]:
        model = forward = seeded(name, attention, target)
        given: dict[str, Any] = {key: x.to(target.device) for key, x in inputs.items()} | {"use_cache": False}
        if mask.ndim == 4:
            given["attention_mask"] = additive(given["attention_mask"], target.dtype)
        if attention == "harken" and tracer == "export":  # From a batch with no padding.
            example = given | {"attention_mask": torch.ones_like(given["attention_mask"])}
            forward = torch.export.export(model, (), example).module()
        elif attention == "harken" and tracer == "compile":
            torch.compiler.reset()
            forward = torch.compile(model, fullgraph=True, backend="aot_eager")
        logits = forward(**given).logits.flatten().float()
        results = checks.with_gradients(model, logits)
        biases = [x for key, x in model.named_parameters() if key.endswith("relative_attention_bias.weight")]
        if biases:  # Their gradients would be lost among the others.
            results["bias"] = torch.autograd.grad(forward(**given).logits[1].float().square().sum(), biases)[0]
        return results

    assert_all_match(target, run)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device=visible.device).where(visible, torch.finfo(dtype).min)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["bart", "t5", "t5gemma", "bert-gpt2", "modernbert-bert", "llama-bert"])
def test_an_encoder_row_that_is_all_padding(target: Target, name: str, side: str) -> None:
    assert_trains_as_eager(name, target, padding_mask(LENGTHS, side))


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_such_a_row_in_a_callers_tensor(target: Target, name: str) -> None:
    assert_trains_as_eager(name, target, padding_mask(LENGTHS, "right").bool()[:, None, None])


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.parametrize("name", ["bart", "t5", "t5gemma"])
def test_such_a_row_in_one_graph(name: str, tracer: str) -> None:
    target = Target("cuda", torch.bfloat16) if torch.cuda.is_available() else Target("cpu", torch.float32)
    assert_trains_as_eager(name, target, padding_mask(LENGTHS, "right"), tracer)


@pytest.mark.parametrize("cache", ["dynamic", "static", "compiled"])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_generate_from_such_a_row(target: Target, name: str, cache: str) -> None:
    source, mask = random_tokens(3, 9, device=target.device), padding_mask(LENGTHS, "right", target.device)
    whole = CompileConfig(fullgraph=True, backend="eager", mode=None)
    whole._compile_all_devices = True

    def run(attention: str, target: Target) -> dict[str, Tensor]:
        torch.compiler.reset()
        compiles = cache == "compiled" and attention == "harken"
        result = seeded(name, attention, target).generate(
            source,
            attention_mask=mask,
            max_new_tokens=3,
            prefix_allowed_tokens_fn=lambda row, so_far: [5 + row + len(so_far)],
            decoder_start_token_id=1,
            cache_implementation=None if cache == "dynamic" else "static",
            output_logits=True,
            return_dict_in_generate=True,
            **({"compile_config": whole} if compiles else {"disable_compile": True}),
        )
        return {"logits": torch.stack(result.logits).float()}

    assert_all_match(target, run)


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_a_lone_encoder_gives_every_position(target: Target, name: str) -> None:
    """Its reader may be any model, with or without the mask."""
    tokens, mask = random_tokens(3, 9, device=target.device), padding_mask(LENGTHS, "right", target.device)
    assert_matches_eager(name, target, lambda model: model(tokens, mask)[0])


def test_a_graph_of_a_padded_encoder_fills_no_rows(monkeypatch: pytest.MonkeyPatch) -> None:
    """It would pay for that in every layer, whatever the batch held."""
    monkeypatch.delattr(_padding, "fill")
    tokens, mask = random_tokens(3, 9), padding_mask([9, 5, 2], "right")
    torch.compiler.reset()

    def run(model: Any, wrap: Any = lambda model: model) -> Tensor:
        return wrap(model)(tokens, mask, use_cache=False)[0]

    whole = partial(torch.compile, fullgraph=True, backend="eager")
    assert_matches_eager("bert", Target("cpu", torch.float32), partial(run, wrap=whole), run)


def eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """With a softcap, a bias and sinks, which no one model has together."""
    scores = q @ k.repeat_interleave(2, 1).mT * options["scaling"]
    if cap := options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    scores = scores + options.get("position_bias", 0) + mask
    sinks = options.get("s_aux", q.new_full((4,), -torch.inf))[:, None, None].expand(*scores.shape[:3], 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights @ v.repeat_interleave(2, 1)).transpose(1, 2)


@pytest.mark.parametrize("extra", ["plain", "softcap", "position_bias", "s_aux", "float16"])
@pytest.mark.parametrize("form", ["full", "step", "traced", "function", "tensor", "boolean", "heads", "learned", "sum"])
def test_one_layer(target: Target, form: str, extra: str, monkeypatch: pytest.MonkeyPatch) -> None:
    for module in (_masks, _packing, _padding):
        monkeypatch.setattr(module, "is_tracing", lambda _: form == "traced")
    queries = 1 if form == "step" else 9
    shapes = {"q": (3, 4, queries, 32), "k": (3, 2, 9, 32), "v": (3, 2, 9, 32)}
    shapes |= {"position_bias": {extra: (1, 4, queries, 9)}, "s_aux": {extra: (4,)}}.get(extra, {})
    shapes |= {"mask": (3, 4, queries, 9)} if form == "learned" else {}
    values = {key: torch.randn(shape).bfloat16().to(target.device) for key, shape in shapes.items()}
    dout, padding = torch.randn(3, queries, 4, 32).to(target.device), padding_mask(LENGTHS, "left", target.device) > 0
    function = masks.bidirectional_mask_function
    if form == "function":  # The first token is real, and sees nothing.
        function = masks.and_masks(masks.causal_mask_function, lambda row, head, query, key: query != key)
    request = {"mask_function": function, "attention_mask": padding, "device": target.device}
    visible = masks.sdpa_mask(3, queries, 9, allow_is_causal_skip=False, **request)
    if form in ("heads", "learned"):
        visible = visible & (torch.rand(3, 4, queries, 1) < 0.7).to(target.device)
    layer = SimpleNamespace(config=tiny("llama").config)

    def run(attention: str, target: Target) -> dict[str, Tensor]:
        # Eager attention's float16 mask is too shallow to round all scores away, so bfloat16 sets the bound.
        dtype = torch.float16 if extra == "float16" and attention == "harken" else target.dtype
        leaves = {key: x.to(dtype, copy=True).requires_grad_() for key, x in values.items()}
        options: dict[str, Any] = {"scaling": 0.2, "softcap": 1.0 if extra == "softcap" else None}
        options |= {extra: leaves[extra]} if extra in leaves else {}
        qkv, mask = [leaves[key] for key in "qkv"], additive(visible, dtype)
        if form == "learned":
            mask = leaves["mask"] + mask
        elif form == "sum":  # Of a causal mask too. The keys that both hide are at -inf.
            mask = mask + additive(torch.ones_like(visible).tril(), dtype)
        if attention == "eager":
            out = eager(*qkv, mask, options)
        else:
            if form in ("full", "step", "traced", "function"):
                mask = _masks.from_function("batch", 3, queries, 9, config=layer.config, **request)
            out = AttentionInterface()["harken"](layer, *qkv, visible if form == "boolean" else mask, **options)[0]
            assert out.is_contiguous()
        found = torch.autograd.grad(out, list(leaves.values()), dout.to(dtype))
        return {key: x.float() for key, x in zip(["out", *leaves], [out, *found], strict=True)}

    assert_all_match(target._replace(dtype=torch.bfloat16) if extra == "float16" else target, run)
