// A tile of 16-bit elements in shared memory, in slabs, swizzled so that ldmatrix meets no bank conflict.
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core {

template <int kTileRows, int kTileColumns>
struct alignas(kSlabRowBytes) Tile {
  static_assert(kTileRows % 16 == 0 && kTileColumns % 16 == 0, "ldmatrix reads 16 by 16 elements.");
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kSlabs = divide_up(kColumns, kSlabColumns);
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  // Of one of the eight pieces of a row in the first slab.
  HARKEN_DEVICE uint32_t address(int row, int piece) const {
    return shared_address(bytes) + row * kSlabRowBytes + (piece ^ row % 8) * 16;
  }

  // From the address of piece 0 or 1, that of the same lane `rows` further down and `steps` of 16 columns further on.
  static HARKEN_DEVICE uint32_t moved(uint32_t address, int rows, int steps) {
    return (address ^ steps % 4 * 32) + steps / 4 * kSlabBytes + rows * kSlabRowBytes;
  }

  char bytes[larger(kSlabs * kSlabBytes, 1)];
};

}  // namespace harken::tensor_core
