// The launch that follows a kernel for large heads. It combines the chunks of split units, and then overwrites the
// rows of bad sequences.
//
// A chunk of 64 rows leaves 128 KB, so the last block to finish one would take tens of microseconds to combine a unit
// alone. Here a warp takes 8 rows and some columns.
#pragma once

#include "gpu/tensor_core/epilogue/bad_sequences.cuh"
#include "gpu/tensor_core/large_head/item.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"

namespace harken::tensor_core {

inline constexpr int kCombineThreads = 256;

// Up to kPartialRows rows of a split unit.
template <typename Config>
struct alignas(16) SplitRows {
  typename Config::Item item;
  uint32_t first;
};

// By a warp of the first kernel. A split unit's rows are listed once, with their first chunk.
template <typename Config>
HARKEN_DEVICE void list_if_split(const LargeHeadLaunch& params, const typename Config::Item& item) {
  static_assert(sizeof(SplitRows<Config>) <= kSplitRowsBytes);
  if (!uniform(item.chunks[0].size() > 1 && item.split.is_split() && item.chunk == item.chunks[0].begin)) return;
  const uint32_t first = lane_index() * kPartialRows;
  if (first < SplitKv<Config>(params.halves[0], nullptr, item, 0).live_rows())
    static_cast<SplitRows<Config>*>(params.split_rows)[atomicAdd(&params.halves[0].control->split_rows, 1)] = {item,
                                                                                                               first};
  __syncwarp();
}

// kWarps share each half of the columns. Neighbouring shares go to different blocks, and so to different
// multiprocessors.
template <typename Config, int kWarps>
HARKEN_DEVICE void combine_listed(const LargeHeadLaunch& params, uint32_t count) {
  const uint32_t warps = gridDim.x * (kCombineThreads / 32);
#pragma unroll 1
  for (uint32_t share = uniform(threadIdx.x / 32) * gridDim.x + blockIdx.x; share < count * 2 * kWarps;
       share += warps) {
    const auto [item, first] = static_cast<const SplitRows<Config>*>(params.split_rows)[share / (2 * kWarps)];
    const SplitKv<Config, kWarps> split_kv(params.halves[share / kWarps % 2], nullptr, item, 0);
    split_kv.combine_share(first, split_kv.live_rows(), share % kWarps);
  }
}

template <typename Config>
__global__ void __launch_bounds__(kCombineThreads, Config::kCombineBlocks)
    combine(const __grid_constant__ LargeHeadLaunch params) {
  Control& control = *params.halves[0].control;
  if constexpr (Config::kCombineStartsEarly) wait_for_earlier_kernel();
  const uint32_t partials = control.split_rows;
  const bool poisons = control.saw_bad_sequence != 0;
  if (!__syncthreads_or(partials > 0 || poisons)) return;
  // The last block to have read those two clears them. Only poison must wait for the other blocks' rows as well.
  uint32_t blocks_before = 0;
  count_if(threadIdx.x == 0 && !poisons, &control.blocks_done, blocks_before);
  // Few columns and many chunks in flight suit a few long units, and the reverse suits many short ones. The first is
  // chosen while no warp would have more than two shares.
  constexpr int kMostWarps = Config::kHeadDimV / 16, kLeastWarps = kMostWarps / 4;
  if (partials * kMostWarps <= gridDim.x * (kCombineThreads / 32)) {
    combine_listed<Config, kMostWarps>(params, partials);
  } else {
    combine_listed<Config, kLeastWarps>(params, partials);
  }
  bool is_last = threadIdx.x == 0 && !poisons && blocks_before == gridDim.x - 1;
  if (poisons) {
    __syncthreads();
    is_last = __syncthreads_or(threadIdx.x == 0 && count_and_test_last(&control.blocks_done, gridDim.x));
    if (is_last) poison_bad_sequences<true>(params.problem, {threadIdx.x / 32, kCombineThreads / 32});
  }
  if (is_last && threadIdx.x == 0) control.blocks_done = control.split_rows = control.saw_bad_sequence = 0;
}

template <typename Config>
void launch_combine(const LargeHeadLaunch& params, cudaStream_t stream) {
  if (!params.needs_combine()) return;
  const unsigned blocks = Config::kCombineBlocks * gpu::gpus()[params.problem.device.index].multiprocessors;
  gpu::check(start_kernel(combine<Config>, params, {blocks, kCombineThreads, 0, Config::kCombineStartsEarly}, stream),
             "launching a kernel");
}

}  // namespace harken::tensor_core
