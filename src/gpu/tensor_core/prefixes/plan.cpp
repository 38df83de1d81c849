#include "gpu/tensor_core/prefixes/plan.hpp"

#include "gpu/tensor_core/large_head/launch.hpp"

namespace harken::tensor_core {
namespace {

// Requests that find no room share nothing. This holds 1,024 of them with 32 heads of 128.
constexpr size_t kMostPartialBytes = size_t{256} << 20;
static_assert(kMostPartialBytes / partial_row_bytes(kSlabColumns) <= 1U << JobQuery::kPartialBits);

uint32_t queries_of_a_job(const Problem& problem, const Tiling& tiling) {
  return smaller<uint32_t>(smaller(tiling.rows, 2 * kSubtileRows) / problem.group_size(), kMostJobQueries);
}

// Of a decode of any length that the table has room for, but no more than a device's blocks can plan at once.
uint32_t count_chunks(const Problem& problem, const Tiling& tiling) {
  const Sequence longest = {.q_len = 1, .k_len = static_cast<int32_t>(problem.capacity())};
  const Chunks chunks = chunks_of(problem, longest, problem.group_size(), tiling.keys, most_chunk_keys(problem));
  const uint32_t of_longest = chunks.covering(tiles_in_use(longest, problem.window, tiling.keys)).size();
  // Shorter ones have narrower chunks.
  const uint32_t of_shorter = smaller(problem.capacity() / kLeastChunkKeys, kWantedItems / larger(problem.k.heads, 2));
  return smaller(larger(of_longest, of_shorter) + 1, kWantedItems);
}

}  // namespace

bool PrefixPlan::suits(const Problem& problem, const Tiling& tiling) {
  Policies needs = policies_needed(problem, {});
  needs.schedule = Schedule::kJobs;
  const bool has_own_scores = problem.alibi_slopes.data != nullptr || problem.features.has(Feature::kDropout);
  return problem.sequences > 1 && queries_of_a_job(problem, tiling) > 1 && problem.capacity() > kLeastChunkKeys &&
         for_fp8(kJobPolicies, needs.storage).serve(needs) && !has_own_scores && !problem.indexed() &&
         (!problem.has_qv() || is_aligned(problem.qv)) && !problem.q_is_fp8 && problem.out_remainder == nullptr;
}

PrefixPlan::PrefixPlan(const Problem& problem, const Tiling& tiling, void* workspace)
    : problem(problem),
      tiling(tiling),
      group(problem.group_size()),
      page_size(problem.k.rows),
      halves(needs_large_head_kernel(problem) ? 2 : 1),
      most_chunk_keys(tensor_core::most_chunk_keys(problem)),
      requests(smaller<uint32_t>(problem.sequences, kMostPlannedRequests)),
      job_queries(queries_of_a_job(problem, tiling)),
      most_chunks(count_chunks(problem, tiling)) {
  const size_t queries = smaller(size_t{requests} * (job_queries / 2), size_t{1} * problem.q.pages * problem.q.rows);
  const size_t query_bytes = size_t{halves} * problem.q.heads * partial_row_bytes(tiling.columns_v);
  partial_capacity = smaller(queries * most_chunks, kMostPartialBytes / query_bytes);
  queue.capacity = requests * most_chunks;

  const auto take = [&]<typename T>(T*& array, size_t count) {
    constexpr size_t kLineBytes = 128;
    array = workspace == nullptr ? nullptr : reinterpret_cast<T*>(static_cast<char*>(workspace) + bytes);
    bytes += divide_up(count * sizeof(T), kLineBytes) * kLineBytes;
  };
  take(other_queries, problem.sequences);
  take(planned, requests);
  take(queue.jobs, queue.capacity);
  take(queue.order, size_t{kJobClasses} * queue.capacity);
  take(partials, partial_capacity * query_bytes);
}

Problem PrefixPlan::rest() const {
  Problem rest = problem;
  rest.seqused_q = {.data = other_queries, .sequence_stride = 1, .given = true};
  return rest;
}

}  // namespace harken::tensor_core
