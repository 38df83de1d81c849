"""What differs between PyTorch, NumPy and other DLPack producers. The native module calls these methods."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from harken._errors import InvalidArgument, Unsupported
from harken._native import CUDA, GPU_NAME
from harken._workspace import MOST_KEPT_BYTES, Workspace, Workspaces

# A DLPack capsule, and whether its 16-bit integers are really bfloat16.
Export = tuple[object, bool]

_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for CUDA's stream 0.
# Their arrays never change, but their DLPack capsules are of the older kind, which cannot say so.
_IMMUTABLE_PRODUCERS = {"jax", "jaxlib", "pyarrow", "tensorflow"}
_SEED_LIMIT = 2**31 - 1  # Inductor's own generator may compute its bounds in 32 bits.
NO_GRADIENT = (
    "requires a gradient, which this call cannot give: only q, k, v and learnable_sink get one, in PyTorch calls"
    " without pages or a cache. Detach it, or use torch.no_grad()"
)


def _unreadable(name: str, error: Exception) -> InvalidArgument:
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
    is_autocasting: Callable[[], bool] = bool

    def autocast(self, *tensors: Any) -> tuple[Any, ...]:
        """Brings q, k and v to autocast's type, as SDPA does."""
        return tensors

    def records(self, *_tensors: Any) -> bool:
        """Whether a result of these tensors must carry a gradient."""
        return False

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
                return tensor.__dlpack__(max_version=(1, 0), **where), False
            except TypeError:  # A producer from before DLPack 1.0.
                return tensor.__dlpack__(**where), False
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise _unreadable(name, error) from error

    def empty(self, q: Any, _shape: tuple[int, ...]) -> Any:
        raise InvalidArgument(f"out is needed: harken allocates for PyTorch and NumPy, not for {type(q).__name__}")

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
        if tensor.dtype.name == "bfloat16":  # From ml_dtypes, which NumPy's DLPack does not know.
            return super().export(name, tensor.view("uint16"), stream)[0], True
        if tensor.dtype.isbuiltin == 2 or tensor.dtype.kind not in "biufc":
            raise InvalidArgument(f"{name} has dtype {tensor.dtype}, which harken does not read")
        return super().export(name, tensor, stream)

    def empty(self, q: Any, shape: tuple[int, ...]) -> Any:
        return self._numpy.empty(shape, q.dtype)

    def empty_float32(self, _q: Any, shape: tuple[int, ...]) -> Any:
        return self._numpy.empty(shape, "float32")

    def draw_seed(self, _q: Any) -> Any:
        return self._numpy.random.randint(2**63, size=2, dtype="int64")


class PyTorch(Framework):
    most_kept_bytes = MOST_KEPT_BYTES

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self.exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.plain_type = torch.Tensor
        self.empty_like = torch.empty_like
        self._is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
        # The public test needs q's device, which takes ten times as long to look up.
        self.is_autocasting = torch._C._is_any_autocast_enabled
        self._floats = torch.float32, torch.float16, torch.bfloat16
        workspaces = Workspaces(self._empty_bytes, self.most_kept_bytes)
        self.take_workspace, self.give_back_workspace = workspaces.take, workspaces.give_back

    def _empty_bytes(self, gpu: int, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=self._torch.device(GPU_NAME, gpu))

    def autocast(self, *tensors: Any) -> tuple[Any, ...]:
        torch = self._torch
        device = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else tensors[0].device.type
        if device not in ("cpu", "cuda", GPU_NAME) or not torch.is_autocast_enabled(device):
            return tensors
        dtype, cast = torch.get_autocast_dtype(device), list(tensors)
        for index, x in enumerate(tensors):
            if isinstance(x, torch.Tensor) and x.dtype is not dtype and x.dtype in self._floats:
                cast[index] = x.to(dtype)
        return tuple(cast)

    def records(self, *tensors: Any) -> bool:
        if self._is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and getattr(tensor, "requires_grad", False):
                    return not self._torch.is_inference_mode_enabled()
        return False

    def unwrap(self, name: str, tensor: Any) -> Any:
        """A subclass that runs its own operators may have no memory, and DLPack would give a wild pointer for it."""
        plain = self._torch.Tensor.__torch_dispatch__
        if getattr(type(tensor), "__torch_dispatch__", plain) is plain:
            return tensor
        collectives = sys.modules.get("torch.distributed._functional_collectives")
        if collectives is not None and isinstance(tensor, collectives.AsyncCollectiveTensor):
            self.check(name, tensor)
            return self.unwrap(name, tensor.trigger_wait())
        raise InvalidArgument(f"{name} is of type {type(tensor).__name__}, which cannot be read in place")

    def check(self, name: str, tensor: Any) -> None:
        if tensor.device.type not in ("cpu", "cuda", "meta", GPU_NAME):
            raise Unsupported(f"{name} is on {tensor.device}, for which this build of harken has no provider")
        self.refuse_gradient(name, tensor)
        if tensor.is_neg():
            raise InvalidArgument(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        if tensor._is_zerotensor():
            raise InvalidArgument(f"{name} is a zero tensor, which has no memory; pass {name}.clone()")
        if tensor.layout is self._torch.strided and not tensor.is_nested and self._torch._C._has_storage(tensor):
            self._check_storage(name, tensor)

    def _check_storage(self, name: str, tensor: Any) -> None:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        needed, held = (tensor.storage_offset() + last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
        if held < needed and tensor.numel():
            raise InvalidArgument(f"{name} has a storage of {held} bytes; expected the {needed} that its shape needs")

    def check_mutable(self, name: str, tensor: Any) -> None:
        """PyTorch has no read-only tensors."""

    def mark_written(self, tensor: Any) -> None:
        self._torch.autograd.graph.increment_version(tensor)  # It passes over inference tensors.

    def refuse_gradient(self, name: str, tensor: Any) -> None:
        if self.records(tensor):
            raise Unsupported(f"{name} {NO_GRADIENT}")

    def refuse_tangent(self, name: str, tensor: Any) -> None:
        forward_ad = self._torch.autograd.forward_ad
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise Unsupported(f"{name} has a tangent, but harken has no forward-mode derivatives")

    def refuse_unseen(self, name: str, tensor: Any) -> None:
        """A call whose q is another framework's does not become an operator."""
        from harken._watched import must_see_calls  # It imports PyTorch.

        self.refuse_tangent(name, tensor)
        if must_see_calls():
            raise InvalidArgument(f"{name} is being traced by PyTorch; expected all the call's tensors to be PyTorch's")

    def stream(self, q: Any) -> int:
        if q.device.type != GPU_NAME:
            return 0
        return int(getattr(getattr(self._torch, GPU_NAME).current_stream(q.device), f"{GPU_NAME}_stream"))

    def export(self, name: str, tensor: Any, stream: int) -> Export:
        self.check(name, tensor)
        self.refuse_unseen(name, tensor)
        if tensor.is_cuda and stream != self.stream(tensor):  # q is another framework's.
            return super().export(name, tensor.detach(), stream)
        try:
            return self._torch.utils.dlpack.to_dlpack(tensor.detach()), False
        except (BufferError, RuntimeError, ValueError) as error:
            raise _unreadable(name, error) from error

    def empty(self, q: Any, shape: tuple[int, ...]) -> Any:
        return q.new_empty(*shape)  # PyTorch parses separate integers faster than a tuple.

    def empty_float32(self, q: Any, shape: tuple[int, ...]) -> Any:
        return q.new_empty(*shape, dtype=self._torch.float32)

    def draw_seed(self, q: Any) -> Any:
        """By a kernel, so that checkpointing draws the same seed again and each replay of a graph a fresh one."""
        return self._torch.randint(_SEED_LIMIT, (2,), device=q.device)


_instances: dict[type[Framework], Framework] = {}


class _Frameworks(dict[type, Framework]):
    """The framework of each type of tensor. Every call asks, and a dict answers sooner than functools.cache."""

    def __missing__(self, kind: type) -> Framework:
        """Imports nothing: a framework whose tensors exist is loaded already."""
        framework = Framework
        for module, base, candidate in (("torch", "Tensor", PyTorch), ("numpy", "ndarray", NumPy)):
            if issubclass(kind, getattr(sys.modules.get(module), base, ())):
                framework = candidate
        return self.setdefault(kind, _instances.setdefault(framework, framework()))


framework_of: Callable[[type], Framework] = _Frameworks().__getitem__
