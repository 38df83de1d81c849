// The forward kernel for heads over 256, qv and key_indices. It is persistent, and shares the tile scheduler, the
// softmax and split-KV with forward/kernel.cuh. An item has 64 rows, and a tile 64 keys.
//
//   warp 0       tile scheduler                                            items.cuh
//   warp 1       producer of Q                                             producers.cuh
//   warps 2, 3   producers of 32 keys each: K, its tail, and V if that is not part of K
//   then         two consumers, each with half the columns of the output   consumers.cuh
//
//   item_ring       guards items                written by warp 0, read by every other warp
//   q_ring          guards q                    written by warp 1, read by the first consumer
//   tile_ring       guards tiles, listed_keys   written by warps 2 and 3, read by both consumers
//   tail_ring       guards tail                 written by warps 2 and 3, read by the first consumer
//   handover_ring   guards handover             written by the first consumer, read by the second
#include "gpu/tensor_core/epilogue/bad_sequences.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "providers/hopper/forward/scheduler_warp.cuh"
#include "providers/hopper/large_head/consumers.cuh"
#include "providers/hopper/large_head/items.cuh"

namespace harken::tensor_core::hopper::large_head {
namespace {

// By the consumers' threads. With key_indices the scheduler has not read the lengths.
template <typename Config>
HARKEN_DEVICE bool has_bad_length(const Problem& problem) {
  constexpr int kThreads = Config::kConsumerWarps * 32;
  bool bad = false;
#pragma unroll 1
  for (int64_t index = threadIdx.x - kWarpgroupThreads; index < problem.sequences; index += kThreads)
    bad |= resolve_sequence(problem, static_cast<int32_t>(index)).fault != Fault::kNone;
  return named_barrier_any(kConsumersBarrier, kThreads, bad);
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const Launch& launch = params.halves[0];
  const Problem& problem = params.problem;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));

  if (warp == Config::kThreads / 32 - 1 && is_elected()) shared.init_barriers();
  if (launch.even_batch.items == 0) shared.scheduler.summary.read_lengths(launch.problem, launch.group);
  __syncthreads();

  if (warp < 4) {
    Config::become_producer();
    if (warp == 0) {
      run_scheduler<Config>(launch, shared, [&](Item& item) { return complete_item(params, item); });
    } else if (warp == 1) {
      produce_queries(params, shared);
    } else {
      KeyProducer<Config>(params, shared, warp - 2).run();
    }
  } else {
    Config::become_consumer();
    if (problem.packed()) {
      gpu::zero_padding<uint16_t>(
          problem, Warp{blockIdx.x * Config::kConsumerWarps + warp - 4, gridDim.x * Config::kConsumerWarps});
    }
    const bool bad_length = uniform(problem.ragged() && has_bad_length<Config>(problem));
    Consumer<Config>(params, shared, warp - 4).run();
    report_bad_sequences<true>(problem, *launch.control, bad_length, shared.saw_bad_page, kConsumersBarrier,
                               {warp - 4, Config::kConsumerWarps});
  }
}

template <typename Element, Policies kPolicies>
void launch_as(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  with_index<kLargeHeadShapes.size()>(shape, [&](auto index) {
    using Own = Config<Element, index, kPolicies>;
    static_assert(sizeof(Shared<Own>) <= kMaxSharedBytes);
    launch_with_shared<attend<Own>>(params, blocks, Own::kThreads, sizeof(Shared<Own>), stream);
  });
}

}  // namespace

void launch(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  if (is_fp8(params.problem.fp8))
    return launch_as<Dtype<HARKEN_FLOAT16>, for_fp8(kGeneral)>(shape, params, blocks, stream);
  with_element(params.problem.dtype,
               [&](auto type) { launch_as<decltype(type), kGeneral>(shape, params, blocks, stream); });
}

}  // namespace harken::tensor_core::hopper::large_head
