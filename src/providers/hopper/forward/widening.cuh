// How FP8 reaches wgmma's 16-bit products: as float16 tiles, in the same buffers as in any other kernel.
#pragma once

#include "gpu/tensor_core/fp8/score_units.cuh"
#include "gpu/tensor_core/fp8/widen.cuh"
#include "providers/hopper/forward/block.cuh"

namespace harken::tensor_core::hopper {

// The widening warpgroup. It takes each tile of K, and then of V, from fp8_rings to kv_rings.
template <typename Config>
HARKEN_DEVICE void widen_keys_and_values(const Params& params, Shared<Config>& shared) {
  Cursor<Config::kLoadStages> from;
  Cursor<Config::kStages> to;
  for (Cursor<Config::kItemStages> item_at;; item_at.advance()) {
    shared.item_ring.wait_full(item_at);
    int32_t tiles = uniform(shared.items[item_at.stage()].tiles.size());
    if (tiles <= 0) return;
    shared.item_ring.release(item_at);
#pragma unroll 1
    for (; tiles > 0; --tiles, from.advance(), to.advance()) {
#pragma unroll 1
      for (int operand = 0; operand < 2; ++operand) {
        shared.fp8_rings[operand].wait_full(from);
        shared.kv_rings[operand].wait_empty(to);
        widen_tile<Config::kKeys, Config::kHeadDim>(
            params.problem.fp8, shared_address(shared.fp8[operand][from.stage()]),
            shared_address(operand == 0 ? shared.k[to.stage()] : shared.v[to.stage()]), params.kv[operand].slabs);
        fence_async_proxy();
        shared.kv_rings[operand].full[to.stage()].arrive();
        shared.fp8_rings[operand].release(from);
      }
    }
  }
}

// By a consumer, once its subtile of Q has landed. It makes that float16, in place.
template <typename Config>
HARKEN_DEVICE ScoreUnits convert_queries(const Params& params, const char* subtile, int consumer) {
  const auto units =
      ScoreUnits::convert_queries<Config::kHeadDim>(params.problem, shared_address(subtile), params.q.slabs);
  fence_async_proxy();
  named_barrier_wait(Config::barrier_of_subtile(consumer), kWarpgroupThreads);
  return units;
}

}  // namespace harken::tensor_core::hopper
