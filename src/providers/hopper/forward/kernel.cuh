// The forward kernel: persistent, with one block on each multiprocessor, and warps that specialise.
//
//   warp 0       tile scheduler   claims work, and writes items            scheduler_warp.cuh
//   warp 1       producer of Q                                             q_producer.cuh
//   warps 2, 3   producers of K and of V                                   kv_producer.cuh
//   then         consumers: warpgroups that attend, with 64 rows each      consumer.cuh, or another *_consumer.cuh
//   last         for an FP8 cache, a warpgroup that widens K and V         widening.cuh
//
// They meet at rings of buffers in shared memory (block.cuh), each stage guarded by a `full` and an `empty` mbarrier.
// The rings keep running from one item to the next.
//
//   item_ring        guards items   written by warp 0, read by every other warp
//   q_rings[c]       guards q       written by warp 1, read by consumer c
//   kv_rings[0, 1]   guard k, v     written by warps 2 and 3, read by every consumer
//
// Where there are widening warps, warps 2 and 3 write to fp8_rings[0, 1] instead, and those warps fill kv_rings.
//
// The producers have only 32 or 40 registers. A branch that lanes may take differently makes ptxas give up uniform
// registers for the whole loop around it, which shows as spills there, or as R2UR between a consumer's HGMMAs. So pass
// such conditions through uniform() or a vote.
#pragma once

#include "gpu/tensor_core/epilogue/bad_sequences.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "providers/hopper/forward/consumer.cuh"
#include "providers/hopper/forward/decode_consumer.cuh"
#include "providers/hopper/forward/fp8_consumer.cuh"
#include "providers/hopper/forward/kv_producer.cuh"
#include "providers/hopper/forward/narrow_consumer.cuh"
#include "providers/hopper/forward/q_producer.cuh"
#include "providers/hopper/forward/read_ahead.cuh"
#include "providers/hopper/forward/scheduler_warp.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) forward(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const Problem& problem = params.problem;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));

  if (warp == Config::kThreads / 32 - 1 && is_elected()) shared.init_barriers();
  if (warp == 1 && params.q.box_rows > 0) prefetch_map(params.q.map);
  if ((warp == 2 || warp == 3) && params.kv[warp - 2].box_rows > 0) prefetch_map(params.kv[warp - 2].map);
  const bool widens = Config::kWidens && warp >= 4 + Config::kConsumerWarps;
  if (Config::kDecodes ? !widens : !Config::kAnyBatch || params.even_batch.items == 0)
    shared.scheduler.summary.read_lengths(problem, params.group);
  if (Config::kDecodes && warp == Config::kThreads / 32 - 2) read_ahead(params);
  __syncthreads();

  // The two say the same, but ptxas puts the producers' code first after the second, which suits small calls.
  if (Config::kAnyBatch ? warp < 4 : uniform(threadIdx.x < kWarpgroupThreads)) {
    Config::become_producer();
    if (warp == 0) {
      run_scheduler<Config>(params, shared, [](const auto& /*item*/) { return true; });
    } else if (warp == 1) {
      produce_queries(params, shared);
    } else if constexpr (Config::kValueStages == Config::kStages) {
      KvProducer<Config>(params, shared, warp - 2).run();
    } else if (warp == 2) {
      KvProducer<Config>(params, shared, 0).run();
    } else {
      KvProducer<Config, Config::kValueStages>(params, shared, 1).run();
    }
  } else if (widens) {
    Config::become_producer();
    if constexpr (Config::kWidens) widen_keys_and_values(params, shared);
  } else {
    Config::become_consumer();
    if (problem.packed()) {
      gpu::zero_padding<uint16_t>(
          problem, Warp{blockIdx.x * Config::kConsumerWarps + warp - 4, gridDim.x * Config::kConsumerWarps});
    }
    if constexpr (Config::kDecodes) {
      std::conditional_t<Config::kIsNarrow, NarrowConsumer<Config>, DecodeConsumer<Config>>(params, shared).run();
      if (shared.scheduler.summary.saw_only_sound_decodes()) return;
    } else {
      std::conditional_t<Config::kFp8Products, Fp8Consumer<Config>, Consumer<Config>>(params, shared, warp - 4).run();
    }
    if (problem.ragged()) {
      report_bad_sequences(problem, *params.control, shared.scheduler.summary.saw_bad_length(), shared.saw_bad_page,
                           kConsumersBarrier, {warp - 4, Config::kConsumerWarps});
    }
  }
}

template <harken_dtype kType, size_t kInstance>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  with_index<shapes_for(kInstances[kInstance].policies.storage).size()>(shape, [&](auto index) {
    using Own = Config<Dtype<kType>, index, kInstances[kInstance].policies>;
    static_assert(sizeof(Shared<Own>) <= kMaxSharedBytes);
    launch_with_shared<forward<Own>>(params, blocks, Own::kThreads, sizeof(Shared<Own>), stream);
  });
}

}  // namespace harken::tensor_core::hopper
