// Kernels that pass over rows of 16-bit elements, with a thread for every eight columns. Any strides give the same
// bits.
#pragma once

#include "core/remainder.hpp"
#include "gpu/ops/row_kernel.cuh"
#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core {

inline constexpr int kPassThreads = 256;
inline constexpr int kPassWarps = kPassThreads / 32;
// On a multiprocessor. Left to choose, ptxas spills registers to fit a fifth.
inline constexpr int kPassBlocks = 4;

// Columns past a row's end read as zeros, and are not written.
struct Piece {
  float values[8] = {};
};

template <typename Element>
class PieceTensor {
 public:
  using Bits = gpu::Pack<gpu::Element<Element::value>>;

  explicit PieceTensor(const Rows& rows) : rows(rows), aligned_(is_aligned(rows)) {}

  HARKEN_DEVICE bool aligned() const { return aligned_; }

  // With kWhole, the rows are aligned and the piece lies inside. No branch then keeps several loads from overlapping.
  template <bool kWhole = false>
  HARKEN_DEVICE Bits load(gpu::HeadRow place, int column) const {
    Bits bits = {};
    const uint16_t* from = address(place, column);
    if (kWhole || (aligned_ && column < rows.columns)) bits = *reinterpret_cast<const Bits*>(from);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!kWhole && !aligned_ && column + i < rows.columns) bits.bits[i] = from[i * rows.column_stride];
    }
    return bits;
  }

  // For `out`, whose remainder may be null.
  template <bool kWhole = false>
  HARKEN_DEVICE uint64_t load_remainder(const uint8_t* remainder, gpu::HeadRow place, int column) const {
    uint64_t bytes = 0;
    if (remainder != nullptr && (kWhole || column < rows.columns)) {
      remainder += rows.contiguous_offset(place.page, place.row, place.head) + column;
      if (kWhole || aligned_) bytes = *reinterpret_cast<const uint64_t*>(remainder);
#pragma unroll 1
      for (int i = 0; !kWhole && !aligned_ && i < smaller(rows.columns - column, 8); ++i)
        bytes |= uint64_t{remainder[i]} << 8 * i;
    }
    return bytes;
  }

  static HARKEN_DEVICE Piece refined(const Bits& bits, uint64_t remainder, bool has_remainder) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) piece.values[i] = bits.get(i);
    if (!has_remainder) return piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto byte = static_cast<uint32_t>(remainder >> 8 * i);
      piece.values[i] =
          __uint_as_float(with_remainder(__float_as_uint(piece.values[i]), byte, remainder_window<Element::value>()));
    }
    return piece;
  }

  HARKEN_DEVICE Piece read(gpu::HeadRow place, int column) const { return refined(load(place, column), 0, false); }

  HARKEN_DEVICE void write(gpu::HeadRow place, int column, const Piece& piece) const {
    Bits bits;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint32_t pair = pack<Element>(piece.values[i], piece.values[i + 1]);
      bits.bits[i] = static_cast<uint16_t>(pair);
      bits.bits[i + 1] = static_cast<uint16_t>(pair >> 16);
    }
    uint16_t* to = address(place, column);
    if (aligned_) {
      if (column < rows.columns) *reinterpret_cast<Bits*>(to) = bits;
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < rows.columns) to[i * rows.column_stride] = bits.bits[i];
    }
  }

  Rows rows;

 private:
  HARKEN_DEVICE uint16_t* address(gpu::HeadRow place, int column) const {
    return static_cast<uint16_t*>(rows.data) + rows.offset(place.page, place.row, place.head) +
           column * rows.column_stride;
  }

  bool aligned_;
};

// A team is the power of two of threads that covers a row.
HARKEN_HOST_DEVICE int team_shift(const Rows& rows) { return ceil_log2(divide_up(rows.columns, 8)); }

// Calls body(place, column) for each of this thread's pieces.
template <typename Body>
HARKEN_DEVICE void for_pieces(const Rows& rows, Body body) {
  const int shift = team_shift(rows);
  const int64_t count = gpu::count_head_rows(rows), teams = int64_t{gridDim.x} * kPassThreads >> shift;
#pragma unroll 1
  for (int64_t index = (int64_t{blockIdx.x} * kPassThreads + threadIdx.x) >> shift; index < count; index += teams) {
    body(gpu::nth_head_row(rows, index), static_cast<int>(threadIdx.x & ((1 << shift) - 1)) * 8);
  }
}

// Calls body(index) for each of this warp's indices below `count`.
template <typename Body>
HARKEN_DEVICE void for_warps(int64_t count, Body body) {
  const int64_t warps = int64_t{gridDim.x} * kPassWarps;
#pragma unroll 1
  for (int64_t index = int64_t{blockIdx.x} * kPassWarps + threadIdx.x / 32; index < count; index += warps) body(index);
}

inline int64_t blocks_for_warps(int64_t count) {
  return clamped<int64_t>(divide_up<int64_t>(count, kPassWarps), 1, 1 << 16);
}

inline int64_t blocks_for(const Rows& rows) {
  constexpr int64_t kMostBlocks = 1 << 13;  // Several waves on any GPU. Past it, threads take several pieces each.
  return clamped<int64_t>(divide_up<int64_t>(gpu::count_head_rows(rows) << team_shift(rows), kPassThreads), 1,
                          kMostBlocks);
}

}  // namespace harken::tensor_core
