"""The names that callers import from flash-attn's module of this name."""

from typing import NoReturn

import torch

from flash_attn._cached import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
from harken import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

USE_TRITON_ROCM = False


class _NoExtension:
    """Lets a module that imports `flash_attn_gpu` load, and tells one that uses it why it cannot."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"flash_attn_gpu.{name} belongs to flash-attn's compiled extension, which harken's stand-in does not have;"
            " call the functions of flash_attn.flash_attn_interface"
        )


flash_attn_gpu = _NoExtension()


def _get_block_size_n(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a maximum in s_dmask. In harken a whole row does, whatever the call."""
    return 2**31 - 1


__all__ = [
    "USE_TRITON_ROCM",
    "flash_attn_func",
    "flash_attn_gpu",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
