"""layers.rotary, against multiplication of complex numbers and against the cache call's own rotation."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from harken import InvalidArgument

BOTH_LAYOUTS = pytest.mark.parametrize("interleaved", [False, True])


@pytest.fixture
def rotary(flash_attn):
    return flash_attn.layers.rotary


def tables(device="cpu"):
    """For 20 positions, and the first 12 columns."""
    angles = torch.randn(20, 6, device=device)
    return angles.cos(), angles.sin()


def turned(x, cos, sin, positions, interleaved=False):
    pairs = torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = x.to(torch.float64, copy=True)
    product = torch.complex(result[..., real], result[..., imaginary]) * torch.complex(cos, sin)[positions, None]
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result.to(x.dtype)


@BOTH_LAYOUTS
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [3, [0, 15]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients(rotary, device, dtype, offsets, inplace, interleaved):
    leaf, (cos, sin) = torch.randn(2, 5, 3, 16, dtype=dtype, device=device, requires_grad=True), tables(device)
    firsts, x, incoming = torch.tensor(offsets, device=device), leaf.clone(), torch.randn_like(leaf)
    positions = firsts[..., None] + torch.arange(5, device=device)
    out = rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, firsts if firsts.ndim else offsets)
    assert_close(out, turned(leaf, cos, sin, positions, interleaved))
    assert torch.equal(x, out if inplace else leaf)
    assert_close(torch.autograd.grad(out, leaf, incoming)[0], turned(incoming, cos, -sin, positions, interleaved))


@pytest.mark.parametrize("compiled", [False, True])
def test_leaves_and_the_pieces_of_a_split_turn_in_place_with_right_gradients(rotary, device, compiled):
    def turn(fused, cos, sin):
        q, kv = fused.split([1, 2], 2)
        q = rotary.apply_rotary_emb(q[:, :, 0], cos, sin, inplace=True)
        return torch.cat([q[:, :, None], rotary.apply_rotary_emb_kv_(kv, cos, sin)], 2)

    leaves = [x.requires_grad_() for x in (torch.randn(2, 5, 3, 2, 16, device=device), *tables(device))]
    want = torch.stack([turned(leaves[0][:, :, i], *leaves[1:], slice(5)) for i in (0, 1)] + [leaves[0][:, :, 2]], 2)
    incoming = torch.randn_like(want)
    gradients = torch.autograd.grad(want, leaves, incoming)
    out = (torch.compile(turn, fullgraph=True, backend="aot_eager") if compiled else turn)(*leaves)
    assert_close([out, leaves[0], *torch.autograd.grad(out, leaves, incoming)], [want, want, *gradients])


def test_packed_sequences_each_start_at_their_offset(rotary, device):
    x, (cos, sin) = torch.randn(7, 3, 16, device=device), tables(device)
    starts, offsets = torch.tensor([0, 2, 2, 5], device=device), torch.tensor([4, 0, 9], device=device)
    out = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=offsets, cu_seqlens=starts, max_seqlen=3)
    assert_close(out[:5], turned(x[:5], cos, sin, [4, 5, 9, 10, 11]))
    assert torch.equal(out[5:], x[5:])


@pytest.mark.parametrize(("shape", "q_heads"), [((2, 5, 3, 2, 16), 2), ((2, 5, 8, 16), 4)])
def test_q_and_k_turn_in_place_by_their_own_tables_and_v_stays(rotary, device, shape, q_heads):
    qkv, for_q, for_k = torch.randn(shape, device=device), tables(device), tables(device)
    q, k, v = qkv.flatten(2, -2).clone().split([q_heads, 2, 2], 2)
    assert rotary.apply_rotary_emb_qkv_(qkv, *for_q, *for_k, seqlen_offsets=1, num_heads_q=q_heads) is qkv
    want = turned(q, *for_q, slice(1, 6)), turned(k, *for_k, slice(1, 6)), v
    assert_close(qkv.flatten(2, -2), torch.cat(want, 2))


@BOTH_LAYOUTS
def test_the_module_agrees_with_the_cache_call_given_its_tables(flash_attn, rotary, device, interleaved):
    module = rotary.RotaryEmbedding(16, interleaved=interleaved).to(device)
    q, kv = torch.randn(1, 4, 2, 32, device=device), torch.randn(1, 4, 2, 2, 32, device=device)
    turned_q, turned_kv = module(q.clone(), kv.clone(), seqlen_offset=5)
    k_cache, v_cache = torch.randn(2, 1, 9, 2, 32, device=device)
    out = flash_attn.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, *kv.unbind(2), module._cos_cached, module._sin_cached, 5),
        causal=True,
        rotary_interleaved=interleaved,
    )
    assert_close(torch.stack([k_cache, v_cache], 2)[:, 5:], turned_kv)
    assert_close(out, flash_attn.flash_attn_func(turned_q, k_cache, v_cache, causal=True))


def test_the_module_s_tables_grow_and_survive_half_precision_and_inference_mode(rotary):
    module = rotary.RotaryEmbedding(8, base=500).bfloat16()
    with torch.inference_mode():
        module(torch.ones(1, 2, 3, 1, 8))
        module(torch.ones(1, 30, 3, 1, 8))
    leaf = torch.randn(1, 30, 3, 1, 8, requires_grad=True)
    out = module(leaf.clone())
    angles = torch.arange(30.0)[:, None] * 500 ** -(torch.arange(4) / 4)
    assert_close(out[:, :, 1], turned(leaf[:, :, 1], angles.cos(), angles.sin(), slice(None)))
    assert_close(torch.autograd.grad(out.square().sum(), leaf)[0], 2 * leaf)  # Turning keeps lengths.


def emptied(module):
    return module.to_empty(device="cpu")


def loaded(module):
    """As transformers fills the buffers that a checkpoint lacks."""
    for name, buffer in list(module.named_buffers()):
        setattr(module, name, torch.full_like(buffer, torch.nan, device="cpu"))
    return module


@pytest.mark.parametrize(
    ("home", "move"),
    [
        ("meta", emptied),
        ("meta", loaded),
        ("meta", lambda module: module),  # As `load_state_dict(assign=True)` leaves it.
        ("meta", lambda module: emptied(module.bfloat16()).float()),
        ("cpu", emptied),
        ("cpu", lambda module: emptied(module.to("meta"))),
        ("cpu", lambda module: module.bfloat16().float()),
    ],
)
def test_the_module_s_frequencies_survive_the_meta_device_and_casts(rotary, home, move):
    qkv = torch.randn(1, 300, 3, 1, 16)
    want = rotary.RotaryEmbedding(16, scale_base=512)(qkv.clone())
    with torch.device(home):
        model = torch.nn.Sequential(rotary.RotaryEmbedding(16, scale_base=512))
        model(torch.ones_like(qkv, device=home)[:, :2])
    torch.use_deterministic_algorithms(True)  # Uninitialised memory is then NaN.
    try:
        module = move(model[0])
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(module(qkv), want)


@pytest.mark.parametrize("move", [emptied, loaded, lambda module: module])
@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "inv_freq", module.inv_freq / 8),
        lambda module: module.register_buffer("inv_freq", module.inv_freq / 8),
        lambda module: module.inv_freq.div_(8),
    ],
)
def test_frequencies_changed_on_the_meta_device_must_be_given_again(rotary, change, move):
    real, module = (rotary.RotaryEmbedding(8, device=device) for device in ("cpu", "meta"))
    change(real)
    change(module)
    module, qkv = move(module), torch.randn(1, 30, 3, 1, 8)
    with pytest.raises(InvalidArgument, match=r"^inv_freq was changed on the meta device"):
        module(qkv.clone())
    if module.inv_freq.is_meta:
        module.inv_freq = real.inv_freq
    else:
        module.inv_freq.copy_(real.inv_freq)
    assert torch.equal(module(qkv.clone()), real(qkv))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_frequencies_assigned_over_a_meta_buffer_are_kept(rotary, dtype):
    module, qkv = rotary.RotaryEmbedding(8, device="meta"), torch.randn(1, 30, 3, 1, 8)
    module.inv_freq = rates = torch.tensor([0.5, 0.75, 0.125, 0.0], dtype=dtype)
    angles = torch.arange(30.0)[:, None] * rates
    want = turned(qkv[:, :, 1], angles.cos(), angles.sin(), slice(None))
    assert_close(module(qkv)[:, :, 1], want)


def test_transformers_placeholders_are_not_taken_for_frequencies(rotary, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.linear, self.rotary = torch.nn.Linear(2, 2), rotary.RotaryEmbedding(8)
            self.post_init()

    model = Model(transformers.PreTrainedConfig())
    model.save_pretrained(tmp_path)
    assert torch.equal(Model.from_pretrained(tmp_path).rotary.inv_freq, model.rotary.inv_freq)


def test_a_caller_s_own_frequencies_are_kept(rotary):
    module = emptied(rotary.RotaryEmbedding(8, device="meta"))
    qkv, rates = torch.randn(1, 30, 3, 1, 8), module._compute_inv_freq() / 3
    module(qkv.clone())
    module.inv_freq, module._seq_len_cached = rates, 0
    angles = torch.arange(30.0)[:, None] * rates
    want = turned(qkv[:, :, 1], angles.cos(), angles.sin(), slice(None))
    assert_close(module.half()(qkv)[:, :, 1], want)


@BOTH_LAYOUTS
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("conjugate", [False, True])
def test_the_kernel_s_function(flash_attn, device, conjugate, inplace, interleaved):
    apply_rotary = flash_attn.ops.triton.rotary.apply_rotary
    names = "x cos sin seqlen_offsets cu_seqlens max_seqlen interleaved inplace conjugate"
    assert " ".join(inspect.signature(apply_rotary).parameters) == names
    (cos, sin), starts = tables(device), torch.tensor([0, 2, 5], device=device)
    for shape, lengths, positions in (
        ((2, 5, 3, 16), (3, None, None), slice(3, 8)),
        ((5, 3, 16), (torch.tensor([4, 9], device=device), starts, 3), [4, 5, 9, 10, 11]),
    ):
        x = torch.randn(shape, device=device)
        want = turned(x, cos, -sin if conjugate else sin, positions, interleaved)
        out = apply_rotary(x, cos, sin, *lengths, interleaved, inplace, conjugate)
        assert_close(out, want)
        assert (out is x) == inplace


def test_a_caller_s_own_autograd_turns_a_piece_of_a_split_in_place(flash_attn, device):
    apply_rotary, (cos, sin) = flash_attn.ops.triton.rotary.apply_rotary, tables(device)

    class Turn(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return apply_rotary(x, cos, sin, inplace=True)

        @staticmethod
        def backward(_, incoming):
            return apply_rotary(incoming, cos, sin, conjugate=True)

    leaf = torch.randn(2, 5, 4, 16, device=device, requires_grad=True)
    q, v = leaf.clone().split(2, 2)
    out, incoming = torch.cat([Turn.apply(q), v], 2), torch.randn_like(leaf)
    want = torch.cat([turned(leaf[:, :, :2], cos, sin, slice(5)), leaf[:, :, 2:]], 2)
    assert_close([out, *torch.autograd.grad(out, leaf, incoming)], [want, *torch.autograd.grad(want, leaf, incoming)])


def test_xpos_makes_a_score_decay_with_distance_alone(rotary):
    q, k, _ = rotary.RotaryEmbedding(2, scale_base=16)(torch.ones(1, 8, 3, 1, 2))[0, :, :, 0].unbind(1)
    distance = torch.arange(8.0)[:, None] - torch.arange(8.0)
    assert_close(q @ k.T, 2 * distance.cos() * (2 / 7) ** (distance / 16))


def test_the_module_has_the_attributes_that_model_code_reads(rotary):
    assert rotary.RotaryEmbedding(4, pos_idx_in_fp32=False).scale is None
    assert_close(rotary.RotaryEmbedding(4, scale_base=16).scale, torch.tensor([2 / 7, 9 / 14]))


def test_a_position_past_the_tables_raises_or_on_a_gpu_gives_nan(rotary, device):
    arguments = torch.ones(2, 1, 1, 12, device=device), *tables(device), False, False
    with pytest.raises(InvalidArgument, match="cos has 20 positions, but x and seqlen_offsets need 20 to 20"):
        rotary.apply_rotary_emb(*arguments, 20)
    offsets = torch.tensor([19, 20], device=device)
    if device == "cpu":
        with pytest.raises(InvalidArgument, match="need 19 to 20"):
            rotary.apply_rotary_emb(*arguments, offsets)
    else:
        assert rotary.apply_rotary_emb(*arguments, offsets).isnan().flatten(1).sum(1).tolist() == [0, 12]


def test_wrong_input_is_refused(rotary):
    x, (cos, sin) = torch.ones(2, 5, 3, 16), tables()
    with pytest.raises(InvalidArgument, match=r"x has shape \[5, 3, 16\]; expected \[B, S, H, D\]"):
        rotary.apply_rotary_emb(x[0], cos, sin)
    with pytest.raises(InvalidArgument, match="cos has 6 pairs; expected 1 to 4"):
        rotary.apply_rotary_emb(x[..., :8], cos, sin)
    with pytest.raises(InvalidArgument, match=r"seqlen_offsets has shape \[3\]; expected \[2\]"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=torch.arange(3))
    with pytest.raises(InvalidArgument, match="num_heads_q is None"):
        rotary.apply_rotary_emb_qkv_(x, cos, sin)
    with pytest.raises(InvalidArgument, match="dim is 7"):
        rotary.RotaryEmbedding(7)
    with pytest.raises(InvalidArgument, match="max_seqlen is None"):
        rotary.RotaryEmbedding(8)(x, seqlen_offset=torch.arange(2), num_heads_q=1)
