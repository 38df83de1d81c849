"""Programs that see a stand-in as a user's would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE, SOURCE_3 = (CHECKOUT / "compat" / name for name in ("flash-attn", "flash-attn-3"))


def run(*command, **variables):
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(source, folder):
    """Has pip install into `folder / "site"`, from a copy so that the build leaves nothing in the checkout."""
    copy = shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", copy)
    return folder / "site"


def python(site, *arguments):
    return run(sys.executable, *arguments, PYTHONPATH=os.pathsep.join([str(site), *sys.path]))
