"""NumPy arrays on the first NVIDIA GPU, through the CUDA driver alone, so that checking a provider needs no PyTorch."""

import ctypes
import math
import weakref
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import harken

DLPACK_DEVICE = (2, 0)  # CUDA, the first one.
DLPACK_KINDS = {
    "int32": 0,
    "int64": 0,
    "float16": 2,
    "float32": 2,
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
}


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # Null means row-major.
        ("byte_offset", c_uint64),
        ("owner", c_void_p),
        ("deleter", c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"  # A capsule points at its name, which must outlive it.


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise harken.Error(f"{function} failed: {(name.value or b'unknown error').decode()}")


@cache
def _primary_context() -> c_void_p:
    """The context that the CUDA runtime, and so every provider, uses too."""
    device, context = c_int32(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), DLPACK_DEVICE[1])
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


class _View:
    """What it exports through DLPack is valid for as long as this object lives."""

    def __init__(self, tensor: _ManagedTensor, owner: object = None) -> None:
        self._tensor, self._owner = tensor, owner

    def __dlpack__(self, **_options: object) -> object:
        return _new_capsule(ctypes.addressof(self._tensor), _CAPSULE_NAME, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_DEVICE


class DeviceArray(_View):
    """A copy of an array on the GPU; `np.asarray` copies it back. Both copies are ordered with the default stream."""

    def __init__(self, array: NDArray[Any]) -> None:
        host = np.ascontiguousarray(array)
        self.shape, self.dtype = host.shape, host.dtype
        self._address = c_void_p()
        _call("cuCtxSetCurrent", _primary_context())
        _call("cuMemAlloc_v2", byref(self._address), c_size_t(max(host.nbytes, 1)))
        weakref.finalize(self, _driver().cuMemFree_v2, self._address)
        _call("cuMemcpyHtoD_v2", self._address, c_void_p(host.ctypes.data), c_size_t(host.nbytes))
        tensor = _ManagedTensor(
            data=self._address,
            device=DLPACK_DEVICE,
            rank=host.ndim,
            kind=DLPACK_KINDS[host.dtype.name],
            bits=8 * host.itemsize,
            lanes=1,
            shape=(c_int64 * host.ndim)(*host.shape),
        )
        super().__init__(tensor)

    def first_columns(self, count: int) -> _View:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        tensor = _ManagedTensor.from_buffer_copy(self._tensor)
        tensor.shape, tensor.strides = ((c_int64 * len(x))(*x) for x in ((*self.shape[:-1], count), strides))
        return _View(tensor, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        host = np.empty(self.shape, self.dtype)
        _call("cuMemcpyDtoH_v2", c_void_p(host.ctypes.data), self._address, c_size_t(host.nbytes))
        return np.asarray(host, dtype)
