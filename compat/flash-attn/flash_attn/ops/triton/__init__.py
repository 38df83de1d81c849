"""Named as in flash-attn. Nothing here needs Triton."""
