"""What FP8 costs a real model: its perplexity, and the error of attention's output in each layer.

python examples/fp8_error.py [MODEL [TEXT_FILE]]
"""

import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import harken
from harken.torch import quantize_fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["types"]  # A chapter of Python's manual, which comes with Python.
TOKENS = 2048


def as_cache(dtype: torch.dtype) -> Any:
    """K and V as vLLM stores them if a checkpoint has no scales."""

    def round_inputs(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        caches = {name: torch.empty(x.shape, dtype=dtype, device=x.device) for name, x in (("k", k), ("v", v))}
        harken.reshape_and_cache_flash(k[0], v[0], *caches.values(), torch.arange(k.shape[1], device=k.device))
        return {"q": q, **caches}

    return round_inputs


ROUNDINGS = {
    "none": lambda q, k, v: {"q": q, "k": k, "v": v},
    "e4m3 cache": as_cache(torch.float8_e4m3fn),
    "e5m2 cache": as_cache(torch.float8_e5m2),
    "quantize_fp8, K and V": lambda q, k, v: quantize_fp8(q, k, v) | {"q": q, "q_descale": None},
    "quantize_fp8, Q too": quantize_fp8,
}


@torch.no_grad()
def measure(model: Any, tokens: Tensor, round_inputs: Any) -> tuple[float, list[float]]:
    """The perplexity of one sequence, and each layer's relative error against attention on its unrounded inputs."""
    errors = []

    def attend(_module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: Any, scaling: float, **_: Any) -> Any:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        exact = harken.flash_attn_func(q, k, v, softmax_scale=scaling, causal=True)
        out = harken.flash_attn_func(**round_inputs(q, k, v), softmax_scale=scaling, causal=True, out=exact.clone())
        errors.append(float((out - exact).norm() / exact.norm()))
        return out, None

    AttentionInterface.register("rounded", attend)
    model.set_attn_implementation("rounded")
    return float(model(tokens, labels=tokens, use_cache=False).loss.exp()), errors


def main(name: str = MODEL, path: str | None = None) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = TEXT if path is None else Path(path).read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt", truncation=True, max_length=TOKENS
    ).input_ids
    print(f"{'rounding':24}perplexity  median error  worst error")
    for rounding, round_inputs in ROUNDINGS.items():
        perplexity, errors = measure(model, tokens, round_inputs)
        print(f"{rounding:24}{perplexity:10.3f}{statistics.median(errors):14.1%}{max(errors):13.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
