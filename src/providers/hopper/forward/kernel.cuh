// The forward kernel: persistent, with one block on each multiprocessor, and warps that specialise.
//
//   warp 0       tile scheduler   claims work, and writes items            scheduler_warp.cuh
//   warp 1       producer of Q                                             q_producer.cuh
//   warps 2, 3   producers of K and of V                                   kv_producer.cuh
//   then         consumers: warpgroups that attend, with 64 rows each      consumer.cuh, or another *_consumer.cuh
//   last         for an FP8 cache, helpers: they widen K and V             widening.cuh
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
// In a narrow decode the helpers find the weights (narrow_scorer.cuh), warp 0 also loads Q, and warp 1 counts chunks
// (narrow_consumer.cuh). With FP8 products, warps 1 to 3 also transpose V (transpose.cuh). With masks, warp 1
// writes the items unless the batch is even (step_lister.cuh).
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
#include "providers/hopper/forward/step_lister.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) forward(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const Problem& problem = params.problem;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));

  if (Config::kRunsJobs && !begin_jobs(*params.control)) return;
  if (warp == Config::kThreads / 32 - 1 && is_elected()) shared.init_barriers();
  if (warp == 1 && params.q.box_rows > 0) prefetch_map(params.q.map);
  if ((warp == 2 || warp == 3) && params.kv[warp - 2].box_rows > 0) prefetch_map(params.kv[warp - 2].map);
  const bool helps = Config::kHasHelpers && warp >= 4 + Config::kConsumerWarps;
  const LaunchShare share = Config::kHasHelpers ? params.share : LaunchShare{};
  if constexpr (Config::kDecodes) {
    if (!helps) shared.scheduler.summary.read_lengths(problem, params.group, params.probe, share);
  } else if (!Config::kRunsJobs && (!Config::kAnyBatch || params.even_batch.items == 0)) {
    shared.scheduler.summary.read_lengths(problem, params.group, share);
  }
  constexpr int kReaders = Config::kIsNarrow ? 2 : Config::kDecodes ? 1 : 0;
  const uint32_t reader = Config::kThreads / 32 - 2 - warp;
  const bool reads_ahead = kReaders > 0 && reader <= kReaders - 1U;
  if (reads_ahead) read_ahead(problem, params.read_ahead, reader);
  if constexpr (Config::kIsNarrow) {
    // Small pages take microseconds to ask for. Those warps have read no lengths, so the others do not wait for them.
    constexpr int kStarters = 32 * (kReaders + 1);
    if (warp == Config::kThreads / 32 - 1) named_barrier_arrive(kStartBarrier, kStarters);
    reads_ahead ? named_barrier_wait(kStartBarrier, kStarters)
                : named_barrier_wait(0, Config::kThreads - 32 * kReaders);
  } else {
    __syncthreads();
  }

  // The two say the same, but ptxas puts the producers' code first after the second, which suits small calls.
  if (Config::kAnyBatch ? warp < 4 : uniform(threadIdx.x < kWarpgroupThreads)) {
    Config::become_producer();
    const auto is_item = [](const auto& /*item*/) { return true; };
    if (warp == 0) {
      if constexpr (Config::kIsNarrow) {
        QueryProducer<Config> queries(params, shared);
        run_scheduler<Config>(params, shared, LoneBlock{}, is_item, [&](const auto& item) { queries.load(item); });
      } else if constexpr (Config::kHasRanges) {
        if (params.even_batch.items > 0) {
          run_scheduler<Config>(
              params, shared, LoneBlock{}, is_item, [](const auto& /*item*/) {}, params.even_batch);
        } else {
          schedule_tasks(params, shared);
        }
      } else if constexpr (Config::kRunsJobs) {
        run_scheduler<Config>(
            params, shared, LoneBlock{}, is_item, [](const auto& /*item*/) {}, params.jobs);
        end_jobs();
      } else {
        run_scheduler<Config>(params, shared, LoneBlock{}, is_item, [](const auto& /*item*/) {});
      }
    } else if (warp == 1) {
      if constexpr (Config::kIsNarrow) {
        count_chunks(params, shared);
      } else if constexpr (Config::kHasRanges) {
        params.even_batch.items > 0 ? QueryProducer<Config>(params, shared).run()
                                    : list_steps_and_load_queries(params, shared);
      } else {
        QueryProducer<Config>(params, shared).run();
      }
    } else if constexpr (Config::kValueStages == Config::kStages) {
      KvProducer<Config>(params, shared, warp - 2).run();
    } else if (warp == 2) {
      KvProducer<Config>(params, shared, 0).run();
    } else {
      KvProducer<Config, Config::kValueStages>(params, shared, 1).run();
    }
  } else if (Config::kIsNarrow ? uniform(threadIdx.x >= 2 * kWarpgroupThreads) : helps) {  // Likewise.
    Config::become_producer();
    if constexpr (Config::kWidens) widen_keys_and_values(params, shared);
    if constexpr (Config::kIsNarrow) NarrowScorer<Config>(params, shared).run();
  } else {
    Config::become_consumer();
    if (!Config::kRunsJobs) zero_padding(problem, warp - 4, Config::kConsumerWarps);
    if constexpr (Config::kDecodes) {
      std::conditional_t<Config::kIsNarrow, NarrowConsumer<Config>, DecodeConsumer<Config>>(params, shared).run();
      if (shared.scheduler.summary.saw_only_sound_decodes()) return;
    } else {
      std::conditional_t<Config::kFp8Products, Fp8Consumer<Config>, Consumer<Config>>(params, shared, warp - 4).run();
    }
    if (!Config::kRunsJobs && problem.ragged()) {
      report_bad_sequences<Config::kHasRanges>(problem, *params.control, shared.scheduler.summary.saw_bad_length(),
                                               shared.saw_bad_page, kConsumersBarrier,
                                               {warp - 4, Config::kConsumerWarps});
    }
  }
}

template <harken_dtype kType, size_t kInstance>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  with_index<shapes_for(kInstances[kInstance].policies.storage).size()>(shape, [&](auto index) {
    using Own = Config<Dtype<kType>, index, kInstances[kInstance].policies>;
    if constexpr (!Own::kStagesMask || can_stage_mask(Own::kShape)) {
      static_assert(sizeof(Shared<Own>) <= kMaxSharedBytes);
      launch_with_shared<forward<Own>>(
          params, {blocks, Own::kThreads, sizeof(Shared<Own>), params.problem.share_prefixes}, stream);
    }
  });
}

}  // namespace harken::tensor_core::hopper
