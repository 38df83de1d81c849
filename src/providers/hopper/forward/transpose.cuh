// FP8 products want the keys along the rows of V's tile, so each slab of it is transposed in place.
//
// Every 16 keys also change their order, to the one in which a lane holds their scores: keys 2t, 2t + 1, 2t + 8 and
// 2t + 9 come together. So the weights can be multiplied without leaving their lanes.
#pragma once

#include "providers/hopper/forward/block.cuh"

namespace harken::tensor_core::hopper {

// By a warp, for slabs of 128 keys and 128 columns. Of a slab's 4 x 4 blocks, part p has those at (i, i xor p).
// They change places only among themselves, two at a time, so no warp waits for another.
template <int kSlabs>
HARKEN_DEVICE void transpose_slabs(uint32_t tile, uint32_t part) {
  constexpr uint32_t kBlockRowsBytes = 32 * kSlabRowBytes, kBlockColumnsBytes = 32;
  const uint32_t lane = lane_index();
  // A lane gets two columns, and stores them in different matrices. Those of even columns alone would share banks.
  const uint32_t column = lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531, second_bytes = first_bytes ^ 0x1111;
  const uint32_t from = lane * kSlabRowBytes + (2 * part ^ lane % 8) * kWideBytes;
  const uint32_t to = part * kBlockRowsBytes + column * kSlabRowBytes + (lane / 16 ^ column % 8) * kWideBytes;
  const uint32_t partner = larger(part, 1U);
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

// The producer warps of Q, K and V share the four parts. On one warp, or on a consumer, they cost 5 to 15 % more.
template <typename Config>
class ValueTransposer {
 public:
  HARKEN_DEVICE explicit ValueTransposer(Shared<Config>& shared) : shared_(shared) {}

  HARKEN_DEVICE void transpose_next(uint32_t first_part, uint32_t parts) {
    if constexpr (Config::kFp8Products) {
      shared_.kv_rings[1].wait_full(at_);
#pragma unroll 1
      for (uint32_t part = first_part; part < first_part + parts; ++part)
        transpose_slabs<Config::kSlabsV>(shared_address(shared_.v[at_.stage()]), part);
      fence_async_proxy();
      shared_.transposed[at_.stage()].arrive();
      at_.advance();
    }
  }

 private:
  Shared<Config>& shared_;
  Cursor<Config::kValueStages> at_;
};

}  // namespace harken::tensor_core::hopper
