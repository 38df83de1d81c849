"""SmolLM2 gives transformers' greedy tokens, in this process and through `vllm serve`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_backend.engines import SETTINGS, engine, generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write one line about the sea. " * 8]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
NEW = 12
# float32 on any device, as two roundings to 16 bits need not choose the same token.
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 26, "skip_tokenizer_init": False}


@pytest.fixture(scope="module")
def expected():
    """Each chat's tokens, and those that follow."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    pairs = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        (prompt,) = inputs["input_ids"].tolist()
        whole = model.generate(**inputs, max_new_tokens=NEW, do_sample=False, eos_token_id=None)
        pairs.append((prompt, whole[0, len(prompt) :].tolist()))
    return pairs


def test_in_process(expected):
    with engine(MODEL, **OPTIONS) as llm:
        results = generate(llm, [prompt for prompt, _ in expected], NEW, logprobs=None)
    assert [list(result.outputs[0].token_ids) for result in results] == [answer for _, answer in expected]


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = [
        f"--{name}={json.dumps(SETTINGS[name])}"
        for name in ("compilation_config", "kernel_config", "max_model_len", "max_num_seqs", "gpu_memory_utilization")
    ]
    flags += ["--dtype=float32", f"--kv-cache-memory-bytes={OPTIONS['kv_cache_memory_bytes']}"]
    flags += ["--enforce-eager"] * SETTINGS["enforce_eager"]
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--host=127.0.0.1", f"--port={port}", *flags]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 600
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            assert "| HARKEN" in log.read_text()
            yield client
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_through_the_server(server, expected):
    for chat, (prompt, answer) in zip(CHATS, expected, strict=True):
        request = {"model": MODEL, "messages": chat, "temperature": 0, "max_tokens": NEW}
        reply = server.post(
            "/v1/chat/completions", json=request | {"ignore_eos": True, "return_token_ids": True}
        ).json()
        assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, answer)
