// The backward kernel: persistent, one block a multiprocessor. One warp draws items and loads their tiles, the
// consumers multiply, and a warp for each consumer adds its results to the sums of dq.
#pragma once

#include "cuda/launch.cuh"
#include "providers/hopper/backward_consumer.cuh"

namespace harken::hopper {

template <typename Config>
class BackwardLoader {
 public:
  HARKEN_DEVICE BackwardLoader(const BackwardParams& params, BackwardShared<Config>& shared)
      : params_(params), shared_(shared) {}

  HARKEN_DEVICE void run() {
    if (cuda::lane_index() == 0) shared_.items[1] = {};
    for (Cursor<2> at;; at.advance()) {
      cuda::BackwardItem& item = shared_.items[at.stage()];
      shared_.item_ring.wait_empty(at);
      if (cuda::lane_index() == 0) cuda::write_next_item<Config>(params_, shared_.items[at.stage() ^ 1], item);
      shared_.item_ring.full[at.stage()].arrive();
      if (cuda::uniform(item.keys.empty())) return cuda::wait_for_copies();
      // The first queries go before the keys, whose buffers are the last to be freed.
      const Range steps = {cuda::uniform(item.steps.begin), cuda::uniform(item.steps.end)};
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
    if (const int slab = cuda::lane_index(); slab < source.slabs) {
      Box(source.map, source.box_rows, page, first_row, rows, head)
          .load(slab * kSlabColumns, cuda::shared_address(tile) + slab * slab_bytes, full);
    }
  }

  HARKEN_DEVICE void load_queries(const cuda::BackwardItem& item, const cuda::Step<Config>& step) {
    const Sequence& sequence = item.sequence;
    const auto load_tile = [&](const Source& source, const char* tile, Barrier& full) {
      load(source, sequence.q_page, sequence.q_begin + step.first_query, step.queries, step.head, tile, full);
    };
    shared_.q_ring.wait_empty(q_at_);
    shared_.notes[q_at_.stage()].load(params_, params_.note(0, step.head, params_.row_of(sequence, step.first_query)),
                                      step.queries);
    shared_.q_ring.full[q_at_.stage()].await_copies();
    load_tile(params_.q, shared_.inputs.q[q_at_.stage()], shared_.q_ring.full[q_at_.stage()]);
    if constexpr (Config::kHasDoutRing) shared_.dout_ring.wait_empty(dout_at_);
    load_tile(params_.dout, shared_.inputs.dout[dout_at_.stage()],
              (Config::kHasDoutRing ? shared_.dout_ring.full : shared_.q_ring.full)[dout_at_.stage()]);
    q_at_.advance();
    dout_at_.advance();
  }

  HARKEN_DEVICE void load_keys(const cuda::BackwardItem& item) {
#pragma unroll 1
    for (int operand = 1; operand >= 0; --operand) {
      auto& ring = shared_.kv_rings[operand];
      ring.wait_empty(kv_at_);
      load(params_.kv[operand], item.sequence.k_page, item.sequence.k_begin + item.keys.begin, item.keys.size(),
           item.kv_head, shared_.inputs.kv[operand], ring.full[0]);
    }
    kv_at_.advance();
  }

  const BackwardParams& params_;
  BackwardShared<Config>& shared_;
  Cursor<1> kv_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kDoutStages> dout_at_;
};

// Adds one consumer's products for dq to the workspace.
template <typename Config>
HARKEN_DEVICE void add_to_sums(const cuda::Backward& backward, BackwardShared<Config>& shared, uint32_t consumer) {
  constexpr int kSlabs = Config::kColumns / kSlabColumns;
  const int half = Config::kSharesKeys ? consumer : 0;
  const uint32_t next = Config::kSumBuffers > 1 ? consumer : (consumer + 1) % Config::kConsumers;
  if (Config::kSumBuffers > 1 || next == 0) shared.sums_free[next].arrive();
  Cursor<Config::kConsumers> owner;
  uint32_t parity = 0;
  shared.for_each_item([&](const cuda::BackwardItem& item) {
#pragma unroll 1
    for (int32_t index = item.steps.end - 1; index >= item.steps.begin; --index, owner.advance()) {
      if (!Config::kSharesKeys && owner.stage() != consumer) continue;
      const cuda::Step<Config> step(backward, item, index);
      const bool leads = cuda::lane_index() == 0;
      uint32_t* turn = leads && backward.turns != nullptr ? step.wait_for_turn(backward, item, half) : nullptr;
      if (turn != nullptr) fence_async_proxy_global();
      __syncwarp();
      shared.sums_full[consumer].wait(parity);
      parity ^= 1;
      fence_async_proxy();
      if (leads) {
#pragma unroll 1
        for (int slab = 0; slab < smaller(kSlabs, backward.dq_slabs - half * kSlabs); ++slab) {
          add_in_bulk(
              backward.dq_sum(step.head, half * kSlabs + slab, backward.row_of(item.sequence, step.first_query)),
              shared.sums_of(consumer) + slab * Config::kSumSlabBytes, step.queries * kSlabColumns * sizeof(float));
        }
        wait_for_bulk_reads();
      }
      shared.sums_free[next].arrive();
      if (turn != nullptr) {
        wait_for_bulk_writes();
        fence_async_proxy_global();
        cuda::end_turn(turn);
      }
      __syncwarp();
    }
  });
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardShared<Config>*>(shared_bytes);
  const int warp = cuda::uniform(static_cast<int>(threadIdx.x / 32));

  if (warp == 0 && is_elected()) shared.init_barriers();
  // Slabs past a small head's last column are never loaded, and must add nothing.
  if (params.q.slabs < Config::kSlabs || params.dout.slabs < Config::kSlabs) {
    constexpr uint32_t kShare = sizeof shared.inputs / 8;
    const uint32_t begin = cuda::shared_address(&shared.inputs) + warp * kShare;
    if (warp < 8) cuda::zero_shared(begin, begin + kShare);
    fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Config::kProducerRegisters));
    if (warp == 0) {
      BackwardLoader<Config>(params, shared).run();
    } else if (warp <= Config::kConsumers) {
      add_to_sums(params, shared, warp - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Config::kConsumerRegisters));
    BackwardConsumer<Config>(params, shared, warp / 4 - 1).run();
  }
}

template <typename Config>
void launch(const BackwardParams& params, cudaStream_t stream) {
  constexpr int kBytes = sizeof(BackwardShared<Config>);
  static_assert(kBytes <= kMaxSharedBytes);
  cuda::launch_with_shared<backward<Config>>(params, params.tiling.blocks, Config::kThreads, kBytes, stream);
}

template <harken_dtype kType, bool kGeneral>
void launch_backward(size_t shape, const BackwardParams& params, cudaStream_t stream) {
  cuda::with_index<kBackwardShapes.size()>(shape, [&](auto index) {
    launch<BackwardConfig<cuda::ElementOf<kType>, backward_shape_of(index, kGeneral), kGeneral>>(params, stream);
  });
}

}  // namespace harken::hopper
