"""The device array, over a stand-in for the CUDA driver whose memory is the host's."""

import ctypes
from functools import cache

import numpy as np
import pytest
from ml_dtypes import bfloat16

import harken
from harken.check import compare, device, matrix, memory


class HostDriver:
    def __init__(self):
        self.memory = {}
        self.cuInit = self.cuDeviceGet = self.cuDevicePrimaryCtxRetain = self.cuCtxSetCurrent = lambda *_: 0
        self.cuMemcpyHtoD_v2 = self.cuMemcpyDtoH_v2 = self.copy

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size.value)
        return 0

    def cuMemAlloc_v2(self, address, size):
        block = np.empty(size.value, np.uint8)
        address._obj.value = block.ctypes.data
        self.memory[block.ctypes.data] = block
        return 0

    def cuMemFree_v2(self, address):
        del self.memory[address.value]

    def cuGetErrorName(self, status, name):
        name._obj.value = {2: b"CUDA_ERROR_OUT_OF_MEMORY"}[status]


@pytest.fixture
def driver(monkeypatch):
    stand_in = HostDriver()
    monkeypatch.setattr(device, "_driver", lambda: stand_in)
    monkeypatch.setattr(device, "_primary_context", cache(device._primary_context.__wrapped__))
    monkeypatch.setattr(device, "DLPACK_DEVICE", (1, 0))
    return stand_in


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.int32, np.int64])
def test_a_strided_array_comes_back_and_its_memory_is_freed(driver, dtype):
    host = np.arange(24).reshape(2, 3, 4).astype(dtype).T
    array = device.DeviceArray(host)
    assert len(driver.memory) == 1
    np.testing.assert_array_equal(np.asarray(array), host, strict=True)
    del array
    assert not driver.memory


def test_numpy_reads_what_it_exports(driver):
    array = device.DeviceArray(np.arange(6, dtype=np.float32).reshape(2, 3))
    assert np.from_dlpack(array).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_its_first_columns_are_a_view_that_keeps_it_alive(driver):
    view = device.DeviceArray(np.arange(6, dtype=np.float32).reshape(2, 3)).first_columns(2)
    assert len(driver.memory) == 1
    assert np.from_dlpack(view).tolist() == [[0, 1], [3, 4]]


def test_check_runs_through_it_without_pytorch(driver, harken_command, monkeypatch):
    on_device = memory.Memory(device.DeviceArray, has_lse=False, first_columns=device.DeviceArray.first_columns)
    monkeypatch.setattr(compare, "memory_for", lambda provider: on_device)
    cases = [f"--case={case}" for case in ("full-float16", "alibi-bfloat16", "mla-float16")]
    run = harken_command("check", "--provider=reference", *cases)
    assert run.status == 0
    assert "All 8 calls" in run.out


def test_with_pytorch_lse_is_checked_too(monkeypatch):
    monkeypatch.setattr(memory, "GPU_NAME", "cpu")
    monkeypatch.setattr(compare, "memory_for", lambda provider: memory._gpu_memory.__wrapped__())
    outcomes = list(compare.compare(matrix.problems(seed=0)[0], ["reference"], seed=0))
    assert [outcome.layout for outcome in outcomes] == ["dense", "packed", "paged"]
    assert all(outcome.lse_share is not None and not outcome.missed for outcome in outcomes)


def test_a_driver_error_is_named(driver):
    driver.cuMemAlloc_v2 = lambda *_: 2
    with pytest.raises(harken.Error, match="cuMemAlloc_v2 failed: CUDA_ERROR_OUT_OF_MEMORY"):
        device.DeviceArray(np.zeros(1, np.float32))
