import pytest
import torch
from vllm.model_executor.models import registry

pytest.register_assert_rewrite("vllm_backend.engines")


@pytest.fixture(autouse=True)
def _seeded_and_quick(monkeypatch):
    torch.manual_seed(0)
    # vLLM would import each architecture in a new process, which takes longer than the test.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
