"""Calls on a KV cache, for batches whose sequences have equally many queries. Unused memory is NaN, as elsewhere."""

import torch

from contract.calls import NAN, fetch, keys_in_use, launch, paged, same_bits, seeded, to_device

CACHES = ("k_cache", "v_cache")


def _dense_queries(batch):
    q = batch.q.unflatten(0, (len(batch.q_lens), max(batch.q_lens.tolist(), default=0)))
    out = q.new_full((*q.shape[:3], batch.v.shape[2]), NAN, dtype=batch.out_dtype)
    beside_q = {name: rows.unflatten(0, q.shape[:2]) for name, rows in batch.beside_q.items()}
    return {"q": q, "out": out, **beside_q, **batch.options}


def contiguous_cache(batch, spare=3, rows=None, left_pads=None):
    """`spare` unused positions follow the longest sequence, and an unused row follows the last."""
    key, sequence, position = keys_in_use(batch)
    row = torch.arange(len(batch.k_lens)) if rows is None else torch.tensor(rows)
    first = torch.zeros_like(row) if left_pads is None else torch.tensor(left_pads)
    ends = first + batch.k_lens
    call = {**_dense_queries(batch), "cache_seqlens": ends.int()}
    size = max(row.tolist(), default=0) + 2, max(ends.tolist(), default=0) + spare
    for name, keys in zip(CACHES, (batch.k, batch.v), strict=True):
        call[name] = keys.new_full((*size, *keys.shape[1:]), NAN)
        call[name][row[sequence], first[sequence] + position] = keys[key]
    return call | {"cache_batch_idx": rows and row.int(), "cache_leftpad": left_pads and first.int()}


def paged_cache(batch, page_size=16, **paging):
    call = paged(batch, page_size, **paging)
    names = {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens"}
    names |= {name: name for name in call if name.endswith("table")}
    return _dense_queries(batch) | {name: call[old] for old, name in names.items()}


def last_slots(call, cache, count):
    """The index in `cache` of the last `count` keys of each request that has as many, and which requests have."""
    lengths = call["cache_seqlens"].long()
    requests = (lengths >= count).nonzero()
    positions = lengths[requests] - count + torch.arange(count)
    if "block_table" not in call:
        rows = requests if call["cache_batch_idx"] is None else call["cache_batch_idx"].long()[requests]
        return (rows, positions), requests[:, 0]
    table = call.get("v_block_table", call["block_table"]) if cache == "v_cache" else call["block_table"]
    page_size = call[cache].shape[1]
    return (table.long()[requests, positions // page_size], positions % page_size), requests[:, 0]


def appending(call, count):
    """The call that leads to this one's cache by bringing the last `count` keys. Requests with none become padding."""
    earlier = {"cache_seqlens": (call["cache_seqlens"] - count).clamp(min=-1)}
    for new, cache in zip("kv", CACHES, strict=True):
        slots, requests = last_slots(call, cache, count)
        earlier[new] = call[cache].new_ones(len(call["q"]), count, *call[cache].shape[2:])
        earlier[new][requests] = call[cache][slots]
        earlier[cache] = call[cache].clone()
        earlier[cache][slots] = NAN
    return call | earlier


def rotary_tables(positions, pairs, dtype):
    angles = torch.rand(positions, pairs, generator=seeded(3)) * 2 * torch.pi
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def run_cached(target, call):
    """The result, and the caches as the call leaves them."""
    call = to_device(target, call)
    return fetch(*launch(call)), {name: call[name].cpu() for name in CACHES}


def same_caches(one, other):
    return all(same_bits(one[name].cpu(), other[name].cpu()) for name in CACHES)
