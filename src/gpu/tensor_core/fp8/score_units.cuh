// What turns a product of float16 tiles into q.k when K is FP8: the descales, and a power of two for each row of a
// bfloat16 Q. That brings the row's largest element to the top of float16's range, where all elements within 2^31 of it
// are exact. The factor goes on the scores themselves, so that the rest of a kernel sees no difference.
#pragma once

#include "gpu/tensor_core/fp8/widen.cuh"
#include "gpu/tensor_core/schedule/subtile.cuh"
#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

// Of a lane's two rows.
class ScoreUnits {
 public:
  // By a warpgroup: makes the subtile of Q at this shared address float16, in place. A barrier must follow.
  template <int kColumns>
  static HARKEN_DEVICE ScoreUnits convert_queries(const Problem& problem, uint32_t subtile, int loaded_slabs) {
    ScoreUnits units;
    if (problem.q_is_fp8) {
      widen_tile_of<HARKEN_FLOAT8_E4M3, kSubtileRows, kColumns>(subtile, subtile, loaded_slabs);
    } else if (problem.dtype == HARKEN_BFLOAT16) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        units.units_[row] = convert_row<kColumns / kSlabColumns>(subtile + (lane_row() + 8 * row) * kSlabRowBytes);
    }
    return units;
  }

  template <typename Config>
  HARKEN_DEVICE void add_descales(const Subtile<Config>& rows) {
    const Problem& problem = rows.launch.problem;
    const int32_t sequence = rows.item.sequence.index, kv_head = rows.item.kv_head;
    const float descale = __fmul_rn(problem.q_descale.at(sequence, kv_head), problem.k_descale.at(sequence, kv_head));
#pragma unroll
    for (float& unit : units_) unit = __fmul_rn(unit, descale);
  }

  template <int kScores>
  HARKEN_DEVICE void apply(float (&scores)[kScores]) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = __fmul_rn(scores[i], units_[row_of(i)]);
  }

 private:
  // By a row's four lanes. Returns what a converted element must be multiplied by.
  template <int kSlabs>
  static HARKEN_DEVICE float convert_row(uint32_t row) {
    // The order of a row's pieces does not matter here. The lanes of two rows together meet every bank once.
    const uint32_t first = row + lane_index() % 8 * kWideBytes;
    const auto piece = [=](int i) {
      return (first ^ i % 2 * kSlabRowBytes / 2) + i / 2 * kSubtileRows * kSlabRowBytes;
    };
    const auto as_floats = [](uint32_t pair) { return unpack<Dtype<HARKEN_BFLOAT16>>(pair); };
    float largest = 0x1p-112F;  // So that both factors are normal numbers.
#pragma unroll 2
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const auto [x, y, z, w] = load_shared_16(piece(i));
#pragma unroll
      for (const float2 pair : {as_floats(x), as_floats(y), as_floats(z), as_floats(w)})
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    constexpr uint32_t kBias = 127, kTop = 14;
    const uint32_t unit_exponent = (__float_as_uint(max_over_row(largest)) >> 23) - kTop;
    const float factor = __uint_as_float((2 * kBias - unit_exponent) << 23);
    const auto converted = [=](uint32_t pair) {
      return pack<Dtype<HARKEN_FLOAT16>>(__fmul_rn(as_floats(pair).x, factor), __fmul_rn(as_floats(pair).y, factor));
    };
#pragma unroll 2
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const auto [x, y, z, w] = load_shared_16(piece(i));
      store_shared_16(piece(i), {converted(x), converted(y), converted(z), converted(w)});
    }
    return __uint_as_float(unit_exponent << 23);
  }

  float units_[2] = {1, 1};
};

}  // namespace harken::tensor_core
