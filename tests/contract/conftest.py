"""Tests that take `target` run on every provider present in each of its types; `gpu` and `trainer` narrow that."""

import re
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

import harken
from contract.calls import NAN, TRAINING_PROVIDERS, Target
from contract.instruction_sets import instruction_sets
from harken import _native
from harken.torch._framework import PyTorch

if find_spec("harken_torch"):
    import harken_torch  # noqa: F401

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
EMULATED = _native.GPU_TYPE == _native.CPU
# Where each provider runs, and in which types. A native one must accept every call, but for what LACKS lists.
DUTIES = {
    **dict.fromkeys(["reference", "cpu"], ("cpu", FLOATS)),
    **dict.fromkeys(["hopper", "ampere", "aten", "linked"], (_native.GPU_NAME, HALVES)),
    "portable": ("cpu" if EMULATED else _native.GPU_NAME, FLOATS),
}
# A borrowed provider owes the results of what it accepts, and may refuse only these.
RESULTS = ("test_smoke.py", "test_shapes.py", "test_scores.py", "test_storage.py", "test_borrowed.py")
BOTH_LACK = "learnable_sink|head size|softmax_scale|at least one key|65535|strides"
LACKS = {"aten": f"{BOTH_LACK}|block_table|alibi_slopes|softcap", "linked": f"{BOTH_LACK}|page size|v_block_table"}
LACKS |= dict.fromkeys(["hopper", "ampere"], "it has no (qv beside|s_dmask with qv)")

TARGETS = [
    Target(provider.name, DUTIES[provider.name][0], dtype, instruction_set=instruction_set)
    for provider in harken.providers()
    if provider.available
    for instruction_set in (instruction_sets() if provider.name == "cpu" else [""])
    for dtype in DUTIES[provider.name][1]
    if instruction_set != "avx512_bf16" or dtype == torch.bfloat16  # Its other types are those of avx512.
]
GPUS = [target for target in TARGETS if target.on_gpu and not target.borrowed]
TRAINERS = [target for target in TARGETS if target.provider in TRAINING_PROVIDERS]
GPU_TRAINERS = [target for target in TRAINERS if target.on_gpu]
BORROWED = [target for target in TARGETS if target.borrowed]
AMPERE = [target for target in TARGETS if target.provider == "ampere"]

NEEDS = {
    "test_gpu.py": GPUS,
    "test_gpu_decode.py": GPUS,
    "test_mask_tiles.py": GPUS,
    "test_gpu_streams.py": GPU_TRAINERS,
    "test_gpu_training.py": GPU_TRAINERS,
    "test_gpu_mask_training.py": GPU_TRAINERS,
    "test_borrowed.py": BORROWED,
    "test_ampere_tiles.py": AMPERE,
}
collect_ignore = [name for name, targets in NEEDS.items() if not targets]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        test = metafunc.definition
        owed_by_all = test.path.name in RESULTS and not test.get_closest_marker("edge")
        targets = [target for target in TARGETS if owed_by_all or not target.borrowed]
        if test.path.name == "test_shared_prefixes.py" and not test.get_closest_marker("smoke"):
            # Prefixes must be long, which is slow on a CPU.
            targets = [x for x in targets if x.on_gpu or (x.provider == "cpu" and x.dtype != torch.float16)]
        metafunc.parametrize("target", targets, ids=str, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except harken.Unsupported as error:
        target = item.funcargs.get("target") or item.funcargs.get("trainer")
        if target and target.provider in LACKS and re.search(LACKS[target.provider], str(error)):
            pytest.skip(str(error))
        raise


@pytest.fixture
def target(request, monkeypatch):
    monkeypatch.setenv("HARKEN_CPU_ISA", request.param.instruction_set)
    if EMULATED:  # Its tensors are the CPU's, where bad values must raise.
        monkeypatch.setenv("HARKEN_CHECK", "1")
    # Smoke tests also run under compute-sanitizer, where every PyTorch kernel is slow.
    return replace(request.param, formula_on_cpu=request.node.get_closest_marker("smoke") is not None)


@pytest.fixture(params=TRAINERS, ids=str)
def trainer(request, monkeypatch):
    monkeypatch.setenv("HARKEN_CPU_ISA", request.param.instruction_set)
    # Gradients and s_dmask come from here, and must not find zeros left in recycled memory.
    monkeypatch.setattr(torch.Tensor, "new_empty", _new_spoilt, raising=False)
    return request.param


@pytest.fixture(params=GPU_TRAINERS, ids=str)
def gpu_trainer(request, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", _new_spoilt, raising=False)
    return request.param


def _new_spoilt(like, *shape, **options):
    tensor = torch._C.TensorBase.new_empty(like, *shape, **options)
    return tensor.fill_(NAN) if tensor.is_floating_point() else tensor


@pytest.fixture(params=GPUS, ids=str)
def gpu(request):
    return request.param


@pytest.fixture(params=AMPERE, ids=str)
def ampere(request):
    return request.param


@pytest.fixture(params=BORROWED, ids=str)
def borrowed(request):
    return request.param


@pytest.fixture(params=[target for target in BORROWED if target.provider == "linked"], ids=str)
def linked(request):
    return request.param


@pytest.fixture(autouse=True)
def _lse_starts_as_nan(monkeypatch):
    """A caller cannot pass lse, and recycled memory might hold the right answer already."""
    monkeypatch.setattr(PyTorch, "empty_float32", lambda _, q, shape: q.new_full(shape, NAN, dtype=torch.float32))
