"""The tensors in a safetensors, NumPy or PyTorch file. Reading one runs none of its code."""

import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from harken import InvalidArgument, Unsupported
from harken._extras import require
from harken.check.problem import Array

Readers = dict[str, Callable[[], Array]]  # A tensor is read only if it is wanted.


def read(path: Path, choose: Callable[[list[str]], Iterable[str]]) -> tuple[dict[str, Array], list[str]]:
    """The tensors that `choose` picks from all names, and the names of the others."""
    if not path.is_file():
        raise InvalidArgument(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"  # Its header follows its length.
    suffix = ".safetensors" if is_safetensors else path.suffix.lower()
    if suffix not in FORMATS:
        raise InvalidArgument(f"{path} is of no known format; expected a name that ends in {', '.join(FORMATS)}")
    kind, opened = FORMATS[suffix]
    tensors = {}
    try:
        with opened(path) as readers:
            for name in choose(list(readers)):
                try:
                    tensors[name] = readers[name]()
                except (TypeError, AttributeError, NotImplementedError, ValueError) as error:
                    raise InvalidArgument(f"{path}: {name} cannot be read: {error}") from error
    except (InvalidArgument, Unsupported):
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidArgument(f"{path} is cut off or is not a {kind} file: {cause}") from error
    return tensors, [name for name in readers if name not in tensors]


def _as_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.view(ml_dtypes.bfloat16))


@contextmanager
def _safetensors(path: Path) -> Iterator[Readers]:
    require("safetensors", f"reading {path}")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            yield {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118  It is no dictionary.
    except SafetensorError as error:
        raise ValueError(error) from error


@contextmanager
def _npz(path: Path) -> Iterator[Readers]:
    def tensor(name: str) -> Array:
        array: Array = file[name]
        if array.dtype == "V2":  # NumPy saves bfloat16 as bare bytes.
            return _as_bfloat16(array)
        return array.astype(array.dtype.newbyteorder("="))

    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        yield {name: partial(tensor, name) for name in file.files}


def _is_plain(value: Any) -> bool:
    """Whether it is a number or a list of numbers."""
    return all(isinstance(x, int | float) for x in (value if isinstance(value, list | tuple) else [value]))


@contextmanager
def _pytorch(path: Path) -> Iterator[Readers]:
    require("torch", f"reading {path}")
    import torch

    def array(tensor: torch.Tensor) -> Array:
        if tensor.dtype is torch.bfloat16:
            return _as_bfloat16(tensor.detach().resolve_neg().view(torch.int16).numpy())
        return tensor.numpy(force=True)

    def walk(value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Callable[[], Array]]]:
        if isinstance(value, torch.Tensor):
            yield ".".join(names), partial(array, value)
        elif _is_plain(value):  # Lengths may be a list, and the user should hear that `causal` was not read.
            yield ".".join(names), partial(np.asarray, value)
        elif isinstance(value, Mapping | list | tuple):
            for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(inner, (*names, str(name)))

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, LookupError, struct.error) as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InvalidArgument(f"{path} needs {refused[1]} to load; save a plain dict of tensors") from error
        raise InvalidArgument(f"{path} is cut off, or torch.save did not write it with its default settings") from error
    yield dict(walk(saved, ()))


FORMATS: dict[str, tuple[str, Callable[[Path], AbstractContextManager[Readers]]]] = {
    ".safetensors": ("safetensors", _safetensors),
    ".npz": ("NumPy .npz", _npz),
    **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], ("PyTorch", _pytorch)),
}
