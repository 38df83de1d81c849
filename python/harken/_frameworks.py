"""What differs between frameworks. The native module calls these methods. PyTorch's subclass is in harken.torch."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from harken import _native
from harken._errors import InvalidArgument, Unsupported
from harken._fields import Call
from harken._native import CUDA
from harken._workspace import Workspace

# A DLPack capsule, and DLPack's code for the kind of its elements if it only calls them integers.
Export = tuple[object, int | None]

_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for CUDA's stream 0.
_CODES_OF_ML_DTYPES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}  # NumPy's DLPack does not know them.
# Their arrays never change, but their DLPack capsules are of the older kind, which cannot say so.
_IMMUTABLE_PRODUCERS = {"jax", "jaxlib", "pyarrow", "tensorflow"}


def unreadable(name: str, error: Exception) -> InvalidArgument:
    cause = str(error).partition("\n")[0]
    return InvalidArgument(f"{name} cannot be read in place: {cause}")


def _says_read_only(tensor: Any) -> bool:
    for protocol in ("__array_interface__", "__cuda_array_interface__"):
        with contextlib.suppress(Exception):  # Producers differ in what they raise for a protocol that does not apply.
            return getattr(tensor, protocol)["data"][1] is True
    with contextlib.suppress(BufferError, TypeError, ValueError), memoryview(tensor) as buffer:
        return buffer.readonly
    return False


def _no_workspace(_device: int, _stream: int, _capture: int, _size: int) -> None:
    return None


class Framework:
    """Any DLPack producer. We cannot allocate its tensors, and on a GPU it runs on the default stream."""

    exchange: object = None
    plain_type: type | None = None  # Its instances need no unwrapping.
    empty_like: Callable[[Any], Any] | None = None
    take_workspace: Callable[[int, int, int, int], Workspace | None] = staticmethod(_no_workspace)

    def run(self, operation: int, call: Call) -> Call:
        """Runs a call whose first tensor is this framework's."""
        return _native.run(framework_of, operation, call)

    def choose(self, operation: int, call: Call) -> str:
        """The provider that would run it."""
        return _native.choose(framework_of, operation, call)

    def unwrap(self, name: str, tensor: Any) -> Any:
        """The tensor whose memory holds this one's values."""
        return tensor

    def check(self, name: str, tensor: Any) -> None:
        """Refuses what a view of the tensor's memory would lose, and devices that DLPack cannot name."""

    def refuse_gradient(self, name: str, tensor: Any) -> None:
        """The call would lose it."""

    def refuse_tangent(self, name: str, tensor: Any) -> None:
        """Forward-mode differentiation would take the result for a constant."""

    def check_mutable(self, name: str, tensor: Any) -> None:
        """Refuses to write what is read-only without DLPack's flag for that."""
        packages = {kind.__module__.partition(".")[0] for kind in type(tensor).__mro__}
        if packages & _IMMUTABLE_PRODUCERS or _says_read_only(tensor):
            raise InvalidArgument(f"{name} is read-only; expected a tensor that can be written in place")

    def mark_written(self, tensor: Any) -> None:
        """Makes a backward pass that saved the tensor's earlier values fail."""

    def prepare_thread(self) -> bool:
        """Before a thread first attends on the CPU. Returns whether this thread runs the handlers of signals."""
        # PyTorch gives a thread its OpenMP setting only when the thread first asks.
        if get_num_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
            get_num_threads()
        return threading.get_ident() == threading.main_thread().ident

    def stream(self, _q: Any) -> int:
        return 0

    def export(self, name: str, tensor: Any, stream: int) -> Export:
        """Exports a tensor for use on `stream`."""
        if not hasattr(type(tensor), "__dlpack__"):
            got = "None" if tensor is None else f"of type {type(tensor).__name__}"
            raise InvalidArgument(f"{name} is {got}; expected a PyTorch tensor, a NumPy array or a DLPack producer")
        try:
            where = {"stream": stream or _LEGACY_DEFAULT_STREAM} if tensor.__dlpack_device__()[0] == CUDA else {}
            try:
                return tensor.__dlpack__(max_version=(1, 0), **where), None
            except TypeError:  # A producer from before DLPack 1.0.
                return tensor.__dlpack__(**where), None
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise unreadable(name, error) from error

    def empty(self, q: Any, _shape: tuple[int, ...]) -> Any:
        raise InvalidArgument(f"out is needed: harken allocates for PyTorch and NumPy, not for {type(q).__name__}")

    def empty_bfloat16(self, q: Any, shape: tuple[int, ...]) -> Any:
        """The `out` of an FP8 q."""
        return Framework.empty(self, q, shape)

    def empty_float32(self, q: Any, _shape: tuple[int, ...]) -> Any:
        raise Unsupported(f"lse can be returned for PyTorch and NumPy, not for {type(q).__name__}")

    def draw_seed(self, q: Any) -> Any:
        """Two random int64 on q's device, from the framework's own generator."""
        raise Unsupported(f"dropout_p needs the generator of PyTorch or NumPy, and q is of type {type(q).__name__}")


class NumPy(Framework):
    def __init__(self) -> None:
        self._numpy = sys.modules["numpy"]

    def export(self, name: str, tensor: Any, stream: int) -> Export:
        if hasattr(tensor, "mask"):
            raise InvalidArgument(f"{name} is a masked array, whose mask would be ignored; expected a plain one")
        if not tensor.dtype.isnative:
            raise InvalidArgument(f"{name} has dtype {tensor.dtype.str}; expected this machine's byte order")
        if not tensor.flags.aligned:
            raise InvalidArgument(f"{name} has elements at addresses that are not multiples of their size")
        if code := _CODES_OF_ML_DTYPES.get(tensor.dtype.name):
            return super().export(name, tensor.view(f"u{tensor.itemsize}"), stream)[0], code
        if tensor.dtype.isbuiltin == 2 or tensor.dtype.kind not in "biufc":
            raise InvalidArgument(f"{name} has dtype {tensor.dtype}, which harken does not read")
        return super().export(name, tensor, stream)

    def empty(self, q: Any, shape: tuple[int, ...]) -> Any:
        return self._numpy.empty(shape, q.dtype)

    def empty_bfloat16(self, _q: Any, shape: tuple[int, ...]) -> Any:
        return self._numpy.empty(shape, "bfloat16")  # ml_dtypes, where q's type is from, has registered the name.

    def empty_float32(self, _q: Any, shape: tuple[int, ...]) -> Any:
        return self._numpy.empty(shape, "float32")

    def draw_seed(self, _q: Any) -> Any:
        return self._numpy.random.randint(2**63, size=2, dtype="int64")


_OTHERS = Framework()
_numpy = functools.cache(NumPy)


class _Frameworks(dict[type, Framework]):
    """The framework of each type of tensor. Every call asks, and a dict answers sooner than functools.cache."""

    def __missing__(self, kind: type) -> Framework:
        """Imports no framework: one whose tensors exist is loaded already. Its adapter is loaded now, by name."""
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return self.setdefault(kind, importlib.import_module("harken.torch._adapter").adapter_for(kind))
        is_numpy = issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))
        return self.setdefault(kind, _numpy() if is_numpy else _OTHERS)


framework_of: Callable[[type], Framework] = _Frameworks().__getitem__
