#include "providers/hopper/large_head/params.hpp"

#include "gpu/runtime/platform.hpp"

namespace harken::tensor_core::hopper::large_head {
namespace {

size_t choose_shape(const Problem& problem) {
  return problem.features.has(Feature::kLargeHeads) || problem.has_qv() ? 1 : 0;
}

// A pair counts as one block. It needs the workspace that lone blocks do.
Tiling tiling_of(const Problem& problem, bool in_pairs = false) {
  const int blocks = in_pairs ? 2 : 1;
  return {blocks * kConsumerRows, kLargeHeadTileKeys, kLargeHeadShapes[choose_shape(problem)].columns / 2,
          gpu::gpus()[problem.device.index].multiprocessors / blocks};
}

constexpr int32_t kMostDecodeQueries = 8;

// A decode has few lists, so only their chunks can fill the device. Zero where they are cut as a prefill's are.
uint32_t list_decode_chunk_keys(const Problem& problem) {
  if (!problem.indexed() || problem.invariance == HARKEN_INVARIANCE_TOKEN) return 0;
  const int32_t rows = smaller(problem.key_indices.heads_of_a_list, problem.group_size());
  const uint32_t keys = kLeastChunkKeys * (rows <= 16 ? 1 : 2);
  return static_cast<uint32_t>(problem.listed_keys()) > keys ? keys : 0;
}

// Those chunks slow a large batch by up to 6 % at 32 rows or fewer, and by up to 16 % at more. So there they are only
// for sequences with draft tokens, whose batches tend to be small.
Range list_decode_queries(uint32_t rows) { return {rows <= 32 ? 1 : 2, kMostDecodeQueries + 1}; }

// The queries that would not fill a last round of the blocks are split, if that shortens it by a third.
ListPlan plan_lists(const Launch& launch, uint32_t decode_keys, uint32_t blocks) {
  const Problem& queries = launch.problem;
  const Sequence query = dense_sequence(queries, 0);
  const uint32_t group = launch.group.divisor(), row_tiles = count_row_tiles(1, group, kConsumerRows);
  const uint32_t units = queries.k.heads * row_tiles, count = queries.sequences;
  const uint32_t most_keys = most_chunk_keys(queries);
  const Chunks chunks = chunks_of(queries, query, group, kLargeHeadTileKeys, most_keys);
  const Chunks decode_chunks =
      decode_keys == 0 ? chunks
                       : Chunks(floor_log2(decode_keys / kLargeHeadTileKeys), floor_log2(most_keys / decode_keys));
  const uint32_t pieces = decode_chunks.covering(tiles_holding({0, query.k_len}, kLargeHeadTileKeys)).size();
  const uint64_t partials = larger<uint64_t>(partials_needed(queries, query, group, pieces), 1);
  const uint32_t late = smaller<uint64_t>(divide_up(count * units % blocks, units), kSplitPartials / partials);
  const uint32_t split = 3 * divide_up(late * units * pieces, blocks) <= 2 * pieces ? late : 0;
  return {.chunks = chunks,
          .decode_chunks = decode_chunks,
          .decode_queries = list_decode_queries(group),
          .row_tiles = Divider(row_tiles),
          .units = Divider(units),
          .pieces = Divider(pieces),
          .whole_queries = count - split,
          .query_partials = static_cast<uint32_t>(partials),
          .items = (count + split * (pieces - 1)) * units};
}

// A batch with more queries is better off with the tile scheduler, which runs its prefills beside its decodes.
bool suits_decode_plan(const Launch& launch) {
  const Problem& problem = launch.problem;
  const int64_t queries = int64_t{problem.q.pages} * problem.q.rows;
  return !problem.indexed() && launch.even_batch.items == 0 && problem.sequences <= kKeptSequences &&
         queries <= int64_t{kMostDecodeQueries} * problem.sequences;
}

}  // namespace

size_t workspace_bytes(const Problem& problem) {
  return large_head_workspace_bytes(problem, tiling_of(problem), list_decode_chunk_keys(problem) > 0);
}

Tiling job_tiling(const Problem& problem) {
  return is_fp8(problem.fp8) || !modifies_scores(problem) ? tiling_of(problem) : Tiling{};
}

Params::Params(const Problem& given, const Dropout& dropout, const Resources& resources, bool in_pairs)
    : LargeHeadLaunch(given, dropout, tiling_of(given, in_pairs), resources, list_decode_chunk_keys(given) > 0),
      in_pairs(in_pairs),
      plans_decodes(suits_decode_plan(halves[0])) {
  if (given.indexed() && given.sequences > 0)
    lists = plan_lists(halves[0], list_decode_chunk_keys(given), tiling_of(given).blocks);
  // A box can be cut short at its end, but not at a window's left edge.
  if (!aligned || given.indexed() || is_fp8(given.fp8) || given.window.left != Window::kUnbounded) return;
  const int32_t rows = key_box_rows(given, kLargeHeadTileKeys);
  const auto encode = [=](CUtensorMap& map, const KeyPart& part) {
    return !part.rows.empty() && encode_map(map, part.rows, rows, 1, true);
  };
  if (rows > 0 && encode(keys_map, keys) && (tail.slabs == 0 || encode(tail_map, tail)) &&
      (values_are_keys || encode(values_map, values))) {
    box_rows = rows;
  }
}

Policies Params::needs() const {
  Policies needs = policies_needed(problem, halves[0].dropout);
  if (!aligned) needs.keys = KeySource::kAnyStrides;
  if (needs.keys == KeySource::kAlignedRows && box_rows > 0) needs.keys = KeySource::kTma;
  return needs;
}

void forward(const Problem& problem, const Dropout& dropout, const Resources& resources) {
  const int64_t rows = int64_t{problem.q.pages} * problem.q.rows * problem.group_size();
  const bool suits_pairs =
      rows > int64_t{problem.sequences} * kConsumerRows && !problem.indexed() && tiling_of(problem).blocks > 1;
  Params params(problem, dropout, resources, suits_pairs);
  if (suits_pairs && !kLargeHeadInstances[0].serve(params.needs())) params = Params(problem, dropout, resources, false);
  const uint32_t items = problem.indexed() ? params.lists.items : params.halves[0].even_batch.items;
  const uint32_t blocks = tiling_of(problem, params.in_pairs).blocks;
  launch(choose_shape(problem), params, items > 0 ? smaller(items, blocks) : blocks,
         static_cast<cudaStream_t>(resources.stream));
}

}  // namespace harken::tensor_core::hopper::large_head
