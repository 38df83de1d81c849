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

// Every head of a token, bit for bit.
template <typename Type>
void copy_token(const Rows& from, Slot from_slot, const Rows& to, Slot to_slot) {
  for (int32_t head = 0; head < from.heads; ++head) {
    RowView<Type>(to, to_slot.page, to_slot.row, head).copy(RowView<Type>(from, from_slot.page, from_slot.row, head));
  }
}

// Applies RoPE to every head of a token in place.
template <typename Type>
[[gnu::noinline]] void rotate_token(const Rotary& rotary, int64_t position, const Rows& tensor, Slot slot) {
  const int32_t pairs = rotary.pairs, columns = 2 * pairs;
  if (pairs == 0) return;
  float cosines[kMaxHeadDim] = {}, sines[kMaxHeadDim] = {};
  for (int32_t column = 0; column < columns; ++column) {
    const PairMember member = rotary.member(column);
    cosines[column] = element(rotary.cos.data, rotary.cos.dtype, rotary.cos.offset(position, member.pair));
    const float sine = element(rotary.sin.data, rotary.sin.dtype, rotary.sin.offset(position, member.pair));
    sines[column] = member.second ? sine : -sine;
  }
  // With the first half again after the second, each column's partner lies `pairs` further on.
  float values[kMaxHeadDim * 3 / 2 + kLanes] = {};
  for (int32_t head = 0; head < tensor.heads; ++head) {
    const RowView<Type> row(tensor.data, tensor.offset(slot.page, slot.row, head), tensor.column_stride, columns);
    for (int32_t column = 0; column < columns; column += kLanes) store(values + column, row.read(column));
    if (!rotary.interleaved) std::memcpy(values + columns, values, pairs * sizeof(float));
    for (int32_t column = 0; column < columns; column += kLanes) {
      const Floats own = load(values + column);
      const Floats partner =
          rotary.interleaved ? shuffle(own, own, [](int lane) { return lane ^ 1; }) : load(values + column + pairs);
      row.write(column, multiply_add(own, load(cosines + column), partner * load(sines + column)));
    }
  }
}

// Flattened, so that this instruction set's object holds no copy of the core's resolver for the linker to share.
template <typename Type>
[[gnu::flatten]] void append_part(const Problem& problem, const Append& append, Part part) {
  const Rotary& rotary = append.rotary;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    const int32_t first = first_new_position(problem, sequence);
    for (int32_t query = 0; query < append.q.rows; ++query) {
      if (!part.owns(index, query)) continue;
      copy_token<Type>(append.q, {index, query}, problem.q, {index, query});
      if (first == kNoPosition) continue;
      rotate_token<Type>(rotary, int64_t{first} + (rotary.queries_advance ? query : 0), problem.q, {index, query});
    }
    if (first == kNoPosition) continue;
    for (int32_t key = 0; key < append.k.rows; ++key) {
      if (const Slot slot = slot_at(problem.k, problem.k_table, sequence, first + key);
          part.owns(slot.page, slot.row)) {
        copy_token<Type>(append.k, {index, key}, problem.k, slot);
        rotate_token<Type>(rotary, first + key, problem.k, slot);
      }
      if (const Slot slot = slot_at(problem.v, problem.v_table, sequence, first + key);
          part.owns(slot.page, slot.row)) {
        copy_token<Type>(append.v, {index, key}, problem.v, slot);
      }
    }
  }
}

template <typename Type>
void scatter_part(const Scatter& scatter, Part part) {
  for (int32_t row = 0; row < scatter.k.rows; ++row) {
    const Slot slot = scatter.slot_of(row);
    if (slot.page == kBadPage || !part.owns(slot.page, slot.row)) continue;
    copy_token<Type>(scatter.k, {0, row}, scatter.k_cache, slot);
    copy_token<Type>(scatter.v, {0, row}, scatter.v_cache, slot);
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
