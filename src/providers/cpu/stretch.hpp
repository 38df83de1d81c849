// What a unit's rows carry from one stretch of their keys to the next (see prefixes.hpp).
#pragma once

#include <cstdint>

#include "providers/cpu/query_row.hpp"

namespace harken::cpu::HARKEN_ISA {

enum class Chunk { kClosed, kOpen };

inline float* state_of(const Problem& problem, const QueryRow& row, Chunk chunk) {
  const int64_t index = int64_t{row.query} * problem.q.heads + row.head;
  return row.member->states + index * state_floats(problem) + (chunk == Chunk::kOpen ? state_floats(problem) / 2 : 0);
}

// Leaves the rows whose keys begin with this stretch as they are.
[[gnu::noinline]] inline void resume(const Problem& problem, const Stretch& stretch, const QueryRow* rows, Chunk chunk,
                                     const Partial& partial) {
  for (int32_t index = 0; index < partial.rows; ++index) {
    const QueryRow& row = rows[index];
    if (row.member->first_key < stretch.keys.begin) partial.restore(index, state_of(problem, row, chunk));
  }
}

[[gnu::noinline]] inline void suspend(const Problem& problem, const QueryRow* rows, Chunk chunk,
                                      const Partial& partial) {
  for (int32_t index = 0; index < partial.rows; ++index) partial.save(index, state_of(problem, rows[index], chunk));
}

}  // namespace harken::cpu::HARKEN_ISA
