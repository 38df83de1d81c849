"""Gives eager attention's results for queries that see no key, and says in which models padding may be read.

In eager attention a mask that hides every key rounds the scores away, so that all keys get the same weight. Autograd
knows nothing of that rounding, and gives the scores the gradient of a softmax that is level.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

import harken
from harken.integrations.transformers._sight import Sight

# Each of these kernels gives something else at padding, so a model that declares one does not read it.
_KERNELS = ("_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")
# Scores times this all get the same weight. It is a power of two, so a gradient is scaled back exactly.
_FAINT = 2.0**-32


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_be_read(config: type) -> bool:
    """Whether the models with this class of config run only on eager attention and SDPA. BLT pools its padding."""
    models = _models(config)
    return bool(models) and not any(getattr(model, kernel, False) for model in models for kernel in _KERNELS)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_no_mask(config: type) -> bool:
    models = _models(config)
    return bool(models) and not any(map(_takes_mask, models))


@cache
def _takes_mask(model: Any) -> bool:
    return any("attention_mask" in name for name in inspect.signature(model.forward).parameters)


@cache
def _models(config: type) -> list[Any]:
    return [model for model in _subclasses(PreTrainedModel) if model.config_class is config]


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def empty_rows(sight: Sight) -> Tensor | None:
    """[B, Sq, 1]: the queries that see no key. None if there are known to be none."""
    if sight.mask is not None:
        empty = ~sight.visible()[:, 0].any(-1, keepdim=True)
    elif sight.real_k is not None or sight.bounds is not None:
        ranges = sight.ranges()
        if sight.real_k is not None:
            ranges = pad(sight.real_k.cumsum(1), (1, 0)).gather(1, ranges.flatten(1)).view_as(ranges)
        empty = ranges.diff() <= 0
    else:
        return None
    return empty if is_tracing(empty) or empty.any() else None


def empty_rows_of_tensor(mask: Tensor | None, config: type) -> Tensor | None:
    """The same for each head of a mask in which false or -inf hides."""
    if mask is None or (mask.shape[1] > 1 and _takes_no_mask(config)):  # Only a bias, as in Swin.
        return None
    empty = (~mask.any(-1) if mask.dtype == torch.bool else mask.detach().amax(-1) == -torch.inf).mT
    return empty if not empty.is_cpu or is_tracing(empty) or empty.any() else None  # A layer never waits for a GPU.


def level(empty: Tensor, q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """For whole rows of the batch, which are then shown all their keys. It costs a graph far less than `fill`."""
    rows = empty.to(q.device)[:, :1, :, None]
    factor = torch.where(rows, _FAINT, 1.0).to(q.dtype)
    bias = None if bias is None else _only_gradient(bias.nan_to_num()).where(rows, bias)
    if not torch.is_grad_enabled():
        return q * factor, k, bias
    return q.detach() * factor + _only_gradient(q), k.detach() + _only_gradient(k) / factor, bias


def fill(out: Tensor, empty: Tensor, qkv: tuple[Tensor, ...], biases: list[Tensor], options: dict[str, Any]) -> Tensor:
    """For any queries. `biases` are the tensors that are added to the scores."""
    (q, k, v), empty = qkv, empty.to(out.device)
    # The mean of the values, by a kernel whose bits do not depend on the batch.
    zeros = v.new_zeros(v.shape[0], 1, q.shape[2], v.shape[3])
    rows: Tensor = harken.flash_attn_func(zeros, v.detach(), v, deterministic=options["deterministic"])
    biases = [x for x in biases if x.requires_grad]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or biases):
        dtype = torch.bfloat16 if q.dtype == torch.float16 else q.dtype  # For its range.
        with torch.autocast(q.device.type, enabled=False):
            term = _first_order(empty, q.to(dtype), k.to(dtype), v.detach().to(dtype), biases, options)
        rows = rows + _only_gradient(term).to(rows.dtype)
    return rows.where(empty[..., None], out)


def _first_order(empty: Tensor, q: Tensor, k: Tensor, v: Tensor, biases: list[Tensor], options: dict[str, Any]) -> Any:
    """Has the gradient of a level softmax's output."""
    (batch, keys, heads, size), scale, softcap = k.shape, options["softmax_scale"], options["softcap"]
    scale = size**-0.5 if scale is None else scale
    if not biases and not softcap:  # The scores are bilinear, so this takes linear time.
        slopes = torch.einsum("bjhd,bjhe->bhde", k, v - v.mean(1, keepdim=True)) * (scale / keys)
        return torch.einsum("bihgd,bhde->bihge", torch.unflatten(q, 2, (heads, -1)), slopes).flatten(2, 3)
    ranges = pad(empty.any(2, keepdim=True) * keys, (1, 0)).expand(batch, q.shape[1], 2)
    bias = sum(_only_gradient(x.to(q.device).nan_to_num()).float() * _FAINT for x in biases) if biases else None
    faint = {"softmax_scale": scale * _FAINT, "softcap": softcap * _FAINT, "deterministic": options["deterministic"]}
    return harken.flash_attn_func(q, k, v, key_ranges=ranges, attn_mask=bias, **faint) / _FAINT


def _only_gradient(x: Tensor) -> Tensor:
    return x - x.detach()
