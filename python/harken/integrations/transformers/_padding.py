"""Gives eager attention's results at padding, in the models whose real tokens may depend on them.

BLT's do: it pools all its tokens into patches, and its global layers take no mask.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from harken.integrations.transformers._sight import Sight

# Each of these kernels gives something else at padding, so a model that declares one does not read it.
_KERNELS = ("_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_be_read(config: type) -> bool:
    """Whether the models with this class of config run only on eager attention and SDPA."""
    return _has_no_kernel(config)


@cache
def _has_no_kernel(config: type) -> bool:
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config]
    return bool(models) and not any(getattr(model, kernel, False) for model in models for kernel in _KERNELS)


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def empty_rows(sight: Sight) -> Tensor | None:
    """[B, Sq]: the queries that see no key. None if there are known to be none."""
    if sight.mask is not None:
        empty = ~sight.visible()[:, 0].any(-1)
    elif sight.real_k is not None:
        before, ranges = pad(sight.real_k.cumsum(1), (1, 0)), sight.ranges()
        empty = before.gather(1, ranges[..., 1]) <= before.gather(1, ranges[..., 0])
    else:
        return None
    return empty if is_tracing(empty) or empty.any() else None


def empty_rows_of_tensor(mask: Tensor | None) -> Tensor | None:
    """The same for a mask in which false or -inf hides. One that differs between heads or learns is not padding."""
    if mask is None or mask.shape[1] != 1 or mask.requires_grad:
        return None
    empty = ~mask[:, 0].any(-1) if mask.dtype == torch.bool else mask[:, 0].amax(-1) == -torch.inf
    return empty if not empty.is_cpu or is_tracing(empty) or empty.any() else None  # A layer never waits for a GPU.


def fill(out: Tensor, empty: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """In eager attention a mask that hides every key rounds the scores away, so that all keys get the same weight."""
    heads = k.shape[2]
    mean = v.mean(1, keepdim=True, dtype=torch.float32)
    rows = mean[:, :, :, None]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        # Autograd knows nothing of that rounding. This is the softmax's first-order term, which takes linear time.
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        with torch.autocast(q.device.type, enabled=False):
            slopes = torch.einsum("bjhd,bjhe->bhde", k.float(), (v - mean).detach()) * (scale / k.shape[1])
            term = torch.einsum("bihgd,bhde->bihge", torch.unflatten(q.float(), 2, (heads, -1)), slopes)
        rows = rows + (term - term.detach())
    grouped = torch.unflatten(out, 2, (heads, -1))
    return rows.to(out.dtype).where(empty.to(out.device)[:, :, None, None, None], grouped).flatten(2, 3)
