// The operations beside attention: storing new rows, RoPE, and merging two results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/append.hpp"
#include "core/merge.hpp"
#include "providers/cpu/elements.hpp"
#include "providers/cpu/work.hpp"

namespace harken::cpu::HARKEN_ISA {

// All heads of one token.
struct Token {
  const Rows& tensor;
  harken_dtype dtype;
  Slot slot;

  template <typename Type>
  RowView<Type> row(int32_t head, int64_t first_column, int32_t columns) const {
    const int64_t offset = tensor.offset(slot.page, slot.row, head) + first_column * tensor.column_stride;
    return {tensor.data, offset, tensor.column_stride, columns};
  }
};

// RoPE at one position.
class Rotation {
 public:
  Rotation(const Rotary& rotary, int64_t position) : rotary_(rotary) {
    for (int32_t column = 0; column < 2 * rotary.pairs; ++column) {
      const PairMember member = rotary.member(column);
      cosines_[column] = element(rotary.cos.data, rotary.cos.dtype, rotary.cos.offset(position, member.pair));
      const float sine = element(rotary.sin.data, rotary.sin.dtype, rotary.sin.offset(position, member.pair));
      sines_[column] = member.second ? sine : -sine;
    }
  }

  int32_t columns() const { return 2 * rotary_.pairs; }

  void apply(float* row) {
    // With the first half again after the second, each column's partner lies `pairs` further on.
    std::memcpy(twice_, row, columns() * sizeof(float));
    std::memcpy(twice_ + columns(), row, rotary_.pairs * sizeof(float));
    for (int32_t column = 0; column < columns(); column += kLanes) {
      const Floats own = load(row + column);
      const Floats partner = rotary_.interleaved ? shuffle(own, own, [](int lane) { return lane ^ 1; })
                                                 : load(twice_ + column + rotary_.pairs);
      const Floats rotated = multiply_add(own, load(cosines_ + column), partner * load(sines_ + column));
      store(row + column, lane_numbers() < static_cast<float>(columns() - column) ? rotated : own);
    }
  }

 private:
  const Rotary& rotary_;
  float cosines_[kMaxKeyDim] = {}, sines_[kMaxKeyDim] = {};
  float twice_[kMaxKeyDim * 3 / 2 + kLanes] = {};
};

// Rotates a token if `rotation` is not null, and quantises it if the types differ. All else is copied bit for bit.
[[gnu::noinline]] inline void write_token(const Token& from, const Token& to, const Descale& descale, int32_t sequence,
                                          Rotation* rotation = nullptr) {
  const bool quantises = from.dtype != to.dtype;
  const int32_t columns = from.tensor.columns;
  const int32_t computed = quantises ? columns : rotation != nullptr ? rotation->columns() : 0;
  for (int32_t head = 0; head < from.tensor.heads; ++head) {
    if (!quantises) {
      with_any_type(from.dtype, [&]<typename Type>(Type) {
        to.row<Type>(head, 0, columns).copy(from.row<Type>(head, 0, columns));
      });
    }
    // Only rows that are not rotated can need more than one round.
    for (int64_t first = 0; first < computed; first += kMaxKeyDim) {
      const auto count = static_cast<int32_t>(smaller<int64_t>(computed - first, kMaxKeyDim));
      float values[kMaxKeyDim];
      with_any_type(from.dtype, [&]<typename Type>(Type) {
        const RowView<Type> row = from.row<Type>(head, first, count);
        for (int32_t column = 0; column < count; column += kLanes) store(values + column, row.read(column));
      });
      if (rotation != nullptr) rotation->apply(values);
      with_any_type(to.dtype, [&]<typename Type>(Type) {
        const RowView<Type> row = to.row<Type>(head, first, count);
        for (int32_t column = 0; column < count; column += kLanes) {
          row.write(column, quantises ? load(values + column) / descale.at(sequence, head) : load(values + column));
        }
      });
    }
  }
}

[[gnu::noinline]] inline void write_rotated(const Token& from, const Token& to, const Descale& descale,
                                            int32_t sequence, const Rotary& rotary, int64_t position) {
  if (rotary.pairs == 0 || position == kNoPosition) return write_token(from, to, descale, sequence);
  Rotation rotation(rotary, position);
  write_token(from, to, descale, sequence, &rotation);
}

// Flattened, so that this instruction set's object holds no copy of the core's resolver for the linker to share.
[[gnu::flatten]] inline void append_part(const Problem& problem, const Append& append, Part part) {
  const Rotary& rotary = append.rotary;
  const harken_dtype q_dtype = problem.q_dtype(), cache_dtype = problem.kv_dtype();
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    const int32_t first = first_new_position(problem, sequence);
    for (int32_t query = 0; query < append.q.rows; ++query) {
      if (!part.owns(index, query)) continue;
      const int64_t position = int64_t{first} + (first != kNoPosition && rotary.queries_advance ? query : 0);
      write_rotated({append.q, q_dtype, {index, query}}, {problem.q, q_dtype, {index, query}}, {}, index, rotary,
                    position);
    }
    if (first == kNoPosition) continue;
    for (int32_t key = 0; key < append.k.rows; ++key) {
      if (const Slot slot = slot_at(problem.k, problem.k_table, sequence, first + key);
          part.owns(slot.page, slot.row)) {
        write_rotated({append.k, append.dtype, {index, key}}, {problem.k, cache_dtype, slot}, problem.k_descale, index,
                      rotary, first + key);
      }
      if (const Slot slot = slot_at(problem.v, problem.v_table, sequence, first + key);
          part.owns(slot.page, slot.row)) {
        write_token({append.v, append.dtype, {index, key}}, {problem.v, cache_dtype, slot}, problem.v_descale, index);
      }
    }
  }
}

inline void scatter_part(const Scatter& scatter, Part part) {
  for (int32_t row = 0; row < scatter.k.rows; ++row) {
    const Slot slot = scatter.slot_of(row);
    if (slot.page == kBadPage || !part.owns(slot.page, slot.row)) continue;
    write_token({scatter.k, scatter.dtype, {0, row}}, {scatter.k_cache, scatter.cache_dtype, slot}, scatter.k_descale,
                0);
    write_token({scatter.v, scatter.dtype, {0, row}}, {scatter.v_cache, scatter.cache_dtype, slot}, scatter.v_descale,
                0);
  }
}

template <typename Type>
void merge_row(const Merge& merge, int32_t page, int32_t row, int32_t head) {
  const auto lse_of = [&](const AttentionState& state) -> float& {
    return static_cast<float*>(state.lse.data)[state.lse.offset(page, row, head)];
  };
  const float lse_a = lse_of(merge.a), lse_b = lse_of(merge.b);
  const float largest = larger(larger(-kLargestFloat, lse_a), lse_b);
  const Floats weights = exponential(Floats{lse_a - largest, lse_b - largest});
  const float sum = weights[0] + weights[1];
  lse_of(merge.merged) = largest + __builtin_logf(sum);

  const auto row_of = [&](const AttentionState& state) {
    return OutRow<Type>(state.out, state.remainder, page, row, head);
  };
  const OutRow<Type> a = row_of(merge.a), b = row_of(merge.b), merged = row_of(merge.merged);
  const float share_a = weights[0] / sum, share_b = weights[1] / sum;
  for (int32_t column = 0; column < merge.merged.out.columns; column += kLanes) {
    // A state over no keys may hold anything.
    const Floats from_a = lse_a == -kInfinity ? Floats{} : a.read(column) * share_a;
    merged.write(column, from_a + (lse_b == -kInfinity ? Floats{} : b.read(column) * share_b));
  }
}

template <typename Type>
void merge_part(const Merge& merge, Part part) {
  const Rows& out = merge.merged.out;
  for (int32_t page = 0; page < out.pages; ++page) {
    for (int32_t row = 0; row < out.rows; ++row) {
      if (!part.owns(page, row)) continue;
      for (int32_t head = 0; head < out.heads; ++head) merge_row<Type>(merge, page, row, head);
    }
  }
}

}  // namespace harken::cpu::HARKEN_ISA
