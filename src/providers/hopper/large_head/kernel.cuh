// The forward kernel for heads over 256, qv and key_indices. It is persistent, and shares the tile scheduler, the
// softmax and split-KV with forward/kernel.cuh. An item has 64 rows, and a tile 64 keys.
//
//   warp 0       scheduler                                                 forward/scheduler_warp.cuh, scheduler.cuh
//   warp 1       producer of Q                                             q_producer.cuh
//   warps 2, 3   producers of K, its tail, and V if that is not part of K  key_producers.cuh
//   then         two consumers, each with half the columns of the output   consumers.cuh
//
//   item_ring   guards items                            written by warp 0, read by every other warp
//   q_ring      guards q                                written by warp 1, read by the first consumer
//   tile_rings  guard stages, listed_keys, handovers    filled by warps 2 and 3, released by the consumers
//   state_ring  guards states                           written by the first consumer, read by the second
//
// With TMA each half of the columns has a tile ring, a producer and a consumer of its own. Q K starts on the first half
// while the second is loading, and neither consumer's half waits for the other's P V.
//
// Where units have more rows, two blocks share each tile's loads: pair.cuh.
//
// The combine and the report of bad sequences are a second launch: tensor_core/large_head/combine.cuh.
#pragma once

#include "gpu/tensor_core/launch.cuh"
#include "providers/hopper/forward/scheduler_warp.cuh"
#include "providers/hopper/large_head/consumers.cuh"
#include "providers/hopper/large_head/key_producers.cuh"

namespace harken::tensor_core::hopper::large_head {

inline constexpr int kSummaryBarrier = 13;

// `complete` and `scheduler` are as for run_scheduler.
template <typename Config>
HARKEN_DEVICE void write_items(const Params& params, Shared<Config>& shared, auto complete, auto&... scheduler) {
  const auto complete_own = [&](typename Config::Item& item) {
    const bool exists = complete(item);
    if (Config::kPaired && lane_index() == 0) item.first_row += cluster_rank() * Config::kRows;
    return exists;
  };
  run_scheduler<Config>(
      params.halves[0], shared, shared.worker(), complete_own, [](const auto& /*item*/) {}, scheduler...);
}

template <typename Config>
HARKEN_DEVICE void schedule(const Params& params, Shared<Config>& shared) {
  if constexpr (Config::kRunsJobs) {
    write_items(
        params, shared, [&](auto& item) { return complete_without_list<Config>(params, item), true; }, params.jobs);
    end_jobs();
  } else if (PlannedScheduler<Config>::serves(params)) {
    PlannedScheduler<Config> scheduler(params, shared.planned, shared.worker());
    write_items(
        params, shared, [&](auto& item) { return scheduler.complete(item); }, scheduler);
  } else {
    write_items(params, shared, [&](auto& item) { return complete_without_list<Config>(params, item), true; });
  }
}

// A search of the starts reads one after another, and each would wait for memory.
HARKEN_DEVICE void prefetch_lengths(const Problem& problem) {
  const auto prefetch = [&](const Indices& lengths) {
    const char* own =
        static_cast<const char*>(lengths.data) + (threadIdx.x * lengths.sequence_stride << (2 + lengths.wide));
    if (lengths.given && threadIdx.x < problem.sequences) asm volatile("prefetch.global.L1 [%0];" ::"l"(own));
  };
  prefetch(problem.cu_seqlens_q);
  prefetch(problem.cache.given ? problem.cache.lengths : problem.seqused_k);
}

template <typename Config>
HARKEN_DEVICE void produce(const Params& params, Shared<Config>& shared, int warp) {
  const Launch& launch = params.halves[0];
  Config::become_producer();
  if (!Config::kRunsJobs && !PlannedScheduler<Config>::serves(params) && launch.even_batch.items == 0) {
    shared.scheduler.summary.read_lengths(launch.problem, launch.group);
    named_barrier_wait(kSummaryBarrier, kWarpgroupThreads);
  }
  if (warp == 1) {
    produce_queries(params, shared);
  } else if (warp > 1) {
    for_each_item(shared, KeyProducer<Config>(params, shared, warp - 2));
  } else {
    schedule(params, shared);
  }
}

template <typename Config>
HARKEN_DEVICE void consume(const Params& params, Shared<Config>& shared, int warp) {
  Config::become_consumer();
  if (!Config::kOnlyLists && !Config::kRunsJobs && params.plans_decodes)
    shared.planned.decodes.make(params.halves[0], shared.scratch);
  Consumer<Config>(params, shared, warp).run();
  if constexpr (Config::kPaired) sync_cluster();  // The other block may still arrive at this one's barriers.
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) __cluster_dims__(Config::kBlocks, 1, 1)
    attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));

  if (Config::kRunsJobs && !begin_jobs(*params.halves[0].control)) return;
  if (PlannedScheduler<Config>::has_lists(params)) prefetch_lengths(params.problem);
  if (warp == Config::kThreads / 32 - 1 && is_elected()) shared.init_barriers();
  allow_next_kernel();
  if (!Config::kGathers && warp == 2) prefetch_map(params.keys_map);
  if (!Config::kGathers && warp == 3 && (!params.values_are_keys || params.tail.slabs > 0))
    prefetch_map(params.values_are_keys ? params.tail_map : params.values_map);
  Config::kPaired ? sync_cluster() : __syncthreads();
  // An H100 fetches only the start of a kernel at its launch, and ptxas puts the last branch first. Any other line
  // takes microseconds once the memory is busy, so the consumers' code comes first. But with lists a block often has
  // one item, and a long way to its first load.
  if constexpr (Config::kOnlyLists) {
    warp >= 4 ? consume(params, shared, warp - 4) : produce(params, shared, warp);
  } else {
    warp < 4 ? produce(params, shared, warp) : consume(params, shared, warp - 4);
  }
}

template <typename Config>
void launch_attend(const Params& params, unsigned blocks, cudaStream_t stream) {
  static_assert(sizeof(Shared<Config>) <= kMaxSharedBytes);
  launch_with_shared<attend<Config>>(
      params, {Config::kBlocks * blocks, Config::kThreads, sizeof(Shared<Config>), params.problem.share_prefixes},
      stream);
}

}  // namespace harken::tensor_core::hopper::large_head
