// Finding rows, and copying them one by one into shared memory. Elements have 16 bits, unless rows are `bytewise`.
#pragma once

#include "gpu/tensor_core/ptx.cuh"
#include "gpu/tensor_core/schedule/work.hpp"

namespace harken::tensor_core {

HARKEN_DEVICE uint64_t row_address(const Rows& rows, uint32_t page, uint32_t row, uint32_t head,
                                   bool bytewise = false) {
  if (bytewise) return reinterpret_cast<uint64_t>(rows.data) + rows.offset(page, row, head);
  return reinterpret_cast<uint64_t>(static_cast<const uint16_t*>(rows.data) + rows.offset(page, row, head));
}

// Of a row in a compact pool, in pieces of 16 bytes. A page outside the pool stands for its last.
HARKEN_DEVICE uint32_t compact_offset(const Rows& pool, uint32_t page, uint32_t row) {
  return smaller<uint32_t>(page, pool.pages - 1) * static_cast<uint32_t>(pool.page_stride >> 3) +
         row * static_cast<uint32_t>(pool.row_stride >> 3);
}

// Fills 16 bytes with the first `count` elements, and zeros.
HARKEN_DEVICE void copy_elements(uint32_t to, const uint16_t* from, int64_t stride, int count) {
#pragma unroll 1
  for (int i = 0; i < 8; i += 2, from += 2 * stride) {
    const uint32_t low = i < count ? __ldg(from) : 0;
    const uint32_t high = i + 1 < count ? __ldg(from + stride) : 0;
    store_shared(to + 2 * i, low | high << 16);
  }
}

// Fills 16 bytes with a bytewise row's elements from column `first` on, and zeros. A null row has none.
HARKEN_DEVICE void copy_bytes(uint32_t to, const void* row, const Rows& rows, int first) {
  const int end = row == nullptr ? 0 : rows.columns;
  uint32_t word = 0;
#pragma unroll 1
  for (int i = 0; i < kWideBytes; ++i) {
    const uint32_t element =
        first + i < end ? __ldg(static_cast<const uint8_t*>(row) + (first + i) * rows.column_stride) : 0;
    word = word >> 8 | element << 24;
    if (i % 4 == 3) store_shared(to + i - 3, word);
  }
}

// Brings a table entry into L1, by way of 4 bytes of shared memory that nobody reads. A prefetch instruction does not
// reach L1, and a load would need a register to wait in.
HARKEN_DEVICE void warm_table_if(bool condition, const Indices& table, uint32_t sequence, uint32_t column,
                                 uint32_t& unread) {
  const int64_t entry = sequence * table.sequence_stride + column * table.column_stride;
  copy_through_l1_if(condition, shared_address(&unread),
                     static_cast<const uint32_t*>(table.data) + entry * (table.wide ? 2 : 1));
}

}  // namespace harken::tensor_core
