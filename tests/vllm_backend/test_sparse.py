"""DeepSeek-V3.2's sparse attention. vLLM's indexer needs DeepGEMM, and a near tie in its top-k may fall either way. So
both it and transformers' indexer give way to one fixed choice of keys."""

import functools
import sys
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from harken import Unsupported
from harken.integrations.vllm.sparse import HarkenSparseImpl, HarkenSparseMetadataBuilder
from vllm_backend import ON_GPU
from vllm_backend.engines import DTYPE, assert_follows, engine, generate, prompts
from vllm_backend.models import LATENT, save

DEVICE = "cuda" if ON_GPU else "cpu"
TOP_K, PAGE = 16, 64  # The indexer takes no other size of page.


def chosen(positions, layer):
    """Every few keys back from the query. The step differs between layers and between neighbouring queries."""
    steps = 3 + (positions[:, None] + layer) % 5
    return (positions[:, None] - steps * torch.arange(TOP_K, device=positions.device)).clamp(min=-1).int()


@pytest.fixture
def model(tmp_path, monkeypatch):
    model = save(tmp_path, "DeepseekV32ForCausalLM", **LATENT, index_topk=TOP_K, index_n_heads=32)

    def forward(self, hidden_states, **_):
        return chosen(torch.arange(hidden_states.shape[1]), self.layer_idx)[None]

    monkeypatch.setattr(type(model.model.layers[0].self_attn.indexer), "forward", forward)
    return model


@pytest.fixture
def fixed_indexer(monkeypatch):
    """vLLM has a model with fused kernels for CUDA, and a generic one for the CPU."""
    from vllm.models.deepseek_v32 import attention as fused

    attend = fused.DeepseekV32Attention._sparse_indexer_and_attn

    def choose(indexer, positions):
        indexer.topk_indices_buffer[: len(positions)] = chosen(positions, extract_layer_index(indexer.prefix))

    def choose_and_attend(self, positions, *others):
        choose(self.indexer, positions)
        attend(self, positions, *others)

    monkeypatch.setattr(deepseek_v2.Indexer, "forward", lambda self, _x, _q, positions, _rope: choose(self, positions))
    monkeypatch.setattr(fused.DeepseekV32Attention, "_sparse_indexer_and_attn", choose_and_attend)
    monkeypatch.setattr(fused, "sparse_attn_indexer", lambda *_, **__: None)
    monkeypatch.setattr(sparse_attn_indexer, "has_deep_gemm", lambda: True)
    # The fused model imports the CuTe DSL just to ask whether to use it.
    without_cute = mock.Mock(is_fused_q_cutedsl_supported=lambda *_, **__: False)
    monkeypatch.setitem(sys.modules, "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl", without_cute)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """For MLA, the CPU platform turns off chunked prefill and sets its own size of page."""
    update = current_platform.check_and_update_config

    def keep_settings(config):
        tokens = config.scheduler_config.max_num_batched_tokens
        update(config)
        config.scheduler_config.enable_chunked_prefill, config.scheduler_config.max_num_batched_tokens = True, tokens
        config.cache_config.block_size = PAGE

    if not ON_GPU:
        monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(keep_settings))


@pytest.mark.usefixtures("fixed_indexer", "as_on_a_gpu")
def test_chunked_prefill_mixed_batches_and_decode(model, tmp_path):
    with engine(tmp_path, block_size=PAGE) as llm:
        assert_follows(model, generate(llm, prompts(5, 150, 1, 62)))


@pytest.fixture
def implementation():
    """Makes that of a layer with no indexer of its own, as vLLM does."""
    unused = dict.fromkeys(["alibi_slopes", "sliding_window", "logits_soft_cap", "q_lora_rank", "kv_b_proj", "indexer"])
    sizes = {"num_heads": 4, "num_kv_heads": 1, "head_size": 576, "kv_lora_rank": 512, "v_head_dim": 32}
    sizes |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "qk_head_dim": 96}
    others = {"scale": 0.05, "kv_cache_dtype": "fp8", "attn_type": "decoder", "kv_sharing_target_layer_name": None}
    with set_current_vllm_config(VllmConfig()):
        yield functools.partial(HarkenSparseImpl, **unused, **sizes, **others)


def test_fp8_sinks_padding_and_the_same_bits_in_any_order_of_a_list(implementation, monkeypatch):
    """Two requests with a page each, of which the first has one query and the second three. Two rows are padding."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with torch.device(DEVICE):
        rows, q = (torch.randint(-8, 8, (2 * PAGE, 576)) / 4).to(DTYPE), torch.randn(6, 4, 576, dtype=DTYPE)
        cache, slots = torch.zeros(2, PAGE, 576, dtype=torch.uint8), torch.arange(2 * PAGE)
        lists, scale, sinks = chosen(torch.tensor([9, 61, 62, 63, 0, 0, 0]), 0), torch.tensor(0.25), torch.randn(4) + 2
        batch = mock.Mock(num_reqs=2, num_actual_tokens=6, max_query_len=3, max_seq_len=PAGE)
        batch.query_start_loc, batch.seq_lens = torch.tensor([0, 1, 4]).int(), torch.tensor([10, PAGE]).int()
        batch.block_table_tensor = torch.tensor([[1], [0]]).int()
    impl = implementation(topk_indices_buffer=lists, sinks=sinks)
    impl.do_kv_cache_update(rows[:, :512], rows[:, None, 512:], cache, slots, "fp8", scale, False)
    step = HarkenSparseMetadataBuilder(None, [], None, DEVICE).build(0, batch)

    def attend():
        return impl.forward_mqa((q[..., :512], q[..., 512:]), cache, step, mock.Mock(_k_scale=scale))[0]

    out, tolerance = attend(), 2e-2 if ON_GPU else 1e-5
    for token, page in enumerate([1, 0, 0, 0]):
        keys = rows[page * PAGE + lists[token][lists[token] >= 0]].float()
        weights = torch.cat([0.05 * q[token].float() @ keys.T, sinks[:, None]], 1).softmax(-1)[:, :-1]
        torch.testing.assert_close(out[token].float(), weights @ keys[:, :512], atol=tolerance, rtol=tolerance)
    impl.topk_indices_buffer = lists[:, torch.randperm(TOP_K)]
    assert torch.equal(attend(), out)


def test_a_shared_cache_is_refused(implementation):
    with pytest.raises(Unsupported, match="its sparse layers share a latent cache"):
        implementation(topk_indices_buffer=None, kv_sharing_target_layer_name="model.layers.0.self_attn.attn")
