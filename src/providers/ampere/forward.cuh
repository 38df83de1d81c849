// The forward kernel. Its warps all do the same, but that the first also schedules between items.
#pragma once

#include "cuda/fill.cuh"
#include "cuda/launch.cuh"
#include "providers/ampere/attention.cuh"

namespace harken::ampere {

// Run by the first warp. What lasts from one item to the next is in shared memory, to leave attention the registers.
template <typename Config>
HARKEN_DEVICE void write_next_item(const Params& params, Shared<Config>& shared, bool is_first) {
  auto& item = shared.item;
  Progress progress = shared.progress[cuda::lane_index()];
  typename Config::Scheduler scheduler(params.problem, params.group, *params.control, shared.scheduler);
  for (int32_t tiles = 0; tiles <= 0; is_first = false) {
    if (is_first || !cuda::uniform(progress.another_follows)) {
      is_first ? scheduler.start() : scheduler.draw();
      progress.assignment = scheduler.assignment();
      progress.chunks_before = 0;
      if (progress.assignment.plan < 0) {
        item.tiles = {};
        break;
      }
    }
    const auto written = item.write_chunk(params, shared.scheduler.plans[progress.assignment.plan], progress.assignment,
                                          progress.chunks_before++);
    progress.another_follows = written.another_follows;
    tiles = written.tiles;
  }
  shared.progress[cuda::lane_index()] = progress;
  if (cuda::lane_index() == 31) Loader<Config>(params, shared).prepare();
}

template <typename Config>
HARKEN_DEVICE void run_one_item(const Params& params, Shared<Config>& shared) {
  if (cuda::uniform(threadIdx.x < 32)) {
    shared.item.write_of_even_batch(params, blockIdx.x);
    if (threadIdx.x == 31) Loader<Config>(params, shared).prepare();
  }
  __syncthreads();
  Attention<Config>(params, shared).run();
}

template <typename Config>
HARKEN_DEVICE void run_scheduled_items(const Params& params, Shared<Config>& shared) {
  const Problem& problem = params.problem;
  const auto warp = [] { return cuda::uniform(threadIdx.x / 32); };

  if (threadIdx.x == 0) shared.saw_bad_page = false;
  shared.scheduler.survey.take(problem, params.group);
  if (problem.packed()) cuda::zero_padding(problem, {blockIdx.x * kWarps + warp(), gridDim.x * kWarps});
  for (bool is_first = true;; is_first = false) {
    __syncthreads();
    if (warp() == 0) write_next_item(params, shared, is_first);
    __syncthreads();
    if (cuda::uniform(shared.item.tiles.empty())) break;
    Attention<Config>(params, shared).run();
  }
  cuda::wait_for_copies();
  if (problem.ragged()) {
    cuda::report_bad_sequences(params, shared.scheduler.survey.saw_bad_length(), shared.saw_bad_page, 0,
                               {warp(), kWarps});
  }
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, Config::kShape.blocks) forward(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  if constexpr (Config::kEven) {
    run_one_item(params, shared);
  } else {
    run_scheduled_items(params, shared);
  }
}

template <typename Config>
void launch(const Params& params, unsigned blocks, cudaStream_t stream) {
  constexpr int kBytes = Config::kShape.shared_bytes();
  static_assert(sizeof(Shared<Config>) <= kBytes && kBytes <= kMaxSharedBytes);
  cuda::launch_with_shared<forward<Config>>(params, blocks, kThreads, kBytes, stream);
}

template <harken_dtype kType, Kind kKind>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  cuda::with_index<kShapes.size()>(
      shape, [&](auto index) { launch<Config<cuda::ElementOf<kType>, index, kKind>>(params, blocks, stream); });
}

}  // namespace harken::ampere
