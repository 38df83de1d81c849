"""transformers' attention interface, which every layer calls."""

from typing import Any

import torch
from torch import Tensor

import harken
from harken import InvalidArgument, Unsupported
from harken._attention import Invariance
from harken.integrations.transformers import _attend, _calls, _indexed, _leaks, _masks, _padding, _samples, _tensors
from harken.integrations.transformers._layout import Layout, Packing, Span
from harken.integrations.transformers._patterns import FULL, Window
from harken.integrations.transformers._sight import Shape, overlap, runs

# A model passes every keyword of its forward pass down to attention. These would change the result. Some are served,
# and are listed for engines that have their own attention.
REFUSED = {
    "position_bias": "adds a bias to the scores",  # Served.
    "head_mask": "scales the weights",
    "sinks": "gives each token its own sink",  # Served.
    "indices": "picks keys for each query",  # These two are served in a layer that has an indexer.
    "block_indices": "picks blocks of keys for each query",
    "block_table": "belongs to transformers' own flash kernels",
}

# These say `is_causal`, but are not causal in eager attention.
_NOT_CAUSAL = ("BridgeTowerSelfAttention", "LightGlueAttention", "Phi4MultimodalAudio", "Phi4MultimodalVision")


def attention(
    invariance: Invariance,
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Layout | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """From [B, H, S, D] to [B, S, H, Dv]."""
    if output_attentions:
        raise Unsupported('output_attentions needs the weights, which harken never stores; use "eager" attention')
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.is_autocast_enabled(q.device.type):  # harken's cache call would not cast them.
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q.shape[0] != k.shape[0] and 1 in (q.shape[0], k.shape[0]):  # Such as learned queries that a batch shares.
        batch = k.shape[0] if q.shape[0] == 1 else q.shape[0]
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    size = q.shape[0], q.shape[1], k.shape[1]
    if "write_index" in others and others.get("cache") is not None:  # Attention would have to fill the paged cache.
        raise Unsupported("continuous batching on harken needs transformers 5.27 or later")
    picked = _indexed.take(module, others, size, cu_seq_lens_q)
    for name, effect in REFUSED.items():
        if others.get(name) is not None:
            raise Unsupported(f"{type(module).__name__} passes {name}, which {effect}; harken cannot express that")
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "learnable_sink": s_aux,
        "invariance": invariance,
        "dropout_p": dropout,
        "deterministic": bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
    }
    has_sinks = s_aux is not None or sinks is not None  # In eager attention too, they take all an empty row's weight.

    def finished(out: Tensor, empty: Tensor | None, mask: object = None) -> tuple[Tensor, None]:
        if empty is None or has_sinks:
            return out, None
        return _padding.fill(out, empty, (q, k, v), position_bias, mask, options), None

    if picked is not None:
        picked = {"attn_mask": position_bias, **picked, **options}
        out, lse = harken.flash_attn_func(q, k, v, return_softmax_lse=True, **picked)
        return finished(out, _padding.unless_none((lse == -torch.inf).mT))

    given = None
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise InvalidArgument("cu_seq_lens_q and cu_seq_lens_k need each other")
    if cu_seq_lens_q is not None and _leaks.compresses(getattr(module, "config", None)):
        _leaks.refuse_pooling(_samples.at_offsets(cu_seq_lens_q, size))  # Its keys are not the tokens that those count.
    elif cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        given = Packing(cu_seq_lens_q, cu_seq_lens_k, max_length_q or size[1], max_length_k or size[2])
    is_biased, positions = position_bias is not None or sinks is not None, others.get("position_ids")

    # As in eager attention, a mask has the last word: `is_causal` and `sliding_window` only restate it.
    mask = attention_mask
    if mask is None:
        if "write_index" in others:  # Continuous batching, which drops the model's masks.
            sliding_window = configured_window(module) if sliding_window is None else sliding_window
            if sliding_window is not None and invariance == "token":
                raise Unsupported(
                    'invariance="token" needs a sequence\'s keys from its first, which continuous batching drops in '
                    'sliding layers; use generate(), or invariance="batch"'
                )
        window = _window(_is_causal(module, is_causal), sliding_window)
        if given is not None and not is_biased:
            return _attend.packed(q, k, v, given, {**options, "window_size": window}), None
        # Other layers without a mask, such as a vision tower's, have positions that need not count tokens.
        positions = positions if window[1] == 0 and given is None else None
        if positions is None and not is_biased:
            return harken.flash_attn_func(q, k, v, window_size=window, **options), None
        mask = _masks.from_keywords(size, window, positions, q.device)
    elif isinstance(mask, Layout):
        mask = _fitted(mask, size, None if _crosses(module) else positions)

    if isinstance(mask, Layout):
        if given is not None:
            _refuse_offsets(size, mask.sight.real_k)
        can_level = not (has_sinks or softcap or q.dtype == torch.float16)  # Faint scores miss a cap, or underflow.
        if can_level and mask.empty is not None and mask.opened is not None:
            (q, k, position_bias), mask = _padding.level(mask.empty, q, k, position_bias), mask.opened
        sight, form, empty = mask.sight, mask.form, mask.empty
        if not is_biased and sight.mask is None and (given is None or sight.bounds is None):
            options["window_size"], form = sight.window, form if given is None else _cut_twice(given, form, size)
            if isinstance(form, Packing):
                return finished(_attend.packed(q, k, v, form, options), empty, mask)
            if isinstance(form, Span):
                return finished(_attend.in_place(q, k, v, form, options), empty, mask)
            return finished(harken.flash_attn_func(q, k, v, **options), empty, mask)
        masks, is_shifted = _tensors.from_layout(mask), mask.has_dropped_keys or sight.opens is not None
    else:
        config = getattr(module, "config", None)
        call = None if _crosses(module) or given is not None else _calls.running(config)
        masks, is_shifted = _tensors.from_tensor(mask, size, call), sliding_window is not None
        empty = None if has_sinks else _padding.empty_rows_of_tensor(masks.mask, type(config))

    if invariance == "token" and (is_shifted or given is not None):
        raise Unsupported(
            'invariance="token" needs a sequence\'s keys from its first, so it cannot be combined with a bias or a '
            "mask tensor in a sliding layer or over packed samples"
        )
    masks = masks if given is None else _cut_ranges(given, masks, size)
    return finished(_attend.masked(q, k, v, masks.biased(position_bias), sinks, options), empty, mask)


def configured_window(module: Any) -> int | None:
    """Some models state their window only in their masks. This reads it where transformers' paged cache does."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    kind = kinds[module.layer_idx] if kinds else "sliding_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise Unsupported(f"layer {module.layer_idx} is {kind}, which needs a mask; continuous batching makes none")
    return getattr(config, "sliding_window", None) if kind == "sliding_attention" else None


def _crosses(module: torch.nn.Module) -> bool:
    return "Cross" in type(module).__name__ or bool(getattr(module, "is_cross_attention", False))


def _is_causal(module: torch.nn.Module, stated: bool | None) -> bool:
    """For a layer with no mask. Eager attention then hides nothing, so causality has to be asked for."""
    if _crosses(module) or type(module).__name__.startswith(_NOT_CAUSAL):
        return False
    return bool(getattr(module, "is_causal", False) if stated is None else stated)


def _window(causal: bool, sliding_window: int | tuple[int, int] | None) -> Window:
    """In transformers a pair means what it does in harken, while one number counts the query's own key too."""
    if isinstance(sliding_window, int):
        sliding_window = sliding_window - 1, sliding_window - 1
    left, right = sliding_window or (-1, -1)
    return left, 0 if causal else right


def _fitted(layout: Layout, size: Shape, positions: object) -> Layout | Tensor:
    """The layout for this layer's samples and size."""
    samples = None if layout.split is None else layout.split(positions)
    layout = layout if samples is None else samples
    if layout.sight.extent == size:
        return layout
    if layout.hides_nothing():  # Eager attention is given None then, so any size will do.
        return _masks.from_keywords(size, FULL, None, layout.device)
    return layout.sight.visible()  # It may broadcast.


def _refuse_offsets(size: Shape, real: Tensor | None) -> None:
    message = "cu_seq_lens_q and cu_seq_lens_k cannot be combined with padding or with cached keys"
    if size[1] != size[2]:
        raise Unsupported(message)
    if real is not None:
        _leaks.refuse_if(~real.all(), message)


def _cut_twice(given: Packing, form: Packing | Span | None, size: Shape) -> Packing:
    """Cuts the batch wherever the caller or the mask does. A cut made twice is an empty sequence, which is legal."""
    device = given.starts_q.device
    cuts = form.starts_q.to(device) if isinstance(form, Packing) else torch.arange(size[0] + 1, device=device) * size[1]
    starts_q, starts_k = (torch.cat([starts, cuts]).sort().values for starts in given[:2])
    return given._replace(starts_q=starts_q, starts_k=starts_k)


def _cut_ranges(given: Packing, masks: _tensors.Masks, size: Shape) -> _tensors.Masks:
    """A tensor does not tell padding from other hidden keys, but offsets that leave padding out end early."""
    (batch, queries, keys), starts = size, given.starts_q
    _refuse_offsets(size, (starts == given.starts_k) & (starts[-1] == batch * queries))
    ranges = runs(_samples.at_offsets(starts, size), torch.arange(queries, device=starts.device), keys)
    return masks._replace(ranges=ranges if masks.ranges is None else overlap(ranges, masks.ranges.to(starts.device)))
