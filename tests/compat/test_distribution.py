"""It installs as flash-attn, callers accept it as that, and harken's own tools do not."""

import sys
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import harken
from compat.processes import CHECKOUT, SOURCE, python, run
from harken.bench import implementations


def test_it_installs_under_flash_attn_s_name_and_says_what_it_is(site, flash_attn):
    (installed,) = distributions(path=[str(site)])
    assert installed.name == "flash-attn"
    assert installed.metadata["Summary"].startswith("harken's stand-in for flash-attn. This is not FlashAttention")
    assert Version(installed.version) == Version(f"{flash_attn.__version__}+harken")
    assert installed.version in SpecifierSet(f">=2.6.3,=={flash_attn.__version__}")  # diffusers' bound, and a pin.
    modules = [{path.relative_to(root) for path in root.glob("flash_attn/**/*.py")} for root in (site, SOURCE)]
    assert modules[0] == modules[1]
    assert (site / "flash_attn" / "py.typed").exists()


def test_transformers_takes_the_installed_one_for_flash_attention_2(site):
    code = """
from transformers.utils import import_utils
import_utils.is_torch_cuda_available = lambda: True  # Without a GPU it would refuse any flash-attn.
import flash_attn
print(import_utils.is_flash_attn_2_available(), import_utils.is_flash_attn_4_available(), flash_attn.__file__)
"""
    assert python(site, "-c", code).split() == ["True", "False", str(site / "flash_attn" / "__init__.py")]


def test_bench_leaves_it_out_and_says_why(flash_attn):
    present, absent = implementations.load(["harken", "flash_attn"], [], torch.device("cuda"))
    assert list(present) == ["harken"]
    assert "harken's stand-in" in absent["flash_attn"]


@pytest.mark.parametrize("module", ["flash_attn", "flash_attn.flash_attn_interface"])
def test_bench_refuses_it_as_a_named_peer(flash_attn, module):
    with pytest.raises(harken.InvalidArgument, match="harken's stand-in"):
        implementations.load(["harken"], [f"{module}:flash_attn_func"], torch.device("cpu"))


def test_bench_still_takes_any_other_flash_attn(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=print, flash_attn_varlen_func=print))
    present, _ = implementations.load(["flash_attn"], [], torch.device("cuda"))
    assert list(present) == ["flash_attn"]


def test_linked_finds_no_library_in_it(site, tmp_path):
    """The provider's own search, built alone because the whole plug-in takes minutes."""
    sources = CHECKOUT / "plugins" / "torch" / "src"
    (tmp_path / "find.cpp").write_text("""
        #include <cstdio>
        #include "resolver.cpp"
        int main(int, char** arguments) try {
          std::puts(harken::torch_plugin::find_flash_attn(arguments[1]).c_str());
        } catch (const std::exception& error) {
          std::puts(error.what());
        }
    """)
    run("c++", "-std=c++20", f"-I{sources}", tmp_path / "find.cpp", "-ldl", "-o", tmp_path / "find")
    assert f"library is not in {site}," in run(tmp_path / "find", site, HARKEN_FLASH_ATTN_LIBRARY="")
    real = tmp_path / "flash_attn_2_cuda.cpython-312-x86_64-linux-gnu.so"
    real.touch()
    assert run(tmp_path / "find", tmp_path, HARKEN_FLASH_ATTN_LIBRARY="").strip() == str(real)
