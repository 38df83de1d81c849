// An assignment of the tile scheduler with its plan, for another warp to make items of. A whole warp writes it.
#pragma once

#include "gpu/tensor_core/schedule/item.cuh"

namespace harken::tensor_core {

struct Task {
  SequencePlan plan;
  Assignment assignment;

  HARKEN_DEVICE bool is_end() const { return assignment.plan < 0; }

  // The lanes copy a word each, as one of them has no registers for all.
  HARKEN_DEVICE void write(const SequencePlan& own, const Assignment& assigned) {
    static_assert(sizeof plan <= 32 * sizeof(uint32_t));
    if (const uint32_t offset = lane_index() * sizeof(uint32_t); offset < sizeof plan)
      store_shared(shared_address(&plan) + offset, load_shared(shared_address(&own) + offset));
    if (lane_index() == 0) assignment = assigned;
  }

  HARKEN_DEVICE void write_end() {
    if (lane_index() == 0) assignment.plan = -1;
  }
};

}  // namespace harken::tensor_core
