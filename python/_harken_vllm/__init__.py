"""The entry point that every vLLM process runs. It is outside `harken`, so that only those that use harken load it."""

import contextlib
import os
from typing import Any

NAME = "HARKEN"
BACKEND = "harken.integrations.vllm.backend.HarkenBackend"


def member() -> Any:
    """harken's member of vLLM's enum of back ends, which is added on first use."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, BACKEND)
        # A spawned process unpickles its config before it loads plug-ins, and would not know the member by its value.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (member, ())
    return AttentionBackendEnum[NAME]


def register() -> None:
    setting = os.environ.get("HARKEN_VLLM", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"HARKEN_VLLM is {setting!r}; expected 0 or 1")
    # A vLLM too old to take a new name must still start. The import below refuses it if harken is wanted.
    with contextlib.suppress(ImportError, ValueError):
        member()
    if setting == "1":
        from harken.integrations.vllm.selection import make_default

        make_default()
