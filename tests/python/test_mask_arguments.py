"""key_ranges, attn_mask and index_block_size: what is refused, and how PyTorch compiles, maps and counts them."""

import re

import numpy as np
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

Q, K = np.ones((2, 5, 4, 8), np.float32), np.ones((2, 7, 2, 8), np.float32)
LISTS = np.zeros((2, 5, 1, 3), np.int32)


def dense(**arguments):
    return harken.flash_attn_func(Q, K, K, **arguments)


def packed(**arguments):
    return harken.flash_attn_varlen_func(Q[0], K[0], K[0], np.int32([0, 5]), np.int32([0, 7]), 5, 7, **arguments)


def cached(**arguments):
    return harken.flash_attn_with_kvcache(Q, K, K, **arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (dense, {"key_ranges": np.zeros((5, 2), int)}, "key_ranges has shape [5, 2]; expected [2 or 1, 5, 2]"),
        (packed, {"key_ranges": np.zeros((1, 5, 2), int)}, "key_ranges has shape [1, 5, 2]; expected [5, 2]"),
        (dense, {"key_ranges": np.zeros((2, 5, 2), np.float32)}, "key_ranges has dtype float32; expected int32"),
        (dense, {"attn_mask": np.ones((5, 6), bool)}, "attn_mask has shape [5, 6]; expected one that broadcasts to"),
        (dense, {"attn_mask": np.ones((2, 5, 7), bool)}, "attn_mask has shape [2, 5, 7]; expected one that"),
        (dense, {"attn_mask": np.ones((5, 7), np.int32)}, "attn_mask has dtype int32; expected bool, float16"),
        (dense, {"attn_mask": np.ones((5, 7), np.uint8)}, "attn_mask has dtype uint8; expected bool, float16"),
        (packed, {"attn_mask": np.ones((5, 7), bool)}, "attn_mask has shape [5, 7]; expected [4 or 1, 5, W]"),
        (cached, {"attn_mask": np.ones((1, 1, 1, 7), bool)}, "attn_mask has shape [1, 1, 1, 7]; expected [2 or 1, 4"),
        (dense, {"index_block_size": (1, 4)}, "index_block_size is (1, 4), but key_indices is missing"),
        (dense, {"index_block_size": (1, 0), "key_indices": LISTS}, "index_block_size is (1, 0); expected sizes"),
        (dense, {"index_block_size": 4, "key_indices": LISTS}, "index_block_size is 4; expected two integers"),
        (dense, {"index_block_size": [2, 4], "key_indices": LISTS}, "key_indices has shape [2, 5, 1, 3]; expected [2"),
        (packed, {"index_block_size": (2, 4), "key_indices": LISTS[0]}, "index_block_size is (2, 4); expected (1,"),
    ],
)
def test_refusals(function, arguments, message):
    out = np.zeros_like(Q[0] if function is packed else Q)
    with pytest.raises(harken.InvalidArgument, match=f"^{re.escape(message)}"):
        function(**arguments, out=out)
    assert not out.any()


def test_a_cache_call_gives_its_mask_no_gradient():
    with pytest.raises(harken.Unsupported, match=r"^attn_mask requires a gradient"):
        cached(attn_mask=torch.zeros(1, 1, 5, 7, requires_grad=True))


def masked_call(length):
    generator = torch.Generator().manual_seed(length)
    shapes = dict.fromkeys("qkv", (2, length, 4, 8)) | {"attn_mask": (4, length, length)}
    call = {name: torch.randn(shape, generator=generator).bfloat16().requires_grad_() for name, shape in shapes.items()}
    call["key_ranges"] = torch.randint(length, (1, length, 2), generator=generator).sort().values
    call["key_indices"] = torch.randint(-1, 4, (2, (length + 1) // 2, 1, 3), generator=generator)
    return call | {"index_block_size": (2, 3)}


def test_one_graph_gives_eager_bits_at_every_length():
    compiled = torch.compile(harken.flash_attn_func, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (11, 15):
        with torch.compiler.set_stance("default" if length == 11 else "fail_on_recompile"):
            found, want = (effects(function, masked_call(length)) for function in (compiled, harken.flash_attn_func))
        assert_same_bits(found, want)


def test_opcheck():
    check_operators(harken.flash_attn_func, masked_call(LENGTHS[-1]), ["attention", "attention_backward"])


def test_vmap_over_the_gradients_of_masks():
    call = {name: x.detach() if torch.is_tensor(x) else x for name, x in masked_call(9).items()}
    masks = torch.stack([call["attn_mask"], call["attn_mask"].flip(1)])
    gradient = torch.func.grad(lambda mask: harken.flash_attn_func(**call | {"attn_mask": mask}).square().sum())
    assert_same_bits(torch.vmap(gradient)(masks), torch.stack([gradient(mask) for mask in masks]))


def test_a_mask_that_needs_no_gradient_gets_none_made():
    """It would have 2^40 elements."""
    x = torch.ones(1, 1, 1, 8, requires_grad=True)
    many, none = x.expand(1, 2**20, 1, 8), torch.zeros(1, dtype=torch.int32)
    mask = torch.zeros(()).expand(2**20, 2**20)
    harken.flash_attn_func(many, many, many, attn_mask=mask, seqused_q=none, seqused_k=none).sum().backward()
    assert not x.grad.any()


@torch.no_grad()
def test_operations_are_counted_for_each_key_of_a_block():
    with FlopCounterMode(display=False) as counter:
        harken.flash_attn_func(**masked_call(9))
    assert counter.get_total_flops() == 2 * (2 * 9 * 4 * 3 * 3) * (8 + 8)
