"""The stand-in is importable only while these tests run, since transformers would take it for flash-attn."""

import importlib
import shutil
import sys

import pytest
import torch

from compat.processes import SOURCE, run


def _loaded():
    return [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]


@pytest.fixture(scope="package")
def flash_attn():
    """The package in the checkout, with its submodules, even where the real one is installed."""
    with pytest.MonkeyPatch.context() as patch:
        for name in _loaded():
            patch.delitem(sys.modules, name)
        patch.syspath_prepend(SOURCE)
        for name in ("bert_padding", "layers.rotary", "ops.triton.rotary"):
            importlib.import_module(f"flash_attn.{name}")
        yield sys.modules["flash_attn"]
        for name in _loaded():
            del sys.modules[name]


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A folder into which pip has installed it, from a copy so that the build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("stand-in")
    shutil.copytree(SOURCE, folder / "source", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", folder / "source")
    return folder / "site"


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
