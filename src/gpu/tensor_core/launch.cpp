#include "gpu/tensor_core/launch.hpp"

#include "gpu/runtime/platform.hpp"

namespace harken::tensor_core {
namespace {

EvenBatch plan_even_batch(const Problem& problem, const Tiling& tiling) {
  if (problem.ragged() || problem.has_index_blocks()) return {};
  const Sequence sequence = dense_sequence(problem, 0);
  const Chunks chunks = chunks_of(problem, sequence, problem.group_size(), tiling.keys, most_chunk_keys(problem));
  if (chunks.covering(tiles_in_use(sequence, problem.window, tiling.keys)).size() > 1) return {};
  const uint32_t heads = problem.k.heads * tiling.units_of_a_group;
  const uint32_t units = static_cast<uint32_t>(problem.sequences) * heads;
  const uint32_t row_tiles = count_row_tiles(sequence.q_len, problem.q.heads / heads, tiling.rows);
  // Most masks are about causal, and an order that suits those does others no harm.
  const Window window = mask_needed(problem) >= Mask::kRanges ? Window{.right = 0} : problem.window;
  const uint32_t tail_units = count_tail_units(sequence, window, units, row_tiles, tiling.blocks);
  const uint64_t key_bytes = uint64_t{is_fp8(problem.fp8) ? 1U : 2U} * (problem.k.columns + problem.v.columns);
  const uint64_t unit_bytes = key_bytes * sequence.k_len / tiling.units_of_a_group;
  return {.items = units * row_tiles,
          .units = units,
          .heads = Divider(heads),
          .row_tiles = Divider(row_tiles),
          .tail_units = Divider(fit_tail_in_cache(tail_units, unit_bytes, row_tiles, tiling.blocks))};
}

// Zero for lists of single keys, whose padding the kernel would count.
float loss_per_key_of(const Problem& problem) {
  const bool counts_keys = !problem.indexed() || has_large_blocks(problem);
  return counts_keys && gpu::gpus()[problem.device.index].capability == 90 ? kLossPerKey : 0;
}

}  // namespace

bool pair_up(Rows& bytes) {
  if (!bytes.is_wide(HARKEN_UINT8)) return false;
  for (int64_t* stride : {&bytes.page_stride, &bytes.row_stride, &bytes.head_stride}) *stride /= 2;
  bytes.columns /= 2;
  return true;
}

Launch::Launch(const Problem& problem, const Dropout& dropout, const Tiling& tiling, const Resources& resources)
    : problem(problem),
      scoring(make_scoring(problem)),
      group(problem.group_size() / units_of_a_kv_head(problem) / tiling.units_of_a_group),
      page_size(larger(problem.k.rows, 1)),
      control(static_cast<Control*>(resources.control)),
      workspace(static_cast<char*>(resources.workspace)),
      even_batch(plan_even_batch(problem, tiling)),
      out_aligned(is_aligned(problem.out)),
      dropout(dropout),
      dropout_gain(dropout.gain()),
      loss_per_key(loss_per_key_of(problem)) {
  auto &q = this->problem.q, &k = this->problem.k, &v = this->problem.v;
  if (is_fp8(problem.fp8)) bytewise = {problem.q_is_fp8 && !pair_up(q), !pair_up(k), !pair_up(v)};
  if (k.heads == 1) k.head_stride = 0;  // It may be anything, and must not count as unaligned.
  k.heads *= units_of_a_kv_head(problem) * tiling.units_of_a_group;
}

size_t workspace_bytes(const Problem& problem, const Tiling& tiling) {
  const bool is_short = problem.capacity() < least_keys_to_cut(kLeastChunkKeys, true) && !problem.has_index_blocks();
  if (is_short || plan_even_batch(problem, tiling).items > 0) return 0;
  return chunk_workspace_bytes(tiling);
}

bool is_compact(const Rows& rows, const Indices& table) {
  return table.given && !table.wide && table.column_stride == 1 && !rows.empty() && is_aligned(rows) &&
         (rows.page_stride | rows.row_stride) >= 0 && rows.offset(rows.pages - 1, rows.rows - 1, 0) / 8 <= UINT32_MAX;
}

}  // namespace harken::tensor_core
