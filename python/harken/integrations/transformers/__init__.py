"""harken as an attention implementation of Hugging Face transformers: see docs/transformers.md."""

from functools import cache, partial
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

import harken
from harken import InvalidArgument, Unsupported, _arguments
from harken._attention import Invariance
from harken.integrations.transformers import _admission, _calls, _general, _indexed, _masks
from harken.integrations.transformers._calls import NAME
from harken.integrations.transformers._layout import Layout, Packing, Shape, Window

__all__ = ["REFUSED", "configured_window", "register"]

OLDEST = "5.27"

# A model passes every keyword of its forward pass down to attention. These would change the result.
REFUSED = {
    "position_bias": "adds a bias to the scores",  # Served, but listed for engines that have their own attention.
    "head_mask": "scales the weights",
    "sinks": "gives each token its own sink",
    "indices": "picks keys for each query",  # Served only in a layer that has an indexer.
    "block_indices": "picks blocks of keys for each query",
    "block_table": "belongs to transformers' own flash kernels",
}

# These say `is_causal`, but are not causal in eager attention.
_NOT_CAUSAL = ("BridgeTowerSelfAttention", "LightGlueAttention", "Phi4MultimodalAudio", "Phi4MultimodalVision")


def register(*, invariance: Invariance = "batch") -> None:
    """Makes `attn_implementation="harken"` available.

    Args:
        invariance: As for `harken.flash_attn_func`. The latest call decides, for every model in the process.
    """
    if Version(transformers.__version__).release < Version(OLDEST).release:
        raise Unsupported(f"transformers is version {transformers.__version__}; harken needs {OLDEST} or later")
    _arguments.invariance("invariance", invariance)
    attention, mask = _interfaces(invariance)
    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionMaskInterface.register(NAME, mask)
    _calls.watch()
    _admission.admit_to_continuous_batching()
    _admission.refuse_own_attention()


@cache
def _interfaces(invariance: Invariance) -> tuple[Any, Any]:
    """The same objects each time, so that registering again leaves compiled models as they are."""
    return partial(_attention, invariance), partial(_masks.from_function, invariance)


def _attention(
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
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """transformers' attention interface: from [B, H, S, D] to [B, S, H, Dv]."""
    if output_attentions:
        raise Unsupported('output_attentions needs the weights, which harken never stores; use "eager" attention')
    indices = _indexed.take_indices(module, others)
    for name, effect in REFUSED.items():
        if others.get(name) is not None:
            raise Unsupported(f"{type(module).__name__} passes {name}, which {effect}; harken cannot express that")

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.is_autocast_enabled(q.device.type):  # harken's cache call would not cast them.
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q.shape[0] != k.shape[0] and 1 in (q.shape[0], k.shape[0]):  # Such as learned queries that a batch shares.
        batch = k.shape[0] if q.shape[0] == 1 else q.shape[0]
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    size = q.shape[0], q.shape[1], k.shape[1]
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "learnable_sink": s_aux,
        "invariance": invariance,
    }
    training: dict[str, Any] = {
        "dropout_p": dropout,
        "deterministic": bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
    }
    if indices is not None:
        key_indices = _indexed.key_indices(module, indices, size, cu_seq_lens_q is not None)
        return harken.flash_attn_func(
            q, k, v, key_indices=key_indices, attn_mask=position_bias, **options, **training
        ), None

    # As in eager attention, a mask has the last word: `is_causal` and `sliding_window` only restate it.
    if attention_mask is None:
        if "write_index" in others:  # Continuous batching, which drops the model's masks.
            sliding_window = configured_window(module) if sliding_window is None else sliding_window
            if sliding_window is not None and invariance == "token":
                raise Unsupported(
                    'invariance="token" needs a sequence\'s keys from its first, which continuous batching drops in '
                    'sliding layers; use generate(), or invariance="batch"'
                )
        layout = Layout(size, _window(_is_causal(module, is_causal), sliding_window))
        # Other layers without a mask, such as a vision tower's, have positions that need not count tokens.
        if layout.window[1] == 0 and cu_seq_lens_q is None:
            layout = _masks.from_positions(layout, others.get("position_ids"), q.device)
    elif isinstance(attention_mask, Layout):
        layout = attention_mask
        if layout.split is not None and not _crosses(module):
            samples = layout.split(others.get("position_ids"))
            layout = layout if samples is None else samples
        # Padding that may be all ones is read after all where real padding would be refused.
        if layout.unread is not None and (cu_seq_lens_q is not None or layout.extent != size) and layout.unread.all():
            layout = _unpadded(layout)
        hides_nothing = layout.window == (-1, -1) and layout.ranges is None and layout.mask is None
        shared = layout.packing is None and (hides_nothing or layout.extent == (1, *size[1:]))
        if layout.extent != size and not shared:
            raise InvalidArgument(f"attention_mask is for (batch, queries, keys) = {layout.extent}, not {size}")
    else:
        call = None if _crosses(module) else _calls.running(getattr(module, "config", None))
        layout = _masks.from_tensor(attention_mask, size, call)

    if position_bias is not None or layout.ranges is not None or layout.mask is not None:
        if cu_seq_lens_q is not None or cu_seq_lens_k is not None or invariance == "token":
            option = 'invariance="token"' if invariance == "token" else "cu_seq_lens_q and cu_seq_lens_k"
            raise Unsupported(
                f"{option} cannot be combined with a bias, or with a mask that is not causal, sliding or full"
            )
        masks = _general.masks(layout, position_bias, q.device)
        return harken.flash_attn_func(q, k, v, **masks, **options, **training), None

    packing, spans = layout.packing, layout.spans
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise InvalidArgument("cu_seq_lens_q and cu_seq_lens_k need each other")
        given = Packing(
            None, None, cu_seq_lens_q, cu_seq_lens_k, None, max_length_q or size[1], max_length_k or size[2]
        )
        packing, spans = given if attention_mask is None else _intersect(given, packing, size), None

    options["window_size"] = layout.window
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, s_aux))
    if spans is not None and not needs_gradient and not dropout:  # Reads a padded or static cache where it lies.
        first, end = spans[0].to(q.device), spans[1].to(q.device)
        return harken.flash_attn_with_kvcache(q, k, v, cache_leftpad=first, cache_seqlens=end, **options), None

    options = {**options, **training}
    if packing is None:
        return harken.flash_attn_func(q, k, v, **options), None
    return _attend_packed(q, k, v, packing, options), None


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


def _unpadded(layout: Layout) -> Layout:
    """The layout of a padding mask of ones, which has left the tokens in their order."""
    packing = layout.packing
    if packing is None or len(packing.starts_q) == layout.extent[0] + 1:
        return Layout(layout.extent, layout.window)
    return Layout(layout.extent, layout.window, packing._replace(queries=None, keys=None))


def _window(causal: bool, sliding_window: int | tuple[int, int] | None) -> Window:
    """In transformers a pair means what it does in harken, while one number counts the query's own key too."""
    if isinstance(sliding_window, int):
        sliding_window = sliding_window - 1, sliding_window - 1
    left, right = sliding_window or (-1, -1)
    return left, 0 if causal else right


def _intersect(given: Packing, masked: Packing | None, size: Shape) -> Packing:
    """Cuts the batch wherever the caller or the mask does. A cut made twice is an empty sequence, which is legal."""
    batch, queries, keys = size
    if queries != keys or (masked is not None and (masked.queries is not None or masked.keys is not None)):
        raise Unsupported("cu_seq_lens_q and cu_seq_lens_k cannot be combined with padding or with cached keys")
    device = given.starts_q.device
    cuts = torch.arange(batch + 1, device=device) * queries if masked is None else masked.starts_q.to(device)
    starts_q, starts_k = (torch.cat([starts, cuts]).sort().values for starts in (given.starts_q, given.starts_k))
    return Packing(None, None, starts_q, starts_k, None, given.longest_q, given.longest_k)


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: dict[str, Any]) -> Tensor:
    # The layers of one model may be on several devices.
    queries, keys, starts_q, starts_k, lengths_k = (None if x is None else x.to(q.device) for x in packing[:5])

    def pack(x: Tensor, tokens: Tensor | None) -> Tensor:
        return x.flatten(0, 1) if tokens is None else x[tokens // x.shape[1], tokens % x.shape[1]]

    sequences = starts_q, starts_k, packing.longest_q, packing.longest_k
    out: Tensor = harken.flash_attn_varlen_func(
        pack(q, queries), pack(k, keys), pack(v, keys), *sequences, seqused_k=lengths_k, **options
    )
    if queries is not None:
        out = out.new_zeros(q.shape[0] * q.shape[1], *out.shape[1:]).index_copy(0, queries, out)
    return torch.unflatten(out, 0, q.shape[:2])
