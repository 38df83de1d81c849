"""qv, key_indices and caches without values of their own, as PyTorch compiles, maps, casts and counts them."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torch_calls import (
    LENGTHS,
    assert_same_bits,
    check_operators,
    effects,
    fresh_compiler,  # noqa: F401 - A fixture.
)

import harken


def sparse_call(length):
    generator = torch.Generator().manual_seed(length)
    qkv = {name: torch.randn(2, length, 4, 8, generator=generator).bfloat16().requires_grad_() for name in "qkv"}
    return qkv | {"key_indices": torch.randint(-3, length, (2, length, 1, 5), generator=generator), "causal": True}


def latent_call(length):
    generator = torch.Generator().manual_seed(length)
    shapes = {"q": (2, 1, 4, 24), "cache": (length, 16, 1, 24), "new": (2, 2, 1, 24)}
    call = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    integers = {"table": [[3, 5], [7, 1]], "slots": [48, 112], "before": [20, 4], "after": [21, 5]}
    return call | {name: torch.tensor(values) for name, values in integers.items()}


def decode(q, cache, new, table, slots, before, after):
    """Both ways to write a latent cache, and both ways to read it."""
    attend, values = partial(harken.flash_attn_with_kvcache, block_table=table), cache[..., :16]
    harken.reshape_and_cache_flash(new[:, 0], None, cache, None, slots)
    whole = attend(q, cache, values, new[:, 1:], cache_seqlens=before)
    return whole, attend(q[..., 16:], cache[..., 16:], values, qv=q[..., :16], cache_seqlens=after)


@pytest.mark.parametrize(
    ("function", "call", "backend"),
    [(harken.flash_attn_func, sparse_call, "aot_eager"), (decode, latent_call, "inductor")],
    ids=["sparse", "latent"],
)
def test_one_graph_gives_eager_bits_at_every_length(function, call, backend):
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for length in LENGTHS[:2]:
        with torch.compiler.set_stance("default" if length == LENGTHS[0] else "fail_on_recompile"):
            assert_same_bits(effects(compiled, call(length)), effects(function, call(length)))


def test_a_query_in_two_parts_is_the_whole_one():
    torch.testing.assert_close(*decode(**latent_call(9)))


def test_opcheck_of_the_scatter_without_values():
    call = {"key": torch.randn(3, 1, 8), "key_cache": torch.randn(2, 4, 1, 8), "slot_mapping": torch.tensor([5, -1, 0])}
    check_operators(harken.reshape_and_cache_flash, call | {"value": None, "value_cache": None}, ["scatter_keys"])


def test_vmap_over_lists():
    call = {name: x.detach() if torch.is_tensor(x) else x for name, x in sparse_call(9).items()}
    lists = torch.stack([call["key_indices"], call["key_indices"].flip(1)])

    def attend(key_indices):
        return harken.flash_attn_func(**call | {"key_indices": key_indices})

    assert_same_bits(torch.vmap(attend)(lists), torch.stack([attend(x) for x in lists]))


def test_autocast_casts_qv():
    x = torch.randn(1, 3, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = harken.flash_attn_func(x, x, x, qv=x)
    assert_same_bits(found, harken.flash_attn_func(*[x.bfloat16()] * 3, qv=x.bfloat16()))


def test_a_compiled_call_with_qv_gives_no_gradient_that_ignores_it():
    x = torch.randn(1, 3, 2, 8, requires_grad=True)
    out = torch.compile(harken.flash_attn_func, backend="aot_eager", fullgraph=True)(x, x, x, qv=x.detach())
    with pytest.raises(harken.Unsupported, match="a call with qv has no gradients"):
        out.sum().backward()


@torch.no_grad()
def test_operations_are_counted_for_each_entry_of_a_list_and_for_qv():
    call = sparse_call(9)
    for function, names in ((harken.flash_attn_func, "kv"), (harken.flash_attn_with_kvcache, ("k_cache", "v_cache"))):
        keys = dict(zip(names, (call["k"], call["v"][..., :6]), strict=True))
        with FlopCounterMode(display=False) as counter:
            function(call["q"], **keys, qv=call["q"][..., :6], key_indices=call["key_indices"])
        assert counter.get_total_flops() == 2 * (2 * 9 * 4 * 5) * (8 + 6 + 6)
