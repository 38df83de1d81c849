"""The scripts in examples/ as modules."""

import importlib.util
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def load(name):
    spec = importlib.util.spec_from_file_location(name, CHECKOUT / "examples" / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


engine = load("engine")
