"""Gives a public function its body, which passes on every parameter under its own name. So none can be forgotten.

`locals()` would do the same, but it takes a microsecond and PyTorch 2.11 cannot trace it. So the body is written out,
as dataclasses do with `__init__`. For `def f(q, softcap=0.0, out=None)` it is:

    if compiled := is_compiled(q):
        call = {"q": q, "softcap": softcap, "out": out}
    else:
        call = {"q": q}
        if softcap is not default_softcap: call["softcap"] = softcap
        if out is not None: call["out"] = out
    return dispatch(operation, q, call, compiled)

Leaving out the defaults saves an eager call most of that microsecond. The compiler cannot ask `is` of every value.
"""

import functools
import inspect
import linecache
from collections.abc import Callable
from typing import Any, TypeVar

from harken._dispatch import dispatch, is_compiled
from harken._fields import DEFAULTS, Call

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _body(names: list[str], defaults: dict[str, Any], prepares: bool) -> list[str]:
    def literal(some: list[str]) -> str:
        return "{" + ", ".join(f'"{name}": {name}' for name in some) + "}"

    spelt = {name: "None" if value is None else f"default_{name}" for name, value in defaults.items()}
    return [
        f"if compiled := is_compiled({names[0]}):",
        f"    call = {literal(names)}",
        "else:",
        f"    call = {literal([name for name in names if name not in defaults])}",
        *(f'    if {name} is not {default}: call["{name}"] = {name}' for name, default in spelt.items()),
        "prepare(call)" if prepares else "",
        f"return dispatch(operation, {names[0]}, call, compiled)",
    ]


def by_name(operation: int, prepare: Callable[[Call], None] | None = None) -> Callable[[_Function], _Function]:
    """`prepare` may turn parameters that are not fields into fields."""

    def decorate(function: Any) -> Any:
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([x.replace(default=x.empty, annotation=x.empty) for x in parameters])
        defaults = {x.name: x.default for x in parameters if x.name in DEFAULTS and x.default == DEFAULTS[x.name]}
        body = _body(list(bare.parameters), defaults, prepare is not None)
        source = f"def {function.__name__}{bare}:\n" + "".join(f"    {line}\n" for line in body)
        file = f"<harken.{function.__name__}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # For tracebacks.

        scope = {"dispatch": dispatch, "is_compiled": is_compiled, "operation": operation, "prepare": prepare}
        scope |= {f"default_{name}": value for name, value in defaults.items()}
        exec(compile(source, file, "exec"), scope)
        whole: Any = scope[function.__name__]
        whole.__defaults__, whole.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        functools.update_wrapper(whole, function)
        del whole.__wrapped__  # Whoever unwrapped it would find a function that does nothing.
        return whole

    return decorate
