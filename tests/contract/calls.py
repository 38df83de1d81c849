"""Batches of sequences, and calls that store them in each layout with NaN and garbage in all unused memory.

Everything is built on the CPU and copied to the device whole, strides and surroundings included.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

import harken

NAN = float("nan")
INF = float("inf")
TRAINING_PROVIDERS = ("reference", "cpu", "hopper", "ampere")

# (queries, keys): single, square, empty on either side, decode-like, and more queries than keys.
MIXED = ((1, 1), (70, 70), (0, 5), (3, 200), (140, 100), (9, 0), (33, 290))


@dataclass(frozen=True)
class Target:
    provider: str
    device: str
    dtype: torch.dtype
    formula_on_cpu: bool = False
    instruction_set: str = ""

    @property
    def on_gpu(self):
        return self.device != "cpu"

    @property
    def borrowed(self):
        return self.provider in ("aten", "linked")

    @property
    def dtype_name(self):
        return str(self.dtype).removeprefix("torch.")

    def __str__(self):
        return "-".join(filter(None, [self.provider, self.instruction_set, self.dtype_name]))


@dataclass
class Batch:
    """Sequences end to end with nothing between them, and the options of their call."""

    q_lens: torch.Tensor
    k_lens: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict
    has_edges: bool = True  # Such as NaN left of every window, which a borrowed provider need not withstand.
    out_dtype: torch.dtype | None = None  # For an FP8 q.
    beside_q: dict = field(default_factory=dict)  # Arguments with a row for each query, such as qv and key_indices.

    def q_rows(self, sequence):
        return slice(*starts(self.q_lens)[sequence : sequence + 2].tolist())

    def k_rows(self, sequence):
        return slice(*starts(self.k_lens)[sequence : sequence + 2].tolist())

    def select(self, sequences):
        def own_queries(rows):
            return torch.cat([rows[self.q_rows(index)] for index in sequences])

        q, beside_q = own_queries(self.q), {name: own_queries(rows) for name, rows in self.beside_q.items()}
        k, v = (torch.cat([rows[self.k_rows(index)] for index in sequences]) for rows in (self.k, self.v))
        lengths = {"q_lens": self.q_lens[sequences], "k_lens": self.k_lens[sequences]}
        return replace(self, **lengths, q=q, k=k, v=v, beside_q=beside_q)

    def counts(self, sequence):
        """How often each query's list names each key, as [Hq, Sq, Sk]. Without key_indices, once."""
        shape = self.q.shape[1], int(self.q_lens[sequence]), int(self.k_lens[sequence])
        if "key_indices" not in self.beside_q:
            return torch.ones(()).expand(shape)
        lists = self.beside_q["key_indices"][self.q_rows(sequence)].long().transpose(0, 1)
        size = self.options.get("index_block_size", (1, 1))[1]
        lists = (lists[..., None] * size + torch.arange(size)).flatten(2)
        lists = lists.where((lists >= 0) & (lists < shape[2]), shape[2])
        counts = torch.zeros(*lists.shape[:2], shape[2] + 1).scatter_add(2, lists, torch.ones(lists.shape))
        return counts[..., :-1].repeat_interleave(shape[0] // len(lists), 0)

    @property
    def is_masked(self):
        return not self.beside_q.keys().isdisjoint(["key_indices", "key_ranges", "attn_mask"])

    def in_ranges(self, sequence):
        """Whether key_ranges let each query see each key, as [Sq, Sk]."""
        ranges, keys = self.beside_q["key_ranges"][self.q_rows(sequence)], torch.arange(self.k_lens[sequence])
        return (ranges[:, :1] <= keys) & (keys < ranges[:, 1:])

    def biases(self, sequence):
        """What lists, ranges and a mask add to the scores, as [Hq, Sq, Sk]. The batch's mask is [total_q, H, W]."""
        biases = self.counts(sequence).double().log()
        if "key_ranges" in self.beside_q:
            biases = biases.masked_fill(~self.in_ranges(sequence), -INF)
        if "attn_mask" not in self.beside_q:
            return biases
        mask = self.beside_q["attn_mask"][self.q_rows(sequence)].transpose(0, 1).double()
        mask = mask.log() if self.beside_q["attn_mask"].dtype == torch.bool else mask
        return biases + torch.nn.functional.pad(mask, (biases.shape[-1], 0))[..., mask.shape[-1] :]


class Result(NamedTuple):
    """On the CPU, whatever the layout: out [rows, Hq, Dv] and lse [rows, Hq]."""

    out: torch.Tensor
    lse: torch.Tensor

    def rows(self, rows):
        return Result(self.out[rows], self.lse[rows])

    def same_bits(self, other):
        return all(same_bits(mine, theirs) for mine, theirs in zip(self, other, strict=True))


def same_bits(a, b):
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def random_batch(target, lengths=MIXED, heads=(4, 2), dims=(64, 64), seed=0, **options):
    q_lens, k_lens = torch.as_tensor(lengths, dtype=torch.int64).reshape(-1, 2).T
    total_q, total_k, generator = int(q_lens.sum()), int(k_lens.sum()), seeded(seed)
    shapes = (total_q, heads[0], dims[0]), (total_k, heads[1], dims[0]), (total_k, heads[1], dims[1])
    q, k, v = (torch.randn(shape, generator=generator).to(target.dtype) for shape in shapes)
    return Batch(q_lens, k_lens, q, k, v, options, not target.borrowed)


def slopes(*shape):
    return torch.rand(shape, generator=seeded(1)) * 0.2


def sinks(heads):
    return torch.linspace(-2, 6, heads)


def every_option(heads=4):
    return {"window_size": (100, 20), "softcap": 5.0, "alibi_slopes": slopes(heads), "learnable_sink": sinks(heads)}


def starts(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def keys_in_use(batch):
    """The row in the batch, the sequence and the position of each key that is not left of every query's window.

    With key_indices, only of those that some list names, and with key_ranges, of those that are not outside them all.
    """
    sequence = torch.repeat_interleave(batch.k_lens)
    position = torch.arange(len(sequence)) - starts(batch.k_lens)[sequence]
    used = batch.q_lens[sequence] > 0
    if (left := batch.options.get("window_size", (-1, -1))[0]) >= 0 and batch.has_edges:
        used &= (batch.k_lens - batch.q_lens)[sequence] - position <= left
    if "key_indices" in batch.beside_q:
        used &= torch.cat([batch.counts(index).sum((0, 1)) > 0 for index in range(len(batch.k_lens))])
    if "key_ranges" in batch.beside_q:
        seen = [batch.in_ranges(index).any(0).long() for index in range(len(batch.k_lens))]
        used &= torch.cat([(x.cumsum(0) > 0) & (x.flip(0).cumsum(0).flip(0) > 0) for x in seen])
    return used.nonzero()[:, 0], sequence[used], position[used]


def _scattered(rows, places, size):
    memory = rows.new_full((size, *rows.shape[1:]), NAN if rows.is_floating_point() else 0)
    memory[places] = rows
    return memory


def _queries(batch, padding):
    q = _scattered(batch.q, slice(len(batch.q)), len(batch.q) + padding)
    return {
        "q": q,
        **{name: _scattered(rows, slice(len(rows)), len(q)) for name, rows in batch.beside_q.items()},
        "out": q.new_full((*q.shape[:2], batch.v.shape[2]), NAN, dtype=batch.out_dtype),
        "cu_seqlens_q": starts(batch.q_lens).int(),
        "max_seqlen_q": max(batch.q_lens.tolist(), default=0),
        "max_seqlen_k": max(batch.k_lens.tolist(), default=0),
        **batch.options,
    }


def packed(batch, gap=0, padding=0):
    """`gap` unused keys follow each sequence, which takes seqused_k; `padding` unused rows end q, k and v."""
    row, sequence, position = keys_in_use(batch)
    k_starts = starts(batch.k_lens + gap)
    k, v = (_scattered(x[row], k_starts[sequence] + position, k_starts[-1] + padding) for x in (batch.k, batch.v))
    call = {**_queries(batch, padding), "k": k, "v": v, "cu_seqlens_k": k_starts.int()}
    return call | {"seqused_k": batch.k_lens.int()} if gap else call


def paged(batch, page_size=16, v_table=False, padding=0, width=None, pages=None):
    """Pages are shuffled, and table entries out of use name no page, or one full of NaN."""
    row, sequence, position = keys_in_use(batch)
    width = width or max(batch.k_lens.tolist(), default=0) // page_size + 2
    entries, entry_of_key = torch.unique(sequence * width + position // page_size, return_inverse=True)
    pages = pages or len(entries) + 2

    def pool_and_table(rows, seed):
        order = torch.randperm(pages, generator=seeded(seed))
        garbage = torch.tensor([-1, order[-1], pages, 2**31 - 1, -(2**31)])
        table = garbage[torch.arange(len(batch.k_lens) * width) % len(garbage)]
        table[entries] = order[: len(entries)]
        pool = _scattered(rows[row], order[entry_of_key] * page_size + position % page_size, pages * page_size)
        return pool.unflatten(0, (pages, page_size)), table.reshape(len(batch.k_lens), width).int()

    call = {**_queries(batch, padding), "cu_seqlens_k": None, "seqused_k": batch.k_lens.int()}
    call["k"], call["block_table"] = pool_and_table(batch.k, seed=1)
    call["v"], table = pool_and_table(batch.v, seed=2 if v_table else 1)
    return call | {"v_block_table": table} if v_table else call


def dense(batch):
    """For sequences of equal lengths."""
    call, count = packed(batch), len(batch.q_lens)
    q_len, k_len = call["max_seqlen_q"], call["max_seqlen_k"]
    lengths = {"q": q_len, "out": q_len, "k": k_len, "v": k_len} | dict.fromkeys(batch.beside_q, q_len)
    return {name: call[name].unflatten(0, (count, length)) for name, length in lengths.items()} | batch.options


def memory_of(tensor):
    """The whole allocation behind a view."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def to_device(target, call):
    def move(x):
        return memory_of(x).to(target.device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())

    return {name: move(x) if isinstance(x, torch.Tensor) else x for name, x in call.items()} | {
        "provider": target.provider
    }


def function_for(call):
    if "k_cache" in call:
        return harken.flash_attn_with_kvcache
    return harken.flash_attn_varlen_func if "cu_seqlens_q" in call else harken.flash_attn_func


def launch(call):
    """Runs a call that is on its device, and does not wait."""
    out, lse = function_for(call)(**call, return_softmax_lse=True)
    assert call.get("out") is None or out is call["out"]
    assert lse.shape == (*out.shape[:-3], out.shape[-2], out.shape[-3])
    return out, lse


def fetch(out, lse):
    return Result(out.cpu().flatten(0, -3), lse.cpu().transpose(-1, -2).flatten(0, -2))


def run(target, call):
    return fetch(*launch(to_device(target, call)))
