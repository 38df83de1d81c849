"""harken's calls, on q, k and v of [B, S, H, D]. Lengths and masks are moved to q, as a model may span devices."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import harken
from harken.integrations.transformers._layout import Packing, Span
from harken.integrations.transformers._tensors import Masks

Options = dict[str, Any]


def packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: Options) -> Tensor:
    starts_q, starts_k, keys, ranges = _near(q, *packing[:2], *packing[4:])
    k, v = (x.flatten(0, 1) if keys is None else x[keys[0], keys[1]] for x in (k, v))
    sequences = starts_q, starts_k, packing.longest_q, packing.longest_k
    out: Tensor = harken.flash_attn_varlen_func(q.flatten(0, 1), k, v, *sequences, key_ranges=ranges, **options)
    return torch.unflatten(out, 0, q.shape[:2])


def in_place(q: Tensor, k: Tensor, v: Tensor, span: Span, options: Options, mask: Tensor | None = None) -> Any:
    """The last column of `mask` is the last key of `span`."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    first, end, ranges, mask = _near(q, *span, mask)
    mask = None if mask is None else mask.expand(-1, -1, queries, keys)
    inputs = q, k, v, mask, options["learnable_sink"]
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    if not trains and not options["dropout_p"]:
        rest = {name: x for name, x in options.items() if name not in ("dropout_p", "deterministic")}
        return harken.flash_attn_with_kvcache(
            q, k, v, cache_leftpad=first, cache_seqlens=end, key_ranges=ranges, attn_mask=mask, **rest
        )

    # The cache call has no gradients. Here a first, empty sequence holds the first row's left padding.
    rows = torch.arange(batch + 1, device=q.device)
    results = harken.flash_attn_varlen_func(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        pad(rows * queries, (1, 0)),
        pad(rows * keys + pad(first, (0, 1)), (1, 0)),
        queries,
        keys,
        seqused_k=pad(end - first, (1, 0)),
        key_ranges=None if ranges is None else ranges.flatten(0, 1),
        attn_mask=None if mask is None else mask.expand(batch, -1, -1, -1).transpose(0, 1).flatten(1, 2),
        **options,
    )
    if options.get("return_softmax_lse"):
        return results[0].unflatten(0, (batch, queries)), results[1].unflatten(1, (batch, queries)).transpose(0, 1)
    return results.unflatten(0, (batch, queries))


def masked(q: Tensor, k: Tensor, v: Tensor, masks: Masks, sinks: Tensor | None, options: Options) -> Tensor:
    """`sinks`, [B, H, Sq, 1], has one for each query."""
    mask, ranges, first = _near(q, *masks)
    options = {**options, "return_softmax_lse": sinks is not None}
    if first is None:
        results = harken.flash_attn_func(q, k, v, key_ranges=ranges, attn_mask=mask, **options)
    else:
        span = Span(
            first, torch.full_like(first, k.shape[1]), None if ranges is None else ranges - first.view(-1, 1, 1)
        )
        results = in_place(q, k, v, span, options, mask)
    # A sink only takes its share of the softmax.
    out: Tensor = results if sinks is None else results[0] * (results[1][..., None] - sinks).sigmoid().transpose(1, 2)
    return out.to(q.dtype)


def _near(q: Tensor, *tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.to(q.device) for x in tensors]
