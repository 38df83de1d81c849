"""`harken check` from start to end."""

import shlex
from collections.abc import Sequence

from rich.console import Console
from rich.progress import track

import harken
from harken import InvalidArgument, Unsupported
from harken.check.compare import Outcome, compare
from harken.check.problem import Problem
from harken.terminal import open_console, plain_table

MISSES_SHOWN = 12


def run(
    problems: Sequence[Problem], cases: Sequence[str], named_providers: Sequence[str], seed: int, given: Sequence[str]
) -> bool:
    """Whether every call was within the bound. `given` are the command's arguments that make the same problems."""
    console, errors = open_console(), open_console(stderr=True)
    names = [problem.name for problem in problems]
    for case in cases:
        if case not in names:
            raise InvalidArgument(f"--case is {case!r}; expected one of {', '.join(names)}")
    providers = _providers(console, named_providers)
    chosen = [problem for problem in problems if not cases or problem.name in cases]
    progress = track(chosen, "Checking", console=errors, transient=True, disable=not errors.is_terminal)
    outcomes = [outcome for problem in progress for outcome in compare(problem, providers, seed)]
    lack = "does not take " + ("float32" if all(x.dtype == "float32" for x in chosen) else "these calls")
    if not outcomes:
        raise Unsupported(f"nothing was checked: {', '.join(providers)} {lack}")

    _print_worst(console, outcomes)
    for provider in providers:
        if all(outcome.provider != provider for outcome in outcomes):
            console.print(f"{provider} was not checked: it {lack}")
    misses = [outcome for outcome in outcomes if outcome.missed]
    for miss in misses[:MISSES_SHOWN]:
        again = ["harken", "check", *given, f"--seed={seed}", f"--provider={miss.provider}", f"--case={miss.problem}"]
        console.print(f"MISS {miss.provider}, {miss.problem}, {miss.layout}: {_explain(miss)}\n  {shlex.join(again)}")
    verdict = f"{len(misses)} of {len(outcomes)} calls missed" if misses else f"All {len(outcomes)} calls are within"
    console.print(f"{verdict} the bound.")
    return not misses


def _providers(console: Console, named: Sequence[str]) -> list[str]:
    known = {provider.name: provider for provider in harken.providers()}
    for name in named:
        if name not in known:
            raise InvalidArgument(f"--provider is {name!r}; expected one of {', '.join(known)}")
        if not known[name].available:
            raise Unsupported(f"{name} is unavailable: {known[name].reason}")
    wanted = [provider for provider in known.values() if not named or provider.name in named]
    for provider in wanted:
        if not provider.available:
            console.print(f"{provider.name} is unavailable: {provider.reason}")
    return [provider.name for provider in wanted if provider.available]


def _print_worst(console: Console, outcomes: Sequence[Outcome]) -> None:
    groups: dict[tuple[str, str, str], list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault((outcome.provider, outcome.dtype, outcome.layout), []).append(outcome)
    headings = ("provider", "type", "layout", "calls", "error", "bound", "share", "lse share", "worst case")
    table = plain_table(*headings, numbers=range(3, 8))
    for key, group in sorted(groups.items()):
        worst = max(group, key=lambda outcome: outcome.share)
        lse = max((outcome.lse_share for outcome in group if outcome.lse_share is not None), default=None)
        errors = f"{worst.error:.1e}", f"{worst.bound:.1e}", f"{worst.share:.1%}", "-" if lse is None else f"{lse:.1%}"
        style = "red" if any(outcome.missed for outcome in group) else None
        table.add_row(*key, str(len(group)), *errors, worst.problem, style=style)
    console.print(table)


def _explain(miss: Outcome) -> str:
    if miss.failure:
        return miss.failure
    if miss.share > 1:
        return f"{miss.where} has error {miss.error:.2e}, and its bound is {miss.bound:.2e}"
    return f"lse is off by {miss.lse_share:.3g} times its bound"
