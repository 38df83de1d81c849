// Widens a tile of FP8 in shared memory to float16, which holds every value of both types. So a kernel loads FP8 rows
// as it would 16-bit rows of half as many columns, and multiplies them as it would float16.
#pragma once

#include "core/fp8.hpp"
#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core {

// Pair 0 or 1 of a word's four elements.
template <harken_dtype kType>
HARKEN_DEVICE uint32_t widen_pair(uint32_t word, int pair) {
  const uint32_t tops = __byte_perm(word, 0, pair == 0 ? 0x1404 : 0x3424);
  if constexpr (kType == HARKEN_FLOAT8_E5M2) return tops;
#if __CUDA_ARCH__ >= 890
  return pair == 0 ? convert_e4m3(word).x : convert_e4m3(word).y;
#else
  static_assert(fp8_unit(HARKEN_FLOAT8_E4M3) == 256, "0x5c00 is that in float16.");
  return multiply_halves(gpu::fp8_to_halves(tops, kType), 0x5c005c00);
#endif
}

template <harken_dtype kType>
HARKEN_DEVICE uint4 widen_words(uint32_t first, uint32_t second) {
  return {widen_pair<kType>(first, 0), widen_pair<kType>(first, 1), widen_pair<kType>(second, 0),
          widen_pair<kType>(second, 1)};
}

template <harken_dtype kType, int kRows, int kColumns>
HARKEN_DEVICE void widen_tile_of(uint32_t from, uint32_t to, int loaded_slabs) {
  static_assert(kColumns == kSlabColumns || kColumns % (2 * kSlabColumns) == 0);
  constexpr int kSlabs = fp8_slabs(kColumns), kSlabBytes = kRows * kSlabRowBytes;
  constexpr int kRowLanes = smaller(kColumns / kWideBytes, 8), kStepRows = kWarpgroupThreads / kRowLanes;
  constexpr int kPieces = kRows / kStepRows * kSlabs, kBatch = 4;
  static_assert(kRows % kStepRows == 0 && kBatch % kSlabs == 0, "A batch has whole rows.");

  const uint32_t thread = thread_index() % kWarpgroupThreads, piece = thread % kRowLanes;
  const uint32_t warps_row = thread % 32 / kRowLanes, row = warps_row / 4 * 16 + thread / 32 * 4 + warps_row % 4;
  // Lanes 4 to 7 of a row write to the next slab, which has the same banks. So they write their second piece first.
  const uint32_t swaps = piece / 4;
  from += row * kSlabRowBytes + (piece ^ row % 8) * kWideBytes;
  to += swaps * kSlabBytes + row * kSlabRowBytes + ((piece % 4 * 2 + swaps) ^ row % 8) * kWideBytes;
#pragma unroll
  for (int first = 0; first < kPieces; first += kBatch) {
    uint4 pieces[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int skipped = (first + i) / kSlabs * kStepRows * kSlabRowBytes, slab = i % kSlabs;
      if (first + i < kPieces && (slab == 0 || slab < loaded_slabs))
        pieces[i] = load_shared_16(from + skipped + slab * kSlabBytes);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= kPieces) continue;
      const int skipped = (first + i) / kSlabs * kStepRows * kSlabRowBytes + i % kSlabs * 2 * kSlabBytes;
      const auto [x, y, z, w] = pieces[i];
      store_shared_16(to + skipped, widen_words<kType>(swaps ? z : x, swaps ? w : y));
      store_shared_16((to ^ kWideBytes) + skipped, widen_words<kType>(swaps ? x : z, swaps ? y : w));
    }
  }
}

// By a warpgroup, each of whose warps takes four of every 16 rows. `to` may be `from`. Slabs of `from` that have not
// been loaded count as zeros.
template <int kRows, int kColumns>
HARKEN_DEVICE void widen_tile(harken_dtype fp8, uint32_t from, uint32_t to, int loaded_slabs = fp8_slabs(kColumns)) {
  if (fp8 == HARKEN_FLOAT8_E4M3) {
    widen_tile_of<HARKEN_FLOAT8_E4M3, kRows, kColumns>(from, to, loaded_slabs);
  } else {
    widen_tile_of<HARKEN_FLOAT8_E5M2, kRows, kColumns>(from, to, loaded_slabs);
  }
}

}  // namespace harken::tensor_core
