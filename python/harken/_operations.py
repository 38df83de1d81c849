"""The operations that engines use beside attention, under vLLM's names. `by_name` writes their bodies."""

# mypy: disable-error-code="empty-body"

from harken._attention import Descale, Tensor
from harken._by_name import by_name
from harken._native import MERGE, SCATTER


@by_name(SCATTER)
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    k_descale: Descale = None,
    v_descale: Descale = None,
    provider: str | None = None,
) -> None:
    """Writes each token's key and value to its slot of a paged cache.

    Args:
        key: [T, Hkv, D]. Rows past the last slot are padding, and are not read.
        value: [T, Hkv, Dv]. With None here and for `value_cache`, only keys are written, as MLA's cache needs.
        key_cache: [pages, page_size, Hkv, D], written in place.
        value_cache: [pages, page_size, Hkv, Dv], written in place.
        slot_mapping: [T] or shorter, int32 or int64: page * page_size + row. A negative slot writes nothing. One past
            the pool raises on the CPU and writes nothing on a GPU.
        k_descale: For an FP8 cache, what a wider key is divided by before it is rounded: a number, or a float32 tensor
            that broadcasts to [Hkv]. The default is 1.
        v_descale: Likewise for values.
        provider: A name from `providers()`, to use that provider or fail.
    """


@by_name(MERGE)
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
