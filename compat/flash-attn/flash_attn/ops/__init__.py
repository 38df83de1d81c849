"""Of flash-attn's operations, only the rotation."""
