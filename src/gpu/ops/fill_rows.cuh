// The rows of `out` and `lse` that attention does not produce, as a forward kernel of any provider fills them.
//
// Teams of threads share the rows. A Team has kLanes threads, of which this is number lane(), and is itself `number` of
// `count`. Its Index can count all heads of all rows.
#pragma once

#include <cmath>

#include "core/sequence.hpp"
#include "gpu/runtime/platform.hpp"

namespace harken::gpu {

template <typename Bits, typename Team>
__device__ __forceinline__ void fill_rows(const Problem& problem, int32_t page, Range rows, Bits out_bits, float lse,
                                          Team team) {
  using Index = typename Team::Index;
  const Rows& out = problem.out;
  const Index heads = out.heads;
  const int64_t count = int64_t{rows.size()} * heads;
#pragma unroll 1
  for (int64_t index = team.number; index < count; index += team.count) {
    const int64_t row = rows.begin + static_cast<Index>(index) / heads, head = static_cast<Index>(index) % heads;
    Bits* to = static_cast<Bits*>(out.data) + out.offset(page, row, head);
#pragma unroll 1
    for (int column = Team::lane(); column < out.columns; column += Team::kLanes) {
      to[column * out.column_stride] = out_bits;
    }
    if (problem.lse.data != nullptr && Team::lane() == 0) {
      static_cast<float*>(problem.lse.data)[problem.lse.offset(page, row, head)] = lse;
    }
  }
}

// The rows of a packed batch before its first sequence and after its last.
template <typename Bits, typename Team>
__device__ __forceinline__ void zero_padding(const Problem& problem, Team team) {
  const Range used = rows_in_sequences(problem);
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    fill_rows(problem, 0, side == 0 ? Range{0, used.begin} : Range{used.end, problem.q.rows}, Bits{0}, -INFINITY, team);
  }
}

}  // namespace harken::gpu
