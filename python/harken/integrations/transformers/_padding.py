"""Gives eager attention's results for queries that see no key.

In eager attention a mask that hides every key rounds the scores away, so that all keys get the same weight. Autograd
knows nothing of that rounding, and gives the scores the gradient of a softmax that is level.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

import harken
from harken.integrations.transformers._calls import TAKES_MASK
from harken.integrations.transformers._layout import Layout
from harken.integrations.transformers._sight import Sight
from harken.integrations.transformers._tensors import Masks

Qkv = tuple[Tensor, Tensor, Tensor]

# Scores times this all get the same weight. It is a power of two, so a gradient is scaled back exactly.
_FAINT = 2.0**-32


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
    if mask is None or (mask.shape[1] > 1 and not TAKES_MASK.get(config, True)):  # Only a bias, as in Swin.
        return None
    return unless_none((~mask.any(-1) if mask.dtype == torch.bool else mask.detach().amax(-1) == -torch.inf).mT)


def unless_none(empty: Tensor) -> Tensor | None:
    return empty if not empty.is_cpu or is_tracing(empty) or empty.any() else None  # A layer never waits for a GPU.


def level(empty: Tensor, q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """For whole rows of the batch, which are then shown all their keys. It costs a graph far less than `fill`."""
    rows = empty.to(q.device)[:, :1, :, None]
    factor = torch.where(rows, _FAINT, 1.0).to(q.dtype)
    bias = None if bias is None else _only_gradient(bias.nan_to_num()).where(rows, bias)
    if not torch.is_grad_enabled():
        return q * factor, k, bias
    return q.detach() * factor + _only_gradient(q), k.detach() + _only_gradient(k) / factor, bias


def fill(out: Tensor, empty: Tensor, qkv: Qkv, bias: Tensor | None, mask: object, options: dict[str, Any]) -> Tensor:
    """For any queries. `bias` and `mask` are as the layer was given them."""
    (q, k, v), empty = qkv, empty.to(out.device)
    keys = mask.first_sample.to(out.device) if isinstance(mask, Layout) and mask.first_sample is not None else None
    additive = mask.to(out.device) if isinstance(mask, Tensor) and mask.is_floating_point() else None
    # Kosmos-2 adds two masks, and a key that both hide has no weight beside one that only one does.
    level_keys = None if additive is None else additive == additive.detach().amax(-1, keepdim=True)

    def among(queries: Tensor) -> dict[str, Any]:
        """The others cost no work."""
        chosen = queries.any(2, keepdim=True)
        ranges = pad(chosen * k.shape[1], (1, 0)) if keys is None else chosen * keys
        return {"key_ranges": ranges, "deterministic": options["deterministic"], "invariance": options["invariance"]}

    # The mean of the values, by a kernel whose bits do not depend on the batch.
    queries = empty.any(1, keepdim=True) if level_keys is None else empty
    zeros = v.new_zeros(v.shape[0], queries.shape[1], q.shape[2], v.shape[3])
    rows: Tensor = harken.flash_attn_func(zeros, v.detach(), v, attn_mask=level_keys, **among(queries))
    biases = [x.to(q.device) for x in (bias, additive) if x is not None and x.requires_grad]
    dropout = options["dropout_p"]
    if dropout or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or biases)):
        dtype = torch.bfloat16 if q.dtype == torch.float16 else q.dtype  # For its range.
        # With dropout, one call must give the result and all its gradients, so that they share a mask.
        values = v.detach().to(dtype) + _only_gradient(v.to(dtype)) * _FAINT if dropout else v.detach().to(dtype)
        qkv, softcap = (q.to(dtype), k.to(dtype), values), options["softcap"]
        scale = k.shape[3] ** -0.5 if options["softmax_scale"] is None else options["softmax_scale"]
        with torch.autocast(q.device.type, enabled=False):
            if level_keys is None and not (biases or softcap or dropout):
                term = _bilinear_term(*qkv, scale, keys)
            else:
                faint = {"softmax_scale": scale * _FAINT, "softcap": softcap * _FAINT, "dropout_p": dropout}
                term = _faint_term(qkv, biases, level_keys, faint | among(empty.expand(*q.shape[:2], -1)))
        rows = ((term.detach() * _FAINT).to(rows.dtype) if dropout else rows) + _only_gradient(term).to(rows.dtype)
    return out.where(~empty[..., None], rows).contiguous()  # Some layers take a view of it.


def _bilinear_term(q: Tensor, k: Tensor, v: Tensor, scale: float, keys: Tensor | None) -> Tensor:
    """Has the gradient of a level softmax's output, and takes linear time."""
    if keys is None:
        pulls = (v - v.mean(1, keepdim=True)) / k.shape[1]
    else:
        key = torch.arange(k.shape[1], device=k.device)[:, None]
        weights = (((key >= keys[..., :1]) & (key < keys[..., 1:])) / keys.diff())[..., None]
        pulls = ((v - (v * weights).sum(1, keepdim=True)) * weights).to(v.dtype)
    slopes = torch.einsum("bjhd,bjhe->bhde", k, pulls) * scale
    return torch.einsum("bihgd,bhde->bihge", torch.unflatten(q, 2, (k.shape[2], -1)), slopes).flatten(2, 3)


def _faint_term(qkv: Qkv, biases: list[Tensor], level_keys: Tensor | None, options: dict[str, Any]) -> Any:
    """The same for any scores and keys."""
    bias: Any = sum(_only_gradient(x.nan_to_num()).float() * _FAINT for x in biases) if biases else None
    return harken.flash_attn_func(*qkv, attn_mask=Masks(level_keys).biased(bias).mask, **options) / _FAINT


def _only_gradient(x: Tensor) -> Tensor:
    return x - x.detach()
