"""Finds the architectures, builds models that between them hold each one's attention layers, and judges them."""

import copy
import importlib
import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from harken import Unsupported
from harken.integrations.transformers import register
from integrations.models import Target, relative_error
from integrations.sweep import checks, configs
from integrations.sweep.inputs import Inputs, guesses
from integrations.sweep.overrides import PARTS, REFERENCES, SKIPPED

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
MOST_PARAMETERS = 60_000_000


@dataclass
class Report:
    layers: set[str]  # The architecture's classes that call the interface.
    reached: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # Why eager attention gave nothing to compare with.


def architectures() -> dict[str, str]:
    """Their names and modules."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return {
        file.stem.removeprefix("modeling_"): f"transformers.models.{file.parent.name}.{file.stem}"
        for file in files
        if INTERFACE in file.read_text()
    }


def sweep(module_name: str, target: Target) -> Report:
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        return Report(set(), obstacles=[_brief(error)])
    classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module_name]
    report = Report({kind.__name__ for kind in classes if _calls_the_interface(kind)})
    for kind in sorted((x for x in classes if issubclass(x, PreTrainedModel) and "forward" in vars(x)), key=_rank):
        if kind.__name__ in SKIPPED:
            continue
        if report.layers - report.reached and (found := _first_that_runs(kind, report)) is not None:
            _judge(*found, target, report)
    return report


def _calls_the_interface(kind: type) -> bool:
    methods = (inspect.unwrap(x) for x in vars(kind).values() if inspect.isfunction(x))
    return any(INTERFACE in method.__code__.co_names for method in methods)


def _rank(kind: Any) -> int:
    """Models that generate come first, and then those without a head for some task."""
    return 0 if kind.can_generate() else 2 if "For" in kind.__name__ else 1


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _build(kind: Any, config: Any, attention: str | dict[str, str]) -> Any:
    torch.manual_seed(0)
    return kind._from_config(
        copy.deepcopy(config), attn_implementation=attention, experts_implementation="eager"
    ).eval()


def _config(kind: Any, heads: int) -> Any:
    annotated = inspect.get_annotations(inspect.unwrap(kind.__init__)).get("config")
    is_config = isinstance(annotated, type) and annotated is not PreTrainedConfig
    config = configs.shrink((annotated if is_config else kind.config_class)(), heads)
    if hasattr(config, "add_cross_attention") and kind.can_generate():
        config.is_decoder = config.add_cross_attention = True
    return config


def _first_that_runs(kind: Any, report: Report) -> tuple[Any, Any, Inputs] | None:
    """A model on eager attention that holds a layer not yet reached, its config and its inputs."""
    obstacles = []
    for heads in (2, 4):
        try:
            config = _config(kind, heads)
            with torch.device("meta"):
                outline = _build(kind, config, "eager")
            held = {base.__name__ for part in outline.modules() for base in type(part).__mro__}
            if not held & (report.layers - report.reached):
                return None
            if outline.num_parameters() > MOST_PARAMETERS:
                raise MemoryError(f"it has {outline.num_parameters():,} parameters")
            model = _sharpened(_build(kind, config, REFERENCES.get(kind.config_class.model_type, "eager")))
        except Exception as error:
            obstacles.append(_brief(error))
            continue
        for inputs in guesses(model):
            try:
                if checks.outputs(model, inputs).isfinite().all():
                    return model, config, inputs
                obstacles.append("its outputs are not finite")
            except Exception as error:
                obstacles.append(_brief(error))
    report.obstacles.append(
        f"{kind.__name__}: {'; '.join(list(dict.fromkeys(obstacles))[:2]) or 'no inputs are known'}"
    )
    return None


@torch.no_grad()
def _sharpened(model: Any) -> Any:
    """Weights under which attention matters: as they start, scores are near zero, and many gates are shut."""
    for part in model.modules():
        for parameter in part.parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            if isinstance(part, torch.nn.Linear) and parameter.ndim == 2:
                parameter.normal_(std=0.7 * parameter.shape[1] ** -0.5)
            elif parameter.numel() and parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.2)
        if (
            isinstance(scale := getattr(part, "scaling", None), float | int)
            and scale == 1
            and hasattr(getattr(part, "q_norm", None), "weight")
        ):
            part.q_norm.weight *= 2 * len(part.q_norm.weight) ** -0.5  # Gemma 4 has no other scale for its scores.
    return model.requires_grad_()


def _judge(eager: Any, config: Any, inputs: Inputs, target: Target, report: Report) -> None:
    kind, reached = type(eager), set()
    register()
    attend = AttentionInterface()["harken"]

    def recorded(module: Any, *args: Any, **options: Any) -> Any:
        reached.update(base.__name__ for base in type(module).__mro__)
        return attend(module, *args, **options)

    def run(check: Any, model: Any, dtype: torch.dtype) -> checks.Results:
        torch.manual_seed(0)  # Some models draw noise.
        with torch.autocast(target.device, dtype, enabled=dtype != torch.float32):
            return check(model, {name: x.to(target.device) for name, x in inputs.items()})

    try:
        ours = _build(kind, config, PARTS.get(config.model_type, "harken"))
    except Unsupported as error:
        report.failures.append(f"{kind.__name__}: {_brief(error)}")
        return
    ours.load_state_dict(eager.state_dict())
    ours, eager = ours.requires_grad_().to(target.device), eager.to(target.device)
    AttentionInterface.register("harken", recorded)
    for name, (check, reference) in checks.applicable(eager, inputs).items():
        try:
            truth = run(reference, eager, torch.float32)
            own = truth if target.dtype == torch.float32 else run(reference, eager, target.dtype)
            if not all(x.isfinite().all() and x.any() for x in (*truth.values(), *own.values())):
                raise ArithmeticError("its results are zero or not finite")
        except Exception as error:
            report.obstacles.append(f"{kind.__name__}, {name}: {_brief(error)}")
            continue
        try:
            for part, result in run(check, ours, target.dtype).items():
                error, bound = (
                    relative_error(result, truth[part]),
                    max(5e-5, 2 * relative_error(own[part], truth[part])),
                )
                assert error <= bound, f"the error of its {part} is {error:.1e}, and the bound {bound:.1e}"
        except Exception as error:
            if name == "packing" and isinstance(error, Unsupported) and "several samples" in str(error):
                report.refused.add(name)
            else:
                report.failures.append(f"{kind.__name__}, {name}: {_brief(error)}")
        else:
            report.passed |= {name} if reached else set()
    report.reached |= reached & report.layers
    register()
