"""Models spread over two processes."""

import pytest
import torch
from triton.language import constexpr
from triton.runtime.interpreter import InterpretedFunction

from vllm_backend import ON_GPU
from vllm_backend.engines import assert_follows, engine, generate, prompts
from vllm_backend.models import GQA, save

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")


class InterpretedKernels:
    """Each worker imports this module for the class's sake, and so gets the line below."""


# vLLM's kernel that combines the ranks counts its constants, which Triton's interpreter does not list.
InterpretedFunction.constexprs = property(
    lambda kernel: [x for x in kernel.fn.__annotations__.values() if x is constexpr]
)


@pytest.mark.parametrize(("kv_heads", "context_ranks"), [(2, 1), (1, 2)], ids=["tensor", "decode context"])
def test_two_ranks_compute_what_one_does(kv_heads, context_ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    config = {
        "num_key_value_heads": kv_heads,
        "head_dim": 16,
        "attention_multiplier": 0.25,
        "layer_types": ["full_attention"] * 2,
    }
    model = save(tmp_path, "GraniteSWAForCausalLM", **GQA | config)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": context_ranks}
    with engine(tmp_path, worker_extension_cls=f"{__name__}.InterpretedKernels", **ranks) as llm:
        # After a prompt of one token, the second rank has no key.
        assert_follows(model, generate(llm, prompts(1, 80, 6), new=3))
