"""Padded positions get eager attention's results. BLT, a diffusion model, a classifier and a loss may all read them."""

import copy
import random
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    BltConfig,
    BltForCausalLM,
    CLIPTextModelWithProjection,
    DynamicCache,
    LlamaForSequenceClassification,
    StaticCache,
)
from transformers import masking_utils as masks
from transformers.models.blt.modeling_blt import eager_attention_forward

import harken
from harken.integrations.transformers import _masks, _packing, _padding
from integrations.models import (
    Target,
    assert_as_good,
    assert_matches_eager,
    gradients,
    padding_mask,
    random_tokens,
    relative_error,
    tiny,
)
from integrations.sweep import checks
from integrations.sweep.runner import _build, _config, _sharpened
from integrations.test_patterns import KNOWN, OTHERS, TOKENS

# They stop a token short of what BLT's own patcher makes, so a row's last token sees a patch without tokens.
UNEVEN_PATCHES = [[1, 4, 3, 5, 0, 0], [1, 2, 2, 3, 4, 1]]


@pytest.fixture(scope="module")
def config() -> Any:
    return _config(BltForCausalLM, 2)


def blt_results(config: Any, attention: str, target: Target, inputs: dict[str, Tensor], wrap: Any = None) -> Any:
    model = _sharpened(_build(BltForCausalLM, config, attention)).to(target.device)
    with torch.autocast(target.device, target.dtype, enabled=target.dtype != torch.float32):
        logits = checks.outputs(wrap(model) if wrap else model, {key: x.to(target.device) for key, x in inputs.items()})
    return checks.with_gradients(model, logits)


def assert_blt_matches_eager(config: Any, target: Target, inputs: dict[str, Tensor], wrap: Any = None) -> None:
    truth = blt_results(config, "eager", Target(target.device, torch.float32), inputs)
    own = truth if target.dtype == torch.float32 else blt_results(config, "eager", target, inputs)
    for part, result in blt_results(config, "harken", target, inputs, wrap).items():
        assert_as_good(result, truth[part], own[part])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("patches", [None, UNEVEN_PATCHES], ids=["entropy", "given"])
def test_padded_blt(config: Any, target: Target, side: str, patches: Any) -> None:
    inputs = {"input_ids": random_tokens(2, 13), "attention_mask": padding_mask([13, 6], side)}
    assert_blt_matches_eager(config, target, inputs | ({"patch_lengths": torch.tensor(patches)} if patches else {}))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["clip_text_model", "llama", "gemma2"])
def test_hidden_states_at_padding(target: Target, name: str, side: str) -> None:
    """A diffusion model may read all its text encoder's positions, with no mask."""
    tokens, mask = random_tokens(3, 9, device=target.device), padding_mask([9, 0, 2], side, target.device)
    assert_matches_eager(name, target, lambda model: model.base_model(tokens, mask)[0])
    assert_matches_eager(name, target, lambda model: model(tokens, mask, output_hidden_states=True).hidden_states[1])


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("labelled", ["real", "all"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_loss_that_counts_padded_positions(target: Target, side: str, labelled: str, traced: bool) -> None:
    tokens, mask = random_tokens(3, 9, device=target.device), padding_mask([9, 5, 2], side, target.device)
    labels = tokens.where(mask.bool(), -100) if labelled == "real" else tokens

    def run(model: Any, traced: bool = False) -> Tensor:
        forward = torch.compile(model, fullgraph=True, backend="eager") if traced else model
        return gradients(model, forward(tokens, mask, labels=labels, use_cache=False).loss)

    torch.compiler.reset()
    assert_matches_eager("llama", target, partial(run, traced=traced), run)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "deepseek_v32"])
@torch.no_grad()
def test_steps_of_one_token_through_padding(name: str, is_static: bool) -> None:
    tokens = random_tokens(3, 10)
    mask = torch.tensor(
        [[0, 0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 0, 1, 0, 1, 0]]
    )

    def run(model: Any) -> Tensor:
        cache = StaticCache(model.config, 12) if is_static else DynamicCache(config=model.config)
        return torch.cat([model(tokens[:, i : i + 1], mask[:, : i + 1], cache=cache).logits for i in range(10)])

    assert_matches_eager(name, Target("cpu", torch.float32), run)


@pytest.mark.parametrize(("name", "side"), [("llama", "left"), ("llama", "right"), ("mistral", "left")])
@torch.no_grad()
def test_a_padded_decode_step_passes_only_lengths(name: str, side: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """With ranges it would miss the kernels for decodes."""
    model, mask, calls = tiny(name), padding_mask([4, 1, 3], side), []
    cache = DynamicCache(config=model.config)
    model(random_tokens(3, 4), mask, cache=cache)

    def record(run: Any, *args: Any, **options: Any) -> Any:
        calls.append(options.get("key_ranges"))
        return run(*args, **options)

    for function in ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"):
        monkeypatch.setattr(harken, function, partial(record, getattr(harken, function)))
    model(random_tokens(3, 1), torch.nn.functional.pad(mask, (0, 1), value=1), cache=cache)
    assert calls == [None] * model.config.num_hidden_layers


@pytest.mark.parametrize(
    ("name", "head"), [("llama", LlamaForSequenceClassification), ("clip_text_model", CLIPTextModelWithProjection)]
)
def test_other_heads_read_the_padding(target: Target, name: str, head: Any) -> None:
    """The classifier pools the last position, as the padding is not its token for padding."""
    tokens, mask = random_tokens(3, 9, device=target.device), padding_mask([9, 5, 2], "right", target.device)

    def run(model: Any) -> Tensor:
        torch.manual_seed(0)
        config = copy.deepcopy(model.config)
        config.pad_token_id = 0
        output = head(config).to(model.device, model.dtype).eval()(tokens, mask)
        return output.logits if name == "llama" else output.last_hidden_state

    assert_matches_eager(name, target, run)


def test_hidden_states_from_a_static_cache(target: Target) -> None:
    tokens, mask = random_tokens(3, 9, device=target.device), padding_mask([9, 5, 2], "left", target.device)
    options = {"cache_implementation": "static", "output_hidden_states": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask, "max_new_tokens": 1}
    assert_matches_eager("gemma2", target, lambda model: model.generate(tokens, **options).hidden_states[0][1])


def checkpointed(model: Any) -> Any:
    model.activation_checkpointing_enable()
    return model.train()


@pytest.mark.parametrize(
    "wrap", [checkpointed, partial(torch.compile, fullgraph=True, backend="eager")], ids=["checkpointed", "compiled"]
)
def test_blt_with_holes(config: Any, wrap: Any) -> None:
    inputs = {"input_ids": random_tokens(2, 13), "patch_lengths": torch.tensor(UNEVEN_PATCHES)}
    inputs["attention_mask"] = torch.arange(13) % torch.tensor([[5], [3]]) > 1
    torch.compiler.reset()
    assert_blt_matches_eager(config, Target("cpu", torch.float32), inputs, wrap)


@pytest.mark.parametrize("form", ["layout", "traced", "tensor"])
@pytest.mark.parametrize("name", KNOWN | OTHERS)
def test_every_query_of_any_pattern(config: BltConfig, name: str, form: str, monkeypatch: pytest.MonkeyPatch) -> None:
    for module in (_masks, _packing, _padding):
        monkeypatch.setattr(module, "is_tracing", lambda _: form == "traced")
    layer: Any = SimpleNamespace(config=config, num_key_value_groups=2, training=False)
    choose = random.Random(0).choice
    for _ in range(12):
        queries, lengths = choose([2, 5, TOKENS]), [choose(range(TOKENS + 1)), TOKENS]
        q_offset = choose([TOKENS - queries, choose(range(TOKENS - queries + 1))])  # Else a static cache has room left.
        padding = choose([torch.rand(2, TOKENS) < 0.6, *(padding_mask(lengths, x) > 0 for x in ("left", "right"))])
        request = 2, queries, TOKENS, q_offset, 0, (KNOWN | OTHERS)[name], padding
        tensor = masks.eager_mask(*request)
        layout = AttentionMaskInterface()["harken"](*request, config=config, use_vmap=name in OTHERS)
        qkv = [torch.randn(2, *shape, 8, requires_grad=True) for shape in ((4, queries), (2, TOKENS), (2, TOKENS))]
        truth = eager_attention_forward(layer, *qkv, tensor, scaling=0.5)[0]
        ours = AttentionInterface()["harken"](layer, *qkv, tensor if form == "tensor" else layout, scaling=0.5)[0]
        dout = torch.randn_like(truth)
        for result, expected in zip(*([x, *torch.autograd.grad(x, qkv, dout)] for x in (ours, truth)), strict=True):
            assert relative_error(result, expected) < 5e-5
