"""Starts vLLM on a saved model, and compares what it computes with transformers' eager attention."""

import contextlib
import copy

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.attention import Attention, MLAAttention

from vllm_backend import ON_GPU

VOCABULARY = 128
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
# The mode of graphs that asks most of a back end: mixed batches too are replayed whole.
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 16, 32, 64]}
SETTINGS = {
    "dtype": DTYPE,
    "enforce_eager": not ON_GPU,
    "compilation_config": GRAPHS if ON_GPU else {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.05,
    "skip_tokenizer_init": True,
    "max_logprobs": -1,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "block_size": 16,
}


@contextlib.contextmanager
def engine(model, **options):
    llm = None
    try:
        llm = LLM(str(model), **copy.deepcopy(SETTINGS) | options)
        expected = options.get("attention_backend", "HARKEN")
        if "tensor_parallel_size" not in options:  # Else the layers are in other processes.
            assert {layer.attn_backend.get_name() for layer in layers(llm)} == {expected}
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def layers(llm):
    modules = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return [module for module in modules if isinstance(module, Attention | MLAAttention)]


def prompts(*lengths):
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


def generate(llm, batch, new=4, logprobs=-1):
    """Greedy tokens, with the log-probability of every token at each step."""
    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, logprobs=logprobs, detokenize=False)
    requests = [prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt} for prompt in batch]
    return llm.generate(requests, sampling, use_tqdm=False)


def logprobs(result):
    return torch.tensor([[step[token].logprob for token in range(len(step))] for step in result.outputs[0].logprobs])


@torch.no_grad()
def assert_as_accurate(found, compute, model, tolerance=1e-4):
    """`compute(model)` is transformers' result. In 16 bits vLLM may be twice as far from float32's as that is."""
    truth = compute(model)
    own_error = (compute(copy.deepcopy(model).to(DTYPE)).float() - truth).norm()
    spread = (truth - truth.mean()).norm()
    assert (found - truth).norm() <= max(2 * own_error, tolerance * spread) < 0.2 * spread


def assert_follows(model, results, **options):
    """Every step of every result has the log-probabilities that the model gives after the same tokens."""

    def compute(model):
        steps = []
        for result in results:
            tokens = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]])
            steps.append(model(tokens).logits[0, len(result.prompt_token_ids) - 1 :].float().log_softmax(-1))
        return torch.cat(steps)

    assert_as_accurate(torch.cat([logprobs(result) for result in results]), compute, model, **options)
