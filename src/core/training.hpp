// What training adds to a problem: dropout, and the tensors of the backward pass.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace harken {

struct Dropout {
  float probability = 0;
  Indices seed;  // Two int64, which may live on the device.
  Rows s_dmask;  // A page for each sequence, and a column for each key. No data means not wanted.

  HARKEN_HOST_DEVICE bool active() const { return probability > 0; }
  // What multiplies the weights that are kept.
  HARKEN_HOST_DEVICE float gain() const { return 1 / (1 - probability); }
};

// The problem's keys are not paged, and its out and lse are inputs, perhaps merged over more keys than it has.
struct Gradients {
  Rows dout;
  Rows dlse;  // Like lse. No data means zeros.
  Rows dq, dk, dv;
  float* dsink = nullptr;  // Null means not wanted.
  int64_t dsink_stride = 0;
  bool deterministic = false;
  Rows dattn_mask;  // float32, and like the mask's values. No data means not wanted.
};

// Which of one query's weights dropout keeps. It depends on the seed and the weight's place alone, so every pass and
// every provider finds the same mask, whatever its tiles.
class RowMask {
 public:
  RowMask() = default;

  [[gnu::always_inline]] HARKEN_HOST_DEVICE RowMask(const Dropout& dropout, uint32_t sequence, uint32_t head,
                                                    uint32_t query)
      : RowMask(dropout, 0, 0) {
    const uint64_t call = mix(mix(dropout.seed.at(0)) + dropout.seed.at(1));
    const uint64_t row = mix(mix(call + (uint64_t{sequence} << 32 | head)) + query);
    offset_ = static_cast<uint32_t>(row);
    salt_ = static_cast<uint32_t>(row >> 32);
  }

  // From the two words of another.
  [[gnu::always_inline]] HARKEN_HOST_DEVICE RowMask(const Dropout& dropout, uint32_t offset, uint32_t salt)
      : threshold_(static_cast<uint32_t>(dropout.probability * 0x1p32F)), offset_(offset), salt_(salt) {}

  HARKEN_HOST_DEVICE uint32_t offset() const { return offset_; }
  HARKEN_HOST_DEVICE uint32_t salt() const { return salt_; }

  // For a uint32_t, or a vector of them. The salt keeps rows with near offsets from being shifted copies.
  template <typename Keys>
  [[gnu::always_inline]] HARKEN_HOST_DEVICE auto keeps(Keys keys) const {
    Keys bits = keys + offset_;
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15 ^ salt_) * 0x846ca68bU;
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    return bits >= threshold_;
  }

 private:
  // A step of SplitMix64.
  static HARKEN_HOST_DEVICE uint64_t mix(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint32_t threshold_ = 0;
  uint32_t offset_ = 0;
  uint32_t salt_ = 0;
};

}  // namespace harken
