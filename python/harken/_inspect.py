"""What this build and this machine offer, and who would run a call."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from harken import _attention, _native
from harken._dispatch import DryRun
from harken._errors import InvalidArgument, Unsupported


@dataclass(frozen=True)
class Provider:
    """An implementation of attention. `reason` says why it is not available, and is None if it is."""

    name: str
    available: bool
    reason: str | None


@dataclass(frozen=True)
class Device:
    """A device, named as PyTorch names it."""

    name: str
    description: str


@dataclass(frozen=True)
class Explanation:
    """The provider that would run a call, or None, and for each of the others why it would not."""

    provider: str | None
    refusals: dict[str, str]

    def __str__(self) -> str:
        verdict = f"{self.provider or 'No provider'} would run this call."
        return "\n".join([verdict, *(f"  {name}: {reason}" for name, reason in self.refusals.items())])


def _until_none(lookup: Callable[[int], str | None]) -> Iterator[str]:
    for index in itertools.count():
        if (text := lookup(index)) is None:
            return
        yield text


def providers() -> list[Provider]:
    """The providers of this build and its plug-ins, best first."""
    reasons = {name: _native.why_unavailable(name) for name in _until_none(_native.provider_name)}
    return [Provider(name, reason is None, reason) for name, reason in reasons.items()]


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Adds the providers of a plug-in's library. `import harken_torch` does so for `aten` and `linked`."""
    _native.load_plugin(os.fsencode(path))


def devices() -> list[Device]:
    """The CPU, then the GPUs that this build can see."""
    gpus = _until_none(partial(_native.device_name, _native.GPU_TYPE))
    cpu = Device("cpu", _native.device_name(_native.CPU, 0) or "CPU")
    return [cpu, *(Device(f"{_native.GPU_NAME}:{index}", description) for index, description in enumerate(gpus))]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says who would run `function(*args, **kwargs)` and why the others would not. Runs and writes nothing.

    Raises:
        InvalidArgument: The call is wrong whoever runs it.
    """
    if getattr(function, "__module__", None) != _attention.__name__:
        raise InvalidArgument(f"function is {function!r}; expected one of harken's attention functions")
    named = kwargs.pop("provider", None)
    try:
        chosen, failure = function(*args, **kwargs, provider=DryRun(named)), ""
    except Unsupported as error:
        chosen, failure = None, str(error)

    refusals = {}
    for name in _until_none(_native.provider_name):
        if name == chosen:
            continue
        try:
            function(*args, **kwargs, provider=DryRun(name))
            refusals[name] = f"it could, but {f'{chosen} is preferred' if chosen else failure}"
        except Unsupported as error:
            refusals[name] = str(error)
    return Explanation(chosen, refusals)
