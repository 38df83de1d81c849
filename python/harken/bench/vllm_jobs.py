"""`harken bench-vllm`: the seconds that vLLM takes for whole jobs, on each of some attention back ends."""

import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harken.terminal import open_console, plain_table

ROUNDS = 3  # The first also compiles vLLM's Triton kernels.
ENVIRONMENT = {
    # Without these vLLM reports its use, and aims a socket at a public address to learn its own.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It would take minutes to compile.
}
# The layers of Qwen3-4B. The weights are random, so nothing is downloaded.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
    "max_position_embeddings": 40960,
}
ENGINE = {
    "max_num_seqs": 128,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 40 << 30,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 8, 32, 64, 128],
    },
}


@dataclass(frozen=True)
class Job:
    name: str
    prompts: int
    shortest: int
    longest: int
    samples: int = 1
    new_tokens: int = 192


JOBS = Job("chat", 128, 100, 2000), Job("long", 1, 32000, 32000), Job("rollouts", 8, 4096, 4096, samples=16)


def time_jobs(backend: str, jobs: Sequence[Job], model: dict[str, Any], engine: dict[str, Any]) -> list[float]:
    """Each job's quickest round. Every round has new prompts, or the prefix cache would hold them."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, attention_backend=backend, **engine)
    draw, vocabulary = random.Random(0), range(model["vocab_size"])

    def once(job: Job, lengths: list[int]) -> float:
        prompts = [{"prompt_token_ids": draw.choices(vocabulary, k=length)} for length in lengths]
        sampling = SamplingParams(n=job.samples, max_tokens=job.new_tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    def quickest(job: Job) -> float:
        open_console(stderr=True).print(f"{backend}: {job.name}, {ROUNDS} rounds")
        lengths = [draw.randint(job.shortest, job.longest) for _ in range(job.prompts)]
        return min(once(job, lengths) for _ in range(ROUNDS))

    return [quickest(job) for job in jobs]


def run(peers: Sequence[str], kv_cache_dtype: str) -> None:
    seconds, engine = {}, ENGINE | {"kv_cache_dtype": kv_cache_dtype}
    for backend in dict.fromkeys(["HARKEN", *peers]):
        # A process of its own, whose end gives the GPU's memory back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds[backend] = process.submit(time_jobs, backend, JOBS, MODEL, engine).result()
    table = plain_table("job", *(f"{backend} s" for backend in seconds), "speed-up", numbers=range(1, len(seconds) + 2))
    for job, own, *others in zip(JOBS, *seconds.values(), strict=True):
        table.add_row(job.name, *(f"{x:.2f}" for x in (own, *others)), f"{min(others) / own:.3f}" if others else "")
    open_console().print(table)
