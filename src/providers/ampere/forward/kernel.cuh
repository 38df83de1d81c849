// The forward kernel, with four warps in a block. They all load (loader.cuh) and attend (mainloop.cuh), and between
// items the first also runs the tile scheduler. Only __syncthreads guards shared memory: one pair around the writing of
// `item`, and the main loop's own around `k` and `v`. Where they fit, two blocks on a multiprocessor overlap.
#pragma once

#include "gpu/tensor_core/epilogue/bad_sequences.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "providers/ampere/forward/mainloop.cuh"

namespace harken::tensor_core::ampere {

template <typename Config>
HARKEN_DEVICE void run_one_item(const Params& params, Shared<Config>& shared) {
  if (uniform(threadIdx.x < 32)) {
    shared.item.write_of_even_batch(params, blockIdx.x);
    if (threadIdx.x == 31) Loader<Config>(params, shared).prepare();
  }
  __syncthreads();
  Mainloop<Config>(params, shared).run();
}

template <typename Config>
HARKEN_DEVICE void run_scheduled_items(const Params& params, SharedWithScheduler<Config>& shared) {
  const Problem& problem = params.problem;
  const auto warp = [] { return uniform(threadIdx.x / 32); };

  if (threadIdx.x == 0) shared.saw_bad_page = false;
  shared.scheduler.summary.read_lengths(problem, params.group);
  zero_padding(problem, warp(), kWarps);
  for (bool is_first = true;; is_first = false) {
    __syncthreads();
    if (warp() == 0) {
      write_next_item<Config>(params, shared, is_first, [] { return true; });
      if (!Config::kHasRanges && lane_index() == 31) Loader<Config>(params, shared).prepare();
    }
    __syncthreads();
    if (uniform(shared.item.tiles.empty())) break;
    Mainloop<Config>(params, shared).run();
  }
  wait_for_copies();
  if (problem.ragged()) {
    report_bad_sequences<Config::kHasRanges>(params.problem, *params.control, shared.scheduler.summary.saw_bad_length(),
                                             shared.saw_bad_page, 0, {warp(), kWarps});
  }
}

template <typename Config>
HARKEN_DEVICE void run_jobs(const Params& params, Shared<Config>& shared) {
  while (true) {
    __syncthreads();
    if (uniform(threadIdx.x < 32)) {
      const bool exists = shared.item.draw(params, params.jobs) > 0;
      if (lane_index() == 31) exists ? Loader<Config>(params, shared).prepare() : void(shared.item.tiles = {});
    }
    __syncthreads();
    if (uniform(shared.item.tiles.empty())) return wait_for_copies();
    Mainloop<Config>(params, shared).run();
  }
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, kMostBlocks) forward(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedOf<Config>*>(shared_bytes);
  if constexpr (Config::kEven) {
    run_one_item(params, shared);
  } else if constexpr (Config::kRunsJobs) {
    run_jobs(params, shared);
  } else {
    run_scheduled_items(params, shared);
  }
}

template <harken_dtype kType, size_t kInstance>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  with_index<shapes_for(kInstances[kInstance].policies.storage).size()>(shape, [&](auto index) {
    using Own = Config<Dtype<kType>, index, kInstances[kInstance].policies>;
    constexpr int kBytes = Own::kShape.shared_bytes(kInstances[kInstance].policies);
    static_assert(sizeof(SharedOf<Own>) <= kBytes && kBytes <= kLeastSharedBytes);
    launch_with_shared<forward<Own>>(params, {blocks, kThreads, kBytes}, stream);
  });
}

}  // namespace harken::tensor_core::ampere
