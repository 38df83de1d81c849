// The last launch of a call with share_prefixes. A thread takes four columns of one row of a request that the plan has
// taken, and joins its partials in ascending order, as split-KV does. It also zeroes the queue's counters.
#pragma once

#include "gpu/tensor_core/epilogue/store.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "gpu/tensor_core/prefixes/plan.hpp"

namespace harken::tensor_core {

inline constexpr int kJobCombineThreads = 256, kJobCombineBlocks = 4;  // On a multiprocessor.

struct JobCombine {
  Launch launch;
  const PlannedRequest* planned;
  const char* partials[2];  // Of each half of the columns.
  uint32_t columns;         // Of a half.
  Divider row_threads;
};

template <typename ElementType, Storage kStorage>
struct JobCombineConfig : PolicyConfig<for_fp8(kJobPolicies, kStorage)> {
  using Element = ElementType;
  using Item = tensor_core::Item<1, 1>;
};

// `thread` counts through the request's queries, their heads, and each row's columns.
template <typename Config>
HARKEN_DEVICE void combine_partials(const JobCombine& params, const PlannedRequest& request, uint32_t thread) {
  constexpr uint32_t kInFlight = 6;
  const Launch& launch = params.launch;
  const uint32_t heads = launch.problem.q.heads, row_bytes = partial_row_bytes(params.columns);
  const uint32_t row = params.row_threads.quotient(thread), piece = params.row_threads.remainder(thread);
  const uint32_t half = 4 * piece >= params.columns, stride = request.sequence.q_len * heads * row_bytes;
  const char* states = params.partials[half] + (request.first_partial * heads + row) * row_bytes;
  const char* values = states + (4 * piece - half * params.columns) * sizeof(float);
  states += params.columns * sizeof(float);

  RowState state;
  float4 sums = {};
#pragma unroll 1
  for (uint32_t first = 0; first < request.chunks; first += kInFlight) {
    float2 next_states[kInFlight];
    float4 next[kInFlight];
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      next_states[i] = {-kInfinity, 0}, next[i] = {};
      load_past_l1_if(first + i < request.chunks, states + (first + i) * stride, next_states[i]);
      load_past_l1_if(first + i < request.chunks, values + (first + i) * stride, next[i]);
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const Combine combine(state, {next_states[i].x, next_states[i].y}, launch.scoring.scale_log2);
      sums = {combine(sums.x, next[i].x), combine(sums.y, next[i].y), combine(sums.z, next[i].z),
              combine(sums.w, next[i].w)};
    }
  }

  typename Config::Item item;
  item.sequence = request.sequence;
  item.kv_head = launch.group.quotient(row % heads);
  const uint32_t unit_row = row / heads * launch.group.divisor() + launch.group.remainder(row % heads);
  const Destination to = finish_row<Config>(launch, item, unit_row, state, piece / 4 * 16 + piece % 4 * 2);
  store_pair<Config>(launch, to, 0, sums.x, sums.y);
  store_pair<Config>(launch, to, 8, sums.z, sums.w);
}

template <typename Config, bool kOverlaps>
__global__ void __launch_bounds__(kJobCombineThreads, kJobCombineBlocks)
    combine_jobs(const __grid_constant__ JobCombine params) {
  const PlannedRequest request = params.planned[blockIdx.x];
  const bool is_first = blockIdx.x == 0 && blockIdx.y == 0;
  if (request.chunks == 0 && !is_first) return;
  if constexpr (kOverlaps) wait_for_earlier_kernel();
  if (Control& control = *params.launch.control; is_first && threadIdx.x < kJobClasses)
    control.jobs[threadIdx.x] = control.job_items_drawn = 0;
  if (request.chunks == 0) return;
  const uint32_t threads = request.sequence.q_len * params.launch.problem.q.heads * params.row_threads.divisor();
#pragma unroll 1
  for (uint32_t thread = blockIdx.y * blockDim.x + threadIdx.x; thread < threads; thread += gridDim.y * blockDim.x)
    combine_partials<Config>(params, request, thread);
}

template <bool kOverlaps>
void launch_job_combine(const PrefixPlan& plan, const Resources& resources) {
  const Problem& problem = plan.problem;
  const JobCombine params = {Launch(problem, {}, plan.tiling, resources),
                             plan.planned,
                             {plan.partials_of(0), plan.partials_of(plan.halves - 1)},
                             static_cast<uint32_t>(plan.tiling.columns_v),
                             Divider(divide_up(problem.v.columns, 16) * 4)};
  // As many as the device holds at once: a call that shares nothing waits for them too.
  const uint32_t resident = kJobCombineBlocks * gpu::gpus()[problem.device.index].multiprocessors;
  const uint32_t useful =
      divide_up<uint32_t>(problem.q.heads * params.row_threads.divisor() * (plan.job_queries / 2), kJobCombineThreads);
  const dim3 blocks(plan.requests, clamped(resident / plan.requests, 1U, useful));
  with_element(problem.dtype, [&]<typename Element>(Element) {
    const auto kernel = is_fp8(problem.fp8)
                            ? combine_jobs<JobCombineConfig<Dtype<HARKEN_FLOAT16>, Storage::kFp8>, kOverlaps>
                            : combine_jobs<JobCombineConfig<Element, Storage::k16Bits>, kOverlaps>;
    gpu::check(start_kernel(kernel, params, {blocks, kJobCombineThreads, 0, kOverlaps},
                            static_cast<cudaStream_t>(resources.stream)),
               "launching a kernel");
  });
}

}  // namespace harken::tensor_core
