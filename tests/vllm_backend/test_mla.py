"""DeepSeek-V3's latent attention: prefill over projected keys, and decode over the latent cache."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.determinism import batch_invariant
from vllm.platforms import current_platform

import harken
from harken.integrations.vllm import mla
from vllm_backend.engines import assert_follows, engine, generate, layers, prompts
from vllm_backend.models import LATENT, save

STEP = {"max_model_len": 512, "max_num_batched_tokens": 160}  # It holds more than MOST_LATENT_QUERIES.


@pytest.fixture
def model(tmp_path):
    return save(tmp_path, "DeepseekV3ForCausalLM", **LATENT)


@pytest.fixture
def calls(monkeypatch):
    """The forms of attention that have run. The CPU platform is also kept from turning off chunked prefill."""
    update, spy = current_platform.check_and_update_config, mock.Mock(wraps=harken.flash_attn_varlen_func)

    def keep_chunks(config):
        tokens = config.scheduler_config.max_num_batched_tokens
        update(config)
        config.scheduler_config.enable_chunked_prefill, config.scheduler_config.max_num_batched_tokens = True, tokens

    monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(keep_chunks))
    monkeypatch.setattr(mla, "flash_attn_varlen_func", spy)
    return lambda: {
        f"latent {x.kwargs['invariance']}"
        if "block_table" in x.kwargs
        else "new"
        if "causal" in x.kwargs
        else "earlier"
        for x in spy.call_args_list
    }


def test_chunked_prefill_and_decode(model, calls, tmp_path):
    with engine(tmp_path, **STEP) as llm:
        assert_follows(model, generate(llm, prompts(5, 470, 1), new=2))
    assert calls() == {"latent batch", "new", "earlier"}


def test_token_invariance_takes_the_latent_form_throughout_and_that_may_be_fp8(model, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(batch_invariant, "init_batch_invariance", lambda: None)  # Its products take minutes on a CPU.
    attention = type(model.model.layers[0].self_attn)
    expand = attention.expand_kv

    def expand_rounded(self, *parts):
        return expand(self, *(x.to(torch.float8_e4m3fn).to(x.dtype) for x in parts))

    monkeypatch.setattr(attention, "expand_kv", expand_rounded)
    with engine(tmp_path, kv_cache_dtype="fp8", **STEP) as llm:
        assert {layer.kv_cache.element_size() for layer in layers(llm)} == {1}
        assert_follows(model, generate(llm, prompts(170, 3), new=2), tolerance=2e-3)
    assert calls() == {"latent token"}


@pytest.mark.parametrize("rope", [0, 8])
def test_a_whole_query_and_one_without_rope(rope):
    """Called as vLLM calls it, for what DeepSeek-V3 does not reach. The cache is FP8, with a scale."""
    impl = object.__new__(mla.HarkenMLAImpl)
    vars(impl).update(kv_lora_rank=16, qk_rope_head_dim=rope, scale=0.2, _fp8=torch.float8_e4m3fn, _invariance="batch")
    impl._caches_prefixes = False
    rows, q, scale = torch.randint(-8, 8, (5, 16 + rope)) / 4, torch.randn(1, 3, 16 + rope), torch.tensor(0.25)
    cache = torch.zeros(2, 16, 16 + rope, dtype=torch.uint8)
    impl.do_kv_cache_update(rows[:, :16], rows[:, None, 16:], cache, torch.arange(16, 21), "fp8", scale, False)
    step = mla.DecodeMetadata(torch.tensor([[1]]), torch.tensor([5]), None, torch.tensor([0, 1]), 1, 5)
    for queries in (q, (q[..., :16], q[..., 16:])):
        out, _ = impl.forward_mqa(queries, cache, mock.Mock(decode=step), mock.Mock(_k_scale=scale))
        torch.testing.assert_close(out, (0.2 * q @ rows.T).softmax(-1) @ rows[:, :16])
