// The forward kernel for a few decodes, where the time to the first load and after the last one counts most. An item
// has up to 16 rows, and all warps of a team work on those same rows with mma.sync. A row still sees the operations of
// the persistent kernel in their order, and gets its bits.
//
//   warps 0 to 3     schedulers   read the lengths, and write the items             scheduler.cuh
//   warps 4 to 11    loaders      four of K, and four of Q and V                    loader.cuh
//   warps 12 to 15   scorers      multiply Q with K, and mask                       scorer.cuh
//   warps 16 to 19   weighers     turn the scores into weights                      weigher.cuh
//   warps 20 to 23   consumers    multiply those with V, combine, and store         consumer.cuh
//
//   item_ring        guards items    written by the schedulers, read by every other team
//   q_ring           guards q        written by the loaders of V, read by the scorers
//   kv_rings[0, 1]   guard kv        written by the loaders, read by the scorers and by the consumers
//   score_ring       guards scores   written by the scorers, who arrive at `scored`, then rewritten by the
//                                    weighers, and read by the consumers
//
// Until the lengths are known, idle warps set up the barriers and ask L2 for the table and the first pages.
#include "gpu/tensor_core/epilogue/bad_sequences.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "providers/hopper/forward/read_ahead.cuh"
#include "providers/hopper/small_decode/consumer.cuh"
#include "providers/hopper/small_decode/loader.cuh"
#include "providers/hopper/small_decode/scheduler.cuh"
#include "providers/hopper/small_decode/scorer.cuh"
#include "providers/hopper/small_decode/weigher.cuh"
#include "providers/hopper/warp_roles.cuh"

namespace harken::tensor_core::hopper::small_decode {

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) forward_small_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const Problem& problem = params.problem;
  const int team = uniform(threadIdx.x / kWarpgroupThreads), warp = uniform(threadIdx.x / 32 % kTeamWarps);

  const auto wait_until_ready = [] { named_barrier_wait_apart(kReadyBarrier, kThreads - kWarpgroupThreads); };
  if (team == kConsumers) {
    wait_until_ready();
    take_registers<kConsumerRegisters>();
    zero_padding(problem, warp, kTeamWarps);
    Consumer<Config>(params, shared, warp).run();
    if (shared.has_odd_sequence)
      report_bad_sequences<false>(problem, *params.control, true, true, kConsumersBarrier, {warp, kTeamWarps});
  } else if (team == kScorers) {
    if (warp == 0) {
      if (is_elected()) shared.init_barriers();
      named_barrier_arrive(kReadyBarrier, kThreads - kWarpgroupThreads);
      named_barrier_arrive(kSurveyBarrier, kSurveyThreads);
    } else {
      wait_until_ready();
      if (warp == 1) read_ahead(problem, params.read_ahead, 0);
    }
    take_registers<kScorerRegisters>();
    Scorer<Config>(params, shared, warp).run();
  } else {
    give_up_registers<kOtherRegisters>();
    if (team == kWeighers) {
      prefetch_table(params, threadIdx.x % kWarpgroupThreads);
      wait_until_ready();
      Weigher<Config>(params, shared, warp).run();
    } else if (team != kSchedulers) {
      Loader<Config> loader(params, shared, team - kKeyLoaders, warp);
      wait_until_ready();
      loader.run();
    } else {
      Scheduler<Config>(params, shared, warp).run();
    }
  }
}

template <harken_dtype kType>
void launch(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  with_index<kSmallDecodeShapes.size()>(shape, [&](auto index) {
    using Own = Config<Dtype<kType>, kSmallDecodeShapes[index]>;
    static_assert(sizeof(Shared<Own>) <= kMaxSharedBytes);
    launch_with_shared<forward_small_decode<Own>>(
        params, {blocks, kThreads, sizeof(Shared<Own>), params.problem.share_prefixes}, stream);
  });
}

template void launch<HARKEN_BFLOAT16>(size_t, const Params&, unsigned, cudaStream_t);
template void launch<HARKEN_FLOAT16>(size_t, const Params&, unsigned, cudaStream_t);

}  // namespace harken::tensor_core::hopper::small_decode
