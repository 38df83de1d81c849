"""Settings shared by all Python tests."""

import gc

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("contract.calls", "contract.formula", "contract.gradients")

gc.set_threshold(50_000)  # PyTorch's and transformers' modules make every collection slow.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--random-calls", type=int, default=10, help="seeded random calls for each provider and type")


@pytest.fixture(autouse=True)
def _default_environment(monkeypatch):
    monkeypatch.delenv("HARKEN_PROVIDER", raising=False)
    monkeypatch.delenv("HARKEN_CHECK", raising=False)
    monkeypatch.delenv("HARKEN_CPU_ISA", raising=False)
