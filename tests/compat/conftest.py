"""A stand-in is importable only while these tests run, since transformers would take it for FlashAttention."""

import importlib
import sys

import pytest
import torch

from compat.processes import SOURCE, SOURCE_3, install


def _imported(source, *names):
    """Yields the first of these modules from the checkout, even where the real ones are installed."""

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in names]

    with pytest.MonkeyPatch.context() as patch:
        for name in loaded():
            patch.delitem(sys.modules, name)
        patch.syspath_prepend(source)
        for name in names:
            importlib.import_module(name)
        yield sys.modules[names[0]]
        for name in loaded():
            del sys.modules[name]


@pytest.fixture(scope="package")
def flash_attn():
    submodules = (f"flash_attn.{name}" for name in ("bert_padding", "layers.rotary", "ops.triton.rotary"))
    yield from _imported(SOURCE, "flash_attn", *submodules)


@pytest.fixture(scope="package")
def fa3():
    yield from _imported(SOURCE_3, "flash_attn_interface", "flash_attn_3")


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A folder into which pip has installed flash-attn's stand-in."""
    return install(SOURCE, tmp_path_factory.mktemp("stand-in"))


@pytest.fixture(scope="package")
def site_3(tmp_path_factory):
    return install(SOURCE_3, tmp_path_factory.mktemp("stand-in-3"))


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
