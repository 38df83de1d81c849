"""Refuses packed samples where tokens mix outside attention: in recurrent and convolution layers, and in n-grams."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

from harken.integrations.transformers import _samples
from harken.integrations.transformers._leaks import refuse_if
from harken.integrations.transformers._sight import changes

# Layers that carry a state from each token to the next.
_RECURRENT = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
# The architectures that hand the samples' bounds on to every kernel of those layers, and the arguments that they take.
# Convolutions and Mamba-2 read only `seq_idx`, and the delta rule only `cu_seq_lens_q`.
TAKEN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"], ("seq_idx",)),
    **dict.fromkeys(["lfm2", "lfm2_moe", "lfm3"], ("seq_idx",)),
    **dict.fromkeys(["lara_mini", "olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next"], ("seq_idx", "cu_seq_lens_q")),
    **dict.fromkeys(["qwen4", "qwen4_exp", "qwen4_moe"], ("seq_idx", "cu_seq_lens_q")),
}
# Here a kernel's fallback raises if it is given either. That of an older release may ignore them.
_FALLBACKS_RAISE = Version(transformers.__version__).release >= (5, 27)


def refuse_call(config: Any, arguments: Mapping[str, Any]) -> None:
    """Runs before the model does, so that no layer waits for the GPU."""
    # MobileBERT and BLT embed each token together with its neighbours.
    has_ngrams = getattr(config, "trigram_input", False) or hasattr(config, "cross_attn_k")
    mask, indices = arguments.get("attention_mask"), arguments.get("seq_idx")
    if indices is None and not has_ngrams and not _recurs(config):
        return
    tokens = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape[1] < 2:
        return
    batch, count = tokens.shape[:2]
    has_own_mask = isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (count, count)
    # Padding may be at position 0 too. Where it is not plain to see here, making the mask finds the samples.
    shows_padding = mask is None or has_own_mask or (isinstance(mask, Tensor) and mask.shape[1:] == (count,))
    has_positions = arguments.get("position_ids") is not None and (has_ngrams or shows_padding)
    if not has_positions and indices is None and arguments.get("cu_seq_lens_q") is None:
        return

    real = torch.ones(batch, count, dtype=torch.bool, device=tokens.device)
    if isinstance(mask, Tensor) and (mask.ndim == 2 or has_own_mask):
        unpadded = _samples.visible(mask).diagonal(0, 1, 2) if has_own_mask else mask[:, -count:].bool()
        real = real & unpadded.to(real.device)
    opens = _cuts(arguments, "cu_seq_lens_q", real)
    restarts = _samples.restarts(arguments.get("position_ids"), (batch, count, count), real, cached=False)
    attended = opens if restarts is None else opens | restarts
    if has_ngrams:
        refuse_if(attended.any(), "several samples share a row, but this model embeds n-grams of tokens")
    indexed = _cuts(arguments, "seq_idx", real) & real & (real.cumsum(1) > 1)
    refuse_recurrence(config, arguments, indexed | (attended if shows_padding else opens))
    if not has_own_mask:
        refuse_if(
            (indexed & ~attended).any(),
            "seq_idx packs several samples into a row, but attention does not read it; mark them by position_ids, or "
            "by cu_seq_lens_q and cu_seq_lens_k, too",
        )


def refuse_recurrence(config: Any, arguments: Mapping[str, Any], opens: Tensor) -> None:
    """Unless every kernel is told of each token, [B, S], that opens a sample."""
    if not _recurs(config):
        return
    # By module, since a model from the Hub may have the `model_type` of one whose code it does not share.
    architecture = type(config).__module__.removeprefix("transformers.models.").split(".")[0]
    taken = TAKEN.get(architecture, ()) if _FALLBACKS_RAISE else ()
    mixed = torch.zeros_like(opens) if taken else opens
    for name in taken:
        mixed = mixed | (opens & ~_cuts(arguments, name, opens))
    refuse_if(
        mixed.any(),
        "several samples share a row, but this model's recurrent or convolution layers would mix them; give it one "
        "sample a row" + (f", or mark where each starts by {' and '.join(taken)}" if taken else ""),
    )


def _recurs(config: Any) -> bool:
    return any(kind in _RECURRENT for kind in getattr(config, "layer_types", None) or ())


def _cuts(arguments: Mapping[str, Any], name: str, like: Tensor) -> Tensor:
    """[B, S]: the tokens at which this argument starts a sample after another in the same step."""
    marks, (batch, count) = arguments.get(name), like.shape
    if marks is None or (name == "seq_idx" and marks.shape != like.shape):
        return torch.zeros_like(like)
    cuts = changes(marks) if name == "seq_idx" else _samples.at_offsets(marks, (batch, count, count))
    return cuts.to(like.device)
