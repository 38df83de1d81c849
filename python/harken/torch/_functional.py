"""PyTorch's scaled_dot_product_attention, as a function of harken's."""

import math
from typing import Any

import torch
from torch import Tensor

from harken import _arguments
from harken._errors import InvalidArgument
from harken._fields import Call
from harken._frameworks import framework_of
from harken._native import FORWARD
from harken.torch import _tracing


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The signature and meaning of torch.nn.functional.scaled_dot_product_attention.

    Args:
        query: [..., Hq, Sq, D]. The axes before the last two broadcast among query, key and value.
        key: [..., Hkv, Sk, D].
        value: [..., Hkv, Sk, Dv].
        attn_mask: Broadcasts to [..., Hq, Sq, Sk]. Boolean, where True is visible, or floats to add to the scores.
        dropout_p: The share of the weights to drop.
        is_causal: Query i sees keys 0 to i. So the first query is at the first key, unlike with harken's `causal`.
        scale: What multiplies the products of queries and keys; 1 / sqrt(D) by default.
        enable_gqa: Lets Hq be a multiple of Hkv.

    Returns:
        [..., Hq, Sq, Dv], with zeros for a query that sees no key.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _require_tensor(name, tensor)
        if tensor.ndim < 2:
            raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; expected at least 2 dimensions")
    queries, keys = query.shape[-2], key.shape[-2]
    if value.shape[-2] != keys:
        raise InvalidArgument(f"value has {value.shape[-2]} rows; expected key's {keys}")
    call: Call = {"dropout_p": dropout_p, "softmax_scale": scale}
    is_causal = _arguments.flag("is_causal", is_causal)
    if type(attn_mask).__name__ == "CausalBias":  # It has no elements, and importing its module is slow.
        call["causal"] = _is_lower_right(attn_mask, queries, keys)
        is_causal, attn_mask = is_causal or not call["causal"], None
        if call["causal"] and is_causal:
            raise InvalidArgument("is_causal is True beside a causal_lower_right mask; expected one of the two")

    outer = _outer_shape(query, key, value, _arguments.flag("enable_gqa", enable_gqa))
    *batch, heads = outer or (1,)
    kv_heads = _heads(key) if _heads(key) == _heads(value) else heads
    if attn_mask is not None:
        attn_mask = _mask_of_rank_4(attn_mask, (*outer, queries, keys))
    # harken aligns the last query with the last key.
    if is_causal and queries > keys:
        call["window_size"] = -1, queries - keys
    elif is_causal:
        call["causal"] = True
        if queries < keys:
            key, value = key[..., :queries, :], value[..., :queries, :]
            attn_mask = None if attn_mask is None else attn_mask[..., :queries]
    call["q"], call["attn_mask"] = _rows_first(query, batch, heads), attn_mask
    call["k"], call["v"] = _rows_first(key, batch, kv_heads), _rows_first(value, batch, kv_heads)

    is_compiled = torch.compiler.is_dynamo_compiling()
    results = _tracing.run(FORWARD, call) if is_compiled else framework_of(type(call["q"])).run(FORWARD, call)
    out: Tensor = results["out"].transpose(1, 2)
    out = out if len(outer) == 2 else out.reshape(*outer, *out.shape[2:])
    return out.contiguous() if query.is_contiguous() else out  # Callers take views that rely on PyTorch's layout.


def _require_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        got = "a nested tensor" if isinstance(tensor, Tensor) else f"of type {type(tensor).__name__}"
        raise InvalidArgument(f"{name} is {got}; expected a plain PyTorch tensor")


def _is_lower_right(bias: Any, queries: int, keys: int) -> bool:
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise InvalidArgument(f"attn_mask is for {bias.seq_len_q} x {bias.seq_len_kv}; expected {queries} x {keys}")
    return bool(bias.variant.name == "LOWER_RIGHT")


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _outer_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's axes before its last two."""
    outer = tuple(query.shape[:-2])
    for name, tensor in (("key", key), ("value", value)):
        own = tuple(tensor.shape[:-2])
        if enable_gqa and own and own[-1] and _heads(query) % own[-1] == 0:
            own = (*own[:-1], 1)
        outer, own = (1,) * (len(own) - len(outer)) + outer, (1,) * (len(outer) - len(own)) + own
        if any([a != b and a != 1 and b != 1 for a, b in zip(outer, own, strict=True)]):  # noqa: C419 - For Dynamo.
            raise InvalidArgument(
                f"{name} has shape {list(tensor.shape)}; expected its outer axes to broadcast with {list(outer)}, or"
                " with enable_gqa a number of heads that divides query's"
            )
        outer = tuple([b if a == 1 else a for a, b in zip(outer, own, strict=True)])
    return outer


def _rows_first(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    """As [B, S, heads, D]."""
    if _heads(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // _heads(tensor), -3)
    inner = heads, *tensor.shape[-2:]
    if len(batch) != 1 or tensor.shape != (*batch, *inner):
        tensor = tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)
    return tensor.transpose(1, 2)


def _mask_of_rank_4(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    _require_tensor("attn_mask", mask)
    shape = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    if len(shape) > len(scores) or any([a != 1 and a != b for a, b in zip(shape, scores, strict=False)]):  # noqa: C419
        raise InvalidArgument(f"attn_mask has shape {list(mask.shape)}; expected one that broadcasts to {list(scores)}")
    if mask.ndim > 0 and mask.stride(-1) > 1 and 0 not in mask.stride():
        mask = mask.contiguous()  # T5's has its heads innermost, which is slower to read than to copy.
    batch, inner = shape[:-3], (1, *shape)[-3:]
    if math.prod(batch) != 1:
        batch = scores[:-3]
    return mask.expand(*batch, *inner).reshape(math.prod(batch), *inner)
