"""transformers' own mask functions are followed exactly, and without being evaluated."""

import random
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as masks

from harken import Unsupported
from harken.integrations.transformers import _masks, _packing, _padding, register
from integrations.models import Target, assert_matches_eager, gradients, padding_mask, random_tokens, tiny
from integrations.test_masks import keys_seen, or_all

TOKENS = 14
CAUSAL, FULL = masks.causal_mask_function, masks.bidirectional_mask_function
SLIDING = masks.sliding_window_causal_mask_function(4)
RUNS = torch.tensor([[-1, 0, 0, 0, 0, 0, 0, -1, 1, 1, 2, 2, 2, -1], [0] * 9 + [-1] * 5])
SCATTERED = torch.arange(2 * TOKENS).view(2, TOKENS) % 3
KNOWN = {
    "causal": CAUSAL,
    "sliding": SLIDING,
    "chunked": masks.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "full": FULL,
    "full_sliding": masks.sliding_window_bidirectional_mask_function(2),
    "images": masks.or_masks(CAUSAL, masks.blockwise_overlay(RUNS)),
    "images_over_a_window": masks.or_masks(SLIDING, masks.blockwise_overlay(RUNS)),
    "a_window_over_images": masks.and_masks(
        masks.or_masks(CAUSAL, masks.blockwise_overlay(RUNS)), masks.sliding_window_overlay(4)
    ),
    "groups": masks.and_masks(FULL, masks.packed_sequence_mask_function(RUNS.cummax(1).values)),
}
OTHERS = {
    "scattered_blocks": masks.or_masks(CAUSAL, masks.blockwise_overlay(SCATTERED)),
    "scattered_groups": masks.and_masks(FULL, masks.packed_sequence_mask_function(SCATTERED)),
    "dilated": masks.and_masks(CAUSAL, lambda row, head, query, key: (query - key) % 2 == 0),
}


@pytest.mark.parametrize("mode", ["batch", "token", "traced"])
@pytest.mark.parametrize("name", KNOWN | OTHERS)
def test_any_step_with_any_padding(name: str, mode: str, monkeypatch: pytest.MonkeyPatch) -> None:
    register(invariance="token" if mode == "token" else "batch")
    for module in (_masks, _packing, _padding):
        monkeypatch.setattr(module, "is_tracing", lambda _: mode == "traced")
    function, choose = (KNOWN | OTHERS)[name], random.Random(0).choice
    for _ in range(40):
        queries = choose([1, 2, 5, TOKENS])
        q_offset = choose([TOKENS - queries, choose(range(TOKENS - queries + 1))])  # Else a static cache has room left.
        kv_offset = choose([0, max(0, q_offset - 3)]) if name in KNOWN else 0
        lengths = [choose(range(TOKENS + 1)), TOKENS]
        padding = choose(
            [None, torch.rand(2, TOKENS) < 0.7, *(padding_mask(lengths, x) > 0 for x in ("left", "right"))]
        )
        size = 2, queries, TOKENS - kv_offset
        request = *size, choose([int, torch.tensor])(q_offset), kv_offset, function, padding
        truth = masks.sdpa_mask(*request, allow_is_causal_skip=False)[:, 0]
        layout = AttentionMaskInterface()["harken"](*request, use_vmap=name in OTHERS)
        assert torch.equal((layout == 0)[:, 0], truth)
        if mode == "token" and kv_offset and layout.sight.mask is not None:  # As when padding cuts an image in two.
            with pytest.raises(Unsupported, match="needs a sequence's keys from its first"):
                keys_seen(layout, size)
            continue
        assert torch.equal(keys_seen(layout, size), or_all(truth))
        if mode != "token":
            bias = torch.zeros(1, 2, *size[1:], requires_grad=choose([False, True]))
            assert torch.equal(keys_seen(layout, size, position_bias=bias), or_all(truth))


class Watch(TorchDispatchMode):
    """The largest tensor that is made."""

    largest = 0

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, Tensor) else 0)
        return result


@pytest.mark.parametrize("extra", ["none", "padding", "samples", "images"])
@pytest.mark.parametrize(
    ("name", "create"),
    [
        ("llama", masks.create_causal_mask),
        ("mistral", masks.create_sliding_window_causal_mask),
        ("llama4_text", masks.create_chunked_causal_mask),
        ("bert", masks.create_bidirectional_mask),
        ("modernbert", masks.create_bidirectional_sliding_window_mask),
    ],
)
def test_a_known_pattern_makes_nothing_quadratic(name: str, create: Any, extra: str) -> None:
    config, token = tiny(name).config, torch.arange(4096).expand(2, -1)
    options = {"attention_mask": token % 7 > 0 if extra == "padding" else None, "cache": None}
    options["position_ids"] = token % 1000 if extra == "samples" else None
    if extra == "images" and name != "llama4_text":  # No model has both images that see each other and chunks.
        options["block_sequence_ids"] = (token // 100).where(token % 100 < 50, -1)
    with Watch() as watch:
        create(config, torch.zeros(2, 4096, 1), **options)
    assert 4096 <= watch.largest <= 2 * token.numel()


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_no_layer_reads_a_value_on_the_host(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    attend, model, calls = AttentionInterface()["harken"], tiny(name), []

    def guarded(*args: Any, **options: Any) -> Any:
        with monkeypatch.context() as patch:
            patch.setattr(Tensor, "is_cpu", False)  # There a layer may look, as that costs no wait.
            for read in ("__bool__", "__int__", "__index__", "item", "tolist", "nonzero"):
                patch.setattr(Tensor, read, lambda *_: pytest.fail("a layer would wait for the GPU"))
            calls.append(attend(*args, **options))
        return calls[-1]

    AttentionInterface.register("harken", guarded)
    tokens, positions = random_tokens(2, 8), torch.arange(8)[None] % 5
    for mask in (None, padding_mask([8, 6], "left"), torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()):
        model(tokens, attention_mask=mask, position_ids=positions)
    assert len(calls) == 6


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.parametrize("name", ["gemma2", "llama4_text"])
def test_a_plain_training_call_is_one_graph(name: str, tracer: str) -> None:
    target = Target("cuda", torch.bfloat16) if torch.cuda.is_available() else Target("cpu", torch.float32)
    tokens = random_tokens(2, 19, device=target.device)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}

    def run(model: Any, traced: bool = False) -> Tensor:
        model.train()
        if traced and tracer == "export":
            model = torch.export.export(model, (), inputs).module()
        forward = torch.compile(model, fullgraph=True, backend="eager") if traced and tracer == "compile" else model
        output = forward(**inputs)
        return torch.cat([output.logits.flatten().float(), 1000 * gradients(model, output.loss)])

    torch.compiler.reset()
    assert_matches_eager(name, target, partial(run, traced=True), run)
