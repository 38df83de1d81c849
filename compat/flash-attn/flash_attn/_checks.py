"""Refusals in harken's words, for the tensors that the library itself never sees."""

from typing import Any

import torch

from harken import InvalidArgument


def _spell(sizes: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def require_shape(name: str, tensor: Any, *sizes: int | str) -> None:
    """A string stands for any size, and a last "..." for any further ones."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(f"{name} is of type {type(tensor).__name__}; expected a tensor of shape {_spell(sizes)}")
    has_rank = tensor.ndim >= len(sizes) - 1 if sizes[-1] == "..." else tensor.ndim == len(sizes)
    if not has_rank or any(not isinstance(x, str) and x != y for x, y in zip(sizes, tensor.shape, strict=False)):
        raise InvalidArgument(f"{name} has shape {list(tensor.shape)}; expected {_spell(sizes)}")


def require_integers(name: str, tensor: Any, size: int | str) -> None:
    require_shape(name, tensor, size)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise InvalidArgument(f"{name} has dtype {tensor.dtype}; expected torch.int32 or torch.int64")
