"""How to run the models that take more than tensors, or that reach some attention layers only outside `forward`."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _beside(model: Any, name: str) -> Any:
    return getattr(sys.modules[type(model).__module__], name)


def _before_the_heads(model: Any, run: Callable[[], object]) -> Tensor:
    """What a mask decoder's layers last gave. Its heads blur attention, and rounding changes which mask they pick."""
    found = []
    with model.mask_decoder.transformer.register_forward_hook(lambda _, __, result: found.append(result)):
        run()
    return torch.cat([x.flatten() for x in found[-1][:2]])


def _track(model: Any, video: Tensor, mask: Tensor) -> Tensor:
    """Follows an object from its mask in the first frame, as only later frames attend to a memory."""
    places = dict.fromkeys(["inference_device", "inference_state_device", "video_storage_device"], video.device)
    session = _beside(model, type(model).__name__.replace("Model", "InferenceSession"))
    session = session(video, dtype=video.dtype, **places)
    session.add_mask_inputs(session.obj_id_to_idx(0), 0, mask)
    session.obj_with_new_inputs = [0]
    step = inspect.unwrap(type(model).forward)  # Without its inference_mode, so that there are gradients.
    # Rounding must not decide whether the object is there.
    with model.mask_decoder.pred_obj_score_head.register_forward_hook(lambda _, __, score: score + 9):
        return _before_the_heads(model, lambda: [step(model, session, frame) for frame in range(len(video))])


def _fold(model: Any, noisy_coords: Tensor, noise_level: Tensor, **inputs: Tensor) -> Tensor:
    """The trunk and one step of the denoiser, which `fold` runs only without gradients."""
    atoms = {name: inputs.pop(name) for name in list(inputs) if name.startswith(("ref_", "atom_"))}
    trunk = model(**inputs, atom_inputs=_beside(model, "EsmFold2AtomInputs")(**atoms))
    found = trunk.atom_inputs, trunk.pair_states, trunk.relative_position_encoding, trunk.single_inputs
    conditioning = model.structure_head.prepare_conditioning(*found, inputs["attention_mask"])
    return model.structure_head(noisy_coords, noise_level, conditioning)


def _decode(model: Any, **inputs: Tensor) -> Tensor:
    """Only the decoder has such layers, and the quantizer before it would make a jump of any rounding."""
    return model.decode(**inputs).audio_values


CALLS: dict[str, Callable[..., Tensor]] = {
    "EdgeTamModel": lambda model, **inputs: _before_the_heads(model, lambda: model(**inputs)),
    "EdgeTamVideoModel": _track,
    "EsmFold2Model": _fold,
    # Without the quantizer between them, which rounds and has no gradient.
    "LiquidCodecModel": lambda model, **inputs: model.decoder(model.encoder(**inputs).latents).audio_values,
    "NeuCodecModel": _decode,
    "Sam2VideoModel": _track,
    "Sam3TrackerVideoModel": _track,
    # Its graph comes with its weights. Without them every node of the mesh is alike, and only one is read.
    "WeatherNext2Model": lambda model, **inputs: model.mesh_transformer(**inputs),
    "Xcodec2Model": _decode,
}
