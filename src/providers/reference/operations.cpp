#include "providers/reference/operations.hpp"

#include <cmath>
#include <cstddef>
#include <cstring>
#include <vector>

#include "providers/reference/rows.hpp"

namespace harken::reference {
namespace {

// All heads of one token.
struct Token {
  const Rows& tensor;
  int64_t page;
  int64_t row;

  int64_t offset(int64_t head, int64_t column) const {
    return tensor.offset(page, row, head) + column * tensor.column_stride;
  }
};

// Bit for bit, which a trip through float64 would not be for NaN.
void copy(harken_dtype dtype, const Token& from, const Token& to) {
  const int bytes = dtype_bytes(dtype);
  for (int32_t head = 0; head < from.tensor.heads; ++head) {
    for (int32_t column = 0; column < from.tensor.columns; ++column) {
      std::memcpy(static_cast<std::byte*>(to.tensor.data) + to.offset(head, column) * bytes,
                  static_cast<const std::byte*>(from.tensor.data) + from.offset(head, column) * bytes, bytes);
    }
  }
}

void rotate(harken_dtype dtype, const Rotary& rotary, int64_t position, const Token& token) {
  for (int32_t pair = 0; pair < rotary.pairs; ++pair) {
    const double cos = load(rotary.cos.data, rotary.cos.dtype, rotary.cos.offset(position, pair));
    const double sin = load(rotary.sin.data, rotary.sin.dtype, rotary.sin.offset(position, pair));
    for (int32_t head = 0; head < token.tensor.heads; ++head) {
      const int64_t first = token.offset(head, rotary.interleaved ? 2 * pair : pair);
      const int64_t second = token.offset(head, rotary.interleaved ? 2 * pair + 1 : pair + rotary.pairs);
      const double x = load(token.tensor.data, dtype, first);
      const double y = load(token.tensor.data, dtype, second);
      store(token.tensor.data, dtype, first, x * cos - y * sin);
      store(token.tensor.data, dtype, second, y * cos + x * sin);
    }
  }
}

void merge_row(const Merge& merge, Place place) {
  const auto lse_of = [&](const AttentionState& state) {
    return load(state.lse.data, HARKEN_FLOAT32, state.lse.offset(place.page, place.row, place.head));
  };
  const double largest = std::fmax(std::fmax(lse_of(merge.a), lse_of(merge.b)), std::numeric_limits<double>::lowest());
  const double denominator = std::exp(lse_of(merge.a) - largest) + std::exp(lse_of(merge.b) - largest);

  std::vector<double> sum(merge.merged.out.columns);
  for (const AttentionState* state : {&merge.a, &merge.b}) {
    if (lse_of(*state) == kMinusInfinity) continue;
    const double weight = std::exp(lse_of(*state) - largest) / denominator;
    const std::vector<double> values = read_out_row(state->out, state->remainder, merge.dtype, place);
    for (size_t column = 0; column < sum.size(); ++column) sum[column] += weight * values[column];
  }
  const double lse = largest + std::log(denominator);
  write_out_row(merge.merged.out, merge.merged.remainder, merge.dtype, place, sum);
  write_row(merge.merged.lse, HARKEN_FLOAT32, place, {&lse, 1});
}

}  // namespace

void run(const Problem& problem, const Append& append) {
  const Rotary& rotary = append.rotary;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    const int32_t first = first_new_position(problem, sequence);
    for (int32_t i = 0; i < append.q.rows; ++i) {
      const Token query{problem.q, index, i};
      copy(problem.dtype, {append.q, index, i}, query);
      if (first != kNoPosition) rotate(problem.dtype, rotary, int64_t{first} + (rotary.queries_advance ? i : 0), query);
    }
    if (first == kNoPosition) continue;
    for (int32_t t = 0; t < append.k.rows; ++t) {
      const Slot k_slot = slot_at(problem.k, problem.k_table, sequence, first + t);
      const Slot v_slot = slot_at(problem.v, problem.v_table, sequence, first + t);
      const Token key{problem.k, k_slot.page, k_slot.row};
      copy(problem.dtype, {append.k, index, t}, key);
      rotate(problem.dtype, rotary, first + t, key);
      copy(problem.dtype, {append.v, index, t}, {problem.v, v_slot.page, v_slot.row});
    }
  }
}

void run(const Scatter& scatter) {
  for (int32_t row = 0; row < scatter.k.rows; ++row) {
    const Slot slot = scatter.slot_of(row);
    if (slot.page == kBadPage) continue;
    copy(scatter.dtype, {scatter.k, 0, row}, {scatter.k_cache, slot.page, slot.row});
    copy(scatter.dtype, {scatter.v, 0, row}, {scatter.v_cache, slot.page, slot.row});
  }
}

void run(const Merge& merge) {
  const Rows& out = merge.merged.out;
  for (int32_t page = 0; page < out.pages; ++page) {
    for (int32_t row = 0; row < out.rows; ++row) {
      for (int32_t head = 0; head < out.heads; ++head) merge_row(merge, {page, row, head});
    }
  }
}

}  // namespace harken::reference
