// A bias whose heads are innermost, as T5's are, gives one head only a few bytes of each cache line. So the same rows
// of several heads run in turn on one thread, and the first transposes the biases of all into scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "providers/cpu/query_row.hpp"
#include "providers/cpu/tiles.hpp"

namespace harken::cpu::HARKEN_ISA {

// Copies one query's biases into to[head - heads.begin][key], and spoils up to a vector after them. `row` is head 0's.
template <typename Type>
inline void transpose_biases(const Rows& mask, const AttnMaskRow& row, Range heads, Range keys, Matrix to) {
  constexpr int kSize = sizeof(typename Type::Bits), kHeads = kQuadBytes / kSize;
  for (int32_t key = keys.begin; key < keys.end; key += kLanes) {
    const std::byte* from[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      from[lane] = static_cast<const std::byte*>(mask.data) + row.offset(smaller(key + lane, keys.end - 1)) * kSize;
    }
    for (int32_t next = heads.begin; next < heads.end; next += kHeads) {
      const int32_t first = smaller(next, mask.heads - kHeads);  // The last quad ends where the mask's heads do.
      read_transposed<Type>(from, int64_t{first} * kSize, Idle{}, [&](int64_t step, Floats numbers) {
        const auto head = static_cast<int32_t>(first + step);
        if (head >= next && head < heads.end) store(to.row(head - heads.begin) + key, numbers);
      });
    }
  }
}

// The copy is [head][query][key], in float32. The schedule has seen that it fits.
class StagedBiases {
 public:
  [[gnu::noinline, gnu::flatten]] StagedBiases(const Problem& problem, const Unit& unit, Scratch& scratch)
      : problem_(problem),
        heads_{unit.staged_heads.begin * problem.group_size(), unit.staged_heads.end * problem.group_size()},
        queries_(unit.queries(problem.group_size())),
        stride_(staged_bias_stride(unit.sequence)) {
    problem_.attn_mask.dtype = HARKEN_FLOAT32;
    problem_.attn_mask.values.data = scratch.biases;
    problem_.attn_mask.values.column_stride = 1;
    if (unit.kv_heads.begin != unit.staged_heads.begin) return;

    const Rows& mask = problem.attn_mask.values;
    const Range keys = intersection(whole_panels(keys_seen_by(problem, unit.sequence, queries_)),
                                    AttnMaskRow::keys_of(problem, unit.sequence));
    with_plain_type(problem.attn_mask.dtype, [&]<typename Type>(Type) {
      for (int32_t query = queries_.begin; query < queries_.end; ++query) {
        transpose_biases<Type>(mask, {problem, mask, unit.sequence, query, 0}, heads_, keys,
                               {scratch.biases + offset(query, heads_.begin), queries_.size() * stride_});
      }
    });
  }

  // The problem with this copy for its mask, for rows that have been redirected to it.
  const Problem& problem() const { return problem_; }

  void redirect(QueryRow* rows, int32_t count) const {
    for (int32_t row = 0; row < count; ++row) rows[row].biases = offset(rows[row].query, rows[row].head);
  }

 private:
  int64_t offset(int32_t query, int32_t head) const {
    return (int64_t{head - heads_.begin} * queries_.size() + (query - queries_.begin)) * stride_;
  }

  Problem problem_;
  const Range heads_;
  const Range queries_;
  const int64_t stride_;
};

}  // namespace harken::cpu::HARKEN_ISA
