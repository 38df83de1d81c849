"""Refusals in harken's words, for the arguments that the library itself never sees."""

from typing import Any

import torch
from torch import Tensor

from harken import InvalidArgument

FLOATS = torch.float32, torch.bfloat16, torch.float16
FLOATS_OR_FP8 = *FLOATS, torch.float8_e4m3fn, torch.float8_e5m2
INTEGERS = torch.int32, torch.int64


def require(name: str, x: Any, sizes: tuple[int | str, ...], dtypes: tuple[torch.dtype, ...], like: Tensor) -> Tensor:
    """Returns x if it is on the device of `like`, and has these sizes. A string stands for any size."""
    if not isinstance(x, Tensor):
        raise InvalidArgument(f"{name} is of type {type(x).__name__}; expected a tensor")
    if x.ndim != len(sizes) or any(not isinstance(a, str) and a != b for a, b in zip(sizes, x.shape, strict=True)):
        raise InvalidArgument(f"{name} has shape {list(x.shape)}; expected [{', '.join(map(str, sizes))}]")
    if x.dtype not in dtypes:
        raise InvalidArgument(f"{name} has dtype {x.dtype}; expected {' or '.join(map(str, dtypes))}")
    if x.device != like.device:
        raise InvalidArgument(f"{name} is on {x.device}; expected {like.device}")
    return x


def faults(is_faulty: Tensor, message: str) -> Tensor:
    """Raises if looking costs no wait. Otherwise the caller must make those requests fail in harken."""
    if is_faulty.is_cpu and not torch.compiler.is_compiling() and is_faulty.any():
        raise InvalidArgument(f"request {int(is_faulty.nonzero()[0])}: {message}")
    return is_faulty
