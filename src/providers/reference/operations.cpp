#include "providers/reference/operations.hpp"

#include <cmath>
#include <cstddef>
#include <cstring>
#include <tuple>
#include <utility>
#include <vector>

#include "providers/reference/rows.hpp"

namespace harken::reference {
namespace {

// All heads of one token.
struct Token {
  const Rows& tensor;
  harken_dtype dtype;
  int64_t page;
  int64_t row;

  int64_t offset(int64_t head, int64_t column) const {
    return tensor.offset(page, row, head) + column * tensor.column_stride;
  }
  std::byte* address(int64_t head, int64_t column) const {
    return static_cast<std::byte*>(tensor.data) + offset(head, column) * dtype_bytes(dtype);
  }
};

void rotate(const Rotary& rotary, int64_t position, std::vector<double>& row) {
  for (int32_t pair = 0; pair < rotary.pairs; ++pair) {
    const double cos = load(rotary.cos.data, rotary.cos.dtype, rotary.cos.offset(position, pair));
    const double sin = load(rotary.sin.data, rotary.sin.dtype, rotary.sin.offset(position, pair));
    double& x = row[rotary.interleaved ? 2 * pair : pair];
    double& y = row[rotary.interleaved ? 2 * pair + 1 : pair + rotary.pairs];
    std::tie(x, y) = std::pair{x * cos - y * sin, y * cos + x * sin};
  }
}

// What is neither rotated nor quantised is copied bit for bit, which a trip through float64 would not be for NaN.
void write(const Token& from, const Token& to, const Descale& descale, int32_t sequence, const Rotary& rotary = {},
           int64_t position = 0) {
  for (int32_t head = 0; head < from.tensor.heads; ++head) {
    std::vector<double> row = read_row(from.tensor, from.dtype, {from.page, from.row, head});
    rotate(rotary, position, row);
    for (int32_t column = 0; column < from.tensor.columns; ++column) {
      if (from.dtype != to.dtype) {
        store(to.address(head, column), to.dtype, 0, static_cast<float>(row[column]) / descale.at(sequence, head));
      } else if (column < 2 * rotary.pairs) {
        store(to.address(head, column), to.dtype, 0, row[column]);
      } else {
        std::memcpy(to.address(head, column), from.address(head, column), dtype_bytes(to.dtype));
      }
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
      write({append.q, problem.q_dtype(), index, i}, {problem.q, problem.q_dtype(), index, i}, {}, index,
            first != kNoPosition ? rotary : Rotary{}, int64_t{first} + (rotary.queries_advance ? i : 0));
    }
    if (first == kNoPosition) continue;
    for (int32_t t = 0; t < append.k.rows; ++t) {
      const Slot k_slot = slot_at(problem.k, problem.k_table, sequence, first + t);
      const Slot v_slot = slot_at(problem.v, problem.v_table, sequence, first + t);
      write({append.k, append.dtype, index, t}, {problem.k, problem.kv_dtype(), k_slot.page, k_slot.row},
            problem.k_descale, index, rotary, first + t);
      write({append.v, append.dtype, index, t}, {problem.v, problem.kv_dtype(), v_slot.page, v_slot.row},
            problem.v_descale, index);
    }
  }
}

void run(const Scatter& scatter) {
  for (int32_t row = 0; row < scatter.k.rows; ++row) {
    const Slot slot = scatter.slot_of(row);
    if (slot.page == kBadPage) continue;
    write({scatter.k, scatter.dtype, 0, row}, {scatter.k_cache, scatter.cache_dtype, slot.page, slot.row},
          scatter.k_descale, 0);
    write({scatter.v, scatter.dtype, 0, row}, {scatter.v_cache, scatter.cache_dtype, slot.page, slot.row},
          scatter.v_descale, 0);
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
