"""Prints what CMakeLists.txt needs to know of the installed PyTorch, as a CMake list."""

from importlib.util import find_spec

import torch


def vendor():
    """Its name in src/vendors.hpp."""
    if find_spec("torch_musa"):
        return "kMusa"
    if hasattr(torch, "corex"):
        return "kIluvatar"
    if getattr(torch.version, "maca", None):
        return "kMetax"
    if torch.version.hip:
        return "kRocm" if torch.__version__ >= "2.9" else "kOldRocm"  # PyTorch compares these as versions.
    return "kNvidia"


if __name__ == "__main__":
    print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), vendor(), sep=";", end="")
