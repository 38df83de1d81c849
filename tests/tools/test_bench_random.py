"""The seeded suites, and the check and the cost of modified scores."""

from dataclasses import replace

import pytest
import torch

from harken.bench import cases, implementations, random_suite, selection
from harken.bench.inputs import Inputs, Sample, WrongOutputError

SMALL = cases.Case("small", "random-modifiers", [3, 1, 70], [40, 17, 90], 6, 2, 16, "paged", 4, True, sharpness=3.0)


def test_the_suite_repeats_and_covers_its_ranges():
    suite = selection.select(["random"], [], False)["random"]
    assert suite == random_suite.suites()["random"] != random_suite.suites(seed=1)["random"]
    assert len({case.name for case in suite}) == 48
    assert {case.heads_q // case.heads_kv for case in suite} == set(range(1, 17))
    assert {40, 96, 256} < {case.head_dim for case in suite}
    assert {1, 100, 256} < {case.page_size for case in suite}
    assert {case.dtype for case in suite} == {"bfloat16", "float16"}


@pytest.mark.parametrize("modifier", cases.MODIFIERS)
def test_an_output_that_ignores_the_modifier_is_wrong(modifier):
    plain, modified = (Inputs(replace(SMALL, modifier=name), torch.device("cpu")) for name in ("", modifier))
    attend, sample = implementations.LOADERS["harken"](), Sample(modified)
    sample.check(attend(modified)())
    with pytest.raises(WrongOutputError, match="times the bound"):
        sample.check(attend(plain)())


def test_a_modifier_is_timed_against_its_plain_twin(harken_command, monkeypatch):
    twins = [SMALL, replace(SMALL, name="small+alibi", modifier="alibi")]
    monkeypatch.setattr(random_suite, "suites", lambda: {"random-modifiers": twins})
    run = harken_command("bench", "--device=cpu", "--suite=random-modifiers")
    assert run.status == 0
    assert "and at worst" in run.out
    assert "sdpa unsupported: a modifier's cost" in run.out
