"""Seeded calls of shapes that no rule was tuned on, which show where speed falls off a cliff."""

import math
import random
from dataclasses import replace
from itertools import cycle

from harken.bench.cases import MODIFIERS, NO_WINDOW, Case

SUITE = "random"
FORMS = ("dense", "cross", "packed", "prefill", "decode", "mixed")
HEAD_DIMS = (40, 64, 72, 80, 96, 112, 128, 160, 192, 224, 256)
PAGE_SIZES = (1, 2, 4, 8, 16, 24, 32, 64, 100, 128, 256)
GROUPS = range(1, 17)
CASES = 48
MODIFIED_EVERY = 5  # Shares no factor with the number of forms, so that each form gets its turn.
SHARPNESS = 6.0  # The deviation of the scores in a trained model's sharper heads.


def _lengths(form: str, rng: random.Random) -> tuple[list[int], list[int]]:
    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    if form in ("dense", "cross"):
        queries = between(100, 6000)
        batch = math.ceil(between(2000, 12000) / queries)
        return [queries] * batch, [queries if form == "dense" else between(50, 3000)] * batch
    if form == "packed":
        longest = between(200, 4000)
        prompts = [between(longest // 10, longest) for _ in range(between(8000, 24000) // longest)]
        return prompts, prompts
    chunks = [] if form == "decode" else [between(100, 1500) for _ in range(rng.randint(1, 3))]
    steps = [] if form == "prefill" else [rng.choice((1, 1, 1, 2, 4))] * between(2, 128)
    return chunks + steps, [count + between(200, 8000) for count in chunks + steps]


def suites(seed: int = 0) -> dict[str, list[Case]]:
    """The calls that the peers can run too, and some of them again with each modifier of the scores."""
    rng = random.Random(seed)
    # Every value comes up before any repeats.
    dims, pages, groups = (cycle(rng.sample(values, len(values))) for values in (HEAD_DIMS, PAGE_SIZES, GROUPS))
    plain = []
    for index in range(CASES):
        form, dim, group = FORMS[index % len(FORMS)], next(dims), next(groups)
        layout = {"dense": "dense", "cross": "dense", "packed": "packed"}.get(form, "paged")
        page = next(pages) if layout == "paged" else 0
        causal = layout == "paged" or (form != "cross" and rng.random() < 0.6)
        windowed, sharp, half = causal and rng.random() < 0.2, rng.random() < 0.3, rng.random() < 0.3
        heads_kv = math.ceil(rng.choice((8, 16, 32, 48)) / group)
        traits = {f"p{page}": page > 0, "causal": causal and not page, "window": windowed, "sharp": sharp, "fp16": half}
        name = "-".join([f"r{index:02}", form, f"g{group}", f"d{dim}", *(key for key, has in traits.items() if has)])
        window = (rng.randint(100, 1500), 0) if windowed else NO_WINDOW
        case = Case(name, SUITE, *_lengths(form, rng), heads_kv * group, heads_kv, dim, layout, page, causal, window)
        plain.append(replace(case, sharpness=SHARPNESS if sharp else 1.0, dtype="float16" if half else case.dtype))
    modified = [
        replace(case, name=case.name + (modifier and f"+{modifier}"), suite=f"{SUITE}-modifiers", modifier=modifier)
        for case in plain[::MODIFIED_EVERY]
        for modifier in ("", *MODIFIERS)
    ]
    return {SUITE: plain, f"{SUITE}-modifiers": modified}
