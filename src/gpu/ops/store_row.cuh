// One head's row on its way into a cache, by a team of threads: rotary position embedding (RoPE), then quantisation. It
// is compiled without contraction, so a key's bits depend neither on the width of its pack nor on the compiler.
#pragma once

#include <type_traits>

#include "core/append.hpp"
#include "gpu/ops/row_kernel.cuh"

namespace harken::gpu {

// How a row's values become its target's. Only a kernel that quantises reads this.
struct Quantisation {
  harken_dtype fp8;
  const Descale& descale;
  int32_t sequence;
};

__device__ inline float read_table(const RotaryTable& table, int64_t position, int32_t pair) {
  return element(table.data, table.dtype, table.offset(position, pair));
}

// Of the pack `own` at a column that rotates.
template <typename P>
__device__ Pack<Float32, P::kColumns> rotate_pack(const Rotary& rotary, int64_t position, const PackedRow<P>& row,
                                                  int32_t column, P own) {
  P partners = own;
  if (P::kColumns > 1 && rotary.interleaved) {
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) partners.bits[i] = own.bits[(i ^ 1) % P::kColumns];
  } else {
    partners = row[rotary.member(column).partner];
  }

  Pack<Float32, P::kColumns> rotated;
#pragma unroll
  for (int i = 0; i < P::kColumns; ++i) {
    const PairMember member = rotary.member(column + i);
    const float cos = read_table(rotary.cos, position, member.pair);
    const float sin = read_table(rotary.sin, position, member.pair);
    rotated.set(i, fmaf(own.get(i), cos, partners.get(i) * (member.second ? sin : -sin)));
  }
  return rotated;
}

// What is neither rotated nor quantised is copied bit for bit.
template <typename P, bool kQuantises>
__device__ void store_row(const Rows& source, HeadRow from, const Rows& target, HeadRow to, Quantisation quantisation,
                          const Rotary* rotary = nullptr, int64_t position = 0) {
  using Stored = std::conditional_t<kQuantises, Pack<Fp8, P::kColumns>, P>;
  const PackedRow<P> in(source, from);
  const PackedRow<Stored> out(target, to);
  const float descale = kQuantises ? quantisation.descale.at(quantisation.sequence, from.head) : 1;
  const auto convert = [&](const auto& values) {
    Stored stored;
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) {
      if constexpr (kQuantises) {
        stored.bits[i] = static_cast<uint8_t>(float_to_fp8(__float_as_uint(values.get(i) / descale), quantisation.fp8));
      } else {
        stored.set(i, values.get(i));
      }
    }
    return stored;
  };
  for_packs<P>(source.columns, [&](int32_t column) {
    const P own = in[column];
    if (rotary != nullptr && column < 2 * rotary->pairs) {
      out[column] = convert(rotate_pack(*rotary, position, in, column, own));
    } else if constexpr (kQuantises) {
      out[column] = convert(own);
    } else {
      out[column] = own;
    }
  });
}

}  // namespace harken::gpu
