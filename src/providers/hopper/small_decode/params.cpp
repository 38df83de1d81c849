#include "providers/hopper/small_decode/params.hpp"

#include <algorithm>

namespace harken::tensor_core::hopper::small_decode {
namespace {

// About what the memory can deliver before the first loads. More would hold those up.
constexpr uint32_t kReadAheadBytes = 16 * 1024;

// 32 bits must count the pieces before any row, with one value to spare.
bool fits_a_pool(const Rows& rows, const Indices& table) {
  return !rows.empty() && (rows.page_stride | rows.row_stride) >= 0 &&
         rows.offset(rows.pages - 1, rows.rows - 1, 0) / 8 < UINT32_MAX && (!table.given || is_compact(rows, table));
}

// By the hints, which choose only between kernels that give the same bits.
bool is_faster(const Problem& problem, const SmallDecodeShape& shape, uint32_t partials) {
  const auto rows = static_cast<uint32_t>(most_unit_rows(problem));
  const int64_t units = int64_t{problem.sequences} * problem.k.heads * divide_up<uint32_t>(rows, kWarpRows);
  const uint32_t most_keys =
      smaller<uint32_t>(problem.capacity(), problem.max_seqlen_k > 0 ? problem.max_seqlen_k : INT32_MAX);
  // Each 16 rows read the keys again.
  constexpr int64_t kMostRereadElements = 1 << 24;
  const int64_t seen_keys = smaller<int64_t>(most_keys, int64_t{problem.window.left} + rows);
  if (rows > kWarpRows && units > kMostRereadElements / shape.head_dim / larger<int64_t>(seen_keys, 1)) return false;

  // The kernel splits all units or none. A shorter sequence may have more chunks, and most at a power of two.
  for (const uint32_t keys : {most_keys, std::bit_floor(most_keys)}) {
    const Sequence sequence = {.q_len = static_cast<int32_t>(rows) / problem.group_size(),
                               .k_len = static_cast<int32_t>(keys)};
    const Chunks chunks = chunks_of(problem, sequence, problem.group_size(), shape.keys, most_chunk_keys(problem));
    const int32_t count = chunks.covering(tiles_in_use(sequence, problem.window, shape.keys)).size();
    if (count > 1 && units * count > partials) return false;
  }
  return true;
}

}  // namespace

Pool::Pool(const Rows& rows, const Indices& table)
    : data(static_cast<const uint4*>(rows.data)),
      head_stride(rows.head_stride / 8),
      table(table.given ? static_cast<const uint32_t*>(table.data) : nullptr),
      table_stride(table.sequence_stride),
      page_stride(static_cast<uint32_t>(rows.page_stride / 8)),
      row_stride(static_cast<uint32_t>(rows.row_stride / 8)),
      pages(rows.pages),
      columns(rows.columns) {}

Params::Params(const Problem& given, const Tiling& tiling, const Resources& resources, uint32_t partials)
    : Launch(given, {}, tiling, resources),
      pools{{given.k, given.k_table}, {given.v, given.v_table}},
      heads(given.k.heads),
      sequences(given.sequences),
      partials(partials),
      read_ahead(plan_read_ahead(given, kReadAheadBytes)) {}

bool try_forward(const Problem& problem, const Policies& needs, const Tiling& tiling, const Resources& resources) {
  const auto* shape = std::ranges::find_if(kSmallDecodeShapes, [&](const SmallDecodeShape& own) {
    return own.head_dim >= larger(problem.q.columns, problem.v.columns);
  });
  if (!kSmallDecodePolicies.serve({Schedule::kNarrowDecode, needs.keys, needs.mask, needs.scores, needs.storage}) ||
      problem.alibi_slopes.data != nullptr || problem.out_remainder != nullptr || shape->keys != tiling.keys ||
      problem.sequences == 0 || problem.sequences > kMostSequences || most_unit_rows(problem) > kMostDecodeRows ||
      !fits_a_pool(problem.k, problem.k_table) || !fits_a_pool(problem.v, problem.v_table)) {
    return false;
  }
  const size_t partial_size = size_t{kWarpRows / kPartialRows} * partial_bytes(shape->head_dim);
  const auto partials = smaller<uint32_t>(workspace_bytes(problem, tiling) / partial_size, 2 * kMostSplitRows);
  if (!is_faster(problem, *shape, partials)) return false;

  const Params params(problem, tiling, resources, partials);
  with_element(problem.dtype, [&](auto type) {
    launch<type>(shape - kSmallDecodeShapes.begin(), params, tiling.blocks,
                 static_cast<cudaStream_t>(resources.stream));
  });
  return true;
}

}  // namespace harken::tensor_core::hopper::small_decode
