// An adder warp of the backward pass: it moves pieces of dq between shared memory and the workspace's sums, by TMA.
//
// Where dq is chained, what it does depends on the item's place among the key tiles that the step's queries see:
//
//   first     stores the piece
//   between   waits for the first, or for all earlier ones if the pass is deterministic, and adds the piece
//   last      waits for all the others, and loads their sum for the consumer, which writes dq
//
// Otherwise the sums start as zeros, and every item adds.
#pragma once

#include "providers/hopper/backward/block.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class DqAdder {
 public:
  HARKEN_DEVICE DqAdder(const Backward& backward, BackwardShared<Config>& shared, uint32_t index)
      : backward_(backward), shared_(shared), index_(index) {}

  HARKEN_DEVICE void run() {
    if (index_ < Config::kSumBuffers) shared_.sums_free[index_].arrive();
    shared_.for_each_item([&](const BackwardItem& item) {
      const SharedSteps chain = chain_of<Config>(backward_, item);
      const Range steps = uniform(item.steps);
#pragma unroll 1
      for (int32_t index = steps.end - 1; index >= steps.begin; --index, owner_.advance()) {
        if (!kHasEveryStep && owner_.stage() != index_) continue;
        move_piece(item, {backward_, item, index}, chain.is_first_in(index), chain.is_last_in(index));
        at_.advance();
      }
    });
  }

 private:
  static constexpr bool kHasEveryStep = Config::kDqColumns < Config::kHeadDim;

  HARKEN_DEVICE void move_piece(const BackwardItem& item, const Step<Config>& step, bool is_first, bool is_last) {
    // The buffer is idle until the copies start, so all that they need is worked out before the waits.
    const uint32_t slot = at_.stage() * Config::kAdders + index_;
    const int slabs = clamped(backward_.dq_slabs - piece() * Config::kDqSlabs, 0, Config::kDqSlabs);
    const uint32_t bytes = uniform<uint32_t>(step.queries * kSlabColumns * sizeof(float));
    const int64_t first_sum = uniform(
        backward_.dq_sum(step.head, piece() * Config::kDqSlabs, backward_.row_of(item.sequence, step.first_query)) -
        backward_.dq_sums);
    const auto for_slabs = [&](auto move) {
#pragma unroll
      for (int slab = 0; slab < Config::kDqSlabs; ++slab) {
        if (slab < slabs)
          move(backward_.dq_sum(0, slab, 0) + first_sum, shared_.sums_of(slot) + slab * Config::kSumSlabBytes);
      }
    };
    const bool counts = backward_.semaphores != nullptr;
    uint32_t* const semaphore = counts ? step.semaphore(backward_, item, piece()) : nullptr;

    if (counts && !is_first && is_elected()) {
      wait_for_count(semaphore, is_last || backward_.gradients.deterministic ? step.turn(backward_, item) : 1);
      fence_async_proxy_global();
    }
    __syncwarp();
    Barrier& loaded = shared_.sums_loaded[slot];
    if (is_last && !is_first) {
      shared_.sums_free[slot].wait(at_.parity());
      loaded.arrive_expecting(slabs * bytes);
      if (is_elected()) for_slabs([&](float* sums, uint32_t buffer) { load_in_bulk(buffer, sums, bytes, loaded); });
    } else {
      loaded.arrive();  // To keep its phase. PTX allows the next one only after a wait has seen this one end.
      loaded.wait(at_.parity());
    }

    Barrier& next_free = shared_.sums_free[(slot + Config::kSumBuffers) % Config::kSlots];
    shared_.sums_full[slot].wait(at_.parity());
    if (is_last) return next_free.arrive();
    fence_async_proxy();
    if (is_elected()) {
      if (is_first) {
        for_slabs([&](float* sums, uint32_t buffer) { store_in_bulk(sums, buffer, bytes); });
      } else {
        for_slabs([&](float* sums, uint32_t buffer) { add_in_bulk(sums, buffer, bytes); });
      }
      wait_for_bulk_reads();
    }
    next_free.arrive();
    if (counts && is_elected()) {
      wait_for_bulk_writes();
      fence_async_proxy_global();
      release_semaphore(semaphore);
    }
    __syncwarp();
  }

  // Among those of a step.
  HARKEN_DEVICE int piece() const { return kHasEveryStep ? index_ : 0; }

  const Backward& backward_;
  BackwardShared<Config>& shared_;
  const uint32_t index_;
  Cursor<Config::kConsumers> owner_;
  Cursor<Config::kSlots / Config::kAdders> at_;  // Among this adder's slots.
};

}  // namespace harken::tensor_core::hopper
