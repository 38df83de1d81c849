"""Defines the operators of torch.ops.harken, and turns a call into an operator's arguments and back.

Saved programs name these operators and their arguments, so the parameters written out here never change. Every field
that the table has gained since follows them by itself, with its default.
"""

from collections.abc import Sequence
from typing import Any

import torch

from harken._fields import DEFAULTS, INVARIANCES, KINDS, NO_BLOCKS, NO_WINDOW, TENSOR_KINDS, Call, read_by
from harken._native import BACKWARD, CACHE, FORWARD, MERGE, SCATTER

LIBRARY: Any = torch.library.Library("harken", "DEF")  # type: ignore[no-untyped-call]

_TABLES = "Tensor? alibi_slopes, Tensor? learnable_sink, Tensor? block_table, Tensor? v_block_table"
_SCORES = "float? softmax_scale, float softcap, bool causal, SymInt left, SymInt right, SymInt invariance"
# The seed is an input, so that the compiler may repeat a call or merge equal ones.
_ATTENTION = (
    f"Tensor q, Tensor? k, Tensor? v, {_TABLES}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k,"
    f" SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? seed, {_SCORES}, SymInt form, float dropout_p,"
    " bool wants_s_dmask, bool deterministic, str? provider, bool wants_remainder=False"
)
_CACHE = (
    f"Tensor(out!) out, {_TABLES}, Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin,"
    " Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, SymInt? cache_seqlen,"
    f" {_SCORES}, bool rotary_interleaved, str? provider"
)
_STATES = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"
_FIELD_OF = {"seed": "dropout_seed", "wants_s_dmask": "return_attn_probs", "wants_remainder": "will_train"}

_NEWER = list(KINDS)[list(KINDS).index("learnable_sink") + 1 :]
_TYPES = dict.fromkeys(TENSOR_KINDS, "Tensor?") | {
    "kFlag": "bool",
    "kNumber": "float",
    "kProbability": "float",
    "kOptionalNumber": "float?",
    "kHint": "SymInt",
    "kOptionalInteger": "SymInt?",
}


def _newer_parameters(field: str, operations: int, results: Sequence[str]) -> str:
    if field not in read_by(operations):
        return ""
    if field == "index_block_size":
        return ", SymInt index_block_queries=1, SymInt index_block_keys=1"
    parameter = f", {_TYPES[KINDS[field]]} {field}={DEFAULTS[field]}"
    return f"{parameter}, bool wants_d{field}=False" if f"d{field}" in results else parameter


class Operator:
    def __init__(self, name: str, operations: int, parameters: str, results: Sequence[str]) -> None:
        parameters += "".join(_newer_parameters(field, operations, results) for field in _NEWER)
        returns = ", ".join(f"Tensor {result}" for result in results)
        LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.harken, name).default
        self.results = tuple(results)
        self.names = tuple(_FIELD_OF.get(x.name, x.name) for x in self.overload._schema.arguments)
        self.written = tuple(x.name for x in self.overload._schema.arguments if x.is_write)

    def __call__(self, call: Call) -> Call:
        return self.named(self.overload(*self.arguments(call)))

    def arguments(self, call: Call) -> list[Any]:
        left, right = call.get("window_size", NO_WINDOW)
        spelt = {**call, "left": left, "right": right, "invariance": INVARIANCES.index(call.get("invariance", "batch"))}
        spelt["index_block_queries"], spelt["index_block_keys"] = call.get("index_block_size", NO_BLOCKS)
        return [spelt[name] if name in spelt else DEFAULTS[name] for name in self.names]

    def call(self, arguments: Sequence[Any]) -> Call:
        """The dispatcher drops trailing defaults."""
        call = dict(zip(self.names, arguments, strict=False))
        if "left" in call:
            call["window_size"] = call.pop("left"), call.pop("right")
            call["invariance"] = dict(enumerate(INVARIANCES)).get(call["invariance"], call["invariance"])
            call["return_softmax_lse"] = True
        if "index_block_queries" in call:
            call["index_block_size"] = call.pop("index_block_queries"), call.pop("index_block_keys", 1)
        return call

    def named(self, values: Any) -> Call:
        values = (values,) if len(self.results) == 1 else values
        return {name: values[place] for place, name in enumerate(self.results)}

    def values(self, results: Call) -> Any:
        values = tuple(results[name] for name in self.results)
        return values if len(values) > 1 else values[0] if values else None


attention = Operator("attention", FORWARD | BACKWARD, _ATTENTION, ("out", "lse", "s_dmask", "out_remainder"))
attention_into = Operator("attention_into", FORWARD | BACKWARD, f"Tensor(out!) out, {_ATTENTION}", ("lse", "s_dmask"))
attention_backward = Operator(
    "attention_backward",
    FORWARD | BACKWARD,
    f"Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_ATTENTION}, Tensor? out_remainder=None",
    ("dq", "dk", "dv", "dsink", "dattn_mask"),
)
# Two operators, as a compiler must not reorder or copy around a cache that is only read.
kvcache_read = Operator("kvcache_read", CACHE, f"Tensor q, Tensor k_cache, Tensor v_cache, {_CACHE}", ("lse",))
kvcache_append = Operator(
    "kvcache_append", CACHE, f"Tensor q, Tensor(k_cache!) k_cache, Tensor(v_cache!) v_cache, {_CACHE}", ("lse",)
)
scatter = Operator(
    "scatter",
    SCATTER,
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, str? provider",
    (),
)
scatter_keys = Operator(
    "scatter_keys", SCATTER, "Tensor key, Tensor(a!) key_cache, Tensor slot_mapping, str? provider", ()
)
merge = Operator("merge", MERGE, f"{_STATES}, str? provider", ("out", "lse"))
merge_with_remainders = Operator(
    "merge_with_remainders",
    MERGE,
    f"{_STATES}, Tensor out_a_remainder, Tensor out_b_remainder, str? provider",
    ("out", "lse", "out_remainder"),
)
