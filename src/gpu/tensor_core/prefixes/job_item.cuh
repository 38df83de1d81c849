// The work item of a kernel with Schedule::kJobs, and where its rows come from and go to. To the rest of the kernel it
// is a whole unit of one chunk.
#pragma once

#include "gpu/tensor_core/prefixes/plan.hpp"
#include "gpu/tensor_core/schedule/subtile.cuh"
#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

template <typename Base>
struct JobItem : Base {
  JobQuery queries[kMostJobQueries];

  HARKEN_DEVICE QueryRow query_row(uint32_t token) const {
    const JobQuery query = queries[token % kMostJobQueries];
    return {query.page, query.row};
  }

  // By a warp. Returns its number of tiles, which is zero once no job is left.
  HARKEN_DEVICE int32_t draw(const Launch& launch, const JobQueue& queue) {
    static_assert(kJobClasses == 32 && kMostJobQueries == 32, "A lane has one of each.");
    const int lane = lane_index();
    uint32_t number = 0;
    count_if(lane == 0, &launch.control->job_items_drawn, number);
    const uint32_t own_class = kJobClasses - 1 - lane, jobs = __ldcg(&launch.control->jobs[own_class]);
    const uint32_t through_lane = sum_through_lane(jobs);
    number = uniform(number);
    const uint32_t heads = launch.problem.k.heads, place = number / heads - (through_lane - jobs);
    const uint32_t holders = __ballot_sync(kAllLanes, place < jobs);
    if (holders == 0) return 0;
    const uint32_t entry = __shfl_sync(kAllLanes, own_class * queue.capacity + place, floor_log2(holders));
    const Job& job = queue.jobs[queue.order[entry]];
    queries[lane] = job.queries[lane];
    const Sequence sequence = job.sequence;
    const Span span = job.span;
    const bool has_rows = lane == 31 || lane * kSubtileRows < sequence.q_len * launch.group.divisor();
    return Base::write(sequence, number % heads, 0, has_rows ? span : Span{}, {0, 1});
  }
};

template <typename Base, bool kRunsJobs>
using ItemOrJob = std::conditional_t<kRunsJobs, JobItem<Base>, Base>;

// What a kernel for jobs does in place of storing the output. Its launch's workspace is the plan's partials.
template <typename Config>
HARKEN_DEVICE void store_partials(const Subtile<Config>& rows, const RowState (&states)[2],
                                  const float (&out)[Config::kHeadDimV / 2]) {
  constexpr int kGroups = Config::kHeadDimV / 16;
  const int quad_lane = lane_index() % 4;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (rows.is_spare(row)) continue;
    const uint32_t index = rows.item.queries[rows.query(row)].partial * rows.launch.problem.q.heads + rows.head(row);
    auto* to = reinterpret_cast<float4*>(rows.launch.workspace + index * partial_row_bytes(Config::kHeadDimV));
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const float* own = out + 8 * i + 2 * row;
      to[4 * i + quad_lane] = {own[0], own[1], own[4], own[5]};
    }
    // All four lanes write it, as L2 would fetch the rest of a sector that is written in part.
    reinterpret_cast<RowState*>(to + 4 * kGroups)[quad_lane] = states[row];
  }
}

}  // namespace harken::tensor_core
