"""Exact attention for transformers, behind FlashAttention's API."""

from harken import _load_order, _native  # noqa: F401
from harken._attention import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from harken._errors import Error, InvalidArgument, Unsupported
from harken._inspect import Device, Explanation, Provider, devices, explain, load_plugin, providers
from harken._operations import merge_attn_states, reshape_and_cache_flash

__version__ = _native.version()

__all__ = [
    "Device",
    "Error",
    "Explanation",
    "InvalidArgument",
    "Provider",
    "Unsupported",
    "__version__",
    "devices",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "load_plugin",
    "merge_attn_states",
    "providers",
    "reshape_and_cache_flash",
]
