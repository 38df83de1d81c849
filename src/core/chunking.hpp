// Fixed positions at which keys are cut into chunks. Chunks widen along a sequence, so that a long one has few.
#pragma once

#include <cstdint>

#include "core/mask.hpp"

namespace harken {

inline constexpr int kWidestChunkBits = 16;

// Chunks come in runs of 1 << kRunBits. Those of the first two runs have 1 << kWidthBits keys, and each later run
// doubles that, up to 65,536: when equal terms are added one by one their roundings add up too, and a float32 sum of
// many more tiles would pass its bound.
template <int kWidthBits, int kRunBits>
struct Chunking {
  static constexpr int kRun = 1 << kRunBits;
  static constexpr int kMostDoublings = kWidestChunkBits - kWidthBits;

  static HARKEN_HOST_DEVICE int32_t of(int32_t key) {
    const int doublings = clamped(floor_log2(key | 1) - kRunBits - kWidthBits, 0, kMostDoublings);
    return kRun * doublings + (key >> (kWidthBits + doublings));
  }

  static HARKEN_HOST_DEVICE int64_t start(int32_t chunk) {
    const int doublings = clamped(chunk / kRun - 1, 0, kMostDoublings);
    return int64_t{chunk - kRun * doublings} << (kWidthBits + doublings);
  }

  static HARKEN_HOST_DEVICE Range covering(Range keys) {
    return keys.empty() ? Range{} : Range{of(keys.begin), of(keys.end - 1) + 1};
  }
};

}  // namespace harken
