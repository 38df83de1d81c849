"""Importing, forking and threads."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import harken


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, timeout=60, check=True
    ).stdout


def test_import_loads_no_framework_and_no_driver():
    code = """
import sys, harken
print(sorted({"torch", "typer", "rich", "numpy"} & set(sys.modules)), "libcuda.so" in open("/proc/self/maps").read())
"""
    assert run_python(code) == "[] False\n"


def test_numpy_calls_need_no_pytorch_and_work_in_a_forked_child():
    code = """
import os, sys
sys.modules["torch"] = None
import harken, numpy
x = numpy.random.default_rng(0).standard_normal((2, 64, 4, 8), "float32")
want = harken.flash_attn_func(x, x, x)
if os.fork() == 0:
    os._exit(0 if (harken.flash_attn_func(x, x, x) == want).all() else 1)
print(os.wait()[1])
"""
    assert run_python(code) == "0\n"


def sees_a_call_half_done():
    x = np.ones((1, 1000, 2, 64), np.float32)
    out = np.zeros_like(x)
    worker = threading.Thread(target=harken.flash_attn_func, args=(x, x, x), kwargs={"out": out})
    worker.start()
    saw_it_half_written = False
    while worker.is_alive():
        written = out[0, :, :, 0].tolist()  # Holds the GIL throughout, as NumPy's reductions do not.
        saw_it_half_written |= [0, 0] in written and written != [[0, 0]] * len(written)
        time.sleep(0.001)
    return saw_it_half_written


def test_other_threads_run_during_a_cpu_call():
    assert any(sees_a_call_half_done() for _ in range(50))  # On a busy machine this thread may sleep through a call.


@pytest.mark.parametrize("tensor", ["x", "x.numpy()"])
def test_a_new_thread_follows_pytorchs_number_of_threads(tensor, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    code = f"""
import os, threading, torch, harken
torch.set_num_threads(2)
x = torch.zeros(8, 256, 4, 64)

def count_helpers(x):
    before = len(os.listdir("/proc/self/task"))
    harken.flash_attn_func(x, x, x)
    print(len(os.listdir("/proc/self/task")) - before)

threading.Thread(target=count_helpers, args=[{tensor}]).start()
"""
    assert run_python(code) == "1\n"


ENDLESS_CALLS = {
    "forward": "harken.flash_attn_func(x, x, x)",
    "cache": "harken.flash_attn_with_kvcache(x, x, x)",
    "backward": "backward(dict(q=x, k=x, v=x, out=x, lse=lse, dout=x))",
}


@pytest.mark.parametrize("call", ENDLESS_CALLS)
def test_ctrl_c_ends_a_cpu_call(call):
    """Each would take hours. The signal comes once the process has been computing for a while."""
    code = f"""
import signal, torch, harken
from harken.torch._passes import backward
x = torch.zeros(1, 2**22, 1, 8)
lse, small = torch.zeros(1, 1, 2**22), torch.ones(1, 2, 1, 8)
harken.flash_attn_func(small, small, small)
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
    {ENDLESS_CALLS[call]}
except KeyboardInterrupt:
    print(torch.equal(harken.flash_attn_func(small, small, small), small))
"""
    assert run_python(code) == "True\n"


def test_a_device_without_a_provider_is_refused_by_name():
    code = """
import harken, torch
torch.utils.rename_privateuse1_backend("npu")

class OnNpu(torch.Tensor):
    device = torch.device("npu:0")

x = torch.empty(1, 4, 1, 8, device="meta").as_subclass(OnNpu)
try:
    harken.flash_attn_func(x, x, x)
except harken.Unsupported as error:
    print(error)
"""
    assert run_python(code) == "q is on npu:0, for which this build of harken has no provider\n"
