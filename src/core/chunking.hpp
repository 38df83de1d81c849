// Fixed positions at which keys are cut into chunks. Chunks widen along a sequence, so that a long one has few.
#pragma once

#include <cstdint>

#include "core/mask.hpp"

namespace harken {

// Chunks come in runs of 1 << kRunBits. Those of the first two runs have 1 << kWidthBits keys, and each later run
// doubles that.
template <int kWidthBits, int kRunBits>
struct Chunking {
  static constexpr int kRun = 1 << kRunBits;

  static HARKEN_HOST_DEVICE int32_t of(int32_t key) {
    const int doublings = larger(floor_log2(key | 1) - kRunBits - kWidthBits, 0);
    return kRun * doublings + (key >> (kWidthBits + doublings));
  }

  static HARKEN_HOST_DEVICE int64_t start(int32_t chunk) {
    const int doublings = larger(chunk / kRun - 1, 0);
    return int64_t{chunk - kRun * doublings} << (kWidthBits + doublings);
  }

  static HARKEN_HOST_DEVICE Range covering(Range keys) {
    return keys.empty() ? Range{} : Range{of(keys.begin), of(keys.end - 1) + 1};
  }
};

}  // namespace harken
