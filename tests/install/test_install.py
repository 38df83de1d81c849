"""Install harken as a user does, into a new environment, and run its main job away from the checkout."""

import os
import shutil
import subprocess
import sysconfig
import tarfile
import venv
from functools import partial
from pathlib import Path

import pytest
from hiding import hide_nvcc

import harken

CHECKOUT = Path(__file__).resolve().parents[2]

DESCRIBE = """
import importlib.metadata, importlib.resources, importlib.util, sys
import harken

assert harken.__file__.startswith(sys.prefix), harken.__file__
assert importlib.util.find_spec("torch") is None
assert "Tag: cp310-abi3-" in importlib.metadata.distribution("harken").read_text("WHEEL")
for name in ("py.typed", "_native.pyi"):
    assert (importlib.resources.files("harken") / name).is_file(), name
for name in ("workloads.json", "cpu-workloads.json", "models.json", "h100-peers.csv", "h100-model-peers.csv"):
    assert (importlib.resources.files("harken.bench") / name).read_text().count("\\n") > 1, name
print(*(provider.name for provider in harken.providers()))
"""


def run_installed(folder, environment, program, *arguments):
    command = [folder / "venv" / "bin" / program, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_run(source, folder, environment):
    """The providers of the installed package."""
    run = partial(run_installed, folder, environment)
    venv.create(folder / "venv", with_pip=True)
    run("pip", "install", "--no-compile", source)
    assert "reference" in run("harken", "info")
    run("python", shutil.copy(CHECKOUT / "examples" / "paged.py", folder))
    providers = run("python", "-c", DESCRIBE).split()

    # The README needs PyTorch, which is too large to install again. This puts it behind the new environment's packages.
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    run("python", "-m", "pytest", f"{CHECKOUT}/tests/tools/test_docs.py::test_examples_run[README.md]")
    return providers


@pytest.fixture
def environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("HARKEN_", "PYTHONPATH"))}


def test_the_wheel(tmp_path, environment):
    (wheel,) = CHECKOUT.glob("dist/harken-*.whl")  # From `make wheel`.
    assert wheel.stat().st_size <= 40e6
    assert install_and_run(wheel, tmp_path, environment) == [provider.name for provider in harken.providers()]

    # It needs neither PyTorch's OpenMP library nor the system's.
    maps = run_installed(tmp_path, environment, "python", "-c", "import harken; print(open('/proc/self/maps').read())")
    loaded = {Path(word) for word in maps.split() if "libgomp" in word}
    assert loaded == set(tmp_path.glob("venv/lib/*/site-packages/harken/lib/libgomp.so.1"))


def test_the_sdist_without_nvcc(tmp_path, environment):
    (sdist,) = CHECKOUT.glob("dist/harken-*.tar.gz")
    with tarfile.open(sdist) as archive:
        files = {member.name.partition("/")[2] for member in archive}
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    assert files - set(subprocess.check_output(command, cwd=CHECKOUT, text=True).splitlines()) == {"PKG-INFO"}
    hide_nvcc(environment, tmp_path)
    assert install_and_run(sdist, tmp_path, environment) == ["cpu", "reference"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_the_git_url_with_one_gpu_provider(tmp_path, environment):
    environment |= {"HARKEN_PROVIDERS": "portable", "HARKEN_ARCHS": "75"}
    assert install_and_run(f"git+{CHECKOUT.as_uri()}", tmp_path, environment) == ["portable", "reference"]
