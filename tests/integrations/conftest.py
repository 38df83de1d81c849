"""Each test of a tiny model runs in float32 on the CPU, and in bfloat16 on the CPU and on a GPU."""

import pytest
import torch

from harken.integrations.transformers import register
from integrations.models import Target

TARGETS = {"cpu": Target("cpu", torch.float32), "cpu_bfloat16": Target("cpu", torch.bfloat16)}
if torch.cuda.is_available():
    TARGETS["cuda"] = Target("cuda", torch.bfloat16)


@pytest.fixture(params=TARGETS.values(), ids=TARGETS.keys())
def target(request: pytest.FixtureRequest) -> Target:
    return request.param


@pytest.fixture(autouse=True)
def _registered_and_seeded() -> None:
    register()
    torch.manual_seed(0)
