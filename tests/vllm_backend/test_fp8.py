"""An FP8 cache gives what eager attention does on the same rounded K and V."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vllm_backend.engines import assert_follows, engine, generate, layers, prompts
from vllm_backend.models import GQA, save

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The type, the flag, and the checkpoint's scales for K and V. The least of them makes values saturate.
CACHES = {
    "e4m3": (E4M3, "fp8", None),
    "e5m2": (E5M2, "fp8_e5m2", None),
    "scales for a layer": (E4M3, "auto", [[0.03], [0.003]]),
    "scales for a head": (E4M3, "auto", [[0.5, 0.003], [7.0, 0.03]]),
}


def add_scales(folder, scales):
    """As llm-compressor saves them."""
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    scheme["strategy"] = "attn_head" if scales.shape[1] > 1 else "tensor"
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config["quantization_config"] = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": scheme}
    config["quantization_config"] |= {"config_groups": {}}
    for layer in range(config["num_hidden_layers"]):
        weights |= {f"model.layers.{layer}.self_attn.{x}_scale": s.clone() for x, s in zip("kv", scales, strict=True)}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(("dtype", "flag", "saved"), CACHES.values(), ids=CACHES.keys())
def test_fp8_cache(dtype, flag, saved, tmp_path):
    model, scales = save(tmp_path, "Qwen3ForCausalLM", **GQA), torch.tensor(saved or [[1.0], [1.0]])
    if saved:
        add_scales(tmp_path, scales)

    def rounded(x, scale):
        stored = (x / scale[:, None, None]).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        return (stored.float() * scale[:, None, None]).to(x.dtype)

    def attend(module, q, k, v, *args, **kwargs):
        return sdpa_attention_forward(module, q, rounded(k, scales[0]), rounded(v, scales[1]), *args, **kwargs)

    transformers.AttentionInterface.register("rounded", attend)
    model.set_attn_implementation("rounded")
    with engine(tmp_path, kv_cache_dtype=flag) as llm:
        assert {layer.kv_cache.element_size() for layer in layers(llm)} == {1}
        # A value next to a tie may round the other way. Not rounding at all is off by 18 times this, or more.
        assert_follows(model, generate(llm, prompts(5, 70)), tolerance=2e-3)
