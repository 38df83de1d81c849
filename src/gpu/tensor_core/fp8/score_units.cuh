// What turns a product of float16 tiles into q.k when K is FP8: the descales, and a power of two for each row of a
// bfloat16 Q. That brings the row's largest element to the top of float16's range, where all elements within 2^31 of it
// are exact. The factor goes on the scores themselves, so that the rest of a kernel sees no difference.
#pragma once

#include "gpu/tensor_core/fp8/widen.cuh"
#include "gpu/tensor_core/schedule/subtile.cuh"
#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

template <typename Config>
HARKEN_DEVICE float score_descale(const Subtile<Config>& rows) {
  const Problem& problem = rows.launch.problem;
  const int32_t sequence = rows.item.sequence.index, kv_head = rows.item.head_of_keys();
  return __fmul_rn(problem.q_descale.at(sequence, kv_head), problem.k_descale.at(sequence, kv_head));
}

// Of a lane's two rows.
class ScoreUnits {
 public:
  // By a warpgroup: makes the subtile of Q at this shared address float16, in place. A barrier must follow.
  // A 16-bit Q may have kMore further columns in the fragments of a product.
  template <int kColumns, int kMore = 0>
  static HARKEN_DEVICE ScoreUnits convert_queries(const Problem& problem, uint32_t subtile, int loaded_slabs,
                                                  uint32_t* more = nullptr) {
    ScoreUnits units;
    if (problem.q_is_fp8) {
      widen_tile_of<HARKEN_FLOAT8_E4M3, kSubtileRows, kColumns>(subtile, subtile, loaded_slabs);
    } else if (problem.dtype == HARKEN_BFLOAT16) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        units.units_[row] = convert_row<kColumns / kSlabColumns, kMore / 8>(
            subtile + (lane_row() + 8 * row) * kSlabRowBytes, more, row);
    }
    return units;
  }

  // The same by a warp, for 16-bit rows in the fragments of a product.
  template <int kSteps>
  static HARKEN_DEVICE ScoreUnits convert_queries(const Problem& problem, uint4 (&fragments)[kSteps]) {
    ScoreUnits units;
    if (problem.dtype != HARKEN_BFLOAT16) return units;
    RowRange rows[2];
#pragma unroll
    for (const auto [x, y, z, w] : fragments) rows[0].add(x), rows[1].add(y), rows[0].add(z), rows[1].add(w);
#pragma unroll
    for (int row = 0; row < 2; ++row) units.units_[row] = rows[row].settle();
#pragma unroll
    for (auto& [x, y, z, w] : fragments)
      x = rows[0].converted(x), y = rows[1].converted(y), z = rows[0].converted(z), w = rows[1].converted(w);
    return units;
  }

  template <typename Config>
  HARKEN_DEVICE void add_descales(const Subtile<Config>& rows) {
    const float descale = score_descale(rows);
#pragma unroll
    for (float& unit : units_) unit = __fmul_rn(unit, descale);
  }

  template <int kScores>
  HARKEN_DEVICE void apply(float (&scores)[kScores]) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = __fmul_rn(scores[i], units_[row_of(i)]);
  }

 private:
  // Converts the pairs of one bfloat16 row, once its four lanes have added them all and settled.
  class RowRange {
   public:
    HARKEN_DEVICE void add(uint32_t pair) {
      const auto [low, high] = unpack<Dtype<HARKEN_BFLOAT16>>(pair);
      largest_ = fmaxf(largest_, fmaxf(fabsf(low), fabsf(high)));
    }

    // Returns what a converted element must be multiplied by.
    HARKEN_DEVICE float settle() {
      constexpr uint32_t kBias = 127, kTop = 14;
      const uint32_t unit_exponent = (__float_as_uint(max_over_row(largest_)) >> 23) - kTop;
      factor_ = __uint_as_float((2 * kBias - unit_exponent) << 23);
      return __uint_as_float(unit_exponent << 23);
    }

    HARKEN_DEVICE uint32_t converted(uint32_t pair) const {
      const auto [low, high] = unpack<Dtype<HARKEN_BFLOAT16>>(pair);
      return pack<Dtype<HARKEN_FLOAT16>>(__fmul_rn(low, factor_), __fmul_rn(high, factor_));
    }

   private:
    float largest_ = 0x1p-112F;  // So that both factors are normal numbers.
    float factor_;
  };

  template <int kSlabs, int kMorePairs>
  static HARKEN_DEVICE float convert_row(uint32_t address, uint32_t* more, int row) {
    // The order of a row's pieces does not matter here. The lanes of two rows together meet every bank once.
    const uint32_t first = address + lane_index() % 8 * kWideBytes;
    const auto piece = [=](int i) {
      return (first ^ i % 2 * kSlabRowBytes / 2) + i / 2 * kSubtileRows * kSlabRowBytes;
    };
    RowRange range;
#pragma unroll 2
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const auto [x, y, z, w] = load_shared_16(piece(i));
      range.add(x), range.add(y), range.add(z), range.add(w);
    }
#pragma unroll
    for (int i = 0; i < kMorePairs; ++i) range.add(more[2 * i + row]);
    const float unit = range.settle();
#pragma unroll
    for (int i = 0; i < kMorePairs; ++i) more[2 * i + row] = range.converted(more[2 * i + row]);
#pragma unroll 2
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const auto [x, y, z, w] = load_shared_16(piece(i));
      store_shared_16(piece(i), {range.converted(x), range.converted(y), range.converted(z), range.converted(w)});
    }
    return unit;
  }

  float units_[2] = {1, 1};
};

}  // namespace harken::tensor_core
