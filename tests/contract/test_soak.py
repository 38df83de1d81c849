"""Many seeded calls of random shapes, and many repeats of one. `--random-calls` sets how many each target gets."""

import math
import random
from functools import partial

import pytest
import torch

from contract.calls import dense, launch, packed, paged, random_batch, run, sinks, slopes, to_device
from contract.formula import check

CALLS_IN_A_TEST = 10


def pytest_generate_tests(metafunc):
    if "first_seed" in metafunc.fixturenames:
        metafunc.parametrize("first_seed", range(0, metafunc.config.getoption("random_calls"), CALLS_IN_A_TEST))


def random_call(target, seed):
    """A batch, and the function that lays it out."""
    rng = random.Random(f"{target}{seed}")

    def up_to(most):
        return int(math.exp(rng.uniform(0, math.log(most + 2)))) - 1

    def length_pair():
        queries, longest = up_to(300 if target.on_gpu else 40), 3000 if target.on_gpu else 300
        return queries, rng.choice([queries, up_to(longest), queries + up_to(longest)])

    form, count = rng.choice([dense, packed, paged]), rng.randint(1, 5)
    lengths = [length_pair()] * count if form is dense else [length_pair() for _ in range(count)]
    kv_heads, dim = rng.randint(1, 3), rng.choice([64, 128, 8 * rng.randint(1, 32), rng.randint(1, 256)])
    heads = kv_heads * rng.choice([1, 2, 4, 8, rng.randint(1, 16)])
    rare = {
        "window_size": (up_to(600) - 1, up_to(200) - 1),
        "softmax_scale": rng.uniform(-2, 4) * dim**-0.5,
        "softcap": rng.uniform(1, 50),
        "alibi_slopes": slopes(heads),
        "learnable_sink": sinks(heads),
        "invariance": "token",
    }
    options = {"causal": rng.random() < 0.5} | {name: value for name, value in rare.items() if rng.random() < 0.15}
    dims = dim, rng.choice([dim, dim, dim, 8 * rng.randint(1, 32)])
    layouts = {
        packed: {"gap": up_to(20), "padding": up_to(100)},
        paged: {"page_size": rng.choice([16, 64, 256, 1 + up_to(255)]), "v_table": rng.random() < 0.2},
    }
    return random_batch(target, lengths, (heads, kv_heads), dims, seed, **options), partial(
        form, **layouts.get(form, {})
    )


def test_random_calls_are_right_and_have_the_bits_of_packed_ones(target, first_seed):
    for seed in range(first_seed, first_seed + CALLS_IN_A_TEST):
        batch, layout = random_call(target, seed)
        try:
            result = check(target, batch, layout(batch))
            assert result.rows(slice(len(batch.q))).same_bits(run(target, packed(batch)))
        except AssertionError as error:
            pytest.fail(f"seed {seed}, {layout}, q {list(batch.q.shape)}, v {list(batch.v.shape)}: {error}")


def test_a_mixed_batch_repeats_beside_a_busy_stream(gpu):
    lengths = [(300, 900), *((1 + index % 3, 50 + 977 * index % 6000) for index in range(24)), (70, 70)]
    batch = random_batch(gpu, lengths, (8, 2), (128, 128), causal=True)
    check(gpu, batch, paged(batch))
    call, other = (to_device(gpu, paged(batch) | {"out": None}) for _ in range(2))
    first, matrix, busy = launch(call), torch.randn(1024, 1024, device=gpu.device), torch.cuda.Stream()
    differences = torch.zeros((), dtype=torch.int64, device=gpu.device)
    torch.cuda.synchronize()
    for repeat in range(1000):
        with torch.cuda.stream(busy):
            launch(other) if repeat % 2 else matrix @ matrix
        for result, want in zip(launch(call), first, strict=True):
            differences += (result.view(torch.int16) != want.view(torch.int16)).sum()
    torch.cuda.synchronize()
    assert differences.item() == 0
