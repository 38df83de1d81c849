"""The seeded calls that `harken check` makes. Lengths sit on and beside the edges of tiles and pages."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from harken.check.problem import DENSE, PACKED, Array, Layout, Problem

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
RAGGED = (1, 0, 129, 64, 37)
CHUNKS, CONTEXTS = (70, 1, 33), (333, 260, 128)
CAUSAL = {"causal": True}
FP8_CACHE = {**CAUSAL, "k_descale": 0.03, "v_descale": 7.0}
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@dataclass(frozen=True)
class Scenario:
    q_lens: Sequence[int]
    k_lens: Sequence[int]
    heads: tuple[int, int] = (4, 2)  # Of q, and of k and v.
    head_dims: tuple[int, int] = (64, 64)  # Of q and k, and of v.
    page_size: int = 16
    options: Mapping[str, Any] = field(default_factory=dict)
    per_head: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # Options drawn from these ranges.
    appended: int = 0  # Also as a cache call that brings this many keys. Needs equal q_lens.
    fp8: Any = None  # The type of the tensors that have a descale among the options.
    latent: bool = False  # v is the first columns of k.
    has_qv: bool = False
    lists: tuple[int, int] = (0, 0)  # The last two sizes of key_indices.


SCENARIOS = {
    "full": Scenario((130, 130), (130, 130), heads=(2, 2)),
    "causal": Scenario((257,), (257,), (2, 1), (128, 128), page_size=64, options=CAUSAL),
    "cross": Scenario((24, 24), (300, 300), (3, 3), (96, 96), page_size=256),
    "ragged": Scenario(RAGGED, RAGGED, (7, 1), page_size=1, options=CAUSAL),
    "chunked": Scenario(CHUNKS, CONTEXTS, (4, 1), (128, 128), options=CAUSAL),
    "decode": Scenario((1, 1, 4, 1), (4099, 1, 700, 16), (10, 2), options=CAUSAL),
    "cache-step": Scenario((1, 1, 1), (2049, 1, 80), (4, 1), (128, 128), appended=1),
    "cache-draft": Scenario((4, 4), (301, 17), page_size=3, options=CAUSAL, appended=4),
    "unseen-rows": Scenario((150, 5, 9), (20, 0, 9), page_size=3, options=CAUSAL),
    "window": Scenario(CHUNKS, CONTEXTS, page_size=8, options={"causal": True, "window_size": (100, 0)}),
    "two-sided-window": Scenario((200,), (170,), (2, 2), page_size=48, options={"window_size": (17, 40)}),
    "softcap": Scenario(RAGGED, RAGGED, options={"softcap": 3.0, "softmax_scale": 0.5}),
    "alibi": Scenario(CHUNKS, CONTEXTS, (3, 1), page_size=32, per_head={"alibi_slopes": (0.004, 0.5)}),
    "sink": Scenario((40, 70), (25, 140), options=CAUSAL, per_head={"learnable_sink": (-2.0, 6.0)}),
    "sharp": Scenario((60,), (300,), (2, 1), options={"softmax_scale": 6.0}),
    "negative-scale": Scenario(RAGGED, RAGGED, (2, 1), options={"causal": True, "softmax_scale": -0.2}),
    "head-256": Scenario((90,), (170,), (2, 1), (256, 256), options=CAUSAL),
    "head-192-128": Scenario((70, 3), (140, 200), (2, 2), (192, 128), page_size=128, options=CAUSAL),
    "head-40-72": Scenario(RAGGED, RAGGED, (6, 1), (40, 72), page_size=5),
    "head-7-13": Scenario(CHUNKS, CONTEXTS, head_dims=(7, 13), options=CAUSAL),
    "head-512": Scenario((30, 1), (70, 140), (4, 2), (512, 512), options=CAUSAL),
    "mla": Scenario((2, 2), (530, 17), (16, 1), (576, 512), 64, options=CAUSAL, appended=2, latent=True),
    "mla-qv": Scenario((1, 3), (140, 9), (5, 1), (64, 512), page_size=1, options=CAUSAL, has_qv=True),
    "top-k": Scenario((9, 9), (300, 300), options=CAUSAL, lists=(2, 150)),
    "top-k-mla": Scenario((1, 3), (200, 40), (20, 1), (576, 512), 64, latent=True, lists=(1, 70)),
    "fp8-e4m3": Scenario((1, 1), (1100, 17), (4, 1), (128, 128), options=FP8_CACHE, appended=1, fp8=E4M3),
    "fp8-e5m2": Scenario(CHUNKS, CONTEXTS, options=FP8_CACHE, fp8=E5M2),
    "fp8-queries": Scenario((130,), (200,), (2, 1), options={**FP8_CACHE, "q_descale": 0.5}, fp8=E4M3),
}


def _build(name: str, scenario: Scenario, dtype: str, seed: int) -> Problem:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    (heads_q, heads_kv), (head_dim, value_dim) = scenario.heads, scenario.head_dims
    total_q, total_k = sum(scenario.q_lens), sum(scenario.k_lens)
    shapes = (total_q, heads_q, head_dim), (total_k, heads_kv, head_dim), (total_k, heads_kv, value_dim)

    def draw(shape: tuple[int, ...], descale: float | None) -> Array:
        values = rng.standard_normal(shape, np.float32)
        return values.astype(DTYPES[dtype]) if descale is None else (values / descale).astype(scenario.fp8)

    q, k, v = (draw(shape, scenario.options.get(f"{x}_descale")) for x, shape in zip("qkv", shapes, strict=True))
    beside_q: dict[str, Array] = {}
    if scenario.latent:
        v = k[..., :value_dim]
    if scenario.has_qv:
        beside_q["qv"] = draw((total_q, heads_q, value_dim), scenario.options.get("q_descale"))
    if scenario.lists[0]:  # Some entries repeat, and some are on either side of the sequence.
        ends = np.repeat(scenario.k_lens, scenario.q_lens)[:, None, None] * 9 // 8
        beside_q["key_indices"] = rng.integers(-ends // 4, ends, (total_q, *scenario.lists)).clip(-1).astype(np.int32)
    drawn = {option: rng.uniform(*span, heads_q).astype(np.float32) for option, span in scenario.per_head.items()}
    uniform = len(set(scenario.q_lens)) == len(set(scenario.k_lens)) == 1
    # The two 16-bit types share out the forms of table between them.
    index_type = "int64" if dtype == "float16" else "int32"
    paged = Layout(
        "paged", scenario.page_size, own_v_table=dtype != "bfloat16" and not scenario.latent, index_type=index_type
    )
    layouts = [DENSE, PACKED, paged] if uniform else [PACKED, paged]
    if scenario.appended:
        layouts.append(replace(paged, name="cached", appended=scenario.appended))
    options = {**scenario.options, **drawn}
    return Problem(name, q, k, v, scenario.q_lens, scenario.k_lens, layouts, options, dtype, beside_q, scenario.latent)


def problems(seed: int) -> list[Problem]:
    """Each problem's values depend on the seed and its name alone."""
    return [
        _build(f"{name}-{dtype}", scenario, dtype, seed) for dtype in DTYPES for name, scenario in SCENARIOS.items()
    ]
