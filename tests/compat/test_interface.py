"""The public functions, and the names that callers import beside them."""

import inspect

import pytest
import torch

import harken
from compat.plain import assert_near, expected, inputs

FUNCTIONS = [name for name in harken.__all__ if name.startswith("flash_attn_")]


def test_the_seven_functions_show_harken_s_signatures(flash_attn):
    assert len(FUNCTIONS) == 7
    for name in FUNCTIONS:
        function = getattr(flash_attn, name)
        assert function is getattr(flash_attn.flash_attn_interface, name)
        assert (function.__name__, inspect.signature(function)) == (name, inspect.signature(getattr(harken, name)))


def test_the_compiled_extension_can_be_imported_but_says_that_it_is_missing(flash_attn):
    assert flash_attn.flash_attn_interface.USE_TRITON_ROCM is False
    with pytest.raises(AttributeError, match=r"flash_attn_gpu\.varlen_fwd .* stand-in does not have"):
        flash_attn.flash_attn_interface.flash_attn_gpu.varlen_fwd()


def test_s_dmask_has_one_maximum_in_each_block_of_keys(flash_attn, device):
    q, k, v, _ = inputs((1, 3), (1, 700), device)
    _, _, s_dmask = flash_attn.flash_attn_func(q, k, v, 0.3, return_attn_probs=True)
    width = flash_attn.flash_attn_interface._get_block_size_n(q.device, 32, True, False)
    assert all((block.amax(-1) == 1).all() for block in s_dmask[:, :, :3].abs().split(width, -1))


def test_packed_keys_have_gradients(flash_attn, device):
    q, k, v, dout = inputs((40,), (40,), device)
    leaves, starts = [x.requires_grad_() for x in (q, k, v)], torch.tensor([0, 15, 40], device=device)
    out = flash_attn.flash_attn_varlen_func(*leaves, starts, starts, 25, 25, 0.0, None, True)
    want, _, *gradients = expected(q, k, v, dout, starts.tolist(), starts.tolist(), causal=True)
    assert_near([out, *torch.autograd.grad(out, leaves, dout)], [want, *gradients])


def cached(flash_attn, q, k, v, table, starts):
    return flash_attn.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)[0]


def paged(flash_attn, q, k, v, table, starts):
    return flash_attn.flash_attn_varlen_func(q[0], k, v, starts, starts, 16, 16, block_table=table)[None]


def paged_by_position(flash_attn, q, k, v, table, starts):
    options = 0.0, None, False, (-1, -1), 0.0, None, False, True
    return flash_attn.flash_attn_varlen_func(q[0], k, v, starts, starts, 16, 16, *options, table)[0][None]


def one_page(device):
    return torch.zeros(1, 1, dtype=torch.int32, device=device), torch.tensor([0, 16], device=device)


@pytest.mark.parametrize("call", [cached, paged, paged_by_position])
def test_a_cache_is_read_with_autograd_on_and_only_the_backward_pass_is_refused(flash_attn, device, call):
    q, k, v, dout = inputs((1, 16), (1, 16), device)
    out = call(flash_attn, q.requires_grad_(), k, v, *one_page(device))
    assert_near([out], expected(q, k, v, dout)[:1])
    with pytest.raises(harken.Unsupported, match="block_table or a KV cache has no gradient"):
        out.mul_(2).backward(dout)


@pytest.mark.parametrize("call", [cached, paged])
def test_cache_calls_compile_into_one_graph(flash_attn, device, call):
    q, k, v, dout = inputs((1, 16), (1, 16), device)
    out = torch.compile(call, fullgraph=True, backend="aot_eager")(flash_attn, q, k, v, *one_page(device))
    assert_near([out], expected(q, k, v, dout)[:1])
