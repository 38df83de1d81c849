"""The cpu provider copies a bias whose heads are innermost, several heads at a time. That must change no bit."""

import pytest
import torch

from contract.calls import dense, every_option, packed, random_batch, run
from contract.conftest import TARGETS
from contract.formula import check
from contract.masks import heads_first, random_mask, with_mask, with_ranges


@pytest.fixture(params=[target for target in TARGETS if target.provider == "cpu"], ids=str)
def cpu(request, monkeypatch):
    monkeypatch.setenv("HARKEN_CPU_ISA", request.param.instruction_set)
    threads = torch.get_num_threads()
    yield request.param
    torch.set_num_threads(threads)


def assert_same_bits_with_heads_innermost(cpu, call, want):
    innermost = call["attn_mask"].movedim(-3, -1).contiguous().movedim(-1, -3)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert run(cpu, call | {"attn_mask": innermost}).same_bits(want), threads


@pytest.mark.parametrize(
    ("lengths", "heads", "dtype", "options"),
    [
        ((49, 49), (6, 6), torch.float32, {}),
        ((130, 141), (13, 13), torch.bfloat16, {"causal": True}),
        ((90, 300), (15, 3), torch.float16, every_option(15)),
        ((17, 5), (8, 8), torch.float16, {"causal": True}),
        ((30, 70), (3, 3), torch.float32, {}),
        ((100, 2100), (9, 9), torch.float32, {}),
    ],
    ids=["windows", "odd-heads", "groups", "few-keys", "few-heads", "more-than-fits"],
)
def test_dense(cpu, lengths, heads, dtype, options):
    call = dense(random_batch(cpu, [lengths] * 2, heads, (16, 8), **options))
    call["attn_mask"] = random_mask((1, heads[0], *lengths), dtype)
    assert_same_bits_with_heads_innermost(cpu, call, run(cpu, call))


@pytest.mark.parametrize("width", [7, 150, 333])
@pytest.mark.parametrize("ranges", [False, True])
def test_the_last_keys_of_packed_sequences(cpu, width, ranges):
    batch = random_batch(cpu, [(1, 200), (60, 0), (70, 290), (25, 40)], (10, 5), (16, 8))
    batch = with_mask(with_ranges(batch) if ranges else batch, width, torch.float32, 10)
    call = heads_first(packed(batch))
    assert_same_bits_with_heads_innermost(cpu, call, check(cpu, batch, call))
