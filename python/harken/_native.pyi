from collections.abc import Callable
from typing import Any, TypeAlias

from harken._frameworks import Framework

CPU: int
CUDA: int
GPU_TYPE: int  # DLPack's code for the devices of this build's vendor.
GPU_NAME: str  # And PyTorch's name.

_FrameworkOf: TypeAlias = Callable[[type], Framework]
# q, k or k_cache, v or v_cache, out, alibi_slopes, learnable_sink, block_table, v_block_table, and then
#   for forward: cu_seqlens_q, cu_seqlens_k, seqused_k, and if packed max_seqlen_q, max_seqlen_k
#   for kvcache: k, v, rotary_cos, rotary_sin, cache_seqlens (or an int), cache_batch_idx, cache_leftpad
_Tensors: TypeAlias = tuple[object, ...]
# The fields of harken._forward.Options, whose form is
#   for forward: how many tensors are stacked in one
#   for kvcache: rotary_interleaved
_Options: TypeAlias = tuple[float | None, float, bool, int, int, int, bool, int, float, bool]

# These two return (out, lse, s_dmask, dropout's seed), or for a dry run the provider's name.
def forward(
    framework_of: _FrameworkOf,
    tensors: _Tensors,
    options: _Options,
    provider: str | None,
    dry_run: bool,
    out_remainder: object = None,  # To be written: see harken.h.
    /,
) -> Any: ...
def kvcache(
    framework_of: _FrameworkOf, tensors: _Tensors, options: _Options, provider: str | None, dry_run: bool, /
) -> Any: ...

# `gradients` is lse, dropout's seed, dout, dlse, dq, dk, dv, dsink, deterministic, out_remainder.
# With None it is a dry run.
def backward(
    framework_of: _FrameworkOf,
    tensors: _Tensors,
    options: _Options,
    provider: str | None,
    gradients: tuple[object, ...] | None,
    /,
) -> str | None: ...

# These two take the tensors of the public functions, in their order. A merge may add the remainders of out_a and
# out_b, and one to be written for its result.
def scatter(framework_of: _FrameworkOf, tensors: tuple[object, ...], provider: str | None, /) -> None: ...
def merge(framework_of: _FrameworkOf, tensors: tuple[object, ...], provider: str | None, /) -> tuple[Any, Any]: ...
def load_plugin(path: bytes, /) -> None: ...
def version() -> str: ...
def provider_name(index: int, /) -> str | None: ...
def why_unavailable(provider: str, /) -> str | None: ...
def device_name(device_type: int, index: int, /) -> str | None: ...
