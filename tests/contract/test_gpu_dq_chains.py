"""On an H100 the first key tile that some queries see starts their dq, and the last one writes it. It needs a GPU."""

import pytest
import torch

from contract.calls import dense, packed, random_batch, same_bits
from contract.gradients import assert_close, gradients, incoming, plain_gradients, without_padding

DIMS = [(64, 64), (72, 128), (192, 128), (136, 40), (256, 256), (40, 200)]
# No key tile is cut into parts. Some queries see no key, and some sequences end in a short step.
LENGTHS = [(257, 257), (16, 700), (81, 193), (0, 70), (70, 0), (600, 130), (1, 1), (640, 640), (208, 384)]
WINDOWS = {"none": (-1, -1), "causal": (-1, 0), "own-key": (0, 0), "narrow": (127, 0), "wide": (200, 300)}


def check(target, batch, call):
    dout = incoming(batch)[0]
    want = plain_gradients(batch, dout, device=target.device)
    found = []
    for deterministic in (False, True, True):
        # Nothing is cleared beforehand, so leave NaN where the gradients and the workspace will lie.
        litter = [torch.full((size,), torch.nan, device=target.device) for size in (1 << 24, *[1 << 17] * 16)]
        del litter
        found.append(gradients(target, call | {"deterministic": deterministic}, dout))
    assert all(same_bits(found[1][name], found[2][name]) for name in want)
    for own in found[:2]:
        assert_close(target, batch, without_padding(batch, call, own), want)


@pytest.mark.parametrize("dims", DIMS, ids=str)
@pytest.mark.parametrize("window", WINDOWS)
def test_every_place_in_a_chain(gpu_trainer, window, dims):
    batch = random_batch(gpu_trainer, LENGTHS, (4, 2), dims, window_size=WINDOWS[window])
    check(gpu_trainer, batch, packed(batch, gap=3, padding=70))


@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 9.0}], ids=["plain", "softcap"])
def test_more_key_tiles_than_blocks(gpu_trainer, options, dims):
    batch = random_batch(gpu_trainer, [(197, 400)] * 13, (7, 7), dims, **options)
    check(gpu_trainer, batch, dense(batch))


@pytest.mark.parametrize("dims", [(192, 128), (256, 256)], ids=str)
def test_key_tiles_that_are_cut_into_parts(gpu_trainer, dims):
    batch = random_batch(gpu_trainer, [(700, 600)], (8, 1), dims, causal=True)
    check(gpu_trainer, batch, packed(batch))
