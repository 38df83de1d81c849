"""examples/engine.py as a module."""

import importlib.util
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]

_spec = importlib.util.spec_from_file_location("engine", CHECKOUT / "examples" / "engine.py")
engine = sys.modules["engine"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(engine)
