"""What only a GPU's backward pass has: many items, semaphores, graphs and bad lengths. It needs a GPU."""

from dataclasses import replace

import pytest
import torch

import harken
from contract.calls import NAN, dense, every_option, packed, random_batch, same_bits, to_device
from contract.faults import FAULTS
from contract.gradients import assert_close, check_gradients, gradients, incoming, plain_gradients

# Lengths, heads and layout. The first two have more key tiles than a GPU has blocks, and the others few but long ones.
BATCHES = {
    "ragged": ([(1 + 37 * index % 400, 1 + 61 * index % 500) for index in range(40)], (8, 4), packed),
    "dense": ([(330, 390)] * 12, (8, 8), dense),
    "one-kv-head": ([(700, 700), (90, 300)], (8, 1), packed),
    "few-keys": ([(1500, 77)] * 2, (2, 2), dense),
}
OPTIONS = {"plain": {}, "causal": {"causal": True}}


@pytest.mark.parametrize(("dim", "options"), [(64, "causal"), (128, "plain"), (128, "all"), (256, "causal")])
@pytest.mark.parametrize("name", BATCHES)
def test_large_batches_in_both_modes(gpu_trainer, name, dim, options):
    lengths, heads, layout = BATCHES[name]
    options = every_option(heads[0]) if options == "all" else OPTIONS[options]
    batch = random_batch(gpu_trainer, lengths, heads, (dim, dim), **options)
    dout = incoming(batch)[0]
    want = plain_gradients(batch, dout, device=gpu_trainer.device)
    first, second, unordered = (
        gradients(gpu_trainer, layout(batch) | {"deterministic": mode}, dout) for mode in (True, True, False)
    )
    assert all(same_bits(first[name], second[name]) for name in first)
    for found in (first, unordered):
        assert_close(gpu_trainer, batch, found | {name: found[name].flatten(0, -3) for name in "qkv"}, want)


@pytest.mark.smoke
@pytest.mark.parametrize("deterministic", [False, True])
def test_gaps_padding_and_cut_tiles(gpu_trainer, deterministic):
    batch = random_batch(gpu_trainer, [(200, 330), (0, 9), (330, 200)], (8, 1), window_size=(100, 5))
    check_gradients(gpu_trainer, batch, packed(batch, gap=3, padding=5) | {"deterministic": deterministic})


def test_keys_left_of_every_window_reach_no_gradient(gpu_trainer):
    batch = random_batch(gpu_trainer, [(70, 300)], window_size=(30, 0))
    call = packed(batch)
    call["k"][:200] = call["v"][:200] = NAN
    check_gradients(gpu_trainer, batch, call)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "fault",
    [
        "queries-past-the-end",
        "keys-before-the-start",
        "keys-decreasing",
        "used-negative",
        "used-queries-negative",
        "dense-used-negative",
    ],
)
def test_a_bad_length_makes_every_gradient_nan(gpu_trainer, fault):
    batch, _, bad = FAULTS[fault].plant(gpu_trainer)
    assert all(x.isnan().all() for x in gradients(gpu_trainer, bad, incoming(batch)[0]).values())


def test_each_replay_of_a_graph_has_a_fresh_mask_in_both_passes(gpu_trainer):
    batch = random_batch(gpu_trainer, [(150, 150), (20, 200)], dropout_p=0.4, causal=True)
    call, dout = to_device(gpu_trainer, packed(batch) | {"out": None}), incoming(batch)[0]
    leaves, device_dout = [call[name].requires_grad_() for name in "qkv"], dout.cuda()

    def step():
        out, _, s_dmask = harken.flash_attn_varlen_func(**call, return_attn_probs=True)
        return s_dmask, torch.autograd.grad(out, leaves, device_dout)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        s_dmask, found = step()
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(~s_dmask.signbit().cpu())
        want = plain_gradients(batch, dout, kept=masks[-1])
        assert_close(gpu_trainer, batch, {name: x.cpu() for name, x in zip("qkv", found, strict=True)}, want)
    assert not torch.equal(*masks)


def test_the_mask_is_the_one_that_the_cpu_finds(gpu_trainer, monkeypatch):
    monkeypatch.setattr(
        "harken.torch._framework.PyTorch.draw_seed", lambda _, q: torch.tensor([5, -7], device=q.device)
    )
    call = packed(random_batch(gpu_trainer, dropout_p=0.5)) | {"return_attn_probs": True}
    on_cpu = replace(gpu_trainer, provider="reference", device="cpu")
    masks = [harken.flash_attn_varlen_func(**to_device(on, call))[2].signbit().cpu() for on in (gpu_trainer, on_cpu)]
    assert torch.equal(*masks)


def test_a_long_sequence_needs_memory_in_proportion_and_loses_no_accuracy(gpu_trainer):
    """Its scores would fill 64 GiB. With equal weights of 2^-17 and equal rows of dout, dv is dout."""
    shape, options = (1, 2**17, 1, 64), {"device": "cuda", "dtype": gpu_trainer.dtype}
    q, k, v = (x(shape, **options).requires_grad_() for x in (torch.zeros, torch.randn, torch.randn))
    dout = torch.linspace(1, 2, 64, **options).expand(shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    harken.flash_attn_func(q, k[:, 9999:], v[:, 9999:], provider=gpu_trainer.provider).backward(dout)
    assert torch.cuda.max_memory_allocated() - before <= 16 * q.nbytes
    torch.testing.assert_close(
        v.grad[:, 9999:], dout[:, 9999:] * (2**17 / (2**17 - 9999)), rtol=torch.finfo(q.dtype).eps * 2, atol=0
    )


@pytest.mark.parametrize("name", "qkv")
def test_inputs_expanded_over_the_batch_and_heads(gpu_trainer, name):
    batch = random_batch(gpu_trainer, [(90, 140)] * 2)
    call, dout = to_device(gpu_trainer, dense(batch)), incoming(batch)[0]
    expanded = call[name][:1, :, :1].expand_as(call[name])

    def found(tensor):
        leaves = {key: x.detach().requires_grad_() for key, x in (call | {name: tensor}).items() if key in "qkv"}
        out = harken.flash_attn_func(**leaves, deterministic=True, provider=gpu_trainer.provider)
        return torch.autograd.grad(out, list(leaves.values()), dout.cuda().view(out.shape))

    assert all(map(same_bits, found(expanded), found(expanded.contiguous())))


def test_a_batch_of_no_sequences_has_zero_gradients(gpu_trainer):
    q, k, v = (torch.randn(9, 2, 64, device="cuda", dtype=gpu_trainer.dtype, requires_grad=True) for _ in range(3))
    starts = torch.zeros(1, dtype=torch.int32, device="cuda")
    out = harken.flash_attn_varlen_func(q, k, v, starts, starts, 0, 0, provider=gpu_trainer.provider)
    assert not any(x.any() for x in torch.autograd.grad(out, (q, k, v), torch.ones_like(out)))


@pytest.mark.parametrize("lengths", [[(900, 100)], [(2, 9000)]], ids=["cut-tiles", "chunked-keys"])
def test_deterministic_dropout_where_work_is_split(gpu_trainer, lengths):
    batch = random_batch(gpu_trainer, lengths, (4, 1), dropout_p=0.3)
    call, dout = packed(batch) | {"deterministic": True}, incoming(batch)[0]
    torch.manual_seed(0)
    kept = ~harken.flash_attn_varlen_func(**to_device(gpu_trainer, call), return_attn_probs=True)[2].signbit().cpu()
    torch.manual_seed(0)
    assert_close(gpu_trainer, batch, gradients(gpu_trainer, call, dout), plain_gradients(batch, dout, kept=kept))


def test_a_small_dout_keeps_the_bound(gpu_trainer):
    """Most gradients of the scores are then subnormal in float16."""
    batch = random_batch(gpu_trainer, [(256, 256)])
    dout = incoming(batch)[0] * 2**-9
    assert_close(gpu_trainer, batch, gradients(gpu_trainer, packed(batch), dout), plain_gradients(batch, dout))
