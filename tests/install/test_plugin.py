"""Install the PyTorch plug-in as a user does, and load it and the core in either order with PyTorch."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

import harken

CHECKOUT = Path(__file__).resolve().parents[2]
PLUGIN = CHECKOUT / "plugins" / "torch"
OLDEST_COMPILED = "2.11.0"


def run(*command, **variables):
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--target", folder, PLUGIN)
    return folder


def python(site, *arguments):
    return run(sys.executable, *arguments, PYTHONPATH=os.pathsep.join([str(site), *sys.path]))


def test_importing_it_adds_its_providers_once_and_in_their_place(site):
    code = """
import harken, harken_torch
harken.load_plugin(harken_torch.LIBRARY)
print(*(provider.name for provider in harken.providers()))
"""
    order = ["hopper", "ampere", "aten", "linked", "portable", "cpu", "reference"]
    present = {"aten", "linked", *(provider.name for provider in harken.providers())}
    assert python(site, "-c", code).split() == [name for name in order if name in present]


def test_the_command_line_finds_it_and_this_pytorch_s_schema_is_known(site):
    (line,) = (line for line in python(site, "-m", "harken", "info").splitlines() if line.startswith("aten"))
    assert line.split(None, 1)[1].strip() in ("available", "unavailable: PyTorch has no GPU here")


def test_linked_looks_beside_pytorch(site):
    (line,) = (line for line in python(site, "-m", "harken", "info").splitlines() if line.startswith("linked"))
    assert find_spec("flash_attn_2_cuda") or f"is not in {Path(torch.__file__).resolve().parents[1]}," in line


@pytest.mark.parametrize("order", ["{load}; import torch", "import torch; {load}"])
def test_the_core_and_the_plug_in_load_before_or_after_pytorch(site, order):
    core, plugin = harken._native.__file__, str(site / "harken_torch" / "libharken_torch.so")
    load = f"import ctypes; ctypes.CDLL({core!r}); ctypes.CDLL({plugin!r}).harken_plugin"
    assert python(site, "-c", order.format(load=load) + "; print(int(torch.ones(3).sum()))").strip() == "3"


def test_it_refuses_another_pytorch(site):
    code = """
import harken, torch
torch.__version__ = "9.9"
try:
    import harken_torch
except harken.Unsupported as error:
    print(error)
"""
    assert "but 9.9 is installed" in python(site, "-c", code)


def test_it_compiles_against_an_older_pytorch(tmp_path):
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", tmp_path, f"torch=={OLDEST_COMPILED}")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path, [name for name in wheel.namelist() if name.startswith("torch/include/")])
    includes = [f"-I{CHECKOUT}/include", f"-I{CHECKOUT}/src", f"-isystem{tmp_path}/torch/include"]
    definitions = ['-DHARKEN_VERSION="0"', "-DHARKEN_TORCH_VENDOR=kMusa"]
    sources = [f"-include{source}" for source in PLUGIN.glob("src/*.cpp")]  # So that the headers are read once.
    run(
        "c++", "-std=c++20", "-fsyntax-only", "-Wall", "-Werror", *includes, *definitions, *sources, "-xc++", os.devnull
    )


@pytest.mark.parametrize(
    ("vendor", "marks"),
    [
        ("kNvidia", {}),
        ("kOldRocm", {"version.hip": "6.4", "__version__": TorchVersion("2.8.0+rocm6.4")}),
        ("kRocm", {"version.hip": "7.0", "__version__": TorchVersion("2.10.0+rocm7.0")}),
        ("kIluvatar", {"corex": True}),
        ("kMetax", {"version.maca": "3.8"}),
    ],
)
def test_each_vendor_s_pytorch_is_recognised(vendor, marks, monkeypatch):
    for name, value in marks.items():
        monkeypatch.setattr(f"torch.{name}", value, raising=False)
    assert runpy.run_path(PLUGIN / "describe_torch.py")["vendor"]() == vendor


@pytest.mark.parametrize(
    ("links_hip", "pytorch", "printed"),
    [
        (True, "import sys; print('harken._native' in sys.modules)", "False\n"),
        (True, "raise ModuleNotFoundError('torch')", ""),
        (False, "print('imported')", ""),
    ],
    ids=["amd", "amd-without-pytorch", "others"],
)
def test_only_a_build_for_amd_imports_pytorch_before_its_native_module(tmp_path, links_hip, pytorch, printed):
    shutil.copytree(harken.__path__[0], tmp_path / "harken", copy_function=os.symlink)
    (tmp_path / "torch.py").write_text(pytorch)
    if links_hip:
        (tmp_path / "harken" / "links-hip").touch()
    assert python(tmp_path, "-c", "import harken") == printed
