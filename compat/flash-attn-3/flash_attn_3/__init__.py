"""harken's stand-in for flash-attn-3. This is not FlashAttention: every call runs on harken."""

__version__ = "3.0.0"  # Without the distribution's label, for callers that split it into integers.
HARKEN_STAND_IN = True  # For whoever must tell the two apart, as `harken bench` does.
