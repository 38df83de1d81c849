#pragma once

#include <cstddef>
#include <cstring>

#include "core/sequence.hpp"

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

// Calls clear(page, rows) for all the rows of q that are no sequence's real queries.
template <typename Clear>
void for_each_padding(const Problem& problem, Clear clear) {
  if (problem.packed()) {
    const Range used = rows_in_sequences(problem);
    clear(0, Range{0, used.begin});
    clear(0, Range{used.end, problem.q.rows});
  }
  for (int32_t index = 0; problem.seqused_q.given && index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    clear(sequence.q_page, padding_rows(problem, sequence));
  }
}

}  // namespace harken::cpu
