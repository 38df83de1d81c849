"""Gradients where K and V have a mean, as in real models: the scores' gradients cancel, and magnify out's rounding."""

from dataclasses import replace

import pytest
import torch

from contract.calls import dense, fetch, launch, packed, random_batch, sinks, slopes, to_device
from contract.dropout import with_s_dmask
from contract.gradients import check_gradients, gradients, incoming, plain_gradients, without_padding
from harken.check.accuracy import EPSILON

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window_size": (700, 7)},
    "softcap": {"softcap": 20.0},
    "alibi": {"alibi_slopes": slopes(2) / 100},
    "sinks": {"learnable_sink": sinks(2)},
    "token": {"causal": True, "invariance": "token"},
}


def with_means(batch, mean=2):
    return replace(batch, k=batch.k + mean, v=batch.v + mean)


def assert_as_good_as_plain(target, batch, call=None, through_lse=False, kept=None):
    call, (dout, dlse) = call or packed(batch), incoming(batch)
    dlse = dlse if through_lse else None
    found = without_padding(batch, call, gradients(target, call, dout, dlse))
    want, plain = (
        plain_gradients(batch, dout, dlse, dtype, kept, target.device) for dtype in (torch.float64, target.dtype)
    )
    for name, exact in want.items():
        error = (found[name] - exact).norm()
        bound = 2 * max(EPSILON[target.dtype_name] * exact.norm(), (plain[name] - exact).norm())
        assert error <= bound, f"d{name} is {error / exact.norm():.2%} off; the bound is {bound / exact.norm():.2%}"


@pytest.mark.parametrize("options", OPTIONS)
def test_options(trainer, options):
    batch = with_means(random_batch(trainer, [(24, 1500)], (2, 1), **OPTIONS[options]))
    assert_as_good_as_plain(trainer, batch, packed(batch, gap=3, padding=5), through_lse=options == "sinks")


@pytest.mark.smoke
@pytest.mark.parametrize("layout", [dense, packed])
@pytest.mark.parametrize(
    "dims", [(64, 64), (59, 27), (96, 96), (128, 72), (192, 128), (256, 256), (512, 512), (64, 300)], ids=str
)
def test_head_sizes(trainer, dims, layout):
    batch = with_means(random_batch(trainer, [(19, 500)] * 2, (2, 2), dims), 3)
    assert_as_good_as_plain(trainer, batch, layout(batch))


def test_dropout(trainer):
    batch = with_means(random_batch(trainer, [(24, 1000)], (2, 1), dropout_p=0.01))
    kept = ~with_s_dmask(trainer, packed(batch))[2].signbit()
    torch.manual_seed(0)
    assert_as_good_as_plain(trainer, batch, kept=kept.to(trainer.device))


@pytest.mark.parametrize("mean", [2, 5])
@pytest.mark.parametrize(
    ("lengths", "heads", "causal"),
    [((128, 2048), 2, False), ((128, 8192), 2, False), ((2048, 2048), 8, False), ((4096, 4096), 4, True)],
    ids=["whole", "split", "prefill", "causal"],
)
def test_long_rows_on_a_gpu(gpu_trainer, lengths, heads, causal, mean):
    batch = with_means(random_batch(gpu_trainer, [lengths], (heads, heads), causal=causal), mean)
    assert_as_good_as_plain(gpu_trainer, batch, dense(batch))


@pytest.mark.parametrize("mean", [2, 5])
@pytest.mark.parametrize(("lengths", "causal"), [((64, 64), True), ((128, 8192), False), ((2048, 2048), True)], ids=str)
def test_heads_whose_weights_are_rounded_early_on_a_gpu(gpu_trainer, lengths, causal, mean):
    batch = with_means(random_batch(gpu_trainer, [lengths], (2, 2), (192, 128), causal=causal), mean)
    assert_as_good_as_plain(gpu_trainer, batch, dense(batch))


@pytest.mark.parametrize("scale", [0.125, 1.0])
def test_one_key_and_a_sink(trainer, scale):
    options = {"learnable_sink": torch.zeros(4), "window_size": (0, 0), "softmax_scale": scale}
    check_gradients(trainer, random_batch(trainer, [(100, 100), (1, 1)], **options))


@pytest.mark.parametrize("lengths", [[(1, 3000), (2, 700)], [(150, 200)] * 2, [(300, 5000)]], ids=str)
def test_a_training_forward_pass_has_the_bits_of_any_other(trainer, lengths):
    batch = random_batch(trainer, lengths, (2, 1), (16, 16), causal=True)
    call = to_device(trainer, (dense if len(set(lengths)) == 1 else packed)(batch) | {"out": None})
    training = launch(call | {"q": call["q"].clone().requires_grad_()})
    assert fetch(*(x.detach() for x in training)).same_bits(fetch(*launch(call)))
