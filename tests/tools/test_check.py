"""`harken check` passes the real providers and catches planted faults."""

import shlex

import numpy as np
import pytest

import harken


def wrong_scale(call, arguments):
    return call(**arguments, softmax_scale=1.05 * arguments["q"].shape[-1] ** -0.5)


def mask_off_by_one(call, arguments):
    return call(**arguments | {"causal": False, "window_size": (-1, 1)})


def v_through_the_table_of_k(call, arguments):
    return call(**arguments | {"v_block_table": None})


def unwritten_row(call, arguments):
    out, lse = call(**arguments | {"out": None})
    arguments["out"][:-1] = out[:-1]
    return arguments["out"], lse


def all_zeros(call, arguments):
    out, lse = call(**arguments)
    out[...] = 0
    return out, lse


def lse_in_base_two(call, arguments):
    out, lse = call(**arguments)
    return out, lse / np.log(2)


def ignores_qv(call, arguments):
    return call(**arguments | {"qv": None})


def repeats_count_once(call, arguments):
    lists = np.sort(arguments["key_indices"])
    return call(**arguments | {"key_indices": np.where(np.diff(lists, prepend=-1) == 0, -1, lists)})


def refusal(call, arguments):
    raise harken.Unsupported("not today")


@pytest.fixture
def plant(monkeypatch):
    """Adds a provider, `planted` by default: the reference, with a fault in its packed and paged calls."""
    dense, packed, providers = harken.flash_attn_func, harken.flash_attn_varlen_func, harken.providers()

    def install(fault, name="planted"):
        def faulty(provider, **arguments):
            arguments["provider"] = "reference"
            return fault(packed, arguments) if provider == name else packed(**arguments)

        monkeypatch.setattr(harken, "providers", lambda: [*providers, harken.Provider(name, True, None)])
        monkeypatch.setattr(harken, "flash_attn_varlen_func", faulty)
        monkeypatch.setattr(harken, "flash_attn_func", lambda *args, provider, **kwargs: dense(*args, **kwargs))

    return install


def test_every_available_provider_passes(harken_command):
    run = harken_command("check")
    assert run.status == 0, run.out
    for provider in harken.providers():
        assert (f"{provider.name} is unavailable" in run.out) != provider.available
        assert provider.name in run.out


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        (wrong_scale, "chunked-bfloat16"),
        (mask_off_by_one, "chunked-bfloat16"),
        (v_through_the_table_of_k, "full-float16"),
        (unwritten_row, "ragged-bfloat16"),
        (all_zeros, "decode-bfloat16"),
        (lse_in_base_two, "ragged-float16"),
        (ignores_qv, "mla-qv-float16"),
        (repeats_count_once, "top-k-float16"),
        (refusal, "ragged-float32"),
    ],
)
def test_a_planted_fault_is_caught_and_can_be_reproduced(harken_command, plant, fault, case):
    plant(fault)
    run = harken_command("check", "--provider=planted,reference", "--case", case, "--seed", 7)
    assert run.status == 1
    assert "MISS reference" not in run.out
    *_, miss, line, _ = run.out.splitlines()
    assert miss.startswith(f"MISS planted, {case}, paged")
    again = harken_command(*shlex.split(line)[1:])
    assert again.status == 1
    assert miss in again.out


def test_a_planted_provider_without_a_fault_passes(harken_command, plant):
    plant(lambda call, arguments: call(**arguments))
    assert harken_command("check", "--provider=planted", "--case=full-float16", "--case=sink-bfloat16").status == 0


@pytest.mark.parametrize("name", ["hopper", "ampere"])
def test_tensor_cores_may_refuse_only_float32(harken_command, plant, name):
    plant(refusal, name)
    cases = ["--case=mla-qv-float16", "--case=head-512-bfloat16", "--case=ragged-float32"]
    assert "4 of 4 calls missed" in harken_command("check", f"--provider={name}", *cases).out


def test_the_reference_is_checked_too(harken_command, monkeypatch):
    packed = harken.flash_attn_varlen_func
    monkeypatch.setattr(harken, "flash_attn_varlen_func", lambda **arguments: wrong_scale(packed, arguments))
    run = harken_command("check", "--provider=reference", "--case=ragged-float32")
    assert run.status == 1
    assert "MISS reference" in run.out


def test_a_cache_call_that_drops_its_new_keys_is_caught(harken_command, monkeypatch):
    cached = harken.flash_attn_with_kvcache

    def forgetful(k, v, cache_seqlens, **arguments):
        return cached(**arguments, cache_seqlens=cache_seqlens + k.shape[1])

    monkeypatch.setattr(harken, "flash_attn_with_kvcache", forgetful)
    run = harken_command("check", "--provider=reference", "--case=cache-draft-float16")
    assert "MISS reference, cache-draft-float16, cached" in run.out
    assert "1 of 3 calls missed" in run.out


def test_the_seed_decides_the_values(harken_command):
    runs = [harken_command("check", "--case=ragged-bfloat16", "--seed", seed).out for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--provider=fast"], "--provider is 'fast'"),
        (["--case=none"], "--case is 'none'"),
        (["--causal"], "--causal applies to a FILE"),
        (["a.safetensors", "--window=5"], "--window is '5'"),
    ],
)
def test_bad_options(harken_command, arguments, cause):
    assert harken_command("check", *arguments).is_refusal(cause)
