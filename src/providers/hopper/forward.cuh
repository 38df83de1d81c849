// The forward kernel: persistent, one block a multiprocessor, its warps specialised.
#pragma once

#include "cuda/fill.cuh"
#include "cuda/launch.cuh"
#include "providers/hopper/consumer.cuh"
#include "providers/hopper/decoder.cuh"
#include "providers/hopper/loaders.cuh"
#include "providers/hopper/read_ahead.cuh"
#include "providers/hopper/schedule.cuh"

namespace harken::hopper {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) forward(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const Problem& problem = params.problem;
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));

  if (warp == Config::kThreads / 32 - 1 && is_elected()) shared.init_barriers();
  if (warp == 1 && params.q.box_rows > 0) prefetch_map(params.q.map);
  if ((warp == 2 || warp == 3) && params.kv[warp - 2].box_rows > 0) prefetch_map(params.kv[warp - 2].map);
  if (Config::kLean || params.even_batch.items == 0) shared.scheduler.survey.take(problem, params.group);
  if (Config::kDecodes && warp == Config::kThreads / 32 - 2) read_ahead(params);
  __syncthreads();

  // The two say the same, but ptxas puts the producers' code first after one and last after the other.
  if (Config::kLean ? cuda::uniform(threadIdx.x < kWarpgroupThreads) : warp < 4) {
    if constexpr (Config::kConsumers > 1)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Config::kProducerRegisters));
    if (warp == 0) {
      ItemWriter<Config>(params, shared).run();
    } else if (warp == 1) {
      load_queries(params, shared);
    } else {
      KeyLoader<Config>(params, shared, warp - 2).run();
    }
  } else {
    if constexpr (Config::kConsumers > 1)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Config::kConsumerRegisters));
    if (problem.packed()) {
      cuda::zero_padding(problem, {blockIdx.x * Config::kConsumerWarps + warp - 4, gridDim.x * Config::kConsumerWarps});
    }
    if constexpr (Config::kDecodes) {
      Decoder<Config>(params, shared).run();
      if (shared.scheduler.survey.saw_only_sound_decodes()) return;
    } else {
      Consumer<Config>(params, shared, warp - 4).run();
    }
    if (problem.ragged()) {
      cuda::report_bad_sequences(params, shared.scheduler.survey.saw_bad_length(), shared.saw_bad_page,
                                 kConsumersBarrier, {warp - 4, Config::kConsumerWarps});
    }
  }
}

template <typename Config>
void launch(const Params& params, unsigned blocks, cudaStream_t stream) {
  static_assert(sizeof(Shared<Config>) <= kMaxSharedBytes);
  cuda::launch_with_shared<forward<Config>>(params, blocks, Config::kThreads, sizeof(Shared<Config>), stream);
}

template <harken_dtype kType, Kind kKind>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  cuda::with_index<kShapes.size()>(
      shape, [&](auto index) { launch<Config<cuda::ElementOf<kType>, index, kKind>>(params, blocks, stream); });
}

}  // namespace harken::hopper
