"""PyTorch's tensors, memory and streams, as the native module asks about them."""

import sys
from typing import Any

import torch
from torch import is_grad_enabled

from harken._errors import InvalidArgument, Unsupported
from harken._fields import Call
from harken._frameworks import Export, Framework, unreadable
from harken._native import GPU_NAME
from harken._workspace import MOST_KEPT_BYTES, Workspaces
from harken.torch._watching import must_see_calls

_SEED_LIMIT = 2**31 - 1  # Inductor's own generator may compute its bounds in 32 bits.
_FLOATS = torch.float32, torch.float16, torch.bfloat16
NO_GRADIENT = (
    "requires a gradient, which this call cannot give: only q, k, v, learnable_sink and attn_mask get one, in PyTorch"
    " calls without pages or a cache. Detach it, or use torch.no_grad()"
)


class PyTorch(Framework):
    most_kept_bytes = MOST_KEPT_BYTES

    def __init__(self) -> None:
        self.exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.plain_type = torch.Tensor
        self.empty_like = torch.empty_like
        # The public test needs q's device, which takes ten times as long to look up.
        self.is_autocasting = torch._C._is_any_autocast_enabled
        workspaces = Workspaces(self._empty_workspace, self.most_kept_bytes)
        self.take_workspace, self.give_back_workspace = workspaces.take, workspaces.give_back

    def _empty_workspace(self, gpu: int, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device=torch.device(GPU_NAME, gpu))

    def autocast(self, call: Call) -> Call:
        """Brings q, k, v and qv to autocast's type, as SDPA does. A given `out` fixes the type."""
        q = call["q"]
        device = "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type
        if (
            call.get("out") is not None
            or device not in ("cpu", "cuda", GPU_NAME)
            or not torch.is_autocast_enabled(device)
        ):
            return call
        dtype, cast = torch.get_autocast_dtype(device), {**call}
        for name in ("q", "k", "v", "qv"):
            if isinstance(x := call.get(name), torch.Tensor) and x.dtype is not dtype and x.dtype in _FLOATS:
                cast[name] = x.to(dtype)
        return cast

    def records(self, call: Call, names: tuple[str, ...]) -> bool:
        """Whether a result of these fields must carry a gradient."""
        if is_grad_enabled():
            for name in names:
                if (tensor := call.get(name)) is not None and getattr(tensor, "requires_grad", False):
                    return not torch.is_inference_mode_enabled()
        return False

    def unwrap(self, name: str, tensor: Any) -> Any:
        """A subclass that runs its own operators may have no memory, and DLPack would give a wild pointer for it."""
        plain = torch.Tensor.__torch_dispatch__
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
        if tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor):
            self._check_storage(name, tensor)

    def _check_storage(self, name: str, tensor: Any) -> None:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        needed, held = (tensor.storage_offset() + last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
        if held < needed and tensor.numel():
            raise InvalidArgument(f"{name} has a storage of {held} bytes; expected the {needed} that its shape needs")

    def check_mutable(self, name: str, tensor: Any) -> None:
        """PyTorch has no read-only tensors."""

    def mark_written(self, tensor: Any) -> None:
        torch.autograd.graph.increment_version(tensor)  # It passes over inference tensors.

    def refuse_gradient(self, name: str, tensor: Any) -> None:
        if self.records({name: tensor}, (name,)):
            raise Unsupported(f"{name} {NO_GRADIENT}")

    def refuse_tangent(self, name: str, tensor: Any) -> None:
        forward_ad: Any = torch.autograd.forward_ad
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise Unsupported(f"{name} has a tangent, but harken has no forward-mode derivatives")

    def refuse_unseen(self, name: str, tensor: Any) -> None:
        """A call whose q is another framework's does not become an operator."""
        self.refuse_tangent(name, tensor)
        if must_see_calls():
            raise InvalidArgument(f"{name} is being traced by PyTorch; expected all the call's tensors to be PyTorch's")

    def stream(self, q: Any) -> int:
        if q.device.type != GPU_NAME:
            return 0
        return int(getattr(getattr(torch, GPU_NAME).current_stream(q.device), f"{GPU_NAME}_stream"))

    def export(self, name: str, tensor: Any, stream: int) -> Export:
        self.check(name, tensor)
        self.refuse_unseen(name, tensor)
        if tensor.is_cuda and stream != self.stream(tensor):  # q is another framework's.
            return super().export(name, tensor.detach(), stream)
        try:
            return torch._C._to_dlpack(tensor.detach()), None
        except (BufferError, RuntimeError, ValueError) as error:
            raise unreadable(name, error) from error

    def empty(self, q: Any, shape: tuple[int, ...]) -> Any:
        return q.new_empty(*shape)  # PyTorch parses separate integers faster than a tuple.

    def empty_bfloat16(self, q: Any, shape: tuple[int, ...]) -> Any:
        return q.new_empty(*shape, dtype=torch.bfloat16)

    def empty_float32(self, q: Any, shape: tuple[int, ...]) -> Any:
        return q.new_empty(*shape, dtype=torch.float32)

    def empty_bytes(self, q: Any, shape: tuple[int, ...]) -> Any:
        return q.new_empty(*shape, dtype=torch.uint8)

    def draw_seed(self, q: Any) -> Any:
        """By a kernel, so that checkpointing draws the same seed again and each replay of a graph a fresh one."""
        return torch.randint(_SEED_LIMIT, (2,), device=q.device)


class InOperator(PyTorch):
    """Keeps nothing that the calling thread allocates.

    Before it captures, mode="reduce-overhead" runs a graph once with that thread's allocations sent to the graph's own
    pool, where only the graph's results may stay alive.
    """

    most_kept_bytes = 0

    def refuse_gradient(self, name: str, tensor: Any) -> None:
        """The dispatcher has dealt with autograd already."""

    def refuse_unseen(self, name: str, tensor: Any) -> None:
        """And with tangents and tracers."""


IN_OPERATOR = InOperator()


def in_operator(_kind: type) -> Framework:
    """The `framework_of` of an operator's kernel."""
    return IN_OPERATOR
