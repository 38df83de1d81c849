"""The `harken` command. Exit status 1 means that something was found wrong, and 2 that the command could not run."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import harken
from harken._extras import require
from harken.terminal import open_console, plain_table

app = typer.Typer(help="Exact attention for transformers.", add_completion=False, no_args_is_help=True)

PAGE_SIZE = 16
HEADS_FIRST = {"bshd": False, "bhsd": True}
CPU_SHAPE = "1,4,256,256,64"  # The suites take minutes.
# Written out, or every command would import NumPy and build the suites as it starts. A test keeps it true.
SUITE_HELP = (
    "Suites to time. For a GPU: sweep, dense, varlen, paged-prefill, decode, mixed, backward, fp8-cache, fp8-compute,"
    " mla, sparse, head-512, masks, shared-prefix, small-decode, training, random, random-modifiers. For the CPU:"
    " cpu-prefill, cpu-packed, cpu-decode, cpu-backward, cpu-masks, cpu-shared-prefix, cpu-decode-fp8. Default: sweep,"
    " dense, varlen, paged-prefill, decode, mixed on a GPU, and one small shape on the CPU."
)


def _names(values: list[str] | None) -> list[str]:
    """The names in an option that may be both repeated and comma-separated."""
    return [name.strip() for value in values or [] for name in value.split(",")]


def _window(text: str | None) -> tuple[int, int]:
    try:
        left, right = (-1, -1) if text is None else map(int, text.split(","))
    except ValueError:
        raise harken.InvalidArgument(f"--window is {text!r}; expected two integers LEFT,RIGHT") from None
    return left, right


def _print_version(wanted: bool) -> None:
    if wanted:
        open_console().print(f"harken {harken.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def info() -> None:
    """Print the version, the devices and the providers."""
    console = open_console()
    console.print(f"harken {harken.__version__}")
    devices = plain_table("device", "description")
    for device in harken.devices():
        devices.add_row(device.name, device.description)
    providers = plain_table("provider", "status")
    for provider in harken.providers():
        providers.add_row(provider.name, "available" if provider.available else f"unavailable: {provider.reason}")
    for table in (devices, providers):
        console.print()
        console.print(table)


@app.command()
def check(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Your own q, k and v, in a .safetensors, .pt or .npz file."),
    ] = None,
    *,
    provider: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Providers to check. Default: all that are available.")
    ] = None,
    case: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this case. Repeatable.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the built-in calls and the order of pages.")] = 0,
    layout: Annotated[
        str | None, typer.Option(metavar="bshd|bhsd", help="For FILE: tokens before heads, or after them.")
    ] = None,
    causal: Annotated[bool, typer.Option("--causal", help="For FILE: a causal mask.")] = False,
    window: Annotated[str | None, typer.Option(metavar="LEFT,RIGHT", help="For FILE: window_size.")] = None,
    scale: Annotated[float | None, typer.Option(help="For FILE: softmax_scale.")] = None,
    softcap: Annotated[float | None, typer.Option(help="For FILE: softcap.")] = None,
    page_size: Annotated[
        int | None, typer.Option(min=1, max=65536, help="For FILE: the page size. Default: 16.")
    ] = None,
) -> None:
    """Check the providers against float64, on built-in calls or on your own tensors."""
    from harken.check import command, matrix, tensor_file

    if layout is not None and layout.lower() not in HEADS_FIRST:
        raise harken.InvalidArgument(f"--layout is {layout!r}; expected bshd or bhsd")
    values = {"--layout": layout, "--window": window, "--scale": scale, "--softcap": softcap, "--page-size": page_size}
    given = ["--causal"] * causal + [f"{flag}={value}" for flag, value in values.items() if value is not None]
    if file is None:
        if given:
            raise harken.InvalidArgument(f"{given[0]} applies to a FILE; the built-in calls set their own options")
        problems = matrix.problems(seed)
    else:
        options = {"causal": causal, "window_size": _window(window), "softmax_scale": scale, "softcap": softcap or 0.0}
        problems, notes = tensor_file.load(
            file, options, page_size or PAGE_SIZE, HEADS_FIRST[layout.lower()] if layout else None
        )
        open_console().print(notes)
        given.insert(0, str(file.absolute()))
    if not command.run(problems, case or [], _names(provider), seed, given):
        raise typer.Exit(1)


@app.command()
def bench(
    *,
    suite: Annotated[list[str] | None, typer.Option(metavar="A,B", help=SUITE_HELP)] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="B,H,Sq,Sk,D", help="A dense call. Repeatable.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Give each --shape a causal mask.")] = False,
    case: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Only the cases whose names contain one of these texts.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Types to time. Default: the case's; all in CPU suites.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the first GPU, if any.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Implementations to time, such as harken,cudnn,sdpa.")
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:FUNCTION", help="One more peer, called like flash_attn_func. Repeatable."),
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every result to a CSV file.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the rates: .png, .svg or .pdf.")] = None,
    host_time: Annotated[
        bool, typer.Option("--host-time", help="Instead, time how long small eager calls keep the CPU.")
    ] = False,
) -> None:
    """Time harken beside other libraries (peers). Nothing is timed before it is checked."""
    from harken.bench import export, selection

    if host_time and any([suite, shape, causal, case, dtype, only, peer, csv, plot]):
        raise harken.InvalidArgument("--host-time has its own calls, and takes no option but --device")
    suites = selection.select(_names(suite), shape or [], causal, _names(dtype))
    export.check_paths(csv, plot)
    require("torch", "harken bench")
    if plot:
        require("matplotlib", "--plot")
    from harken.bench import command, host, timing

    clock = timing.open_clock(device)
    if host_time:
        raise typer.Exit(0 if host.run(clock) else 1)
    if clock.device.type == "cpu" and not suite and not shape:
        suites = selection.select([], [CPU_SHAPE], causal, _names(dtype))
    if peer:
        sys.path.append(str(Path.cwd()))  # So that `harken` finds the modules that `python -m harken` would.
    if not command.run(selection.containing(suites, _names(case)), clock, _names(only), peer or [], csv, plot):
        raise typer.Exit(1)


@app.command()
def bench_vllm(
    peer: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="vLLM's back ends to compare with. Default: FLASH_ATTN.")
    ] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="vLLM's option of that name, such as fp8.")] = "auto",
) -> None:
    """Time whole jobs in vLLM, on harken and on its own attention. Needs a GPU with 80 GB."""
    from harken.bench import vllm_jobs

    require("vllm", "harken bench-vllm")
    if len(harken.devices()) == 1:
        raise harken.Unsupported("harken bench-vllm needs a GPU, and harken sees none")
    vllm_jobs.run(_names(peer) or ["FLASH_ATTN"], kv_cache_dtype)


def main() -> None:
    try:
        if find_spec("harken_torch"):
            import_module("harken_torch")
        app(prog_name="harken")
    except (harken.Error, OSError, MemoryError) as error:
        open_console(stderr=True).print(f"harken: {error}")
        sys.exit(2)
