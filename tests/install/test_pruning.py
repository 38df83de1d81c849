"""A build that names its providers compiles no other's sources."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def configure(folder, **options):
    definitions = [f"-DHARKEN_{name.upper()}={value}" for name, value in options.items()]
    return subprocess.run(["cmake", "-S", CHECKOUT, "-B", folder, *definitions], capture_output=True, text=True)


def compiled_providers(folder):
    commands = json.loads((folder / "compile_commands.json").read_text())
    return {name for command in commands for name in re.findall(r"src/providers/(\w+)/", command["file"])}


needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")


@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(n, marks=needs_nvcc) for n in ("hopper", "ampere", "portable"))]
)
def test_one_provider(name, tmp_path):
    assert configure(tmp_path, providers=name, archs="all").returncode == 0
    assert compiled_providers(tmp_path) == {name, "reference"}


@needs_nvcc
def test_architectures_choose_providers(tmp_path):
    for archs, names in {"75": {"portable"}, "80,120": {"ampere", "portable"}}.items():
        assert configure(tmp_path, providers="", archs=archs).returncode == 0
        assert compiled_providers(tmp_path) == {*names, "cpu", "reference"}
    assert "names hopper, but it runs on none" in configure(tmp_path, providers="hopper").stderr


@needs_nvcc
def test_a_smoke_build_compiles(tmp_path):
    """Its host code and one instance stand for the rest, which take minutes."""
    assert configure(tmp_path, providers="hopper", smoke="ON").returncode == 0
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    picked = [x for x in commands if re.search(r"hopper/(provider.cpp|forward_decode_BFLOAT16.cu)$", x["file"])]
    assert len(picked) == 2
    for command in picked:
        assert "-DHARKEN_SMOKE" in command["command"]
        subprocess.run(command["command"], shell=True, cwd=command["directory"], check=True)
