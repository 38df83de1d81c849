"""The operations that engines use beside attention, under vLLM's names."""

from typing import cast

from harken import _arguments, _native
from harken._attention import Tensor
from harken._frameworks import framework_of
from harken._traced import is_traced


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    provider: str | None = None,
) -> None:
    """Writes each token's key and value to its slot of a paged cache.

    Args:
        key: [T, Hkv, D]. Rows past the last slot are padding, and are not read.
        value: [T, Hkv, Dv].
        key_cache: [pages, page_size, Hkv, D], written in place.
        value_cache: [pages, page_size, Hkv, Dv], written in place.
        slot_mapping: [T] or shorter, int32 or int64: page * page_size + row. A negative slot writes nothing. One past
            the pool raises on the CPU and writes nothing on a GPU.
        provider: A name from `providers()`, to use that provider or fail.
    """
    name = None if provider is None else _arguments.provider(provider)
    tensors = (key, value, key_cache, value_cache, slot_mapping)
    if is_traced(key, tensors):
        from harken.torch import _tracing  # It imports PyTorch.

        _tracing.scatter(tensors, name)
    else:
        _native.scatter(framework_of, tensors, name)


def merge_attn_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, provider: str | None = None
) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over two sets of keys together, from the results over each.

    Args:
        out_a: [B, Sq, Hq, Dv] or [total_q, Hq, Dv]. A row may hold anything where its lse is -inf.
        lse_a: [B, Hq, Sq] or [Hq, total_q], in float32.
        out_b: As out_a.
        lse_b: As lse_a.
        provider: A name from `providers()`, to use that provider or fail.
    """
    name = None if provider is None else _arguments.provider(provider)
    states = (out_a, lse_a, out_b, lse_b)
    if is_traced(out_a, states):
        from harken.torch import _tracing  # It imports PyTorch.

        return _tracing.merge(states, name)
    if framework_of(type(out_a)).records(*states):
        from harken._autograd import Merge  # It imports PyTorch.

        return cast(tuple[Tensor, Tensor], Merge.apply(name, *states))
    return _native.merge(framework_of, states, name)
