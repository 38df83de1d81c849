"""A call may not write over its own arguments, but they may be interleaved in one buffer."""

import pytest
import torch

import harken
from contract.caches import appending, contiguous_cache, paged_cache, rotary_tables, run_cached
from contract.calls import dense, fetch, launch, memory_of, packed, random_batch, run, same_bits, to_device
from contract.formula import assert_right


def assert_refused(call, message, function=None):
    before = {name: memory_of(x).clone() for name, x in call.items() if isinstance(x, torch.Tensor)}
    with pytest.raises(harken.InvalidArgument, match=message):
        function(**call) if function else launch(call)
    assert all(torch.equal(memory_of(call[name]).view(torch.uint8), x.view(torch.uint8)) for name, x in before.items())


def square_batch(target, **options):
    return random_batch(target, [(8, 8)] * 2, (2, 2), (16, 16), **options)


def append_call(target, layout=contiguous_cache, **storage):
    batch = random_batch(target, [(2, 9), (2, 20)], (2, 2), (16, 16))
    batch.v = batch.k
    return batch, appending(layout(batch, **storage), 2)


@pytest.mark.parametrize("name", "qkv")
def test_out_over_an_input(target, name):
    call = to_device(target, dense(square_batch(target)))
    assert_refused(call | {"out": call[name]}, f"^out overlaps {name} ")
    memory = torch.cat([call[name].flatten(), call[name].flatten()[1:]])
    one_element_shared = {name: memory[: call[name].numel()], "out": memory[-call[name].numel() :]}
    assert_refused(call | {key: x.view(call[name].shape) for key, x in one_element_shared.items()}, "^out overlaps")


def test_out_over_itself_or_its_lengths(target):
    call = to_device(target, packed(square_batch(target)))
    assert_refused(call | {"out": call["out"].as_strided(call["out"].shape, (32, 8, 1))}, "must not overlap itself")
    starts = call["out"].view(torch.int32).flatten()[:3].copy_(call["cu_seqlens_k"])
    assert_refused(call | {"cu_seqlens_k": starts}, "^out overlaps cu_seqlens_k ")


@pytest.mark.parametrize("axis", range(5))
def test_interleaved_slices_of_one_buffer(target, axis):
    batch = square_batch(target, causal=True)
    call, names = to_device(target, dense(batch)), ("q", "out", "k", "v")
    slices = torch.stack([call[name] for name in names], axis).unbind(axis)
    assert_right(target, batch, fetch(*launch(call | dict(zip(names, slices, strict=True)))))


@pytest.mark.parametrize("layout", [contiguous_cache, paged_cache])
def test_one_tensor_as_both_caches(target, layout):
    batch, call = append_call(target, layout)
    call = to_device(target, call)
    call["v_cache"] = call["k_cache"]
    assert_refused(call, "^k_cache overlaps v_cache ")
    call["v"] = call["k"]
    tables = {name: x.to(target.device) for name, x in rotary_tables(32, 4, target.dtype).items()}
    assert_refused(call | tables, "^k_cache overlaps v_cache ")
    assert_right(target, batch, fetch(*launch(call)))


def test_values_that_are_some_columns_of_the_keys(target):
    batch, call = append_call(target)
    call = to_device(target, call | {"out": None})
    call |= {"v_cache": call["k_cache"][..., 8:], "v": call["k"][..., :8]}
    assert_refused(call, "^k_cache overlaps v_cache ")
    batch.v = batch.k[..., 8:]
    assert_right(target, batch, fetch(*launch(call | {"v": call["k"][..., 8:]})))


def test_one_pool_with_a_table_for_each_cache(target, monkeypatch):
    monkeypatch.setenv("HARKEN_CHECK", "1")
    batch = random_batch(target, [(2, 9), (2, 20)], (2, 2), (16, 16))
    call = to_device(target, appending(paged_cache(batch), 2))
    pool = torch.cat([call["k_cache"], call["v_cache"]])
    call |= {"k_cache": pool, "v_cache": pool}
    assert_refused(call | {"v_block_table": call["block_table"]}, "^k_cache overlaps v_cache ")
    assert_refused(call | {"v_block_table": call["block_table"].clone()}, r"^v_block_table\[0, 0\] is .* one pool")
    assert_right(target, batch, fetch(*launch(call | {"v_block_table": call["block_table"] + len(pool) // 2})))


@pytest.mark.parametrize("first", ["k_cache", "v_cache"])
def test_one_pool_whose_pages_take_turns(target, first, monkeypatch):
    monkeypatch.setenv("HARKEN_CHECK", "1")
    batch = random_batch(target, [(2, 9), (2, 20)], (2, 2), (16, 16))
    call = to_device(target, appending(paged_cache(batch), 2))
    second = "v_cache" if first == "k_cache" else "k_cache"
    pool = torch.stack([call[first], call[second]], 1).flatten(0, 1)
    call |= {first: pool[:-1], second: pool[1:], "block_table": call["block_table"] * 2}
    neighbours = torch.arange(call["block_table"].numel(), device=target.device).view_as(call["block_table"]) % 2
    assert_refused(call | {"block_table": neighbours}, r"^block_table\[., .\] is .* one pool")
    rows = pool.flatten(0, 1)
    assert_refused(call | {second: rows[1 : 1 - pool.shape[1]].view_as(pool[1:])}, "^k_cache overlaps v_cache ")
    assert_right(target, batch, fetch(*launch(call)))

    key, value = call["k"][0], call["v"][0]
    slots = torch.arange(2, device=target.device)
    harken.reshape_and_cache_flash(key, value, call["k_cache"], call["v_cache"], slots, provider=target.provider)
    assert torch.equal(call["k_cache"][0, :2], key)
    assert torch.equal(call["v_cache"][0, :2], value)


@pytest.mark.parametrize("name", ["q", "k", "out"])
def test_rows_of_a_cache_that_the_call_writes(target, name):
    call = to_device(target, append_call(target)[1])
    assert_refused(call | {name: call["v_cache"][:2, 7:9]}, f"^v_cache overlaps {name} ")


def test_two_requests_that_append_to_one_row(target, monkeypatch):
    monkeypatch.setenv("HARKEN_CHECK", "1")
    batch, call = append_call(target, rows=[1, 0])
    call["cache_batch_idx"][1] = 1
    assert_refused(to_device(target, call), r"^cache_batch_idx\[1\] is 1; expected a row of its own, as request 0")
    reading = call | {"k": None, "v": None, "cache_seqlens": torch.tensor([7, 5])}
    assert run(target, reading).out.isfinite().all()
    call["cache_seqlens"][1] = -1
    assert_right(target, batch.select([0]), run(target, call).rows(slice(2)))


def test_a_scatter(target):
    key, value = torch.arange(96.0).view(2, 3, 1, 16).to(target.device, target.dtype)
    cache = key.new_zeros(2, 4, 2, 1, 16)
    slots = torch.tensor([5, -1, -1], device=target.device)
    call = {"key": key, "value": value, "slot_mapping": slots, "provider": target.provider}
    call |= {"key_cache": cache[:, :, 0], "value_cache": cache[:, :, 1]}
    scatter = harken.reshape_and_cache_flash
    assert_refused(call | {"value_cache": call["key_cache"]}, "^key_cache overlaps value_cache ", scatter)
    assert_refused(call | {"value": cache[1, :3, 0]}, "^key_cache overlaps value ", scatter)
    scatter(**call)
    scatter(**call | {"value_cache": call["key_cache"], "value": key})
    assert torch.equal(cache[1, 1], torch.stack([key[0], value[0]]))


@pytest.mark.parametrize("left", [2**31 - 1, 2**31, 2**63])
def test_a_window_wider_than_any_sequence_still_advances_the_rotation(target, left):
    call = append_call(target)[1] | rotary_tables(32, 8, target.dtype)
    narrower, wider = (run_cached(target, call | {"window_size": (bound, -1)})[0] for bound in (100, left))
    assert same_bits(wider.out, narrower.out)
