"""The arguments of the operators, from which their schemas are made."""

from typing import Any, NamedTuple

from torch import Tensor

from harken._forward import Options


class AttentionCall(NamedTuple):
    """A dense, packed or paged call. With a `form` of 3, q is really qkv; with 2, k is really kv."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    alibi_slopes: Tensor | None
    learnable_sink: Tensor | None
    block_table: Tensor | None
    v_block_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int
    seed: Tensor | None  # An input, so that the compiler may repeat a call or merge equal ones.
    softmax_scale: float | None
    softcap: float
    causal: bool
    left: int
    right: int
    invariance: int
    form: int
    dropout_p: float
    wants_s_dmask: bool
    deterministic: bool
    provider: str | None
    wants_remainder: bool = False

    def tensors(self, out: Tensor | None = None) -> tuple[Any, ...]:
        return (*self[:3], out, *self[3:12])

    def options(self) -> Options:
        return Options._make((*self[13:19], True, self.form, self.dropout_p, self.wants_s_dmask))


class CacheCall(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    out: Tensor
    alibi_slopes: Tensor | None
    learnable_sink: Tensor | None
    block_table: Tensor | None
    v_block_table: Tensor | None
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cache_seqlens: Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    cache_seqlen: int | None  # One length for all, in place of cache_seqlens.
    softmax_scale: float | None
    softcap: float
    causal: bool
    left: int
    right: int
    invariance: int
    rotary_interleaved: bool
    provider: str | None

    def tensors(self) -> tuple[Any, ...]:
        return (*self[:12], self.cache_seqlens if self.cache_seqlen is None else self.cache_seqlen, *self[13:15])

    def options(self) -> Options:
        return Options._make((*self[16:22], True, self.rotary_interleaved, 0.0, False))


_TYPES: dict[Any, str] = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_SCHEMA_TYPES = _TYPES | {kind | None: f"{name}?" for kind, name in _TYPES.items()}


def parameters(call: Any, written: tuple[str, ...] = ()) -> str:
    """The fields of `call` as a schema spells them."""
    defaults = {name: f"={value}" for name, value in call._field_defaults.items()}
    return ", ".join(
        f"Tensor({name}!) {name}" if name in written else f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}"
        for name, kind in call.__annotations__.items()
    )
