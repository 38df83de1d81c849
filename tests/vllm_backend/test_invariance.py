"""VLLM_BATCH_INVARIANT=1: attention gives a token the same bits however vLLM schedules it."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.determinism import batch_invariant

import harken
from vllm_backend import ON_GPU
from vllm_backend.engines import engine, generate, layers, prompts
from vllm_backend.models import llama

LENGTH = 2200  # Past the first chunk of split-KV.


def exact_llama(folder):
    """Each row of a projection has one weight, so q, k and v have the same bits whichever kernel multiplies."""
    model = llama(folder, num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        rows, columns = projection.weight.shape
        projection.weight.data = torch.eye(columns)[torch.randint(columns, (rows,))]
    model.save_pretrained(folder)


def outputs_by_position(llm, batch, monkeypatch):
    """Attention's output for each token of the longest prompt that is computed, and the steps that did it."""
    (layer,) = layers(llm)
    rows, steps, forward = {}, [], type(layer.impl).forward

    def recorded(impl, layer, query, key, value, cache, step, output, **options):
        forward(impl, layer, query, key, value, cache, step, output, **options)
        starts = step.query_start_loc.tolist()
        for start, end, length in zip(starts, starts[1:], step.seq_lens.tolist(), strict=False):
            if max(length, end - start) > 100:
                rows.update(zip(range(length - (end - start), length), output[start:end].clone(), strict=True))
                steps.append((end - start, len(starts) - 1))

    with monkeypatch.context() as patch:
        patch.setattr(type(layer.impl), "forward", recorded)
        generate(llm, batch, new=1)
    return rows, steps


def schedules(folder, monkeypatch):
    prompt, *others = prompts(LENGTH, 40, 7)
    options = {"max_model_len": 2304, "max_num_batched_tokens": 2304, "enforce_eager": True, "block_size": 128}
    with engine(folder, **options) as llm:
        whole, steps = outputs_by_position(llm, [prompt], monkeypatch)
        assert steps == [(LENGTH, 1)]

        # Its last token is a decode step's.
        cached, steps = outputs_by_position(llm, [prompt[:2177]], monkeypatch)
        assert steps == [(1, 1)]

        llm.reset_prefix_cache()
        batched, steps = outputs_by_position(llm, [others[0], prompt, others[1]], monkeypatch)
        assert steps == [(LENGTH, 3)]
    with engine(folder, **options | {"max_num_batched_tokens": 733}) as llm:
        chunked, steps = outputs_by_position(llm, [prompt], monkeypatch)
        assert steps == [(733, 1)] * 3 + [(1, 1)]
    cuts = {"batched": batched, "chunked": chunked, "cached": cached}
    return {
        name: all(torch.equal(row, whole[position]) for position, row in rows.items()) for name, rows in cuts.items()
    }


@pytest.mark.parametrize("mode", ["batch", "token"])
def test_same_bits_alone_batched_chunked_and_cached(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "token")))
    # This model needs none of vLLM's invariant products, which stay for the process and take minutes on a CPU.
    monkeypatch.setattr(batch_invariant, "init_batch_invariance", lambda: None)
    spy = mock.Mock(wraps=harken.flash_attn_varlen_func)
    monkeypatch.setattr("harken.integrations.vllm.layer.flash_attn_varlen_func", spy)
    exact_llama(tmp_path)
    same = schedules(tmp_path, monkeypatch)
    assert {call.kwargs["invariance"] for call in spy.call_args_list} == {mode}
    assert same["batched"]
    # The CPU's kernels are token invariant in every mode. On a GPU the default shows that this comparison can fail.
    assert (same["chunked"] and same["cached"]) == (mode == "token" or not ON_GPU)
