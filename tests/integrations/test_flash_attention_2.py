"""transformers' own `flash_attention_2`, on the stand-in for flash-attn, against eager attention."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, modeling_flash_attention_utils
from transformers.utils import is_flash_attn_2_available

from integrations import models
from integrations.example import CHECKOUT
from integrations.models import Target, forced_logits, gradients, padding_mask, random_tokens, tiny

FLASH = "flash_attention_2"
LENGTHS = [19, 4, 1, 12]
DECODERS = ["llama", "mistral", "gemma2"]  # transformers sends gpt-oss elsewhere, and fails on GPT-2 in float32.

assert_matches_eager = partial(models.assert_matches_eager, attention=FLASH)


@pytest.fixture(scope="module", autouse=True)
def _stand_in() -> Iterator[None]:
    """transformers takes this route only with a GPU. Without one it is told otherwise, and reads the checkout."""
    if torch.cuda.is_available():
        if not is_flash_attn_2_available() or not hasattr(pytest.importorskip("flash_attn"), "HARKEN_STAND_IN"):
            pytest.skip("needs `pip install compat/flash-attn`")
        yield
        return
    imported = set(sys.modules)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(CHECKOUT / "compat" / "flash-attn")
        patch.setattr(modeling_flash_attention_utils, "is_flash_attn_2_available", lambda: True)
        yield
    for name in set(sys.modules) - imported:  # Other tests must find no flash-attn.
        if name.partition(".")[0] == "flash_attn":
            del sys.modules[name]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_transformers_accepts_the_installed_stand_in(tmp_path: Path) -> None:
    tiny("llama", "eager").save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "attn_implementation": FLASH, "use_kernels": False}  # None from the hub.
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options).cuda()
    assert model.config._attn_implementation == FLASH
    tokens = random_tokens(2, 19, device="cuda")
    truth, eager = (tiny("llama", "eager", "cuda", dtype)(tokens).logits for dtype in (torch.float32, torch.bfloat16))
    models.assert_as_good(model(tokens).logits, truth, eager)


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
@torch.no_grad()
def test_padded_batch(target: Target, name: str, side: str) -> None:
    tokens = random_tokens(4, 19, device=target.device)
    mask = None if side == "none" else padding_mask(LENGTHS, side, target.device)
    real = ... if mask is None else mask.bool()
    assert_matches_eager(name, target, lambda model: model(tokens, attention_mask=mask)[0][real])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(target: Target, name: str, cache: str) -> None:
    prompt, mask = random_tokens(3, 4, device=target.device), padding_mask([4, 1, 3], "left", target.device)
    following, options = random_tokens(3, 7), {"cache_implementation": cache, "disable_compile": True}
    assert_matches_eager(name, target, lambda model: forced_logits(model, prompt, mask, following, **options))


@pytest.mark.parametrize("marks", ["positions", "offsets"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_gradients_of_packed_sequences(target: Target, name: str, marks: str) -> None:
    tokens = random_tokens(1, sum(LENGTHS), device=target.device)
    options: dict[str, Any] = {"position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None].to(target.device)}
    if marks == "offsets":
        starts = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32, device=target.device)
        options |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 19, "max_length_k": 19}
    weights = torch.randn(sum(LENGTHS), models.VOCABULARY).to(target.device)

    def run(model: Any) -> Tensor:
        return gradients(model, (model(tokens, use_cache=False, **options).logits * weights).sum())

    assert_matches_eager(name, target, run)


def test_gradients_of_a_padded_batch(target: Target) -> None:
    tokens, mask = random_tokens(4, 19, device=target.device), padding_mask(LENGTHS, "right", target.device)
    weights = torch.randn(sum(LENGTHS), models.VOCABULARY).to(target.device)

    def run(model: Any) -> Tensor:
        return gradients(model, (model(tokens, mask).logits[mask.bool()] * weights).sum())

    assert_matches_eager("gemma2", target, run)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_continuous_batching(target: Target, name: str) -> None:
    """On a GPU, Llama decodes through `flash_attn_with_kvcache` with padding requests."""
    models.assert_batching_matches_eager(name, target, FLASH, graphs=target.device == "cuda")
