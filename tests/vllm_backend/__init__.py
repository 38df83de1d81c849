"""The real vLLM on harken, on a GPU if there is one. `make test-vllm` runs these in an environment of their own."""

import gc
import os

import torch

ON_GPU = torch.cuda.is_available()

# Before vLLM is imported: without them it reports its use, and aims a socket at a public address to learn its own.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
os.environ.update(HARKEN_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
if not ON_GPU:
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # To free a GPU's memory, vLLM walks the whole heap ten times for each engine, which takes longer than the test.
    gc.collect = lambda generation=2: 0
