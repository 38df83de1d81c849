"""The calls to time, and the work that each one stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

NO_WINDOW = (-1, -1)
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MODIFIERS = ("softcap", "alibi", "sinks")


@dataclass(frozen=True)
class Mask:
    """Of a dense case that has no other.

    "spans" is causal, but the first `length` of `every` so many tokens see each other. "chunks" is causal within each
    `length` tokens. In "blocks", each `size` queries of a head see a random `share` of the blocks of `size` keys.
    "bias" is a random number for each score of each head.
    """

    kind: str
    every: int = 0
    length: int = 0
    size: int = 0
    share: float = 0.0
    as_tensor: bool = False  # Spans or chunks are given as a boolean attn_mask.

    def blocks(self, k_len: int) -> int:
        return round(k_len // self.size * self.share)


@dataclass(frozen=True)
class Sharing:
    """Of a paged case: each run of so many requests starts with the same keys, which fill whole pages."""

    requests: int
    keys: int


@dataclass(frozen=True)
class Case:
    name: str
    suite: str
    q_lens: Sequence[int]
    k_lens: Sequence[int]
    heads_q: int
    heads_kv: int
    head_dim: int
    layout: str = "dense"
    page_size: int = 0
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    backward: bool = False
    dtype: str = "bfloat16"
    sharpness: float = 1.0  # The standard deviation of the scores.
    modifier: str = ""  # One of MODIFIERS. The name then ends in a plus sign and that word.
    kv_dtype: str = ""  # "fp8" stores K and V in e4m3.
    q_dtype: str = ""  # Likewise for Q.
    head_dim_v: int = 0  # If it is not head_dim.
    mla: bool = False  # V is the first columns of K.
    topk: int = 0  # Each query sees this many random keys, of those that the sequence's first query could.
    mask: Mask | None = None
    sharing: Sharing | None = None

    @property
    def value_dim(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def types(self) -> str:
        """Its type, and which inputs are in FP8 instead."""
        return self.dtype + (f", {self.kv_dtype} {'QKV' if self.q_dtype else 'KV'}" if self.kv_dtype else "")

    @property
    def bounds(self) -> tuple[int, int]:
        """How far a query sees to its left and right, as finite numbers."""
        left, right = (max(*self.q_lens, *self.k_lens) if bound < 0 else bound for bound in self.window)
        return left, 0 if self.causal else right

    def ranges(self, q_len: int, k_len: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first key that each query of a sequence may see, and the end of its keys."""
        (left, right), mask, positions = self.bounds, self.mask, np.arange(k_len - q_len, k_len)
        first, end = positions - left, positions + right + 1
        if mask is not None and mask.kind == "spans":
            end = np.maximum(positions + 1, positions // mask.every * mask.every + mask.length)
        elif mask is not None and mask.kind == "chunks":
            first, end = positions // mask.length * mask.length, positions + 1
        return np.clip(first, 0, k_len), np.clip(end, 0, k_len)

    @cached_property
    def operations(self) -> float:
        pairs = 0
        for q_len, k_len in zip(self.q_lens, self.k_lens, strict=True):
            if self.mask is not None and self.mask.kind == "blocks":
                pairs += q_len * self.mask.blocks(k_len) * self.mask.size
            else:
                first, end = self.ranges(q_len, k_len)
                pairs += int((end - first).sum())
        pairs = sum(self.q_lens) * self.topk or pairs
        return 2.0 * self.heads_q * (self.head_dim + self.value_dim) * pairs * (2.5 if self.backward else 1.0)

    @cached_property
    def bytes(self) -> int:
        """Q, the output, the K and V that some query sees, and in a backward pass their gradients; and any bias."""
        keys = sum(map(self._keys_seen, self.q_lens, self.k_lens)) - self._keys_seen_again()
        out_bytes = ELEMENT_BYTES[self.dtype]
        q_bytes, kv_bytes = 1 if self.q_dtype else out_bytes, 1 if self.kv_dtype else out_bytes
        of_a_query = self.heads_q * (self.head_dim * q_bytes + self.value_dim * out_bytes)
        of_a_key = self.heads_kv * (self.head_dim + (0 if self.mla else self.value_dim)) * kv_bytes
        has_bias = self.mask is not None and self.mask.kind == "bias"
        bias = self.heads_q * self.q_lens[0] * self.k_lens[0] * out_bytes if has_bias else 0
        return (sum(self.q_lens) * of_a_query + keys * of_a_key) * (2 if self.backward else 1) + bias

    def _keys_seen_again(self) -> int:
        """In shared pages, each run's keys count once."""
        if self.sharing is None:
            return 0
        size, lengths = self.sharing.requests, zip(self.q_lens, self.k_lens, strict=True)
        seen = [max(self.sharing.keys - k_len + self._keys_seen(q_len, k_len), 0) for q_len, k_len in lengths]
        return sum(seen) - sum(max(seen[first : first + size]) for first in range(0, len(seen), size))

    def _keys_seen(self, q_len: int, k_len: int) -> int:
        """With `topk`, the expected number of distinct ones."""
        if not self.topk:
            return min(k_len, q_len + self.bounds[0])
        candidates = k_len - q_len + 1
        return round(candidates * (1 - (1 - self.topk / candidates) ** q_len))
