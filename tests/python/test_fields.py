"""The way from a public function's parameters to the fields of a call."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch

import harken
from harken import _native
from harken._fields import KINDS
from harken._frameworks import framework_of

FUNCTIONS = [name for name in harken.__all__ if name.startswith(("flash_attn_", "reshape_", "merge_"))]
RENAMED = {"qkv": "q", "kv": "k", "cu_seqlens": "cu_seqlens_q", "max_seqlen": "max_seqlen_q"}
X = np.ones((1, 3, 2, 8), np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_reaches_the_field_of_its_name(name, monkeypatch):
    function, calls = getattr(harken, name), []
    monkeypatch.setattr(_native, "run", lambda _frameworks, _operation, call: calls.append(call) or {})
    given = {parameter: np.zeros(()) for parameter in inspect.signature(function).parameters}
    function(**given)
    assert calls[0].keys() <= KINDS.keys()
    assert all(calls[0][RENAMED.get(parameter, parameter)] is value for parameter, value in given.items())


def test_a_name_that_is_no_field_of_the_call_is_refused():
    call = {"q": X, "k": X, "v": X}
    with pytest.raises(harken.InvalidArgument, match=r"^soft_cap is no field"):
        _native.run(framework_of, _native.FORWARD, call | {"soft_cap": 1.0})
    with pytest.raises(harken.InvalidArgument, match=r"^cache_leftpad is given, but"):
        _native.run(framework_of, _native.FORWARD, call | {"cache_leftpad": np.int32([0])})


def test_texts_need_not_be_literals():
    call = {"q": X, "k": X, "v": X, "".join(["in", "variance"]): "".join(["to", "ken"])}
    np.testing.assert_array_equal(_native.run(framework_of, _native.FORWARD, call)["out"], X)


def test_a_training_step_is_validated_twice(monkeypatch):
    entries, x = [], torch.ones(1, 3, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    for name in ("run", "choose"):
        entry = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *call, entry=entry: entries.append(call[1]) or entry(*call))
    harken.flash_attn_func(x, x, x).sum().backward()
    assert entries == [_native.FORWARD, _native.BACKWARD]


def test_the_backward_pass_keeps_an_option_that_was_a_tensor():
    x, scale = torch.randn(1, 5, 2, 8, requires_grad=True), torch.tensor(2.0)
    outs = [harken.flash_attn_func(x, x, x, softmax_scale=value) for value in (scale, 2.0)]
    scale.zero_()
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), x)[0] for out in outs))


def test_a_result_in_another_layout_than_was_planned_is_not_written(monkeypatch):
    memory = np.zeros((1, 3, 2, 16), np.float32)
    monkeypatch.setattr(framework_of(np.ndarray), "empty", lambda _q, _shape: memory[..., ::2])
    with pytest.raises(harken.Error, match=r"^out was not allocated in the layout"):
        harken.flash_attn_func(X, X, X)
    assert not memory.any()


def test_an_eager_call_imports_neither_the_compiler_nor_triton():
    code = """
import harken, sys, torch
x = torch.ones(1, 2, 1, 8)
before = set(sys.modules)
harken.flash_attn_func(x, x, x)
print(sorted({"torch._dynamo", "triton"} & (set(sys.modules) - before)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "[]\n"
