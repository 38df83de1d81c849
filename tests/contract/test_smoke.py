"""Every way of loading, and every feature, once."""

import pytest
import torch

from contract.calls import MIXED, dense, every_option, packed, paged, random_batch
from contract.formula import check
from contract.strides import every_other_column, head_major, restrided, unaligned

pytestmark = pytest.mark.smoke

LAYOUTS = {
    "packed": packed,
    "gaps-and-padding": lambda batch: packed(batch, gap=5, padding=3),
    "pages-of-16": lambda batch: paged(batch, 16, v_table=True),
    "pages-of-3": lambda batch: paged(batch, 3, padding=3),
    "head-major-pages": lambda batch: restrided(paged(batch, 256), head_major),
    "unaligned": lambda batch: restrided(packed(batch), unaligned),
    "column-stride-2": lambda batch: restrided(paged(batch, 8), every_other_column),
    "int64": lambda batch: restrided(paged(batch), torch.Tensor.long, ["cu_seqlens_q", "seqused_k", "block_table"]),
}


@pytest.mark.parametrize("options", [{"causal": True}, every_option()], ids=["causal", "every-option"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout, options):
    batch = random_batch(target, **options)
    check(target, batch, LAYOUTS[layout](batch))


@pytest.mark.parametrize(
    "dims", [(40, 40), (59, 59), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)], ids=str
)
def test_head_sizes(target, dims):
    batch = random_batch(target, MIXED[:5], heads=(3, 1), dims=dims)
    check(target, batch)
    check(target, batch, paged(batch))


@pytest.mark.parametrize("heads", [(4, 2), (3, 1)], ids=str)
def test_dense(target, heads):
    batch = random_batch(target, [(70, 150)] * 2, heads, causal=True)
    check(target, batch, dense(batch))


def test_more_sequences_than_multiprocessors(target):
    check(target, random_batch(target, [(2, 9), (0, 0), (1, 3)] * 100))
