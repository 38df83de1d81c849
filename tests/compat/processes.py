"""Programs that see the stand-in as a user's would."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE = CHECKOUT / "compat" / "flash-attn"


def run(*command, **variables):
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def python(site, *arguments):
    return run(sys.executable, *arguments, PYTHONPATH=os.pathsep.join([str(site), *sys.path]))
