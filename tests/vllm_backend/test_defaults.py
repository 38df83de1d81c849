"""On a GPU, as `vllm serve` runs by default: compiled, with both kinds of graph, and a cache sized by profiling."""

import pytest
import torch

from vllm_backend import ON_GPU
from vllm_backend.engines import assert_follows, engine, generate, logprobs, prompts
from vllm_backend.models import llama

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
DEFAULTS = {"compilation_config": None, "kv_cache_memory_bytes": None, "block_size": None}


def test_logits_match_flash_attn(tmp_path):
    model, batch, first_steps = llama(tmp_path), prompts(5, 150, 33, 70, 1), []
    for backend in ("HARKEN", "FLASH_ATTN"):
        with engine(tmp_path, attention_backend=backend, **DEFAULTS) as llm:
            results = generate(llm, batch, new=8)
        assert_follows(model, results)
        first_steps.append(torch.stack([logprobs(result)[0] for result in results]))  # Later tokens may differ.
    own, theirs = first_steps
    assert (own - theirs).norm() < 0.05 * (theirs - theirs.mean()).norm()
