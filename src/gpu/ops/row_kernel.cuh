// Kernels that work on each head's row of a tensor by itself: how threads share the rows, and how they read them.
#pragma once

#include <cstdint>

#include "gpu/elements.cuh"

namespace harken::gpu {

// A team of threads takes a row at a time. With 16 bytes each, it covers 128 halves in one step.
inline constexpr int kTeamThreads = 16;
inline constexpr int kTeamsPerBlock = 16;

struct HeadRow {
  int32_t page;
  int32_t row;
  int32_t head;
};

HARKEN_HOST_DEVICE int64_t count_head_rows(const Rows& tensor) {
  return int64_t{tensor.pages} * tensor.rows * tensor.heads;
}

// Heads come first, as they are usually neighbours in memory.
__device__ inline HeadRow nth_head_row(const Rows& tensor, int64_t index) {
  const int64_t token = index / tensor.heads;
  return {static_cast<int32_t>(token / tensor.rows), static_cast<int32_t>(token % tensor.rows),
          static_cast<int32_t>(index % tensor.heads)};
}

template <typename P>
class PackedRow {
 public:
  __device__ PackedRow(const Rows& tensor, HeadRow place)
      : start_(static_cast<typename P::Type::Bits*>(tensor.data) + tensor.offset(place.page, place.row, place.head)),
        stride_(P::kColumns == 1 ? tensor.column_stride : 1) {}

  // The pack that starts at a column.
  __device__ P& operator[](int64_t column) const { return *reinterpret_cast<P*>(start_ + column * stride_); }

 private:
  typename P::Type::Bits* start_;
  int64_t stride_;
};

// Calls `body` with the index of each of this team's rows.
template <typename Body>
__device__ __forceinline__ void for_head_rows(int64_t rows, Body body) {
  const int64_t teams = int64_t{gridDim.x} * kTeamsPerBlock;
  for (int64_t index = int64_t{blockIdx.x} * kTeamsPerBlock + threadIdx.x / kTeamThreads; index < rows; index += teams)
    body(index);
}

// Calls `body` with the first column of each of this thread's packs.
template <typename P, typename Body>
__device__ __forceinline__ void for_packs(uint32_t columns, Body body) {
#pragma unroll 1
  for (uint32_t column = threadIdx.x % kTeamThreads * P::kColumns; column < columns;
       column += kTeamThreads * P::kColumns) {
    body(static_cast<int32_t>(column));
  }
}

// Calls `body` with a Pack of the type, wide or of one column.
template <typename Body>
void with_pack(harken_dtype dtype, bool wide, Body body) {
  with_type(dtype, [&](auto type) { wide ? body(Pack<decltype(type)>{}) : body(Pack<decltype(type), 1>{}); });
}

// For at least one row. Past kMostBlocks, teams take several each.
template <typename... Arguments>
void launch_teams(void (*kernel)(Arguments...), Device device, void* stream, int64_t rows,
                  const Arguments&... arguments) {
  constexpr int64_t kMostBlocks = 1 << 14;
  const DeviceGuard guard(device.index);
  launch(kernel, smaller(divide_up<int64_t>(rows, kTeamsPerBlock), kMostBlocks), kTeamsPerBlock * kTeamThreads, stream,
         arguments...);
}

}  // namespace harken::gpu
