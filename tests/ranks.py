"""Runs a function on each rank of a Gloo group over loopback."""

import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist


def _rank(rank, size, store, function):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    function(rank, size)
    dist.barrier()
    # Gloo's threads outlive a group that anything still refers to, and abort the process if they free a tensor while
    # Python is shutting down. So a rank that has passed leaves without a shutdown.
    sys.stdout.flush()
    os._exit(0)


def on_ranks(function, size):
    """Calls `function(rank, size)` in `size` new processes, and raises if any fails."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, f"{folder}/store", function), size)
