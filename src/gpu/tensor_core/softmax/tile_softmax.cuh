// Online softmax for FP8 products, on the fragments that online_softmax.cuh describes.
//
// e4m3 spans only 18 binades, so each tile's weights are scaled by themselves, to a largest of 256. The product of a
// tile is then multiplied by a factor as it joins the output. That sum is in float32, which it must be in any case: the
// accumulator of an FP8 product keeps only 14 bits.
#pragma once

#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

class TileSoftmax {
 public:
  // It must be positive.
  HARKEN_DEVICE explicit TileSoftmax(float scale_log2) : scale_log2_(scale_log2) {}

  // Finds the tile's scale. If that has outgrown a row's reference score, it raises the reference and rescales `out`.
  template <int kScores, int kValues>
  HARKEN_DEVICE void begin_tile(float (&scores)[kScores], float (&out)[kValues]) {
    float top[2], rise[2];
    find_tops(scores, top);
    bool is_usual = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      top[row] = max_over_row(top[row]);
      rise[row] = __fmul_rn(__fsub_rn(top[row], reference_[row]), scale_log2_);
      offset_[row] = __fmaf_rn(top[row], scale_log2_, -kTopExponent);
      is_usual &= rise[row] <= kSlack && fabsf(offset_[row]) <= kLargestOffset;
    }
    if (__any_sync(kAllLanes, !is_usual)) {
      const float factors[2] = {follow(0, top[0], rise[0]), follow(1, top[1], rise[1])};
#pragma unroll
      for (int i = 0; i < kValues; ++i) out[i] = __fmul_rn(out[i], factors[row_of(i)]);
      const float amounts[2] = {limit_offset(0, top[0]), limit_offset(1, top[1])};
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = __fsub_rn(scores[i], amounts[row_of(i)]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) factor_[row] = exp2_approx(__fsub_rn(rise[row], kTopExponent));
  }

  // Turns some of the scores into weights, in place. They are summed before they are rounded, so lse loses nothing.
  template <int kFirst, int kEnd, int kScores>
  HARKEN_DEVICE void exponentiate(float (&scores)[kScores]) {
    static_assert(kFirst % 4 == 0 && kEnd % 4 == 0);
    float sums[2];
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      const int row = row_of(i);
      scores[i] = exp2_approx(__fmaf_rn(scores[i], scale_log2_, -offset_[row]));
      sums[row] = i == kFirst + 2 * row ? scores[i] : __fadd_rn(sums[row], scores[i]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sum_[row] = __fmaf_rn(sums[row], factor_[row], sum_[row]);
  }

  // Adds the product of the weights with some columns of V to the same columns of the output.
  template <int kValues>
  HARKEN_DEVICE void add_product(const float (&product)[kValues], float* out) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) out[i] = __fmaf_rn(product[i], factor_[row_of(i)], out[i]);
  }

  // Called by all lanes together.
  HARKEN_DEVICE RowState state(int row) const { return {reference_[row], sum_over_row(sum_[row])}; }

 private:
  static constexpr float kTopExponent = 8;
  static constexpr float kSlack = 16;  // How far a tile's top exponent may rise above the reference.

  // Returns the factor for the row's output so far.
  HARKEN_DEVICE float follow(int row, float top, float& rise) {
    if (top == -kInfinity) rise = -kInfinity;  // Not NaN, where the row has seen no key yet.
    const bool raise = rise > kSlack;
    const float factor = raise ? exp2_approx(-rise) : 1.0F;
    reference_[row] = raise ? top : reference_[row];
    rise = raise ? 0.0F : rise;
    sum_[row] = __fmul_rn(sum_[row], factor);
    return factor;
  }

  // Returns what the row's scores must lose in place of an offset that is too large.
  HARKEN_DEVICE float limit_offset(int row, float top) {
    const bool is_large = !(fabsf(offset_[row]) <= kLargestOffset);
    offset_[row] = is_large ? -kTopExponent : offset_[row];
    return is_large && top != -kInfinity ? top : 0.0F;
  }

  const float scale_log2_;
  float reference_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // Of this lane's weights.
  float offset_[2];        // What this tile's scaled scores lose on becoming exponents.
  float factor_[2];        // From this tile's weights to those of the reference.
};

}  // namespace harken::tensor_core
