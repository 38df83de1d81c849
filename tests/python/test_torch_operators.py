"""torch.ops.harken, and harken's kernels for PyTorch's own flash-attention operators, here given CPU tensors."""

import pytest
import torch
from torch.nn import attention
from torch_calls import (
    LENGTHS,
    OPERATORS,
    assert_same_bits,
    check_operators,
    effects,
    fresh_compiler,  # noqa: F401 - A fixture.
    make,
    operator_calls,
)

import harken
from harken.torch import _schemas, _sdpa

STARTS = torch.tensor([0, 5, 12], dtype=torch.int32)


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    check_operators(*make(name, LENGTHS[-1]), OPERATORS[name])


def test_opcheck_with_dropout_and_its_mask():
    function, keywords = make("varlen_kvpacked", LENGTHS[-1])
    keywords |= {"dropout_p": 0.3, "return_attn_probs": True}
    check_operators(function, keywords, ["attention", "attention_backward"])


def test_attention_refuses_dropout_without_a_seed_and_second_derivatives():
    (_, arguments), _ = operator_calls(*make("qkvpacked", LENGTHS[-1]))
    call = _schemas.attention.call(arguments)
    with pytest.raises(harken.InvalidArgument, match="seed is None"):
        _schemas.attention(call | {"dropout_p": 0.5})
    (gradient,) = torch.autograd.grad(_schemas.attention(call)["out"].sum(), call["q"], create_graph=True)
    with pytest.raises(harken.Unsupported, match="no second derivatives"):
        gradient.sum().backward()


_TABLES = "Tensor? alibi_slopes, Tensor? learnable_sink, Tensor? block_table, Tensor? v_block_table"
_SCORES = "float? softmax_scale, float softcap, bool causal, SymInt left, SymInt right, SymInt invariance"
_ATTENTION = (
    f"Tensor q, Tensor? k, Tensor? v, {_TABLES}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, "
    f"SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? seed, {_SCORES}, SymInt form, float dropout_p, "
    "bool wants_s_dmask, bool deterministic, str? provider"
)
_CACHE = (
    f"Tensor(out!) out, {_TABLES}, Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, "
    f"Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, SymInt? cache_seqlen, {_SCORES}, "
    "bool rotary_interleaved, str? provider"
)
# As saved programs know them. Never edit one: add the schemas of a new release.
RELEASED_SCHEMAS = [
    f"attention({_ATTENTION}) -> (Tensor out, Tensor lse, Tensor s_dmask)",
    f"attention_into(Tensor(out!) out, {_ATTENTION}) -> (Tensor lse, Tensor s_dmask)",
    f"attention_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_ATTENTION})"
    " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dsink)",
    f"kvcache_read(Tensor q, Tensor k_cache, Tensor v_cache, {_CACHE}) -> Tensor lse",
    f"kvcache_append(Tensor q, Tensor(k_cache!) k_cache, Tensor(v_cache!) v_cache, {_CACHE}) -> Tensor lse",
    "scatter(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
    "str? provider) -> ()",
    "merge(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, str? provider) -> (Tensor out, Tensor lse)",
]


@pytest.mark.parametrize("text", RELEASED_SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_a_released_schema_has_only_gained_defaulted_arguments_and_last_results(text):
    released = torch._C.parse_schema(text)
    current = getattr(torch.ops.harken, released.name).default._schema

    def spelt(arguments):
        return [(x.name, str(x.real_type), x.is_write, x.kwarg_only) for x in arguments]

    assert spelt(current.arguments[: len(released.arguments)]) == spelt(released.arguments)
    assert all(x.has_default_value() for x in current.arguments[len(released.arguments) :])
    assert spelt(current.returns[: len(released.returns)]) == spelt(released.returns)
    assert (len(current.returns) == 1) == (len(released.returns) == 1)  # A lone result is not a tuple.


def test_a_saved_program_with_only_the_released_arguments_loads_and_runs(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, qkv):
            options = 0.5, 9.0, True, 3, -1, 1, 3, 0.0, False, False, None
            return torch.ops.harken.attention(qkv, None, None, *[None] * 7, 0, 0, None, *options)[:2]

    qkv = torch.randn(2, 9, 3, 2, 8)
    torch.export.save(torch.export.export(Model(), (qkv,)), tmp_path / "program.pt2")
    options = {"softmax_scale": 0.5, "softcap": 9.0, "causal": True, "window_size": (3, -1), "invariance": "token"}
    want = harken.flash_attn_qkvpacked_func(qkv, **options, return_softmax_lse=True)
    assert_same_bits(torch.export.load(tmp_path / "program.pt2").module()(qkv), want)


def test_kvcache_read_refuses_to_write():
    ((_, arguments),) = operator_calls(*make("cache_append", LENGTHS[-1]))
    with pytest.raises(harken.InvalidArgument, match="expected kvcache_append"):
        torch.ops.harken.kvcache_read(*arguments)


def has_kernel(key):
    """Whether the kernel of PyTorch's forward operator is written in Python."""
    table = torch._C._dispatch_dump("aten::_flash_attention_forward").splitlines()
    return any(line.startswith(f"{key}:") and ".py:" in line for line in table)


def test_the_registry_activates_and_restores():
    assert "harken" in attention.list_flash_attention_impls()
    for _ in range(2):
        assert not has_kernel("CUDA")
        attention.activate_flash_attention_impl("harken")
        try:
            assert attention.current_flash_attention_impl() == "harken"
            assert has_kernel("CUDA")
        finally:
            attention.restore_flash_attention_impl()


@pytest.fixture
def flash():
    def call(q, k, v, starts=None, dropout_p=0.0, causal=False, debug=False, **options):
        return torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, 7, 7, dropout_p, causal, debug, **options
        )

    activation = _sdpa.Activation("CPU")
    yield call
    activation.remove()


def head_major(*batch):
    """As SDPA passes them."""
    heads = {"q": 4, "k": 2, "v": 2}
    return {name: torch.randn(*batch, heads[name], 12, 8).transpose(-3, -2).requires_grad_() for name in heads}


def test_a_dense_call_with_dropout(flash):
    qkv, runs = head_major(2), []
    for function in (
        lambda **qkv: flash(**qkv, dropout_p=0.3, causal=True, scale=0.2)[0],
        lambda **qkv: harken.flash_attn_func(**qkv, dropout_p=0.3, causal=True, softmax_scale=0.2),
    ):
        torch.manual_seed(1)
        runs.append(effects(function, qkv))
    assert_same_bits(*runs)


def test_a_packed_call_with_a_window(flash):
    qkv, lengths = head_major(), (STARTS, STARTS, 7, 7)
    found = effects(lambda **qkv: flash(**qkv, starts=STARTS, window_size_left=2, window_size_right=1)[0], qkv)
    want = effects(lambda q, k, v: harken.flash_attn_varlen_func(q, k, v, *lengths, window_size=(2, 1)), qkv)
    assert_same_bits(found, want)


def test_results_are_laid_out_as_the_compiler_expects(flash):
    qkv = head_major(2)
    found, want = flash(**qkv), flash(**{name: x.to("meta") for name, x in qkv.items()})
    assert [(x.shape, x.stride(), x.dtype) for x in found] == [(x.shape, x.stride(), x.dtype) for x in want]


def test_refusals(flash, monkeypatch):
    qkv = head_major(2)
    with pytest.raises(harken.Unsupported, match="return_debug_mask"):
        flash(**qkv, debug=True)
    with pytest.raises(harken.Unsupported, match="alibi_slopes is given in a call with gradients"):
        flash(**qkv, alibi_slopes=torch.ones(4))
    monkeypatch.setenv("HARKEN_PROVIDER", "aten")
    with pytest.raises(harken.Unsupported, match="borrows the operator"):
        flash(**qkv)
