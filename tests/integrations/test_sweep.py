"""A sample of the sweep over architectures: one of each kind that is awkward for harken."""

from typing import Any

import pytest
import torch

from harken.integrations.transformers import _masks
from integrations.models import Target
from integrations.sweep.runner import architectures, sweep

TARGET = Target("cuda", torch.bfloat16) if torch.cuda.is_available() else Target("cpu", torch.float32)
MODULES = architectures()
CACHES = {"dynamic cache", "static cache"}
SAMPLE = {
    "qwen2_vl": {*CACHES, "packing"},  # A vision tower with cu_seq_lens.
    "gemma4": {*CACHES, "packing"},  # It slices its masks.
    "mllama": {*CACHES, "packing"},  # Its own tensors.
    "mt5": CACHES,  # A bias.
    "beit": set(),  # It adds a bias to its mask.
    "doge": {*CACHES, "packing"},  # It merges its mask with a learned one.
    "deepseek_v4": CACHES,  # It joins its mask to another.
    "minimax_m3_vl": CACHES,  # Blocks of keys, and no mask.
    "inkling2": CACHES,  # A sink for each query.
    "neomme": {"packing"},  # A config for each layer.
    "blt": set(),  # Its real tokens see what attention gives at padding.
    "mobilebert": set(),  # It cannot keep samples apart.
    "parakeet": set(),  # Rows that finfo.min hides wholly.
    "nemotron_asr_streaming": set(),  # It can read only a boolean mask.
    "informer": set(),  # Its own layers can take no mask.
    "sam": set(),  # An encoder with its own attention.
    "git": {"dynamic cache"},  # Only its image encoder can take harken.
}


@pytest.mark.parametrize("name", SAMPLE)
def test_an_architecture_follows_eager_attention(name: str) -> None:
    report = sweep(MODULES[name], TARGET)
    assert not report.failures
    assert report.passed >= {"forward", *SAMPLE[name]}


def test_the_sweep_sees_a_window_that_is_one_key_short(monkeypatch: pytest.MonkeyPatch) -> None:
    def narrowed(function: Any) -> Any:
        pattern = recognise(function)
        return pattern._replace(window=(pattern.window[0] - 1, 0))

    recognise = _masks.recognise
    monkeypatch.setattr(_masks, "recognise", narrowed)
    report = sweep(MODULES["mistral"], Target("cpu", torch.float32))
    assert (report.passed, len(report.failures)) == (set(), 4)
