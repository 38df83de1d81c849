// A block of one producer warpgroup, some consumer warpgroups and perhaps one of helpers for FP8, and how they share
// its registers.
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core::hopper {

// By a whole warpgroup, to leave each thread with so many.
template <int kRegisters>
HARKEN_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
HARKEN_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The consumers give up kLentRegisters between them to the producers.
template <int kConsumerCount, bool kHasHelperGroup = false, int kLentRegisters = 0>
struct WarpRoles {
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr bool kHasHelpers = kHasHelperGroup;
  static constexpr int kProducers = kHasHelpers ? 2 : 1;  // The helpers count as producers.
  static constexpr int kWarpgroups = kConsumers + kProducers;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kProducerRegisters = (kConsumers == 3 ? 32 : kConsumers == 2 ? 40 : 128) + kLentRegisters;
  static constexpr int kConsumerRegisters = (kConsumers == 3    ? 160
                                             : kWarpgroups == 4 ? 216
                                                                : 232) -
                                            kLentRegisters / kConsumers;
  static_assert(kProducers * kProducerRegisters + kConsumers * kConsumerRegisters <=
                    65536 / kThreads / 8 * 8 * kWarpgroups,
                "Asking for more than the block was launched with would wait for ever.");

  // Each warpgroup calls one of these first. With two there are registers enough for all.
  static HARKEN_DEVICE void become_producer() {
    if constexpr (kWarpgroups > 2) give_up_registers<kProducerRegisters>();
  }
  static HARKEN_DEVICE void become_consumer() {
    if constexpr (kWarpgroups > 2) take_registers<kConsumerRegisters>();
  }
};

}  // namespace harken::tensor_core::hopper
