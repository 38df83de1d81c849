"""In a build for AMD, imports PyTorch before the native module is loaded.

PyTorch's wheels bring a HIP runtime, and load it even if the system's is loaded already. A stream of one means nothing
to the other. Loaded second, the native module takes PyTorch's.
"""

import contextlib
import importlib
import os

if os.path.exists(os.path.join(os.path.dirname(__file__), "links-hip")):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("torch")
