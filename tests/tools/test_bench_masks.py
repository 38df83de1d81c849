"""The cases of `harken bench` that have a mask."""

from dataclasses import replace

import pytest
import torch

from harken.bench import implementations
from harken.bench.backward import GradientSample
from harken.bench.cases import Case, Mask
from harken.bench.inputs import Inputs, Sample, WrongOutputError

PLAIN = Case("masked", "test", [64] * 2, [64] * 2, 4, 2, 16, dtype="float32")
MASKS = {
    "spans": Mask("spans", every=20, length=7),
    "boolean": Mask("spans", every=20, length=7, as_tensor=True),
    "chunks": Mask("chunks", length=24),
    "blocks": Mask("blocks", size=16, share=0.5),
    "bias": Mask("bias"),
}


def result(name, inputs):
    return implementations.prepared(implementations.LOADERS[name](), inputs)()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_the_check_passes_only_with_the_mask(mask, backward):
    inputs = Inputs(replace(PLAIN, mask=MASKS[mask], backward=backward), torch.device("cpu"))
    sample = GradientSample(inputs) if backward else Sample(inputs)
    for name in ("harken", "sdpa"):
        sample.check(result(name, inputs))
    inputs.masks = {}
    with pytest.raises(WrongOutputError, match="times the bound"):
        sample.check(result("harken", inputs))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("mask", ["spans", "blocks", "bias"])
def test_flex_attention_gets_the_same_mask(mask, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    inputs = Inputs(replace(PLAIN, mask=MASKS[mask]), torch.device("cpu"))
    Sample(inputs).check(result("flex_attention", inputs))
