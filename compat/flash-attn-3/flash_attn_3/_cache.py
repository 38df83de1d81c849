"""The cache call. What harken's own lacks becomes a store and a paged call, whose indices are made on the device."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

import harken
from flash_attn_3._checks import FLOATS, FLOATS_OR_FP8, INTEGERS, faults, require
from flash_attn_3._chunks import dense_chunks, packed_chunks
from flash_attn_3._layouts import laid_out_as, packed, packed_qv, places
from harken import InvalidArgument, Unsupported


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, result: Tensor, *_sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(_ctx: Any, *_incoming: Tensor) -> NoReturn:
        raise Unsupported("flash_attn_with_kvcache has no gradient, and this result used it")


@dataclass
class CacheCall:
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    qv: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cache_seqlens: int | Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k_new: Tensor | None
    max_seqlen_q: int | None
    rotary_seqlens: Tensor | None
    rotary_interleaved: bool
    attention_chunk: int
    options: dict[str, Any]

    def run(self) -> Any:
        """FlashAttention-3 runs this call with autograd on, so here the refusal waits for a backward pass."""
        tensors = self.q, self.k_cache, self.v_cache, self.k, self.v, self.qv, self.rotary_cos, self.rotary_sin
        sources = [x for x in tensors if isinstance(x, Tensor) and x.requires_grad] if torch.is_grad_enabled() else []
        if not sources:
            return self._forward()
        with torch.no_grad():
            result = self._forward()
        if isinstance(result, tuple):
            return tuple(_NoGradient.apply(x, *sources) for x in result)
        return _NoGradient.apply(result, *sources)

    def _forward(self) -> Any:
        if (
            self.cu_seqlens_q is not None
            or (self.cu_seqlens_k_new is not None and self.k is not None)
            or (self.rotary_seqlens is not None and self.rotary_cos is not None)
            or (self.cache_leftpad is not None and self.page_table is not None)
        ):
            return self._in_steps()
        options, table, rows = {**self.options, "qv": self.qv}, self.page_table, self.cache_batch_idx
        if table is not None and rows is not None:
            table, rows = self._table(self.q.shape[0]), None
        if self.rotary_cos is not None and not self._queries_advance():
            options = {**options, "window_size": (-1, -1)}
        if self.attention_chunk:
            options = {**options, **dense_chunks(self.attention_chunk, self.q, self._keys())}
            if options["window_size"][0] < 0:  # This hides no more, and makes RoPE advance the queries.
                options["window_size"] = self.attention_chunk - 1, options["window_size"][1]
        tensors = self.q, self.k_cache, self.v_cache, self.k, self.v, self.rotary_cos, self.rotary_sin
        where = self.cache_seqlens, rows, self.cache_leftpad, table
        return harken.flash_attn_with_kvcache(*tensors, *where, rotary_interleaved=self.rotary_interleaved, **options)

    def _in_steps(self) -> Any:
        q, q_starts = packed("q", self.q, "cu_seqlens_q", self.cu_seqlens_q, self.q)
        types = (q.dtype,) if self.k is not None else FLOATS_OR_FP8  # The store has no descale for each request.
        caches = [require(name, x, ("pages", "S", "H", "D"), types, q) for name, x in self._caches()]
        batch, max_q, page_size = q_starts.shape[0] - 1, self._max_q(), caches[0].shape[1]
        table, capacity = self._table(batch), self._capacity()
        before = capacity if self.cache_seqlens is None else self.cache_seqlens
        if isinstance(before, int):
            before = torch.full((batch,), before, device=q.device)
        before = self._integers("cache_seqlens", before, batch)
        lengths, faulty, pads = before, None, self.cache_leftpad

        if pads is not None:
            pads = self._integers("cache_leftpad", pads, batch)
            outside = (before >= 0) & ((pads < 0) | (pads > before) | (before > capacity))
            faulty = faults(outside, "expected 0 <= cache_leftpad <= cache_seqlens <= the cache's length")
            caches = [_as_pages_of_one(name, x) for name, x in self._caches()]
        if any(x is not None for x in (self.k, self.v, self.rotary_cos, self.rotary_sin)):
            q, lengths, faulty = self._append(q, q_starts, table, before, faulty)
        if pads is not None:  # harken's pages have no left padding, but pages of one key can start anywhere.
            positions = (pads[:, None] + torch.arange(capacity, device=q.device)).clamp(0, capacity - 1)
            table = table.gather(1, positions // page_size).long() * page_size + positions % page_size
            lengths = lengths - pads

        lengths = lengths.masked_fill(before < 0, 0)
        if faulty is not None:  # A negative length makes harken answer NaN for that request alone.
            lengths = lengths.masked_fill(faulty, -1)
        options = {**self.options, "block_table": table, "seqused_k": lengths, "qv": packed_qv(self.qv, self.q)}
        options = {**options, **packed_chunks(self.attention_chunk, q, q_starts, lengths)}
        result = harken.flash_attn_varlen_func(q, caches[0], caches[1], q_starts, None, max_q, capacity, **options)
        return laid_out_as(self.q, result)

    def _append(
        self, q: Tensor, q_starts: Tensor, table: Tensor, before: Tensor, faulty: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Stores k and v. Returns q after RoPE, the new lengths, and the requests that were too faulty to store."""
        if self.k is None or self.cache_seqlens is None:
            raise InvalidArgument(f"{'k' if self.k is None else 'cache_seqlens'} is None; new keys and RoPE need it")
        k, starts = packed("k", self.k, "cu_seqlens_k_new", self.cu_seqlens_k_new, q)
        require("k", k, tuple(k.shape), (q.dtype,), q)
        v = require("v", self.v, (*self.k.shape[:-1], "Dv"), (q.dtype,), q).flatten(0, -3)
        if starts.shape != q_starts.shape:
            raise InvalidArgument(f"k has {starts.shape[0] - 1} requests; expected q's {before.shape[0]}")
        new, is_real, page_size = starts.diff(), before >= 0, self.k_cache.shape[1]
        disordered = (new < 0) | (starts[:-1] < 0) | (starts[1:] > k.shape[0])
        full = is_real & (before + new > self._capacity())
        found = faults(disordered, "cu_seqlens_k_new is negative, decreases or passes the end of k").any()
        found = found | faults(full, "cache_seqlens leaves no room in the cache for its new keys")
        faulty = found if faulty is None else faulty | found
        request, place = places(starts, k.shape[0])

        if self.rotary_cos is not None or self.rotary_sin is not None:
            cos = require("rotary_cos", self.rotary_cos, ("positions", "pairs"), FLOATS, q)
            sin = require("rotary_sin", self.rotary_sin, tuple(cos.shape), FLOATS, q)
            if 2 * cos.shape[1] > min(q.shape[-1], k.shape[-1]):
                raise InvalidArgument(f"rotary_cos has {cos.shape[1]} pairs; expected at most half of the head size")
            first = before if self.rotary_seqlens is None else self.rotary_seqlens
            first = self._integers("rotary_seqlens", first, before.shape[0])
            (q_request, q_place), q_rows = places(q_starts, q.shape[0]), q_starts.diff()
            if not self._queries_advance():
                q_place, q_rows = torch.zeros_like(q_place), q_rows.clamp(max=1)
            outside = is_real & ((first < 0) | (first + new.maximum(q_rows) > cos.shape[0]))
            faulty = faulty | faults(outside, "rotary_seqlens or cache_seqlens puts a token outside rotary_cos")
            q = _rotated(q, cos, sin, first[q_request] + q_place, self.rotary_interleaved)
            k = _rotated(k, cos, sin, first[request] + place, self.rotary_interleaved)

        position = (before[request] + place).clamp(0, self._capacity() - 1)
        slots = table[request, position // page_size].long() * page_size + position % page_size
        is_stored = (is_real & ~faulty)[request] & (place >= 0) & (place < new[request])
        harken.reshape_and_cache_flash(k, v, self.k_cache, self.v_cache, slots.where(is_stored, -1))
        return q, before + new, faulty

    def _caches(self) -> list[tuple[str, Tensor]]:
        return [("k_cache", self.k_cache), ("v_cache", self.v_cache)]

    def _integers(self, name: str, x: Tensor | None, *sizes: int | str) -> Tensor:
        return require(name, x, sizes, INTEGERS, self.q)

    def _capacity(self) -> int:
        return self.k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[-1])

    def _keys(self) -> Any:
        """How many each request attends to, where q and k are dense."""
        keys: Any = self._capacity() if self.cache_seqlens is None else self.cache_seqlens
        if isinstance(keys, Tensor) and keys.ndim > 0:
            keys = self._integers("cache_seqlens", keys, self.q.shape[0])
        if self.cache_leftpad is not None:
            keys = keys - self._integers("cache_leftpad", self.cache_leftpad, self.q.shape[0])
        return keys + (0 if self.k is None else self.k.shape[1])

    def _max_q(self) -> int:
        if self.cu_seqlens_q is None:
            return self.q.shape[1]
        if self.max_seqlen_q is None:
            raise InvalidArgument("max_seqlen_q is None; with cu_seqlens_q, expected the most queries of a request")
        return self.max_seqlen_q

    def _table(self, batch: int) -> Tensor:
        """Each request's pages. A row of a contiguous cache is one page."""
        table, rows = self.page_table, self.cache_batch_idx
        if table is None:
            table = torch.arange(self.k_cache.shape[0] if rows is not None else batch, device=self.q.device)[:, None]
        table = self._integers("page_table", table, batch if rows is None else "rows", "width")
        if rows is None:
            return table
        inside = self._integers("cache_batch_idx", rows, batch).clamp(0, table.shape[0] - 1)
        return table[inside].masked_fill(faults(inside != rows, "cache_batch_idx names no row")[:, None], -1)

    def _queries_advance(self) -> bool:
        """Whether RoPE gives each query its own position. Unlike harken, FA3 counts no window that can hide nothing."""
        left, right = self.options["window_size"]
        has_window = 0 <= left < self._capacity() - 1 or 0 <= right < self._max_q() - 1
        return bool(self.options["causal"] or self.attention_chunk or has_window)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    positions, pairs = positions.clamp(0, cos.shape[0] - 1), cos.shape[1]
    cos, sin = cos[positions, None].float(), sin[positions, None].float()
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = x[..., : 2 * pairs].reshape(*x.shape[:-1], *shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    if x.dtype not in FLOATS:  # FP8 saturates.
        turned = turned.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    return torch.cat([turned, x[..., 2 * pairs :].float()], -1).to(x.dtype)


def _as_pages_of_one(name: str, cache: Tensor) -> Tensor:
    pages, page_size = cache.shape[:2]
    if pages > 1 and page_size > 1 and cache.stride(0) != page_size * cache.stride(1):
        raise Unsupported(f"in this call cache_leftpad needs a {name} whose first two axes can be viewed as one")
    return cache.flatten(0, 1)[:, None]
