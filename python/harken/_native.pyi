from collections.abc import Callable
from typing import Any

CPU: int
CUDA: int
GPU_TYPE: int  # DLPack's code for the devices of this build's vendor.
GPU_NAME: str  # And PyTorch's name.

# The operations. Each is a bit.
FORWARD: int
CACHE: int
BACKWARD: int
SCATTER: int
MERGE: int
# Each field's name and kind, the operations that read it and that write it, and whether it has a gradient.
FIELDS: list[tuple[str, str, int, int, bool]]

# `framework_of` gives the Framework of a type of tensor. Returns `out` and whatever it has allocated, by name: lse if
# it is asked for, dropout_seed and s_dmask with dropout, and with `will_train` lse and a 16-bit out's remainder.
def run(framework_of: Callable[[type], Any], operation: int, call: dict[str, Any], /) -> dict[str, Any]: ...

# Validates the same call and returns its provider's name. Runs nothing.
def choose(framework_of: Callable[[type], Any], operation: int, call: dict[str, Any], /) -> str: ...
def load_plugin(path: bytes, /) -> None: ...
def version() -> str: ...
def provider_name(index: int, /) -> str | None: ...
def why_unavailable(provider: str, /) -> str | None: ...
def device_name(device_type: int, index: int, /) -> str | None: ...
