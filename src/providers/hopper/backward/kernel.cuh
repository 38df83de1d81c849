// The backward kernel: persistent, with one block on each multiprocessor, and warps that specialise.
//
//   warp 0         producer: draws items, and loads K, V, Q, dout and the rows' statistics
//   warps 1 to 3   adders: move pieces of dq to and from the sums in the workspace (adder.cuh)
//   the rest       consumers: warpgroups that multiply, with 64 keys each (consumer.cuh)
//
// What guards each buffer of block.cuh:
//
//   item_ring              items              written by the producer, read by consumers and adders
//   kv_rings               inputs.kv          written by the producer once for each item
//   q_ring, dout_ring      inputs.q, .dout    written by the producer for each step; q_ring also guards stats, steps
//   dscores_ring           dscores            written by all consumers, read by the one that multiplies for dq
//   sums_full, sums_free   sums               written by that consumer, read by an adder
//   sums_loaded            sums               the other way round, at the end of a chain
//
// At head size 64 it is bound by latency, at 128 by shared memory, and above that by the additions to dq in L2.
#pragma once

#include "gpu/tensor_core/launch.cuh"
#include "providers/hopper/backward/adder.cuh"
#include "providers/hopper/backward/consumer.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class BackwardProducer {
 public:
  HARKEN_DEVICE BackwardProducer(const BackwardParams& params, BackwardShared<Config>& shared)
      : params_(params), shared_(shared) {}

  HARKEN_DEVICE void run() {
    if (lane_index() == 0) shared_.items[1] = {};
    for (Cursor<2> at;; at.advance()) {
      BackwardItem& item = shared_.items[at.stage()];
      shared_.item_ring.wait_empty(at);
      if (lane_index() == 0) write_next_item<Config>(params_, shared_.items[at.stage() ^ 1], item);
      shared_.item_ring.full[at.stage()].arrive();
      if (uniform(item.keys.empty())) return wait_for_copies();
      // The first queries go before the keys, whose buffers are the last to be freed.
      const Range steps = uniform(item.steps);
#pragma unroll 1
      for (int32_t step = steps.end - 1; step >= steps.begin; --step) {
        load_queries(item, {params_, item, step});
        if (step == steps.end - 1) load_keys(item);
      }
    }
  }

 private:
  static HARKEN_DEVICE void load(const Source& source, int32_t page, int32_t first_row, int32_t rows, int32_t head,
                                 const char* tile, Barrier& full) {
    const int slab_bytes = source.box_rows * kSlabRowBytes;
    full.arrive_expecting(source.slabs * slab_bytes);
    if (const int slab = lane_index(); slab < source.slabs) {
      Box(source.map, source.box_rows, page, first_row, rows, head)
          .load(slab * kSlabColumns, shared_address(tile) + slab * slab_bytes, full);
    }
  }

  HARKEN_DEVICE void load_queries(const BackwardItem& item, const Step<Config>& step) {
    const Sequence& sequence = item.sequence;
    const auto load_tile = [&](const Source& source, const char* tile, Barrier& full) {
      load(source, sequence.q_page, sequence.q_begin + step.first_query, step.queries, step.head, tile, full);
    };
    shared_.q_ring.wait_empty(q_at_);
    if (Config::kFlagsSteps && lane_index() == 0) shared_.steps[q_at_.stage()] = step;
    shared_.stats[q_at_.stage()].load(params_, params_.stat(0, step.head, params_.row_of(sequence, step.first_query)),
                                      step.queries);
    shared_.q_ring.full[q_at_.stage()].await_copies();
    load_tile(params_.q, shared_.inputs.q[q_at_.stage()], shared_.q_ring.full[q_at_.stage()]);
    if constexpr (Config::kHasDoutRing) shared_.dout_ring.wait_empty(dout_at_);
    load_tile(params_.dout, shared_.inputs.dout[dout_at_.stage()],
              (Config::kHasDoutRing ? shared_.dout_ring.full : shared_.q_ring.full)[dout_at_.stage()]);
    q_at_.advance();
    dout_at_.advance();
  }

  HARKEN_DEVICE void load_keys(const BackwardItem& item) {
#pragma unroll 1
    for (int operand = 1; operand >= 0; --operand) {
      auto& ring = shared_.kv_rings[operand];
      ring.wait_empty(kv_at_);
      load(params_.kv[operand], item.sequence.k_page, item.sequence.k_begin + item.keys.begin, item.keys.size(),
           item.kv_head, shared_.keys(operand), ring.full[0]);
    }
    kv_at_.advance();
  }

  const BackwardParams& params_;
  BackwardShared<Config>& shared_;
  Cursor<1> kv_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kDoutStages> dout_at_;
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardShared<Config>*>(shared_bytes);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));

  if (warp == 0 && is_elected()) shared.init_barriers();
  // Slabs past a small head's last column are never loaded, and must add nothing.
  if (params.q.slabs < Config::kSlabs || params.dout.slabs < Config::kSlabsV) {
    constexpr uint32_t kShare = sizeof shared.inputs / 8;
    const uint32_t begin = shared_address(&shared.inputs) + warp * kShare;
    if (warp < 8) zero_shared(begin, begin + kShare);
    fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    Config::become_producer();
    if (warp == 0) {
      BackwardProducer<Config>(params, shared).run();
    } else if (warp <= Config::kAdders) {
      DqAdder<Config>(params, shared, warp - 1).run();
    }
  } else {
    Config::become_consumer();
    BackwardConsumer<Config>(params, shared, warp / 4 - 1).run();
  }
}

template <harken_dtype kType, BackwardInstance kInstance>
void launch_instance(size_t shape, const BackwardParams& params, cudaStream_t stream) {
  with_index<kBackwardShapes.size()>(shape, [&](auto index) {
    using Own =
        BackwardConfig<Dtype<kType>, backward_shape_of(index, kInstance == BackwardInstance::kPlain), kInstance>;
    static_assert(sizeof(BackwardShared<Own>) <= kMaxSharedBytes);
    launch_with_shared<backward<Own>>(params, {params.tiling.blocks, Own::kThreads, sizeof(BackwardShared<Own>)},
                                      stream);
  });
}

template <harken_dtype kType, bool kIsGeneral>
void launch_backward(size_t shape, const BackwardParams& params, cudaStream_t stream) {
  if constexpr (kIsGeneral) {
    launch_instance<kType, BackwardInstance::kGeneral>(shape, params, stream);
  } else if (params.lists.given()) {
    launch_instance<kType, BackwardInstance::kListed>(shape, params, stream);
  } else {
    launch_instance<kType, BackwardInstance::kPlain>(shape, params, stream);
  }
}

}  // namespace harken::tensor_core::hopper
