"""harken inside PyTorch: its own SDPA, the operators of torch.ops.harken, and "harken" in the flash-attention registry.

The first call on PyTorch's tensors imports this by itself. Importing it activates nothing.
"""

from torch.nn import attention as _registry

from harken.torch import _flops, _operators, _sdpa  # noqa: F401 - Importing the second registers the kernels.
from harken.torch._functional import scaled_dot_product_attention
from harken.torch._quantize import quantize_fp8

__all__ = ["quantize_fp8", "scaled_dot_product_attention"]

_flops.teach_counters()

if hasattr(_registry, "register_flash_attention_impl"):  # torch.compile also works with a PyTorch that has none.
    _registry.register_flash_attention_impl("harken", register_fn=_sdpa.Activation)
