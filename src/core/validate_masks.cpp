// The checks of the arguments that say which keys a query sees.
#include <array>
#include <string>

#include "core/read_tensor.hpp"
#include "core/validate.hpp"

namespace harken {
namespace {

std::string batch_axis(const Problem& problem) {
  return problem.packed() ? "" : std::to_string(problem.q.pages) + " or 1, ";
}

IndexBlock read_index_block(const Call& call, const Problem& problem) {
  const auto [queries, keys] = call.index_block_size;
  const auto fail_block = [&](const char* why) {
    fail_invalid("index_block_size is (", call.index_block_size.queries, ", ", call.index_block_size.keys, ')', why);
  };
  if (smaller(queries, keys) < 1 || larger(queries, keys) > INT32_MAX)
    fail_block("; expected sizes from 1 to 2^31 - 1");
  if (call.index_block_size && !call.key_indices.given()) fail_block(", but key_indices is missing");
  if (queries > 1 && problem.packed()) fail_block("; expected (1, keys), as a packed call has a list for each query");
  return {static_cast<int32_t>(queries), static_cast<int32_t>(keys)};
}

void read_key_indices(const Call& call, Problem& problem) {
  const Argument& indices = call.key_indices;
  indices.require_integers(call.q);
  const Rows& q = problem.q;
  const int32_t rows = divide_up(q.rows, problem.index_block.queries);
  Rows lists = indices.rank() == call.q.rank() ? rows_of(indices) : Rows{};
  if ((lists.pages != 1 && lists.pages != q.pages) || lists.rows != rows || lists.heads == 0 ||
      (lists.heads != 1 && lists.heads != problem.k.heads && lists.heads != q.heads)) {
    indices.fail_shape('[', batch_axis(problem).c_str(), rows, ", H, n], where H is 1, the number of KV heads (",
                       problem.k.heads, ") or that of query heads (", q.heads, ')');
  }
  if (int64_t{lists.columns} * problem.index_block.keys > INT32_MAX) {
    fail_unsupported(indices.name(), " has ", lists.columns, " blocks of ", problem.index_block.keys,
                     " keys in a list; up to ", INT32_MAX, " keys are supported");
  }
  if (lists.pages == 1) lists.page_stride = 0;
  problem.key_indices = {lists, q.heads / lists.heads, true, indices.dtype() == HARKEN_INT64};
}

KeyRanges read_key_ranges(const Call& call, const Problem& problem) {
  const Argument& ranges = call.key_ranges;
  const Rows& q = problem.q;
  ranges.require_integers(call.q);
  const bool is_shared = problem.packed() ? ranges.has_shape({q.rows, 2}) : ranges.has_shape({1, q.rows, 2});
  if (!is_shared && (problem.packed() || !ranges.has_shape({q.pages, q.rows, 2}))) {
    ranges.fail_shape('[', batch_axis(problem).c_str(), q.rows, ", 2]");
  }
  return {.data = ranges.data(),
          .page_stride = is_shared ? 0 : ranges.stride(0),
          .row_stride = ranges.stride(ranges.rank() - 2),
          .side_stride = ranges.stride(ranges.rank() - 1),
          .given = true,
          .wide = ranges.dtype() == HARKEN_INT64};
}

// A tensor whose last axes are [batch, heads, queries, keys]. One that it lacks, or that has size 1, is broadcast.
Rows broadcast_rows(const Argument& tensor) {
  std::array<int32_t, 4> sizes{1, 1, 1, 1};
  std::array<int64_t, 4> strides{};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    sizes[4 - tensor.rank() + axis] = tensor.count(axis);
    strides[4 - tensor.rank() + axis] = tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
  }
  return {tensor.data(), strides[0], strides[2], strides[1], strides[3], sizes[0], sizes[2], sizes[1], sizes[3]};
}

AttnMask read_attn_mask(const Call& call, const Problem& problem) {
  const Argument& mask = call.attn_mask;
  mask.require_mask(call.q);
  const Rows &q = problem.q, values = broadcast_rows(mask);
  const auto broadcasts = [](int32_t size, int32_t to) { return size == 1 || size == to; };
  const bool has_heads = broadcasts(values.pages, q.pages) && broadcasts(values.heads, q.heads);
  const bool ends_at_last_key = problem.packed() || call.is(op::kCache);
  if (ends_at_last_key) {
    if (!has_heads || mask.rank() != call.q.rank() || values.rows != q.rows) {
      mask.fail_shape('[', batch_axis(problem).c_str(), q.heads, " or 1, ", q.rows,
                      ", W], for each sequence's last W keys");
    }
  } else if (!has_heads || !broadcasts(values.rows, q.rows) || !broadcasts(values.columns, problem.k.rows)) {
    mask.fail_shape("one that broadcasts to [", q.pages, ", ", q.heads, ", ", q.rows, ", ", problem.k.rows, ']');
  }
  return {values, mask.dtype(), ends_at_last_key};
}

}  // namespace

void read_masks(const Call& call, Problem& problem) {
  problem.index_block = read_index_block(call, problem);
  if (call.key_indices.given()) read_key_indices(call, problem);
  if (call.key_ranges.given()) problem.key_ranges = read_key_ranges(call, problem);
  if (call.attn_mask.given()) problem.attn_mask = read_attn_mask(call, problem);
}

Rows read_mask_gradient(const Call& call) {
  const Argument &gradient = call.dattn_mask, &mask = call.attn_mask;
  require_with(gradient, mask);
  if (mask.dtype() == HARKEN_BOOL) fail_invalid(gradient.name(), " is given, but a boolean mask has no gradient");
  gradient.require_float32(call.q);
  if (!std::ranges::equal(gradient.shape(), mask.shape())) gradient.fail_shape(ShapeText{mask.shape()});
  return broadcast_rows(gradient);
}

}  // namespace harken
