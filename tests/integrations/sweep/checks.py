"""What is compared. Each check runs a model and returns its results by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from integrations.sweep.calls import CALLS
from integrations.sweep.inputs import Inputs
from integrations.sweep.overrides import PARTS

Results = dict[str, Tensor]
SAMPLES, STEPS = [4, 9], 3


def outputs(model: Any, inputs: Inputs) -> Tensor:
    """The first result that has a gradient, and for a pair of towers the result of each. Padding counts too."""
    call = CALLS.get(type(model).__name__)
    result = call(model, **inputs) if call else model(**inputs)
    found = [result] if isinstance(result, Tensor) else list(result.values() if isinstance(result, Mapping) else result)
    found = [x for part in found for x in (part if isinstance(part, list | tuple) else [part])]
    found = [x for x in found if isinstance(x, Tensor) and x.requires_grad and x.ndim]
    embeddings = [getattr(result, name, None) for name in ("text_embeds", "image_embeds")]
    return torch.cat([x.flatten().float() for x in (found[0], *embeddings) if x is not None]).nan_to_num(
        torch.nan, 0, 0
    )


def with_gradients(model: Any, result: Tensor) -> Results:
    weights = torch.randn(len(result), generator=torch.Generator().manual_seed(0)).to(result.device)
    gradients = torch.autograd.grad(result @ weights, list(model.parameters()), materialize_grads=True)
    return {"outputs": result.detach(), "gradients": torch.cat([x.flatten().float() for x in gradients])}


def forward(model: Any, inputs: Inputs) -> Results:
    return with_gradients(model, outputs(model, inputs))


def cached(kind: str) -> Callable[[Any, Inputs], Results]:
    def generate(model: Any, inputs: Inputs) -> Results:
        inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids" and "encoder_" not in name}
        if "input_ids" in inputs and "attention_mask" in inputs:
            inputs["attention_mask"] = inputs["attention_mask"].cummax(1).values  # Only the left padding.
        result = model.generate(
            **inputs,
            max_new_tokens=STEPS,
            prefix_allowed_tokens_fn=lambda row, so_far: [5 + row + len(so_far) % 7],
            do_sample=False,
            decoder_start_token_id=1,
            num_beams=1,
            use_cache=True,
            cache_implementation=None if kind == "dynamic" else kind,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(result.logits).flatten().float().nan_to_num(torch.nan, 0, 0)}

    return generate


def packed(model: Any, inputs: Inputs) -> Results:
    positions = torch.cat([torch.arange(length) for length in SAMPLES]).to(model.device)
    return forward(model, {"input_ids": inputs["input_ids"][:1], "position_ids": positions[None]})


def apart(model: Any, inputs: Inputs) -> Results:
    """What `packed` must give."""
    samples = inputs["input_ids"][:1].split(SAMPLES, 1)
    results = [outputs(model, {"input_ids": x, "position_ids": torch.ones_like(x).cumsum(1) - 1}) for x in samples]
    if len(results[0]) * SAMPLES[1] != len(results[1]) * SAMPLES[0]:
        raise ValueError("the model has no result for each token")
    return with_gradients(model, torch.cat(results))


def applicable(model: Any, inputs: Inputs) -> dict[str, tuple[Callable[..., Results], Callable[..., Results]]]:
    """For each check, what harken runs and what eager attention does."""
    checks = {"forward": (forward, forward)}
    if model.can_generate():
        checks |= {f"{kind} cache": (cached(kind),) * 2 for kind in ("dynamic", "static")}
    if (
        "input_ids" in inputs
        and "decoder_input_ids" not in inputs
        and "position_ids" in inspect.signature(model.forward).parameters
        and model.config.model_type not in PARTS  # Their text never reaches harken.
    ):
        checks["packing"] = packed, apart
    return checks
