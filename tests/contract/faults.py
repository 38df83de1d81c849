"""Calls with one bad value in their lengths or tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from contract.caches import appending, contiguous_cache, paged_cache
from contract.calls import packed, paged, random_batch, starts
from contract.padding import padded_dense

LENGTHS = [(20, 30), (300, 320), (5, 70)]
REQUESTS = [(2, 30), (2, 320), (2, 70)]
LAST = len(LENGTHS) - 1


@dataclass(frozen=True)
class Fault:
    layout: Callable
    argument: str
    place: int | tuple[int, int]
    value: int
    sequence: int  # The one that it spoils.
    lengths: Sequence[tuple[int, int]] = tuple(LENGTHS)

    def plant(self, target):
        """A batch, its good call, and its bad one."""
        batch = random_batch(target, self.lengths, causal=True)
        good = self.layout(batch)
        values = good[self.argument].long() if abs(self.value) >= 2**31 else good[self.argument].clone()
        values[self.place] = self.value
        return batch, good, good | {self.argument: values}


def _dense_with_unused_keys(batch):
    return padded_dense(batch).call


def _all_queries_used(batch, layout=packed):
    return layout(batch) | {"seqused_q": batch.q_lens.int()}


_dense_with_both = partial(_all_queries_used, layout=_dense_with_unused_keys)


def _paged_by_cu_seqlens(batch):
    return _two_tables(batch) | {"seqused_k": None, "cu_seqlens_k": starts(batch.k_lens).int()}


def _hinted_as_a_decode(batch):
    return _two_tables(batch) | {"max_seqlen_q": 1}


def _contiguous_cache(batch):
    return appending(contiguous_cache(batch, spare=0, rows=[1, 2, 0], left_pads=[4, 0, 9]), 2)


def _paged_cache(batch):
    return appending(paged_cache(batch, v_table=True, width=20, pages=40), 2)


_gaps = partial(packed, gap=2)
_two_tables = partial(paged, page_size=16, v_table=True, width=21, pages=40)

CACHE_FAULTS = {
    "cache-overfull": Fault(_contiguous_cache, "cache_seqlens", 1, 319, 1, REQUESTS),
    "cache-length-past-32-bits": Fault(_contiguous_cache, "cache_seqlens", 0, 2**32 + 32, 0, REQUESTS),
    "cache-row-past-the-end": Fault(_contiguous_cache, "cache_batch_idx", LAST, 4, LAST, REQUESTS),
    "cache-row-negative": Fault(_contiguous_cache, "cache_batch_idx", 0, -1, 0, REQUESTS),
    "left-pad-past-the-length": Fault(_contiguous_cache, "cache_leftpad", 0, 33, 0, REQUESTS),
    "left-pad-negative": Fault(_contiguous_cache, "cache_leftpad", 1, -1, 1, REQUESTS),
    "cache-past-the-table": Fault(_paged_cache, "cache_seqlens", 0, 319, 0, REQUESTS),
    "page-of-a-new-key": Fault(_paged_cache, "block_table", (1, 19), 40, 1, REQUESTS),
    "page-of-a-new-value": Fault(_paged_cache, "v_block_table", (LAST, 4), -1, LAST, REQUESTS),
}

FAULTS = CACHE_FAULTS | {
    "queries-past-the-end": Fault(packed, "cu_seqlens_q", -1, 326, LAST),
    "queries-far-past-the-end": Fault(packed, "cu_seqlens_q", -1, 2**32 + 325, LAST),
    "queries-before-the-start": Fault(packed, "cu_seqlens_q", 0, -1, 0),
    "keys-past-the-end": Fault(packed, "cu_seqlens_k", -1, 421, LAST),
    "keys-before-the-start": Fault(packed, "cu_seqlens_k", 0, -(2**31) + 1, 0),
    "keys-decreasing": Fault(packed, "cu_seqlens_k", -1, 349, LAST),
    "keys-past-the-table": Fault(_paged_by_cu_seqlens, "cu_seqlens_k", -1, 350 + 21 * 16 + 1, LAST),
    "used-negative": Fault(_gaps, "seqused_k", 1, -1, 1),
    "used-past-the-sequence": Fault(_gaps, "seqused_k", 1, 323, 1),
    "used-past-the-table": Fault(_two_tables, "seqused_k", 1, 21 * 16 + 1, 1),
    "dense-used-negative": Fault(_dense_with_unused_keys, "seqused_k", 0, -1, 0, REQUESTS),
    "dense-used-past-the-keys": Fault(_dense_with_unused_keys, "seqused_k", 1, 324, 1, REQUESTS),
    "used-queries-negative": Fault(_all_queries_used, "seqused_q", 0, -1, 0),
    "used-queries-past-the-sequence": Fault(_all_queries_used, "seqused_q", 1, 301, 1),
    "dense-used-queries-past-32-bits": Fault(_dense_with_both, "seqused_q", LAST, 2**32 + 1, LAST, REQUESTS),
    "page-negative": Fault(_two_tables, "block_table", (1, 0), -1, 1),
    "page-that-only-the-last-queries-see": Fault(_two_tables, "block_table", (1, 19), 40, 1),
    "page-past-32-bits": Fault(_two_tables, "block_table", (0, 1), 2**32, 0),
    "page-of-v": Fault(_two_tables, "v_block_table", (LAST, 4), 40, LAST),
    "page-of-a-split-decode": Fault(paged, "block_table", (1, 100), -1, 1, ((1, 30), (1, 2500), (3, 70))),
    "first-page-of-a-whole-decode": Fault(paged, "block_table", (5, 0), -1, 5, ((1, 650),) * 66),
    "last-page-of-a-prefill-hinted-as-a-decode": Fault(_hinted_as_a_decode, "block_table", (1, 19), 40, 1),
    "page-of-one-key": Fault(partial(paged, page_size=1), "block_table", (1, 200), 2**31 - 1, 1),
}
