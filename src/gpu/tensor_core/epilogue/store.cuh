// Normalises a warp's 16 rows and writes them out. It goes from registers through a few bytes of the warp's own, so it
// takes any strides and holds up no buffer that the next item needs.
#pragma once

#include "gpu/tensor_core/schedule/subtile.cuh"
#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

// Takes four 8 x 8 matrices of the same rows, each lane holding two columns of each, and gives lane l row l / 4 of
// matrix l % 4. Rows are rotated within a matrix so that neither side meets a bank conflict.
template <typename Config>
HARKEN_DEVICE uint4 regroup_columns(uint32_t staging, uint4 pairs) {
  const int lane = lane_index();
  const auto address = [=](int matrix, int row) { return staging + (matrix * 8 + (row + 2 * matrix) % 8) * 16; };
  __syncwarp();
  if constexpr (Config::kStoresMatrices) {
    store_matrices(address(lane / 8, lane % 8), pairs);
  } else {
    const uint32_t matrices[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) store_shared(address(i, lane / 4) + lane % 4 * 4, matrices[i]);
  }
  __syncwarp();
  return load_shared_16(address(lane % 4, lane / 4));
}

HARKEN_DEVICE void store_elements(uint16_t* to, int64_t stride, int count, uint4 chunk) {
#pragma unroll 1
  for (int i = 0; i < smaller(count, 8); ++i, to += stride) {
    const uint32_t pair = i < 4 ? (i < 2 ? chunk.x : chunk.y) : (i < 6 ? chunk.z : chunk.w);
    *to = static_cast<uint16_t>(pair >> i % 2 * 16);
  }
}

// Where this lane's share of a row goes.
struct Destination {
  uint16_t* first;
  int columns;  // From `first` to the row's end; none for a spare row.
  float factor;
};

// The lane that has column 0 writes the row's lse. This needs no output, so it can run while the last product does.
template <typename Config>
HARKEN_DEVICE Destination finish_row(const Launch& launch, const typename Config::Item& item, uint32_t unit_row,
                                     RowState state, int first_column) {
  const Problem& problem = launch.problem;
  const Sequence& sequence = item.sequence;
  const uint32_t token = launch.group.quotient(unit_row);
  const uint32_t head = item.kv_head * launch.group.divisor() + launch.group.remainder(unit_row);
  const uint32_t row = sequence.q_begin + token;
  const auto page = static_cast<uint32_t>(sequence.q_page);
  const bool live = token < static_cast<uint32_t>(sequence.q_len);

  const float sink = problem.sinks.data == nullptr ? -kInfinity : gpu::head_value(problem.sinks, 0, head);
  Normaliser normaliser = normalise(state, sink, launch.scoring.scale);
  if constexpr (Config::kFp8)
    normaliser.factor = __fmul_rn(normaliser.factor, problem.v_descale.at(sequence.index, item.head_of_keys()));
  if (problem.lse.data != nullptr && live && first_column == 0) {
    static_cast<float*>(problem.lse.data)[problem.lse.offset(page, row, head)] = normaliser.lse;
  }
  return {static_cast<uint16_t*>(problem.out.data) + problem.out.offset(page, row, head) +
              first_column * (Config::kAnyStrides ? problem.out.column_stride : 1),
          live ? problem.out.columns - first_column : 0,
          Config::kHasAllScoreOps ? __fmul_rn(normaliser.factor, launch.dropout_gain) : normaliser.factor};
}

// Adding +0 gives every zero one sign, however many masked tiles the row walked.
template <typename Config>
HARKEN_DEVICE uint32_t normalised_pair(const Launch& launch, float low, float high, const Destination& to) {
  if constexpr (Limits<typename Config::Element>::kIsFp16) {
    // Rounded weights can carry a mean of the largest values past them. A true infinity becomes NaN, not finite.
    const auto normalised = [&](float sum) { return __fmaf_rn(sum, to.factor, __fmul_rn(fabsf(sum), 0)); };
    if constexpr (Config::kFp8) {
      low = normalised(low), high = normalised(high);
      if (launch.problem.dtype == HARKEN_BFLOAT16) return pack<Dtype<HARKEN_BFLOAT16>>(low, high);
      // So does what a descale has carried further than rounding can: this product overflows from 66,052 on.
      const auto checked = [](float mean) { return __fmaf_rn(__fmul_rn(mean, 0x1.fcp111F), 0, mean); };
      return pack_finite_halves(checked(low), checked(high));
    } else {
      return pack_finite_halves(normalised(low), normalised(high));
    }
  } else {
    return pack<typename Config::Element>(__fmaf_rn(low, to.factor, 0), __fmaf_rn(high, to.factor, 0));
  }
}

template <typename Config>
HARKEN_DEVICE void store_pair(const Launch& launch, const Destination& to, int column, float low, float high) {
  const uint32_t pair = normalised_pair<Config>(launch, low, high, to);
  if constexpr (Config::kAnyStrides) {
    const int64_t stride = launch.problem.out.column_stride;
    if (column < to.columns) to.first[column * stride] = static_cast<uint16_t>(pair);
    if (column + 1 < to.columns) to.first[(column + 1) * stride] = static_cast<uint16_t>(pair >> 16);
  } else if (column < to.columns) {
    *reinterpret_cast<uint32_t*>(to.first + column) = pair;
  }
}

template <typename Config>
HARKEN_DEVICE void store_row(const Launch& launch, uint32_t staging, const float (&out)[Config::kHeadDimV / 2], int row,
                             const Destination& to) {
  static_assert(Config::kHeadDimV % 32 == 0, "A row's four lanes store 8 columns each at a time.");
  constexpr int kChunks = Config::kHeadDimV / 32;
  const auto pair = [&](int matrix) {
    return normalised_pair<Config>(launch, out[4 * matrix + 2 * row], out[4 * matrix + 2 * row + 1], to);
  };
  uint4 chunks[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    chunks[i] = regroup_columns<Config>(staging, {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)});
  }
  if (!Config::kAnyStrides || launch.out_aligned) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store_global_16_if(32 * i < to.columns, to.first + 32 * i, chunks[i]);
    return;
  }
  const int64_t stride = launch.problem.out.column_stride;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) store_elements(to.first + 32 * i * stride, stride, to.columns - 32 * i, chunks[i]);
}

}  // namespace harken::tensor_core
