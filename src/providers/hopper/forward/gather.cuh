// How a producer warp fills a tile where TMA cannot: row by row with cp.async, into the same swizzled layout.
#pragma once

#include "gpu/tensor_core/gather.cuh"
#include "providers/hopper/forward/block.cuh"

namespace harken::tensor_core::hopper {

// A gather's list of addresses keeps the rows of one lane together: of every 32 rows, it copies each fourth.
HARKEN_DEVICE int list_index(int row) { return row / 32 * 32 + row % 4 * 8 + row % 32 / 4; }

template <typename Config>
HARKEN_DEVICE bool is_bytewise(const Source& source) {
  return Config::kFp8 && Config::kAnyStrides && source.bytewise;
}

// Copies the listed rows into a tile, with zeros for a null address. Eight lanes copy a slab's 128 bytes of a row.
template <typename Config, int kRows, int kSlabs>
HARKEN_DEVICE void gather_rows(const Source& source, const uint64_t* list, uint32_t tile) {
  static_assert(kRows % 32 == 0);
  constexpr int kSlabBytes = kRows * kSlabRowBytes;
  const int lane = lane_index();
  const int column = lane % 8 * 8;
  const int columns = source.rows.columns - column;
  const auto place = [=](int row) { return tile + row * kSlabRowBytes + (lane % 8 ^ row % 8) * 16; };
  __syncwarp();

  if (Config::kAnyStrides && !source.aligned) {
    const int64_t stride = source.rows.column_stride;
#pragma unroll 1
    for (int i = lane / 8; i < kRows * source.slabs; i += 4) {
      const auto* from = reinterpret_cast<const uint16_t*>(list[list_index(i % kRows)]);
      const int skipped = i / kRows * kSlabColumns;
      if (is_bytewise<Config>(source)) {
        copy_bytes(place(i), from, source.rows, 2 * (column + skipped));
      } else {
        copy_elements(place(i), from + (column + skipped) * stride, stride, from == nullptr ? 0 : columns - skipped);
      }
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < kRows; first += 32) {
    const uint32_t addresses = shared_address(list + first + lane / 8 * 8);
    const uint32_t to[2] = {place(lane / 8) + first * kSlabRowBytes, place(lane / 8 + 4) + first * kSlabRowBytes};
    // Read in one batch: a read issued behind copies waits for them.
    const uint4 pairs[4] = {load_shared_16(addresses), load_shared_16(addresses + 16), load_shared_16(addresses + 32),
                            load_shared_16(addresses + 48)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 pair = pairs[i / 2];
      const auto* from = reinterpret_cast<const uint16_t*>(i % 2 == 0 ? uint64_t{pair.y} << 32 | pair.x
                                                                      : uint64_t{pair.w} << 32 | pair.z);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab == 0 || slab < source.slabs) {
          copy_async_16(to[i % 2] + i / 2 * 8 * kSlabRowBytes + slab * kSlabBytes, from + column + slab * kSlabColumns,
                        from != nullptr && slab * kSlabColumns < columns);
        }
      }
    }
  }
}

// Slabs that lie past a small head's last column are never loaded, and must add nothing to Q K.
HARKEN_DEVICE void zero_unloaded_slabs(const Source& source, int slabs, const void* buffers, uint32_t bytes) {
  if (source.slabs == slabs) return;
  zero_shared(shared_address(buffers), shared_address(buffers) + bytes);
  fence_async_proxy();
  __syncwarp();
}

}  // namespace harken::tensor_core::hopper
