// FP8 products want the keys along the rows of V's tile, so each slab of it is transposed in place.
//
// Every 16 keys also change their order, to the one in which a lane holds their scores: keys 2t, 2t + 1, 2t + 8 and
// 2t + 9 come together. So the weights can be multiplied without leaving their lanes.
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core::hopper {

// By a warpgroup, for slabs of 128 keys and 128 columns. Of a slab's 4 x 4 blocks, warp w takes those at (i, i xor w).
// They change places only among themselves, two at a time, so no warp waits for another.
template <int kSlabs>
HARKEN_DEVICE void transpose_slabs(uint32_t tile) {
  constexpr uint32_t kBlockRowsBytes = 32 * kSlabRowBytes, kBlockColumnsBytes = 32;
  const uint32_t thread = thread_index(), warp = thread / 32 % 4, lane = thread % 32;
  // A lane gets two columns, and stores them in different matrices. Those of even columns alone would share banks.
  const uint32_t column = lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531, second_bytes = first_bytes ^ 0x1111;
  const uint32_t from = lane * kSlabRowBytes + (2 * warp ^ lane % 8) * kWideBytes;
  const uint32_t to = warp * kBlockRowsBytes + column * kSlabRowBytes + (lane / 16 ^ column % 8) * kWideBytes;
  const uint32_t partner = larger(warp, 1U);
#pragma unroll 1
  for (uint32_t pair = 0; pair < 2 * kSlabs; ++pair) {
    const uint32_t slab = tile + pair / 2 * 4 * kBlockRowsBytes;
    const uint32_t first = pair % 2 == 0 ? 0 : partner == 1 ? 2 : 1;
    const auto block = [=](int i) {
      return (i < 2 ? first : first ^ partner) * (kBlockRowsBytes + kBlockColumnsBytes);
    };
    uint4 halves[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) halves[i] = load_matrices_transposed(slab + (from ^ block(i) ^ i % 2 * kWideBytes));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [x, y, z, w] = halves[i];
      store_matrices(slab + (to ^ block(i)) + i % 2 * 16 * kSlabRowBytes,
                     {__byte_perm(x, y, first_bytes), __byte_perm(x, y, second_bytes), __byte_perm(z, w, first_bytes),
                      __byte_perm(z, w, second_bytes)});
    }
  }
}

}  // namespace harken::tensor_core::hopper
