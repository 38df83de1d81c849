"""Putting arrays where a provider can read them, and fetching its results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

import harken
from harken._native import CUDA, GPU_NAME, GPU_TYPE
from harken.check.device import DeviceArray
from harken.check.problem import Array


@dataclass(frozen=True)
class Memory:
    place: Callable[[Array], Any]
    fetch: Callable[[Any], Array] = np.asarray
    has_lse: bool = True  # harken allocates it in q's framework, which on a GPU has to be PyTorch.
    first_columns: Callable[[Any, int], Any] = lambda placed, count: placed[..., :count]  # As a view.


def memory_for(provider: str) -> Memory:
    array = np.zeros((1, 1, 1, 8), np.float16)
    try:
        harken.flash_attn_func(array, array, array, provider=provider)
    except harken.Unsupported:
        return _gpu_memory()
    return Memory(np.asarray)


@cache
def _gpu_memory() -> Memory:
    if find_spec("torch") is not None:
        import torch

        def place(array: Array) -> torch.Tensor:
            exact = array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # Those of ml_dtypes.
            return torch.tensor(exact).to(getattr(torch, array.dtype.name)).to(f"{GPU_NAME}:0")

        if getattr(torch, GPU_NAME).is_available():
            return Memory(place, lambda tensor: tensor.float().cpu().numpy())
    if GPU_TYPE != CUDA:
        raise harken.Error("checking this vendor's GPU needs its PyTorch, which is not installed")
    return Memory(DeviceArray, has_lse=False, first_columns=DeviceArray.first_columns)
