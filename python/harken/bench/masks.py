"""A dense case's mask, as harken takes it and spelt out."""

from typing import Any

import torch
from torch import Tensor

from harken.bench.cases import Case


def arguments(case: Case, generator: torch.Generator) -> dict[str, Any]:
    """harken's, which the whole batch shares."""
    if case.mask is None:
        return {}
    mask, device, q_len, k_len = case.mask, generator.device, case.q_lens[0], case.k_lens[0]
    if mask.kind == "bias":
        shape, dtype = (1, case.heads_q, q_len, k_len), getattr(torch, case.dtype)
        return {"attn_mask": torch.randn(shape, generator=generator, dtype=dtype, device=device)}
    if mask.kind == "blocks":
        draws = torch.rand(1, q_len // mask.size, case.heads_q, k_len // mask.size, generator=generator, device=device)
        blocks = draws.topk(mask.blocks(k_len)).indices.sort().values
        return {"key_indices": blocks.int(), "index_block_size": (mask.size, mask.size)}
    ranges = torch.stack([torch.from_numpy(side) for side in case.ranges(q_len, k_len)], -1)[None].int().to(device)
    if mask.as_tensor:
        return {"attn_mask": _within(ranges[0], k_len)}
    return {"key_ranges": ranges}


def biases(case: Case, given: dict[str, Any], queries: Tensor, heads: slice = slice(None)) -> Tensor:
    """What those arguments add to the scores of some queries and heads: [heads or 1, queries, Sk]."""
    if "key_indices" in given:
        size = given["index_block_size"][1]
        visible = block_table(case, given)[heads][:, queries // size].repeat_interleave(size, -1)
    elif "key_ranges" in given:
        visible = _within(given["key_ranges"][0, queries], case.k_lens[0])[None]
    elif given["attn_mask"].dtype == torch.bool:
        visible = given["attn_mask"][None, queries]
    else:
        return torch.as_tensor(given["attn_mask"][0, heads][:, queries])
    return torch.zeros_like(visible, dtype=getattr(torch, case.dtype)).masked_fill_(~visible, -torch.inf)


def block_table(case: Case, given: dict[str, Any]) -> Tensor:
    """Whether each block is visible: [Hq, blocks of queries, blocks of keys]."""
    lists: Tensor = given["key_indices"][0].transpose(0, 1).long()
    shape = *lists.shape[:2], case.k_lens[0] // given["index_block_size"][1]
    return lists.new_zeros(shape, dtype=torch.bool).scatter_(-1, lists, True)


def _within(ranges: Tensor, k_len: int) -> Tensor:
    keys = torch.arange(k_len, device=ranges.device)
    return (ranges[:, :1] <= keys) & (keys < ranges[:, 1:])
