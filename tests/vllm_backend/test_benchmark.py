"""`harken bench-vllm`, on a model and jobs that take seconds."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import vllm
from vllm.distributed import cleanup_dist_env_and_memory

from harken.bench import vllm_jobs
from vllm_backend.engines import SETTINGS
from vllm_backend.models import GQA


def test_every_round_does_the_whole_job_on_new_prompts(monkeypatch, capsys):
    rounds, generate = [], vllm.LLM.generate
    monkeypatch.setattr(vllm.LLM, "generate", lambda *args, **kwargs: rounds.append(generate(*args, **kwargs)))
    job = vllm_jobs.Job("tiny", prompts=2, shortest=20, longest=30, samples=2, new_tokens=2)
    settings = {name: value for name, value in SETTINGS.items() if name != "skip_tokenizer_init"}
    with mock.patch.dict(os.environ):
        (seconds,) = vllm_jobs.time_jobs("HARKEN", [job], vllm_jobs.MODEL | GQA, settings)
    cleanup_dist_env_and_memory()
    results = [result for results in rounds for result in results]
    assert seconds > 0
    assert "HARKEN: tiny, 3 rounds" in capsys.readouterr().err
    assert len({tuple(result.prompt_token_ids) for result in results}) == 2 * vllm_jobs.ROUNDS
    assert all([len(sample.token_ids) for sample in result.outputs] == [2, 2] for result in results)


def test_the_speed_up_is_over_the_best_peer(monkeypatch, capsys):
    seconds = {"fp8": {"HARKEN": [2, 2, 2], "A": [3, 1, 5], "B": [4, 4, 4]}}
    monkeypatch.setattr(vllm_jobs, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor())
    monkeypatch.setattr(vllm_jobs, "time_jobs", lambda backend, *rest: seconds[rest[-1]["kv_cache_dtype"]][backend])
    vllm_jobs.run(["A", "B"], "fp8")
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == [
        "speed-up",
        "1.500",
        "0.500",
        "2.000",
    ]
