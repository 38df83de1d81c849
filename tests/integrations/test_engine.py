"""The example engine on tiny seeded models."""

from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from integrations.example import engine as example
from integrations.models import DECODERS, VOCABULARY, Target, assert_as_good, random_tokens, tiny


def prompts_of(*lengths: int) -> list[list[int]]:
    return [random_tokens(length).tolist() for length in lengths]


def capturable(model: Any) -> Any:
    if model.config.model_type == "gpt_oss":
        model.set_experts_implementation("batched_mm")  # The eager experts wait for the GPU, which a graph cannot.
    return model


@torch.no_grad()
def assert_logits_match(name: str, target: Target, requests: list[Any]) -> None:
    def logits(model: Any) -> Tensor:
        longest = max(len(request.tokens) for request in requests)
        rows = [request.tokens + [0] * (longest - len(request.tokens)) for request in requests]
        every = model(torch.tensor(rows, device=target.device)).logits
        return torch.cat([row[r.prompt_length - 1 : len(r.tokens) - 1] for row, r in zip(every, requests, strict=True)])

    ours = torch.stack([row for request in requests for row in request.logits])
    assert ours.argmax(1).tolist() == [token for request in requests for token in request.output]
    assert_as_good(ours, logits(tiny(name, "eager", target.device)), logits(tiny(name, "eager", *target)))


@pytest.mark.parametrize("name", DECODERS)
def test_logits_match_transformers(target: Target, name: str) -> None:
    model = capturable(tiny(name, "eager", *target))
    engine = example.Engine(model, pages=24, page_size=5, chunk=16)
    assert_logits_match(name, target, engine.generate(prompts_of(1, 45, 16, 17, 30, 3), 12, keep_logits=True))
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", ["phimoe", "qwen2_moe"])
def test_a_window_that_only_the_masks_state(name: str) -> None:
    requests = example.Engine(tiny(name, "eager")).generate(prompts_of(30, 3), 8, keep_logits=True)
    assert_logits_match(name, Target("cpu", torch.float32), requests)


def test_every_fixed_shape_serves_steps(target: Target, monkeypatch: pytest.MonkeyPatch) -> None:
    engine = example.Engine(tiny("gemma2", "eager", *target), page_size=4, context=64, chunk=24, draft=1, padded=True)
    if target.device == "cuda":
        monkeypatch.setattr(engine, "forward", lambda _: pytest.fail("a step ran outside a graph"))
    else:
        engine.forward(engine.shapes[-1])  # As before a capture.
    for cache in engine.caches.values():
        for half in cache:
            half.fill_(torch.nan)
    used, fill = set(), example.Step.fill
    monkeypatch.setattr(example.Step, "fill", lambda step, *work: (used.add(step), fill(step, *work)))

    requests = []
    for count, new_tokens in (1, 4), (4, 6), (14, 8), (40, 12):
        requests += engine.generate(prompts_of(*[1] * (count - 1), 40), new_tokens, keep_logits=True)
    requests += engine.generate(prompts_of(*[1] * 30, 40), 8, keep_logits=True)
    assert used == set(engine.shapes)
    assert sorted({len(step.lengths) for step in used}) == [1, 4, 16, 32]
    assert_logits_match("gemma2", target, requests)


@pytest.mark.parametrize("name", DECODERS)
def test_a_step_has_nothing_that_a_graph_cannot_hold(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """Without a GPU: no operator takes a value to or from the host, and padding runs the same ones as real work."""
    operators = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            operators.append(operator)
            return operator(*args, **kwargs or {})

    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    engine = example.Engine(capturable(tiny(name)), padded=True)
    step = engine.shapes[-1]
    engine.forward(step)
    with Record():
        engine.forward(step)
    of_padding = operators.copy()
    operators.clear()
    engine.add([5, 6, 7], 1)
    step.fill(engine.schedule(), engine.page_size)
    with Record():
        engine.forward(step)
    assert operators == of_padding
    aten = torch.ops.aten
    assert aten.embedding.default in operators
    assert not {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default} & set(operators)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("right", [0, 1, 3])
def test_guesses_change_the_steps_and_not_the_tokens(right: int, padded: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    model, prompts = tiny("llama", "sdpa"), prompts_of(7)
    [expected] = example.generate_plainly(model, prompts, 13, [])

    def guess(tokens: list[int], count: int) -> list[int]:
        truth = expected[len(tokens) - 7 :][:count]
        return [(token + (index == right)) % VOCABULARY for index, token in enumerate(truth)]

    monkeypatch.setattr(example, "look_up", guess)
    engine = example.Engine(model, page_size=2, padded=padded)
    assert engine.generate(prompts, 13)[0].output == expected
    assert engine.counts["steps"] == 1 + 12 // (1 + right)

    stop = [expected[6]]
    [stopped] = example.Engine(model, stop=stop, padded=padded).generate(prompts, 13)
    assert stopped.output == expected[: expected.index(stop[0]) + 1]


def test_requests_join_a_running_batch_and_return_their_pages() -> None:
    model, prompts = tiny("llama", "sdpa"), prompts_of(5, 20, 9)
    engine = example.Engine(model, pages=12, page_size=4, chunk=8, draft=0)
    requests = [engine.add(prompts[0], 10)]
    engine.step()
    requests += [engine.add(prompt, 10) for prompt in prompts[1:]]
    engine.step()
    assert [(request.cached, len(request.output)) for request in requests] == [(6, 2), (8, 0), (0, 0)]
    assert list(engine.waiting) == requests[2:]
    engine.generate([], 1)
    assert [request.output for request in requests] == example.generate_plainly(model, prompts, 10, [])
    assert sorted(engine.free) == list(range(12))


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3], [7, 9, 2]),
        ([1, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2]),
        ([5, 5, 5], [5]),
        ([1, 2, 9, 256, 512, 0, 1, 2], [9, 256, 512]),  # The bytes of 1, 2 also lie across 256, 512, 0.
    ],
)
def test_look_up(tokens: list[int], guess: list[int]) -> None:
    assert example.look_up(tokens, 3) == guess


@pytest.mark.parametrize(
    ("prompt", "new_tokens", "message"),
    [([], 1, "one prompt token"), ([1], 0, "one new token"), ([1] * 30, 3, "context of 32"), ([97], 1, "vocabulary")],
)
def test_a_bad_request_is_refused(prompt: list[int], new_tokens: int, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        example.Engine(tiny("llama"), pages=2).add(prompt, new_tokens)


@pytest.mark.parametrize("name", ["llama4_text", "bloom", "bart", "bert"])
def test_a_model_that_it_cannot_run_is_refused(name: str) -> None:
    with pytest.raises(ValueError, match="not a decoder of full or sliding attention"):
        example.Engine(tiny(name))


def test_a_layer_that_attends_twice_is_refused() -> None:
    with pytest.raises(ValueError, match="DiffLlamaAttention attends twice"):
        example.Engine(tiny("diffllama", "eager")).generate(prompts_of(5), 1)


@pytest.mark.parametrize(
    "options", [{"attention_mask": torch.ones(1)}, {"position_bias": torch.ones(1)}, {"is_causal": False}]
)
def test_a_layer_with_its_own_mask_is_refused(options: dict[str, Any]) -> None:
    engine, tensors = example.Engine(tiny("llama")), torch.zeros(3, 1, 2, 4, 8)
    with pytest.raises(ValueError, match="a mask or bias of its own, or is not causal"):
        example.paged_attention(torch.nn.Identity(), *tensors, engine=engine, step=None, **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_the_command_with_seeded_weights(device: str, monkeypatch: pytest.MonkeyPatch, capsys: Any) -> None:
    monkeypatch.setattr(example, "SEEDED", example.SEEDED | {"num_hidden_layers": 1, "vocab_size": 512})
    assert example.main(["--seeded", "--device", device, "--requests", "3", "--new-tokens", "6"]) == 0
    assert capsys.readouterr().out.count("tokens/s") == 2


def test_the_command_names_a_model_that_it_cannot_load(tmp_path: Path, capsys: Any) -> None:
    with pytest.raises(SystemExit):
        example.main(["--model", str(tmp_path)])
    assert f"cannot load {tmp_path}" in capsys.readouterr().err
