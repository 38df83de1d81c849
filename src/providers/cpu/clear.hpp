#pragma once

#include <cstddef>
#include <cstring>

#include "core/problem.hpp"

namespace harken::cpu {

// Zeroes some rows of a page, in every head.
inline void clear_rows(const Rows& tensor, harken_dtype dtype, int32_t page, Range rows) {
  const int64_t size = dtype_bytes(dtype);
  const int32_t run = tensor.column_stride == 1 ? tensor.columns : 1;
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    for (int32_t head = 0; head < tensor.heads; ++head) {
      for (int32_t column = 0; column < tensor.columns; column += run) {
        const int64_t offset = tensor.offset(page, row, head) + column * tensor.column_stride;
        std::memset(static_cast<std::byte*>(tensor.data) + offset * size, 0, run * size);
      }
    }
  }
}

}  // namespace harken::cpu
