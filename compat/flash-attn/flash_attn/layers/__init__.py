"""Of flash-attn's layers, only the rotary embedding."""
