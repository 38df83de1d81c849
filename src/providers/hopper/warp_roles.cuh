// A block of one producer warpgroup and some consumer warpgroups, and how they share its registers.
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core::hopper {

template <int kConsumerCount>
struct WarpRoles {
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= 65536 / kThreads / 8 * 8 * (kConsumers + 1),
                "Asking for more than the block was launched with would wait for ever.");

  // Each warpgroup calls one of these first. With one consumer there are registers enough for all.
  static HARKEN_DEVICE void become_producer() {
    if constexpr (kConsumers > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
  }
  static HARKEN_DEVICE void become_consumer() {
    if constexpr (kConsumers > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
  }
};

}  // namespace harken::tensor_core::hopper
