// The backward kernel: persistent, with eight warps in a block. One thread draws each item, between two __syncthreads,
// and then all warps run the main loop on it.
#pragma once

#include "gpu/tensor_core/launch.cuh"
#include "providers/ampere/backward/mainloop.cuh"

namespace harken::tensor_core::ampere {

template <typename Config>
__global__ void __launch_bounds__(kBackwardThreads, 1) backward(const __grid_constant__ Backward params) {
  extern __shared__ __align__(128) char shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardShared<Config>*>(shared_bytes);
  if (threadIdx.x == 0) shared.item = {};
  while (true) {
    if (threadIdx.x == 0) write_next_item<Config>(params, shared.item, shared.item);
    __syncthreads();
    if (shared.item.keys.empty()) return;
    KeyGradients<Config>(params, shared).run();
    __syncthreads();
  }
}

template <harken_dtype kType, bool kIsGeneral>
void launch_backward(size_t shape, const Backward& params, cudaStream_t stream) {
  with_index<kBackwardShapes.size()>(shape, [&](auto index) {
    using Own = BackwardConfig<Dtype<kType>, kBackwardShapes[index], kIsGeneral>;
    static_assert(sizeof(BackwardShared<Own>) <= kLeastSharedBytes);
    launch_with_shared<backward<Own>>(params, {params.tiling.blocks, kBackwardThreads, sizeof(BackwardShared<Own>)},
                                      stream);
  });
}

}  // namespace harken::tensor_core::ampere
