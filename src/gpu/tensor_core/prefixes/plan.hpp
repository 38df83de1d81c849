// Shared prefixes: what the host works out for a call with share_prefixes, and the layout of its workspace.
//
// A row's arithmetic does not depend on the other rows of its tile, and each split-KV chunk is a softmax of its own. So
// requests whose tables agree over a chunk can put their rows in one tile for it, and no bit changes. A call has four
// launches:
//
//   plan      takes the requests that share a chunk with another, and writes a job for every chunk   planner.cuh
//   the rest  the usual kernel, to which the requests that were taken have no queries
//   jobs      an instance with Schedule::kJobs, which leaves a partial for each query and chunk      job_item.cuh
//   combine   joins each query's partials in the usual order                                         combine.cuh
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/prefixes/page_probe.hpp"

namespace harken::tensor_core {

inline constexpr uint32_t kMostPlannedRequests = 1024;  // A thread has each. Any further ones share nothing.
inline constexpr uint32_t kMostJobQueries = 32;         // A lane has each.

// What the kernels for jobs can do.
inline constexpr Policies kJobPolicies = {Schedule::kJobs, KeySource::kAlignedRows, Mask::kWindow,
                                          ScoreOps::kSoftcapAndAlibi};

struct alignas(8) JobQuery {
  static constexpr int kPartialBits = 22;
  static_assert(kMostPlannedRequests <= 1U << (32 - kPartialBits));

  uint32_t row;  // Of q, as is the page.
  uint32_t page : 32 - kPartialBits;
  uint32_t partial : kPartialBits;  // It has a PartialRow for each query head.
};

// One chunk of keys, for the queries of one request or of several. Each KV head makes an item of it.
struct alignas(16) Job {
  Sequence sequence;  // If the chunk is shared, one that ends with it and has all the job's queries.
  Span span;
  JobQuery queries[kMostJobQueries];
};

// Control::jobs counts those of each class.
struct JobQueue {
  Job* jobs = nullptr;
  uint32_t* order = nullptr;  // For each class, the indices of its jobs.
  uint32_t capacity = 0;
};

// Longer jobs are of a higher class, and go first. Each doubling has four classes.
HARKEN_HOST_DEVICE uint32_t job_class(uint32_t keys) {
  const uint32_t steps = divide_up(keys, 128U);
  const int doublings = floor_log2(steps | 4) - 2;
  return smaller<uint32_t>(4 * doublings + (steps >> doublings), kJobClasses - 1);
}

struct alignas(16) PlannedRequest {
  Sequence sequence;
  uint32_t first_partial;  // Then one for each of a chunk's queries, chunk by chunk.
  uint32_t chunks;         // None if the usual kernel has the request.
};

// One row's result over one chunk: its columns in the order of a split-KV partial, then a sector for its softmax state.
HARKEN_HOST_DEVICE constexpr uint32_t partial_row_bytes(uint32_t columns) { return sizeof(float) * columns + 32; }

struct PrefixPlan {
  // `tiling` is that of the provider's kernel for jobs. Without a workspace, only `bytes` means anything.
  PrefixPlan(const Problem& problem, const Tiling& tiling, void* workspace);

  // Whether the call can have jobs at all. Otherwise it runs as it would without share_prefixes.
  static bool suits(const Problem& problem, const Tiling& tiling);

  // The problem of the usual kernel.
  Problem rest() const;

  // Kernels for large heads have each half of the columns apart.
  HARKEN_HOST_DEVICE char* partials_of(uint32_t half) const {
    return partials + size_t{half} * partial_capacity * problem.q.heads * partial_row_bytes(tiling.columns_v);
  }

  Problem problem;
  PageProbe probe{problem};
  Tiling tiling;
  Divider group, page_size;
  uint32_t halves;
  uint32_t most_chunk_keys;
  uint32_t requests;
  uint32_t job_queries;  // That fill a tile.
  uint32_t most_chunks;  // Of a request that can be taken. The planner has a block for each.
  uint32_t partial_capacity;

  int32_t* other_queries;  // For each sequence, those left to the usual kernel.
  PlannedRequest* planned;
  JobQueue queue;
  char* partials;
  size_t bytes = 0;
};

}  // namespace harken::tensor_core
