"""harken.torch.scaled_dot_product_attention against PyTorch's function."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch_calls import assert_same_bits, effects, fresh_compiler  # noqa: F401 - A fixture.

import harken
from harken import _native
from harken.torch import scaled_dot_product_attention

HAS_GPU = any(x.available and x.name in ("hopper", "ampere") for x in harken.providers())
# The shapes of query, key and value before their last two axes.
OUTER = {
    "plain": [(2, 4)] * 3,
    "gqa": [(2, 4), (2, 2), (2, 2)],
    "gqa-unequal": [(2, 6), (2, 2), (2, 3)],
    "broadcast": [(1, 4), (2, 1), (2, 1)],
    "one-query-head": [(2, 1), (2, 4), (4,)],
    "rank-2": [()] * 3,
    "rank-3": [(3,)] * 3,
    "rank-5": [(2, 3, 4), (2, 1, 4), (2, 3, 4)],
}


def tensors(outer, queries, keys):
    torch.manual_seed(0)
    inner = {"query": (queries, 8), "key": (keys, 8), "value": (keys, 16)}
    return {name: torch.randn(*axes, *inner[name]).requires_grad_() for name, axes in zip(inner, outer, strict=True)}


def assert_as_pytorch(call):
    with sdpa_kernel(SDPBackend.MATH):
        want = effects(torch.nn.functional.scaled_dot_product_attention, call)
    found = effects(scaled_dot_product_attention, call)
    torch.testing.assert_close(found, want, atol=2e-5, rtol=1e-4)
    assert found["results"].is_contiguous()


@pytest.mark.parametrize("lengths", [(7, 7), (3, 9), (9, 3), (1, 5)], ids=str)
@pytest.mark.parametrize("outer", OUTER)
def test_results_and_gradients(outer, lengths):
    call = tensors(OUTER[outer], *lengths) | {"enable_gqa": "gqa" in outer}
    assert_as_pytorch(call | {"scale": 0.7})
    assert_as_pytorch(call | {"is_causal": True})
    assert_as_pytorch(call | {"attn_mask": torch.rand(lengths) > 0.4})
    assert_as_pytorch(call | {"attn_mask": torch.randn(*OUTER[outer][0][-2:], 1, lengths[1]).requires_grad_()})
    assert_as_pytorch(call | {"attn_mask": torch.randn(lengths[::-1]).T.requires_grad_()})


@pytest.mark.parametrize("lengths", [(3, 9), (9, 3)], ids=str)
def test_causal_biases_and_a_mask_beside_is_causal(lengths):
    call, mask, ones = tensors(OUTER["plain"], *lengths), torch.rand(lengths) > 0.4, torch.ones(lengths).bool()
    for options, visible in (
        ({"attn_mask": mask, "is_causal": True}, mask.tril()),
        ({"attn_mask": causal_upper_left(*lengths)}, ones.tril()),
        ({"attn_mask": causal_lower_right(3, 9)} if lengths == (3, 9) else {"attn_mask": ones}, ones.tril(6)),
    ):
        want = torch.nn.functional.scaled_dot_product_attention(**call, attn_mask=visible)
        torch.testing.assert_close(scaled_dot_product_attention(**call, **options), want)


def test_dropout_is_harkens():
    call = tensors(OUTER["plain"], 7, 7)
    torch.manual_seed(1)
    want = harken.flash_attn_func(*(x.transpose(1, 2) for x in call.values()), 0.5).transpose(1, 2)
    torch.manual_seed(1)
    assert torch.equal(scaled_dot_product_attention(*call.values(), None, 0.5), want)


@pytest.mark.parametrize("lengths", [(3, 9), (9, 3)], ids=str)
def test_is_causal_alone_makes_no_mask(lengths, monkeypatch):
    given, run = set(), _native.run

    def watched(frameworks, operation, call):
        given.update(name for name, value in call.items() if value is not None)
        return run(frameworks, operation, call)

    monkeypatch.setattr(_native, "run", watched)
    effects(scaled_dot_product_attention, tensors(OUTER["plain"], *lengths) | {"is_causal": True})
    assert "dq" in given
    assert given.isdisjoint(["attn_mask", "key_ranges", "key_indices"])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU with tensor cores")
@pytest.mark.parametrize("lengths", [(30, 200), (200, 30)], ids=str)
def test_causal_on_a_gpu(lengths):
    call = {name: x.detach().half().float() for name, x in tensors(OUTER["gqa"], *lengths).items()}
    options = {"is_causal": True, "enable_gqa": True}
    want = torch.nn.functional.scaled_dot_product_attention(**call, **options)
    found = scaled_dot_product_attention(**{name: x.half().cuda() for name, x in call.items()}, **options)
    assert (found.cpu() - want).norm() <= 1.5e-3 * want.norm()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU with tensor cores")
@pytest.mark.parametrize("is_bias", [False, True])
def test_a_mask_and_its_gradient_on_a_gpu(is_bias):
    call = tensors(OUTER["gqa"], 150, 300) | {"attn_mask": torch.randn(4, 150, 300)}

    def results(function, device, dtype):
        given = {name: x.detach().half().to(device, dtype).requires_grad_() for name, x in call.items()}
        if not is_bias:
            given["attn_mask"] = given["attn_mask"] > 0
        out = function(**given, enable_gqa=True)
        return out, *torch.autograd.grad(out.square().sum(), [x for x in given.values() if x.requires_grad])

    wanted = results(torch.nn.functional.scaled_dot_product_attention, "cpu", torch.float64)
    for found, want in zip(results(scaled_dot_product_attention, "cuda", torch.float16), wanted, strict=True):
        assert (found.cpu() - want).norm() <= 3e-3 * want.norm()


def test_it_compiles_into_one_graph():
    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    call = tensors(OUTER["gqa"], 5, 9) | {"attn_mask": torch.randn(5, 9).requires_grad_()}
    call |= {"is_causal": True, "enable_gqa": True}
    assert_same_bits(effects(compiled, call), effects(scaled_dot_product_attention, call))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(2, 2, 9, 8), "value": torch.ones(2, 2, 9, 8)}, "key has shape .* with enable_gqa"),
        ({"value": torch.ones(2, 4, 8, 8), "is_causal": True}, "value has 8 rows"),
        ({"attn_mask": torch.ones(3, 8), "is_causal": True}, r"attn_mask has shape \[3, 8\]"),
        ({"attn_mask": torch.ones(3, 9).long()}, "attn_mask has dtype int64"),
        ({"query": torch.ones(8)}, r"query has shape \[8\]"),
        ({"key": None}, "key is of type NoneType"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(harken.InvalidArgument, match=f"^{message}"):
        scaled_dot_product_attention(**tensors(OUTER["plain"], 3, 9) | change)
