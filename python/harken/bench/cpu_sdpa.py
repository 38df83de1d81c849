"""PyTorch's attention on the CPU. It has no packed or paged form, so the fastest of several ways is used."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from harken import Unsupported
from harken.bench import masks
from harken.bench.cases import NO_WINDOW
from harken.bench.inputs import Inputs
from harken.bench.timing import Call

TRIALS = 5
MOST_PADDING = 2  # A padded batch that is more times larger than its sequences cannot win.

Keys = Callable[[], list[torch.Tensor]]  # K and V as [B, Hkv, Sk, D].
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # On [B, H, S, D].


def _attention(inputs: Inputs, q_lens: list[int], k_lens: list[int]) -> Attend:
    """For a batch of these lengths, padded at the end."""
    case, max_q, max_k = inputs.case, max(q_lens), max(k_lens)
    packs_gqa = max_q == 1  # A group's heads become the rows of one head, so that its keys are read once.
    is_causal = case.causal and case.window == NO_WINDOW and q_lens == k_lens and not packs_gqa
    sees_all = case.window == NO_WINDOW and (max_q == 1 or not case.causal)
    mask = masks.biases(case, inputs.masks, torch.arange(max_q))[None] if inputs.masks else None
    if not is_causal and not (sees_all and min(k_lens) == max_k):
        keys, lengths = torch.arange(max_k), torch.tensor([q_lens, k_lens])[:, :, None, None, None]
        visible = keys < lengths[1]
        if not sees_all:
            offsets = keys - torch.arange(max_q)[:, None] - lengths[1] + lengths[0]
            visible = visible & (offsets >= -case.bounds[0]) & (offsets <= case.bounds[1])
        mask = torch.where(visible, 0.0, -torch.inf).to(getattr(torch, case.dtype))

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        rows = q.reshape(len(q), case.heads_kv, -1, case.head_dim) if packs_gqa else q
        grouped = rows.shape[1] != k.shape[1]
        return scaled_dot_product_attention(rows, k, v, mask, is_causal=is_causal, enable_gqa=grouped).reshape(q.shape)

    return attend


def _sequences(rows: torch.Tensor, lengths: Sequence[int]) -> list[torch.Tensor]:
    return list(torch.split(rows.flatten(0, -3), list(lengths)))


def _head_major(sequences: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(sequences, batch_first=True).transpose(1, 2).contiguous()


def _laid_out(inputs: Inputs, batches: list[slice]) -> list[Keys]:
    """Copied beforehand, at no charge, into the layout that SDPA likes best."""
    k, v = (_sequences(rows, inputs.case.k_lens) for rows in (inputs.k, inputs.v))
    return [[_head_major(k[batch]), _head_major(v[batch])].copy for batch in batches]


def _gathered(inputs: Inputs, batches: list[slice], head_major: bool) -> list[Keys]:
    """Copied from the pages in every call, into one buffer that stays in cache if it can."""
    case, pools = inputs.case, (inputs.k_pages, inputs.v_pages)
    buffers = [pool.new_empty(inputs.block_table[batches[0]].numel() * pool[0].numel()) for pool in pools]

    def gatherer(batch: slice) -> Keys:
        length = max(case.k_lens[batch])
        pages = inputs.block_table[batch, : -(-length // case.page_size)].long()
        sources, index, shape = pools, pages, [len(pages), -1, case.heads_kv, case.head_dim]
        if head_major:  # Row by row, which is a slower copy to a faster layout.
            slots = (pages[..., None] * case.page_size + torch.arange(case.page_size)).flatten(1)
            index = slots[:, None] * case.heads_kv + torch.arange(case.heads_kv)[:, None]
            sources, shape = (pools[0].flatten(0, 2), pools[1].flatten(0, 2)), [*index.shape, case.head_dim]
        index = index.flatten()
        copies = [
            buffer[: len(index) * source[0].numel()].view(-1, *source.shape[1:])
            for buffer, source in zip(buffers, sources, strict=True)
        ]
        views = [
            (copy.view(shape) if head_major else copy.view(shape).transpose(1, 2))[:, :, :length] for copy in copies
        ]

        def gather() -> list[torch.Tensor]:
            for source, copy in zip(sources, copies, strict=True):
                torch.index_select(source, 0, index, out=copy)
            return views

        return gather

    return [gatherer(batch) for batch in batches]


def _way(inputs: Inputs, batches: list[slice], keys: list[Keys]) -> Call:
    case = inputs.case
    q_lens, k_lens = list(case.q_lens), list(case.k_lens)
    sequences = _sequences(inputs.q, q_lens)
    steps = [
        (_attention(inputs, q_lens[batch], k_lens[batch]), _head_major(sequences[batch]), batch_keys)
        for batch, batch_keys in zip(batches, keys, strict=True)
    ]

    def call() -> torch.Tensor:
        outs = [attend(q, *batch_keys()).transpose(1, 2) for attend, q, batch_keys in steps]
        if case.layout == "dense":
            return outs[0]
        padded = (rows for out in outs for rows in out)
        return torch.cat([rows[:length] for rows, length in zip(padded, q_lens, strict=True)])

    return call


def _backward_way(inputs: Inputs, batches: list[slice]) -> Call:
    case = inputs.case
    q_lens, k_lens = list(case.q_lens), list(case.k_lens)

    def laid_out(rows: torch.Tensor, lengths: list[int]) -> list[torch.Tensor]:
        return [_head_major(_sequences(rows.detach(), lengths)[batch]) for batch in batches]

    q, k, v, douts = map(laid_out, (inputs.q, inputs.k, inputs.v, inputs.dout), (q_lens, k_lens, k_lens, q_lens))
    leaves = [tensor.requires_grad_() for tensor in (*q, *k, *v)]
    with torch.enable_grad():
        outs = [
            _attention(inputs, q_lens[batch], k_lens[batch])(*qkv) for batch, *qkv in zip(batches, q, k, v, strict=True)
        ]

    def call() -> list[torch.Tensor]:
        gradients = torch.autograd.grad(outs, leaves, douts, retain_graph=True)
        padded = (rows for gradient in gradients for rows in gradient.transpose(1, 2))
        return [rows[:length] for rows, length in zip(padded, q_lens + 2 * k_lens, strict=True)]

    return call


def ways(inputs: Inputs, reads_pages: bool = True) -> Iterator[Call]:
    """One call for the batch or one for each sequence, with each kind of gathering."""
    case = inputs.case
    count = len(case.q_lens)
    padded_pairs = count * inputs.max_q * inputs.max_k
    batchings = []
    if padded_pairs <= MOST_PADDING * sum(q * k for q, k in zip(case.q_lens, case.k_lens, strict=True)):
        batchings.append([slice(count)])
    if case.layout != "dense" and count > 1:
        batchings.append([slice(index, index + 1) for index in range(count)])
    layouts: list[Callable[[Inputs, list[slice]], list[Keys]]] = [_laid_out]
    if case.layout == "paged" and reads_pages:
        layouts = [partial(_gathered, head_major=head_major) for head_major in (False, True)]
    for batches, layout in product(batchings, layouts):
        yield _backward_way(inputs, batches) if case.backward else _way(inputs, batches, layout(inputs, batches))


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _fastest_of(calls: Iterable[Call]) -> Call:
    """Takes turns, as the timing does. A way that is far behind after its second trial gets no more."""
    best = dict.fromkeys(calls, math.inf)
    for trial in range(TRIALS):
        limit = math.inf if trial < 2 else 1.5 * min(best.values())
        best = {call: min(seconds, _seconds(call)) for call, seconds in best.items() if seconds <= limit}
    return min(best, key=best.__getitem__)


def fastest(inputs: Inputs) -> Call:
    return _fastest_of(ways(inputs))


def fastest_unpaged(inputs: Inputs) -> Call:
    """An easier job than harken's: the keys have left their pages before the timing starts."""
    if inputs.case.layout != "paged" or inputs.q.is_cuda:
        raise Unsupported("it differs from sdpa only for paged cases on the CPU")
    return _fastest_of(ways(inputs, reads_pages=False))
