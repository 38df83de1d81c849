"""FlashAttention-3's stand-in as pip installs it, under the real diffusers and transformers.

Both decide what is installed when they are imported, so their test runs this file as a program.
"""

import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from packaging.version import Version

import harken
from compat.plain import assert_lse, assert_near, compiled, expected, inputs
from compat.processes import SOURCE_3, python
from compat.test_diffusers import a_model_on_the_public_functions
from harken.bench import implementations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLASH = "flash_attention_3"


def test_it_installs_under_flash_attn_3_s_name_and_shares_no_file_with_the_other(site_3, site, fa3):
    (installed,), (other,) = (distributions(path=[str(folder)]) for folder in (site_3, site))
    assert installed.name == "flash-attn-3"
    assert Version(installed.version) == Version(f"{sys.modules['flash_attn_3'].__version__}+harken")
    assert "This is not FlashAttention" in installed.metadata["Summary"]
    assert installed.requires == ["torch"]
    sources = [SOURCE_3 / "flash_attn_interface.py", *SOURCE_3.glob("flash_attn_3/*.py*")]
    assert {str(x.relative_to(SOURCE_3)) for x in sources} | {"flash_attn_3/py.typed"} <= set(map(str, installed.files))
    assert not set(installed.files) & set(other.files)
    assert fa3.flash_attn_func is sys.modules["flash_attn_3.flash_attn_interface"].flash_attn_func


def test_bench_does_not_take_it_for_flash_attention_3(fa3):
    _, absent = implementations.load(["harken", "flash_attn_3"], [], torch.device("cuda"))
    assert "harken's stand-in" in absent["flash_attn_3"]
    with pytest.raises(harken.InvalidArgument, match="harken's stand-in"):
        implementations.load(["harken"], ["flash_attn_3.flash_attn_interface:flash_attn_func"], torch.device("cpu"))


def diffusers_backends():
    from diffusers.models import attention_dispatch

    dense = attention_dispatch._wrapped_flash_attn_3  # An operator that diffusers registers for CUDA alone.
    dense.register_kernel("cpu")(dense._init_fn)
    a_model_on_the_public_functions("_flash_varlen_3", device=DEVICE)
    a_model_on_the_public_functions("_flash_3", device=DEVICE, trains=False)  # The operator has no gradient.

    q, k, v, dout = inputs((2, 24), (2, 24), DEVICE)
    want = expected(q, k, v, dout, causal=True, softmax_scale=0.3)
    out, lse = compiled(attention_dispatch._flash_attention_3)(q, k, v, scale=0.3, is_causal=True, return_lse=True)
    assert_near([out], want[:1])
    assert_lse(lse.mT, want[1])


def transformers_models():
    from integrations import models
    from transformers.generation.continuous_batching import initialization
    from transformers.utils import import_utils

    import_utils.is_flash_attn_3_available.cache_clear()
    with patch.object(import_utils, "is_torch_cuda_available", lambda: True):  # It remembers the answer.
        assert import_utils.is_flash_attn_3_available()
    target, tokens = models.Target(DEVICE, torch.bfloat16), models.random_tokens(3, 12, device=DEVICE)
    mask, following = models.padding_mask([12, 1, 7], "left", DEVICE), models.random_tokens(3, 3)
    weights = torch.randn(20, models.VOCABULARY).to(DEVICE)
    runs = [
        lambda model: model(tokens).logits,
        lambda model: models.forced_logits(model, tokens, mask, following),
        lambda model: models.gradients(model, (model(tokens, mask).logits[mask.bool()] * weights).sum()),
    ]
    for name in ("llama", "gemma2"):
        for run in runs:
            models.assert_matches_eager(name, target, run, attention=FLASH)

    with (
        patch.object(initialization, "ensure_block_table_is_available"),  # It keeps page tables from CPUs.
        patch.object(harken, "flash_attn_with_kvcache", wraps=harken.flash_attn_with_kvcache) as decode,
    ):
        models.assert_batching_matches_eager("llama", target, FLASH, graphs=DEVICE == "cuda")
    assert decode.called


@pytest.mark.skipif(not all(map(find_spec, ["diffusers", "transformers"])), reason="needs diffusers and transformers")
def test_diffusers_and_transformers_run_on_it_alone(site_3):
    assert python(site_3, "-m", __name__).split() == [str(site_3 / "flash_attn_interface.py")]


if __name__ == "__main__":
    sys.modules["flash_attn"] = None  # It must not need the other stand-in, which the parent may have on its path.
    torch.manual_seed(0)
    diffusers_backends()
    transformers_models()
    print(sys.modules["flash_attn_interface"].__file__)
