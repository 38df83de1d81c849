"""Masks at sizes where a GPU kernel skips tiles, splits keys and walks several lists in one tile of rows."""

import pytest
import torch

from contract.caches import paged_cache
from contract.calls import INF, dense, every_option, packed, paged, random_batch, run, seeded
from contract.formula import check
from contract.fp8 import fp8_batch
from contract.latent import with_lists
from contract.masks import (
    heads_first,
    random_mask,
    sharing_lists,
    with_blocks,
    with_dense_mask,
    with_mask,
    with_ranges,
    with_rows,
)
from contract.strides import every_other_column, restrided, unaligned, wide_rows

DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]


def patchwork(shape, dtype):
    """Patches of 128 by 256 that are hidden, clear or mixed, and at least one of each."""
    rows, columns = torch.arange(shape[-2])[:, None] // 128, torch.arange(shape[-1]) // 256
    kinds = (rows + columns + torch.randint(3, (*shape[:-2], 1, 1), generator=seeded())) % 3
    clear, hidden = (True, False) if dtype == torch.bool else (0, -INF)
    return random_mask(shape, dtype).masked_fill(kinds == 0, clear).masked_fill(kinds == 1, hidden)


@pytest.mark.smoke
@pytest.mark.parametrize("dims", [*DIMS, (320, 320)], ids=str)
def test_ranges_at_each_head_size(gpu, dims):
    batch = with_ranges(random_batch(gpu, [(300, 900)] * 2, (6, 2), dims))
    result = check(gpu, batch, dense(batch))
    for call in (paged(batch, 16), paged(batch, 3), restrided(packed(batch), unaligned, ["q", "k"])):
        assert run(gpu, call).same_bits(result)


@pytest.mark.parametrize("dims", DIMS[::2], ids=str)
def test_masks_that_spell_out_a_causal_one_give_its_bits(gpu, dims):
    call = dense(random_batch(gpu, [(520, 520)], (2, 1), dims))
    want, tokens = run(gpu, call | {"causal": True}), torch.arange(520)
    assert run(gpu, call | {"key_ranges": torch.stack([0 * tokens, tokens + 1], 1)[None]}).same_bits(want)
    assert run(gpu, call | {"attn_mask": tokens <= tokens[:, None]}).same_bits(want)


@pytest.mark.parametrize(("heads", "dim"), [((2, 2), 64), ((6, 2), 64), ((8, 2), 128), ((40, 40), 128), ((2, 1), 256)])
def test_dense_ranges_with_holes_and_rows_that_see_nothing(gpu, heads, dim):
    """Each 64 queries have a pattern of their own. Keys before and after all ranges are NaN."""
    query = torch.arange(448)
    part, far = query // 64, query % 2 * 600
    start = torch.stack([70 + 0 * query, 70 + far, 300 + 0 * query, 128 + 0 * query, query, 500 + 0 * query, query])
    end = torch.stack([71 + query, 120 + far, 300 + 0 * query, 640 + 0 * query, query + 200, 900 - far, 2 * query])
    ranges = torch.stack([start[part, query], end[part, query]], 1)
    batch = random_batch(gpu, [(448, 1000)] * 2, heads, (dim, dim))
    batch = with_rows(batch, key_ranges=torch.cat([ranges, ranges * (query >= 256)[:, None]]))
    call = dense(batch)
    result = check(gpu, batch, call)
    assert run(gpu, call | {"key_ranges": call["key_ranges"].int()}).same_bits(result)
    assert run(gpu, packed(batch)).same_bits(result)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (150, 20)], ids=str)
@pytest.mark.parametrize(("heads", "dim"), [((11, 1), 64), ((12, 2), 128), ((4, 4), 48)])
def test_few_keys_with_any_group_and_window_give_a_packed_call_s_bits(gpu, heads, dim, window):
    batch = random_batch(gpu, [(250, 530)] * 2, heads, (dim, dim), window_size=window)
    assert run(gpu, packed(batch)).same_bits(check(gpu, batch, dense(batch)))


def test_ranges_far_apart_in_one_tile_of_rows(gpu):
    batch = random_batch(gpu, [(70, 40_000), (2, 9000)], (2, 1))
    starts = torch.cat([torch.arange(70) % 3 * 19_000, torch.tensor([8000, 100])])
    batch = with_rows(batch, key_ranges=torch.stack([starts + 5, starts + 700], 1))
    assert run(gpu, paged(batch)).same_bits(check(gpu, batch))


@pytest.mark.parametrize("is_bias", [False, True])
@pytest.mark.parametrize(("dim", "kv_heads"), [(64, 6), (64, 3), (96, 2), (128, 3), (256, 2), (320, 2)])
def test_hidden_clear_and_mixed_tiles(gpu, dim, kv_heads, is_bias):
    batch = random_batch(gpu, [(330, 816)] * 2, (6, kv_heads), (dim, dim))
    for shape in [(2, 1, 330, 816), (1, 6, 330, 816), (2, 1, 1, 816)]:
        mask = patchwork(shape, gpu.dtype if is_bias else torch.bool)
        call = dense(batch) | {"attn_mask": mask}
        result = check(gpu, with_dense_mask(batch, mask), call)
        for change in (unaligned, every_other_column):
            assert run(gpu, restrided(call, change, ["attn_mask"])).same_bits(result)


@pytest.mark.parametrize("kind", [torch.bool, None, torch.float32], ids=["boolean", "q's type", "float32"])
@pytest.mark.parametrize(
    ("lengths", "heads", "dim"), [((70, 441), (6, 2), 64), ((197, 1500), (4, 4), 32), ((49, 49), (32, 1), 64)], ids=str
)
def test_rows_of_a_mask_at_any_address_give_the_same_bits(gpu, lengths, heads, dim, kind):
    batch = random_batch(gpu, [lengths] * 2, heads, (dim, dim))
    for shape in [(1, heads[0], *lengths), (2, 1, *lengths), (2, heads[0], 1, lengths[1]), (2, 1, 1, lengths[1])]:
        mask = patchwork(shape, kind or gpu.dtype)
        call = dense(batch) | {"attn_mask": mask}
        result = check(gpu, with_dense_mask(batch, mask), call)
        for change in (unaligned, lambda x: wide_rows(x, 16 + -x.shape[-1] % 16), every_other_column):
            assert run(gpu, restrided(call, change, ["attn_mask"])).same_bits(result)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("is_float32", [False, True])
def test_a_large_bias_that_the_batch_shares_gives_the_bits_of_its_copies(gpu, dim, is_float32):
    """Only such a bias changes the order of the work."""
    call = dense(random_batch(gpu, [(1000, 900)] * 3, (12, 4), (dim, dim)))
    bias = patchwork((1, 12, 1000, 900), torch.float32 if is_float32 else gpu.dtype)
    assert run(gpu, call | {"attn_mask": bias}).same_bits(run(gpu, call | {"attn_mask": bias.repeat(3, 1, 1, 1)}))


@pytest.mark.parametrize("dim", [128, 256])
def test_hidden_rows_take_nothing_from_the_keys_that_a_block_has_met_before(gpu, dim):
    call = dense(random_batch(gpu, [(256, 300)] * 2, (140, 140), (dim, dim)))
    call["k"][0] = torch.nan
    mask = torch.tensor([0, -INF], dtype=gpu.dtype).view(2, 1, 1, 1).expand(2, 1, 256, 300).contiguous()
    hidden = run(gpu, call | {"attn_mask": mask}).rows(slice(256, 512))
    assert not hidden.out.any()
    assert (hidden.lse == -INF).all()


@pytest.mark.parametrize("width", [4, 3000])
def test_a_split_decode_with_a_mask(gpu, width):
    batch = random_batch(gpu, [(4, 5000), (4, 2100)], (8, 2), (128, 128), causal=True)
    batch = with_rows(batch, attn_mask=patchwork((1, 8, width), torch.bool).transpose(0, 1))
    check(gpu, batch, heads_first(paged_cache(batch)))


@pytest.mark.smoke
@pytest.mark.parametrize(("queries", "keys"), [(128, 128), (64, 64), (256, 256), (48, 200), (16, 24)])
@pytest.mark.parametrize(("heads", "lists", "dim"), [((2, 2), 2, 128), ((4, 2), 4, 64), ((6, 2), 2, 256)])
def test_large_blocks(gpu, queries, keys, heads, lists, dim):
    for options in ({}, {"causal": True}):
        batch = random_batch(gpu, [(400, 1100)] * 2, heads, (dim, dim), **options)
        batch = with_blocks(batch, keys, 5, lists, queries)
        result = check(gpu, batch, sharing_lists(dense(batch), queries))
        assert run(gpu, sharing_lists(paged_cache(batch), queries)).same_bits(result)


def test_a_list_of_more_blocks_than_an_item_holds(gpu):
    batch = with_blocks(random_batch(gpu, [(150, 2000)], (2, 1)), 16, 600, queries=100)
    check(gpu, batch, sharing_lists(dense(batch), 100))


@pytest.mark.parametrize("kind", ["e4m3", "e4m3 q"])
def test_large_blocks_with_everything_else(gpu, kind):
    batch = fp8_batch(gpu, kind, [(150, 700)] * 2, (4, 2), (128, 128), varied=True, **every_option())
    batch = with_blocks(with_mask(with_ranges(batch), 500, torch.float16, 4), 64, 9, 4, 32)
    check(gpu, batch, sharing_lists(heads_first(paged_cache(batch)), 32))


@pytest.mark.parametrize("lists", [False, True])
def test_large_heads_with_every_rule(gpu, lists):
    batch = random_batch(gpu, [(3, 2500), (70, 200)], (16, 1), (576, 512), **every_option(16))
    batch = with_mask(with_ranges(batch), 150, torch.float32)
    batch = with_lists(batch, 100) if lists else batch
    check(gpu, batch, heads_first(paged(batch)))


@pytest.mark.parametrize("rule", ["ranges", "blocks"])
def test_a_bad_page_spoils_only_its_sequence(gpu, rule):
    """The other sequence's table is garbage outside its keys too."""
    batch = random_batch(gpu, [(20, 640)] * 2)
    if rule == "ranges":
        batch = with_rows(batch, key_ranges=torch.tensor([330, 380]).repeat(40, 1))
    else:
        batch = with_rows(with_blocks(batch, 64, 1), key_indices=torch.full((40, 1, 1), 5))
    call = paged_cache(batch) if rule == "ranges" else sharing_lists(paged_cache(batch), 20)
    want = check(gpu, batch, call)
    call["block_table"][0, 352 // call["k_cache"].shape[1]] = -1
    result = run(gpu, call)
    assert result.out[:20].isnan().all()
    assert result.rows(slice(20, 40)).same_bits(want.rows(slice(20, 40)))
