"""Sequences to attend over, and the dense, packed, paged and cached calls that should all give their one answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

import harken
from harken.check.accuracy import Expected
from harken.check.formula import attend, concatenate

Array = NDArray[Any]


@dataclass(frozen=True)
class Layout:
    name: str  # dense, packed, paged or cached
    page_size: int = 0
    own_v_table: bool = False
    index_type: str = "int32"
    appended: int = 0  # The keys of each sequence that a cached call brings to its paged cache.

    @property
    def function(self) -> Callable[..., Any]:
        if self.appended:
            return harken.flash_attn_with_kvcache
        return harken.flash_attn_func if self == DENSE else harken.flash_attn_varlen_func


DENSE = Layout("dense")
PACKED = Layout("packed")


@dataclass(frozen=True)
class Problem:
    """Packed q, k and v, with the keyword arguments that decide the result, and the layouts to try them in."""

    name: str
    q: Array
    k: Array
    v: Array
    q_lens: Sequence[int]
    k_lens: Sequence[int]
    layouts: Sequence[Layout]
    options: Mapping[str, Any] = field(default_factory=dict)  # Descales among them are numbers.
    out_dtype: str = ""  # If it is not q's.
    beside_q: Mapping[str, Array] = field(default_factory=dict)  # qv and key_indices, packed as q is.
    latent: bool = False  # v has the values of k's first columns, and a call gets it as a view of them.

    @property
    def dtype(self) -> str:
        return self.out_dtype or self.q.dtype.name

    def widened(self) -> "Problem":
        """In float32, with the descales applied."""
        options = dict(self.options)
        q, k, v = (getattr(self, x).astype(np.float32) * options.pop(f"{x}_descale", 1.0) for x in "qkv")
        beside_q = dict(self.beside_q)
        if "qv" in beside_q:
            beside_q["qv"] = beside_q["qv"].astype(np.float32) * self.options.get("q_descale", 1.0)
        return replace(self, q=q, k=k, v=v, options=options, out_dtype="", beside_q=beside_q, latent=False)

    def by_formula(self) -> Expected:
        wide = self.widened()
        sequences = _split(wide.q, self.q_lens), _split(wide.k, self.k_lens), _split(wide.v, self.k_lens)
        beside_q = {name: _split(rows, self.q_lens) for name, rows in wide.beside_q.items()}
        options = [{**wide.options, **{name: beside_q[name][i] for name in beside_q}} for i in range(len(self.q_lens))]
        return concatenate([attend(q, k, v, **own) for q, k, v, own in zip(*sequences, options, strict=True)])

    def arguments(self, layout: Layout, seed: int) -> dict[str, Any]:
        """For `layout.function`. `out` starts as NaN."""
        if layout.appended:
            return _appending(self.arguments(replace(layout, appended=0), seed), layout.appended) | dict(self.options)
        out = np.full((*self.q.shape[:2], self.v.shape[2]), np.nan, self.dtype)
        tensors = {"q": self.q, "k": self.k, "v": self.v, "out": out, **self.beside_q}
        if layout == DENSE:
            tensors = {name: np.stack(np.split(tensor, len(self.q_lens))) for name, tensor in tensors.items()}
            return {**tensors, **self.options}
        indices = {"cu_seqlens_q": np.cumsum([0, *self.q_lens])}
        if layout == PACKED:
            indices["cu_seqlens_k"] = np.cumsum([0, *self.k_lens])
        else:
            v_table = "v_block_table" if layout.own_v_table else "block_table"
            tensors["k"], indices["block_table"] = _paginate(self.k, self.k_lens, layout.page_size, seed)
            tensors["v"], indices[v_table] = _paginate(self.v, self.k_lens, layout.page_size, seed + layout.own_v_table)
            indices["seqused_k"] = np.array(self.k_lens)
        return {
            "cu_seqlens_k": None,
            "max_seqlen_q": max(self.q_lens),
            "max_seqlen_k": max(self.k_lens),
            **tensors,
            **{name: values.astype(layout.index_type) for name, values in indices.items()},
            **self.options,
        }


def _split(packed: Array, lens: Sequence[int]) -> list[Array]:
    return np.split(packed, list(accumulate(lens))[:-1])


def _appending(paged: Mapping[str, Any], count: int) -> dict[str, Any]:
    """The tensors of a paged call, with each sequence's last `count` keys moved from the pools to k and v."""
    lengths = paged["seqused_k"] - count
    tables = {name: paged[name] for name in ("block_table", "v_block_table") if name in paged}
    call = {
        name: np.stack(np.split(paged[name], len(lengths)))
        for name in ("q", "qv", "key_indices", "out")
        if name in paged
    }
    columns, rows = np.divmod(lengths[:, None] + np.arange(count), paged["k"].shape[1])
    for name, table in (("k", paged["block_table"]), ("v", paged.get("v_block_table", paged["block_table"]))):
        slots = np.take_along_axis(table, columns, axis=1), rows
        call[name], call[f"{name}_cache"] = paged[name][slots], paged[name]
        paged[name][slots] = np.nan
    return {**call, **tables, "cache_seqlens": lengths}


def _paginate(packed: Array, lens: Sequence[int], page_size: int, seed: int) -> tuple[Array, Array]:
    """A pool of shuffled pages and its table. Unused slots hold NaN, and so does the page that unused entries name."""
    positions = np.arange(max(*lens, 1))
    used = positions < np.array(lens)[:, None]
    used_pages = used[:, ::page_size]
    spare, *pages = np.random.default_rng(seed).permutation(used_pages.sum() + 1)
    table = np.full(used_pages.shape, spare)
    table[used_pages] = pages
    pool = np.full((len(pages) + 1, page_size, *packed.shape[1:]), np.nan, packed.dtype)
    sequence, position = np.nonzero(used)
    pool[table[sequence, position // page_size], position % page_size] = packed
    return pool, table
