"""Packed samples in models that mix tokens outside attention are kept apart or refused, however they are marked."""

import importlib
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import DataCollatorWithFlattening, DynamicCache

from harken import Unsupported
from harken.integrations.transformers import _mixers
from integrations.models import random_tokens, relative_error, tiny
from integrations.sweep.runner import _build, _config, _sharpened

SAMPLES = [[5, 9, 4, 7], [8, 3, 6, 11, 12, 10, 13, 20, 15]]
BATCH = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
    [{"input_ids": sample} for sample in SAMPLES]
)
MARKS = {
    "positions": ["position_ids"],
    "offsets": ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"],
    "seq_idx": ["seq_idx"],
}
WAYS = [way for count in (1, 2, 3) for way in itertools.combinations(MARKS, count)]
MIXING = ["bailing_hybrid", "glm5_next", "inkling", "inkling2", "inkling2_loop", "jamba", "kimi_linear", "minimax"]
MIXING += ["recurrent_gemma", "zamba", "zaya"]
# The kernels that take the samples' bounds: the argument that the real one reads, and the axis of its tokens.
KERNELS = {
    "causal_conv1d_fn": ("seq_idx", 2),
    "mamba2_chunk_scan": ("seq_idx", 1),
    "torch_chunk_gated_delta_rule": ("cu_seqlens", 1),
}


def marked(*way: str) -> dict[str, Any]:
    return {name: BATCH[name] for mark in way for name in MARKS[mark]}


def modeling(name: str) -> Any:
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@cache
def shrunk(name: str) -> Any:
    kinds = {key: kind for key, kind in vars(modeling(name)).items() if getattr(kind, "__module__", "").endswith(name)}
    endings = ("ForCausalLM", "TextModel", "ForMaskedLM")
    kind = next(kind for ending in endings for key, kind in kinds.items() if key.endswith(ending))
    config = _config(kind, 2)
    if name == "lfm2":  # Its default has no convolution.
        config.layer_types[0] = "conv"
    return _sharpened(_build(kind, config, "harken"))


def sample_by_sample(fallback: Callable[..., Any], bounds: str, axis: int) -> Callable[..., Any]:
    """Stands in for a GPU kernel, which reads one of the two arguments and is never given the other."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        marks = {name: kwargs.pop(name, None) for name in ("seq_idx", "cu_seqlens")}[bounds]
        if marks is None:
            return fallback(*args, **kwargs)
        lengths = (marks[0].bincount() if bounds == "seq_idx" else marks.diff()).tolist()

        def part(x: Any, index: int) -> Any:
            has_tokens = isinstance(x, Tensor) and x.ndim > 2 and x.shape[axis] == sum(lengths)
            return x.split(lengths, axis)[index] if has_tokens else x

        results = [
            fallback(*(part(x, index) for x in args), **{name: part(x, index) for name, x in kwargs.items()})
            for index in range(len(lengths))
        ]
        if isinstance(results[0], Tensor):
            return torch.cat(results, axis)
        return torch.cat([result[0] for result in results], axis), results[-1][1]

    return kernel


def install_kernels(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    module = modeling(name)
    for kernel in KERNELS.keys() & vars(module).keys():
        monkeypatch.setattr(module, kernel, sample_by_sample(getattr(module, kernel), *KERNELS[kernel]))


@torch.no_grad()
def assert_kept_apart(model: Any, **arguments: Any) -> None:
    packed = model(BATCH["input_ids"], **arguments)[0]
    apart = torch.cat([model(torch.tensor([sample]), use_cache=False)[0] for sample in SAMPLES], 1)
    assert relative_error(packed, apart) < 5e-5


def assert_refused(model: Any, cause: str, **arguments: Any) -> None:
    with pytest.raises(Unsupported, match=cause):
        model(BATCH["input_ids"], **arguments)


@pytest.mark.parametrize("name", _mixers.TAKEN)
def test_samples_stay_apart_only_if_every_kernel_is_told(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    model = shrunk(name)
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):  # No real kernel runs on the CPU.
        model(**BATCH)
    install_kernels(name, monkeypatch)
    needed = {"seq_idx", "offsets"} if hasattr(modeling(name), "torch_chunk_gated_delta_rule") else {"seq_idx"}
    for way in WAYS:
        if needed <= set(way) and len(way) > 1:
            assert_kept_apart(model, **marked(*way), use_cache=False)
        else:
            assert_refused(model, "several samples", **marked(*way))


@pytest.mark.parametrize("name", MIXING)
def test_other_recurrent_models_refuse_samples(name: str) -> None:
    for way in WAYS:
        assert_refused(shrunk(name), "recurrent or convolution layers would mix", **marked(*way))


@pytest.mark.parametrize("name", ["mobilebert", "blt"])
def test_ngrams_refuse_samples(name: str) -> None:
    for way in WAYS:
        assert_refused(shrunk(name), "seq_idx" if way == ("seq_idx",) else "n-grams", **marked(*way))


def test_seq_idx_does_not_cut_attention() -> None:
    assert_refused(tiny("llama"), "attention does not read it", **marked("seq_idx"))
    assert_kept_apart(tiny("llama"), **marked("positions", "seq_idx"))


def test_seq_idx_must_mark_every_sample() -> None:
    assert_refused(shrunk("bamba"), "by seq_idx", **marked("positions"), seq_idx=torch.zeros_like(BATCH["seq_idx"]))


def test_an_own_mask_does_not_reach_recurrent_layers() -> None:
    blocks = (BATCH["seq_idx"] == BATCH["seq_idx"].T).tril()[None, None]
    assert_refused(shrunk("jamba"), "would mix", **marked("positions"), attention_mask=blocks)


@torch.no_grad()
def test_a_sample_cannot_open_on_a_cached_state() -> None:
    model = shrunk("bamba")
    state = model(random_tokens(1, 3), cache=DynamicCache(config=model.config)).cache
    assert_refused(model, "would mix", **marked("positions", "seq_idx"), cache=state)


def test_an_older_release_is_not_trusted(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_mixers, "_FALLBACKS_RAISE", False)
    assert_refused(shrunk("bamba"), "would mix", **marked(*MARKS))


@pytest.mark.parametrize("name", ["jamba", "mobilebert"])
@torch.no_grad()
def test_marks_of_one_sample_a_row_change_nothing(name: str) -> None:
    tokens, offsets = random_tokens(2, 6), torch.tensor([0, 6, 12], dtype=torch.int32)
    marks = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "seq_idx": torch.tensor([[0] * 6, [1] * 6])}
    assert relative_error(shrunk(name)(tokens, **marks)[0], shrunk(name)(tokens)[0]) < 5e-5


@pytest.mark.parametrize("name", ["lfm2", "mobilebert"])
def test_a_graph_trains_on_whole_rows_and_refuses_samples(name: str) -> None:
    torch.compiler.reset()
    model, tokens = shrunk(name), BATCH["input_ids"]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    loss = compiled(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.testing.assert_close(loss, model(tokens, labels=tokens, use_cache=False).loss)
    with pytest.raises(RuntimeError, match="several samples share a row"):
        compiled(tokens, **marked("offsets"), use_cache=False)
