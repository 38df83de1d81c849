"""Recognises transformers' own mask functions, which are trees of closures, without evaluating them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Window = tuple[int, int]
FULL: Window = (-1, -1)
_TRACES_CLOSURES = torch.__version__ >= "2.14"


class Pattern(NamedTuple):
    """A query sees the keys that every one of these rules allows."""

    window: Window = FULL
    chunks: tuple[int, Tensor] | None = None  # Their size, and for each row the position at which the first starts.
    groups: Tensor | None = None  # [B, S]: only tokens with equal numbers see each other.
    blocks: tuple[Window, Tensor] | None = None  # Keys in this window, and those of a query's block, unless that is -1.
    positions: Tensor | None = None  # What the chunks count, if not places in the row.


def recognise(function: Any) -> Pattern | None:
    """None for a function that has to be evaluated."""
    name, held = _opened(function)
    if name == "causal_mask_function()":
        return Pattern((-1, 0))
    if name == "bidirectional_mask_function()":
        return Pattern()
    if name == "sliding_window_overlay(sliding_window)" and held[0] > 0:
        return Pattern((held[0] - 1, -1))
    if name == "sliding_window_bidirectional_overlay(sliding_window)" and held[0] >= 0:
        return Pattern((held[0], held[0]))
    if name == "chunked_overlay(chunk_size, left_padding)":
        return Pattern(chunks=(held[0], held[1]))
    if name == "packed_sequence_mask_function(packed_sequence_mask)":
        return Pattern(groups=held[0])
    if name == "remap_positions_for_packed_sequence(mask_function, position_ids)":
        # Always laid under groups in which positions rise by one, so a window stays as it is.
        inner = recognise(held[0])
        return None if inner is None else inner._replace(positions=held[1])
    if name == "and_masks(mask_functions)":
        pattern: Pattern | None = Pattern()
        for part in held[0]:
            pattern = _both(pattern, recognise(part))
        return pattern
    if name == "or_masks(mask_functions)" and len(held[0]) == 2:
        band, (overlay, numbers) = recognise(held[0][0]), _opened(held[0][1])
        is_band = band is not None and band.chunks is None and band.groups is None and band.blocks is None
        if band is not None and is_band and overlay == "blockwise_overlay(block_sequence_ids)":
            return Pattern(blocks=(band.window, numbers[0]))
    return None


def _opened(function: Any) -> tuple[str, list[Any]]:
    """The function that made this one with the names that it holds, and their values."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return "", []
    names = function.__code__.co_freevars
    if not names:  # PyTorch 2.14 cannot trace the `__qualname__` of such a function.
        return f"{function.__code__.co_name}()", []
    if torch.compiler.is_dynamo_compiling() and not _TRACES_CLOSURES:
        return "", []
    maker = function.__qualname__.split(".")[0]
    return f"{maker}({', '.join(names)})", [cell.cell_contents for cell in function.__closure__]


def _both(a: Pattern | None, b: Pattern | None) -> Pattern | None:
    if a is None or b is None:
        return None
    rules: list[Any] = []
    for x, y in zip(a[1:], b[1:], strict=True):
        if x is not None and y is not None:
            return None
        rules.append(y if x is None else x)
    left, right = (y if x < 0 else x if y < 0 else min(x, y) for x, y in zip(a.window, b.window, strict=True))
    return Pattern((left, right), *rules)
