// Where each sequence's table names the page of one key: the quickest sign that sequences share pages.
#pragma once

#include "core/problem.hpp"

namespace harken::tensor_core {

struct PageProbe {
  static constexpr int32_t kKey = 511;  // The last of the narrowest chunk. Sharing less does not matter.

  explicit PageProbe(const Problem& problem)
      : stride(problem.k_table.sequence_stride * (problem.k_table.wide ? 2 : 1)) {
    if (!problem.paged() || problem.capacity() <= kKey) return;
    const int64_t entry = kKey / problem.k.rows * problem.k_table.column_stride;
    first = static_cast<const uint32_t*>(problem.k_table.data) + entry * (problem.k_table.wide ? 2 : 1);
  }

  const uint32_t* first = nullptr;  // The low word of the first sequence's entry, if it has one.
  int64_t stride;                   // In words.
};

}  // namespace harken::tensor_core
