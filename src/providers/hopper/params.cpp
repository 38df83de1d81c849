#include "providers/hopper/params.hpp"

#include <numeric>

#include "gpu/runtime/driver.hpp"

namespace harken::tensor_core::hopper {
namespace {

constexpr int64_t kElementBytes = 2;

// `box_rows` is zero where no box fits the tile.
Source make_source(const Rows& rows, const Indices& table, int32_t box_rows, int32_t box_heads, bool bytewise = false,
                   bool streams = false) {
  if (bytewise) return {{}, rows, table, 0, fp8_slabs(rows.columns), false, false, true};
  Source source{{},   rows, table, 0, divide_up(rows.columns, kSlabColumns), is_compact(rows, table), is_aligned(rows),
                false};
  if (box_rows > 0 && source.aligned && rows.pages > 0 && rows.rows > 0 &&
      encode_map(source.map, rows, box_rows, box_heads, streams)) {
    source.box_rows = box_rows;
  }
  return source;
}

Rows with_heads(Rows rows, int32_t heads) {
  rows.heads = heads;
  return rows;
}

// A box holds whole groups of heads.
int32_t query_box_rows(int32_t group) { return kConsumerRows % group == 0 ? kConsumerRows / group : 0; }

// A box has a warp's rows, so it repeats what the mask broadcasts over. Two booleans pass for one element.
MaskSource make_mask_source(const Problem& problem) {
  const AttnMask& mask = problem.attn_mask;
  const bool rows_differ = mask.values.row_stride != 0 || (mask.values.head_stride != 0 && problem.group_size() > 1);
  MaskSource source{{}, 0, rows_differ ? kWarpRows : 1};
  if (mask_needed(problem) != Mask::kTensorRows || kWarpRows % problem.group_size() != 0) return source;
  if (!rows_differ || !mask.values.is_wide(mask.dtype)) return source;
  Rows rows = mask.values;
  rows.pages = problem.q.pages, rows.rows = problem.q.rows, rows.heads = problem.q.heads;
  if (!mask.is_bias()) pair_up(rows);
  const int32_t box_rows = kWarpRows / problem.group_size();
  if (encode_map(source.map, rows, box_rows, problem.group_size(), false)) source.box_rows = box_rows;
  return source;
}

// Zero unless a page's elements lie together, in either order of slots and heads.
uint32_t whole_page_bytes(const Rows& pool) {
  constexpr int64_t kMostBytes = 1 << 30;
  const int64_t elements = int64_t{pool.rows} * pool.heads * pool.columns;
  const bool is_whole = !pool.empty() && is_aligned(pool) && (pool.row_stride | pool.head_stride) >= 0 &&
                        pool.offset(0, pool.rows - 1, pool.heads - 1) + pool.columns == elements;
  return is_whole ? smaller(elements * kElementBytes, kMostBytes) : 0;
}

// With V, that is two thirds of an H100's L2 in all.
constexpr uint32_t kReadAheadBytes = 128 * 1024;

bool seems_to_decode(const Problem& problem, uint32_t most_rows = kMostDecodeRows) {
  return most_unit_rows(problem) <= most_rows;
}

}  // namespace

ReadAhead plan_read_ahead(const Problem& problem, uint32_t block_bytes) {
  const bool has_starts = problem.packed() && problem.paged() && !problem.seqused_k.given;
  const Indices& lengths = problem.cache.given ? problem.cache.lengths
                           : has_starts        ? problem.cu_seqlens_k
                                               : problem.seqused_k;
  const uint32_t page_bytes = whole_page_bytes(problem.k);
  const bool finds_keys = !problem.cache.rows.given && (lengths.given || !(problem.paged() || problem.cache.given));
  if (problem.sequences == 0 || page_bytes == 0 || !finds_keys ||
      problem.window.left < static_cast<int64_t>(problem.capacity()))
    return {};
  return {.lanes = static_cast<uint16_t>(block_bytes / smaller(page_bytes, ReadAhead::kPieceBytes)),
          .has_starts = has_starts,
          .columns = problem.paged() ? static_cast<uint32_t>(problem.table_width) : 1,
          .page_bytes = {page_bytes, problem.v_table.data == problem.k_table.data ? whole_page_bytes(problem.v) : 0},
          .key_bytes = static_cast<uint32_t>(kElementBytes * problem.k.heads * problem.k.columns),
          .lengths = lengths,
          .sequences = Divider(problem.paged() ? problem.sequences : smaller(problem.sequences, problem.k.pages)),
          .page_pieces = Divider(divide_up(page_bytes, ReadAhead::kPieceBytes))};
}

int64_t most_unit_rows(const Problem& problem) {
  int64_t most_queries = problem.q.rows;
  if (problem.packed()) most_queries -= smaller(problem.sequences, problem.q.rows) - 1;
  if (problem.max_seqlen_q > 0) most_queries = smaller<int64_t>(most_queries, problem.max_seqlen_q);
  return most_queries * problem.group_size();
}

// A map's bounds are its tensor's, but a box must end where its sequence does. So the row axis appears twice, as
// (row in the box, row), with the base moved one box back. A box at (box_rows - n, first + n) then starts at row
// `first` and leaves the first of those axes after n rows, and the hardware zeroes the rest without reading it.
bool encode_map(CUtensorMap& map, const Rows& rows, uint32_t box_rows, uint32_t box_heads, bool streams) {
  const auto bytes = [](int32_t extent, int64_t stride) {
    return static_cast<cuuint64_t>(extent > 1 ? stride * kElementBytes : 16);
  };
  const cuuint64_t row_bytes = bytes(rows.rows, rows.row_stride);
  const std::array<cuuint64_t, 5> extents = {static_cast<cuuint64_t>(rows.columns), static_cast<cuuint64_t>(rows.heads),
                                             box_rows, static_cast<cuuint64_t>(rows.rows) + 1,
                                             static_cast<cuuint64_t>(rows.pages)};
  const std::array<cuuint64_t, 4> strides = {bytes(rows.heads, rows.head_stride), row_bytes, row_bytes,
                                             bytes(rows.pages, rows.page_stride)};
  const std::array<cuuint32_t, 5> box = {kSlabColumns, box_heads, box_rows, 1, 1};
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  // Memory gives a row's two slabs faster if the first brings the second. A narrower row would bring another head's.
  const auto promotion = streams && rows.columns % (2 * kSlabColumns) == 0 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                                           : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const auto encode = HARKEN_DRIVER(cuTensorMapEncodeTiled, 12000);
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, static_cast<char*>(rows.data) - box_rows * row_bytes,
                extents.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

int32_t key_box_rows(const Problem& problem, int tile_keys) {
  const int32_t start_keys = problem.indexed() ? std::gcd(problem.index_block.keys, tile_keys) : tile_keys;
  const int32_t rows = problem.paged() ? std::gcd(problem.k.rows, start_keys) : tile_keys;
  return rows % kSwizzleRows == 0 ? rows : 0;
}

Params::Params(const Problem& given, const Dropout& dropout, const MaskCells& cells, const Tiling& tiling,
               const Resources& resources)
    : Launch(given, dropout, tiling, resources),
      q(make_source(problem.q, {}, query_box_rows(problem.group_size()), problem.group_size(), bytewise.q)),
      kv{make_source(with_heads(problem.k, given.k.heads), problem.k_table, key_box_rows(problem, tiling.keys), 1,
                     bytewise.k, true),
         make_source(problem.v, problem.v_table, key_box_rows(problem, tiling.keys), 1, bytewise.v, true)},
      may_gather(problem.window.left != Window::kUnbounded || problem.key_ranges.given || kv[0].box_rows == 0 ||
                 kv[1].box_rows == 0),
      read_ahead(seems_to_decode(problem) ? plan_read_ahead(problem, kReadAheadBytes) : ReadAhead{}),
      masks(given, cells, tiling.keys, tiling.units_of_a_group),
      mask(make_mask_source(given)) {}

Params::Params(const PrefixPlan& plan, const Resources& resources)
    : Params(plan.problem, {}, {}, plan.tiling, resources) {
  workspace = plan.partials;
  q.box_rows = 0;  // A job's queries lie anywhere.
  jobs = plan.queue;
}

Policies Params::narrowed(Policies needs) const {
  if (needs.keys == KeySource::kAlignedRows && kv[0].box_rows > 0 && kv[1].box_rows > 0) needs.keys = KeySource::kTma;
  if (even_batch.items > 0) {
    needs.schedule = Schedule::kEvenBatch;
  } else if (problem.sequences <= kKeptSequences) {
    needs.schedule =
        seems_to_decode(problem) && problem.out_remainder == nullptr ? Schedule::kDecode : Schedule::kVarlen;
    if (needs.schedule == Schedule::kDecode && seems_to_decode(problem, kWarpRows) && !problem.q_is_fp8)
      needs.schedule = Schedule::kNarrowDecode;
  }
  return needs;
}

bool Params::may_mix_in_narrow_decodes() const {
  const bool all_are_longest = problem.q.rows == int64_t{problem.sequences} * problem.max_seqlen_q;
  return problem.paged() && problem.packed() && problem.sequences > 1 && problem.sequences <= kKeptSequences &&
         problem.group_size() <= kWarpRows && !problem.q_is_fp8 && !all_are_longest;
}

BackwardParams::BackwardParams(const Backward& backward)
    : Backward(backward),
      q(make_source(problem.q, {}, tiling.rows, 1)),
      dout(make_source(gradients.dout, {}, tiling.rows, 1)),
      kv{make_source(problem.k, {}, tiling.keys, 1), make_source(problem.v, {}, tiling.keys, 1)} {
  if (q.box_rows == 0 || dout.box_rows == 0 || kv[0].box_rows == 0 || kv[1].box_rows == 0) {
    gpu::check(cudaErrorInvalidValue, "describing q, k, v and dout to the copy engine");
  }
}

}  // namespace harken::tensor_core::hopper
