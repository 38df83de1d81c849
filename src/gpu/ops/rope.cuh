// Rotary position embedding (RoPE) of one head's row, by a team of threads. It is compiled without contraction, so a
// key's bits depend neither on the width of its pack nor on the compiler.
#pragma once

#include "core/append.hpp"
#include "gpu/ops/row_kernel.cuh"

namespace harken::gpu {

__device__ inline float read_table(const RotaryTable& table, int64_t position, int32_t pair) {
  return element(table.data, table.dtype, table.offset(position, pair));
}

template <typename P>
__device__ P rotate_pack(const Rotary& rotary, int64_t position, const PackedRow<P>& row, int32_t column) {
  const P own = row[column];
  if (column >= 2 * rotary.pairs) return own;
  P partners = own;
  if (P::kColumns > 1 && rotary.interleaved) {
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) partners.bits[i] = own.bits[(i ^ 1) % P::kColumns];
  } else {
    partners = row[rotary.member(column).partner];
  }

  P rotated = own;
#pragma unroll
  for (int i = 0; i < P::kColumns; ++i) {
    const PairMember member = rotary.member(column + i);
    const float cos = read_table(rotary.cos, position, member.pair);
    const float sin = read_table(rotary.sin, position, member.pair);
    rotated.set(i, fmaf(own.get(i), cos, partners.get(i) * (member.second ? sin : -sin)));
  }
  return rotated;
}

template <typename P>
__device__ void rotate_row(const Rotary& rotary, int64_t position, const Rows& source, HeadRow from, const Rows& target,
                           HeadRow to) {
  const PackedRow<P> in(source, from), out(target, to);
  for_packs<P>(source.columns, [&](int32_t column) { out[column] = rotate_pack(rotary, position, in, column); });
}

}  // namespace harken::gpu
