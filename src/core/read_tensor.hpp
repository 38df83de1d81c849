// A caller's tensors as the views that problems hold, checked on the way. `first` is the call's first tensor.
#pragma once

#include "core/argument.hpp"

namespace harken {

// A tensor of rank 3 is one page.
inline Rows rows_of(const Argument& tensor) {
  const bool has_pages = tensor.rank() == 4;
  const int row_axis = has_pages ? 1 : 0;
  return {.data = tensor.data(),
          .page_stride = has_pages ? tensor.stride(0) : 0,
          .row_stride = tensor.stride(row_axis),
          .head_stride = tensor.stride(row_axis + 1),
          .column_stride = tensor.stride(row_axis + 2),
          .pages = has_pages ? tensor.count(0) : 1,
          .rows = tensor.count(row_axis),
          .heads = tensor.count(row_axis + 1),
          .columns = tensor.count(row_axis + 2)};
}

// Of any float type, FP8 too.
inline Rows read_input(const Argument& input, const Argument& first, int rank, const char* layout) {
  input.require_floats_or_fp8(first);
  if (input.rank() != rank) input.fail_shape(layout);
  const Rows rows = rows_of(input);
  if (rows.heads == 0) input.fail_shape("at least one head");
  if (rows.columns == 0) fail_invalid(input.name(), " has head size 0; expected at least 1");
  return rows;
}

// `like` gives the sizes that a tensor of rank 3 or 4 must have, and `first` its type.
inline Rows read_like(const Argument& tensor, const Argument& first, int rank, const Rows& like) {
  tensor.require_floats_or_fp8(first);
  tensor.require_same_dtype(first);
  if (rank == 3) {
    tensor.require_shape({like.rows, like.heads, like.columns});
  } else {
    tensor.require_shape({like.pages, like.rows, like.heads, like.columns});
  }
  return rows_of(tensor);
}

// The lse that goes with `out`, which has the rank of `first`.
inline Rows read_lse(const Argument& lse, const Argument& first, const Rows& out) {
  lse.require_float32(first);
  const bool dense = first.rank() == 4;
  if (dense) {
    lse.require_shape({out.pages, out.heads, out.rows});
  } else {
    lse.require_shape({out.heads, out.rows});
  }
  return {.data = lse.data(),
          .page_stride = dense ? lse.stride(0) : 0,
          .row_stride = lse.stride(lse.rank() - 1),
          .head_stride = lse.stride(lse.rank() - 2),
          .column_stride = 1,
          .pages = out.pages,
          .rows = out.rows,
          .heads = out.heads,
          .columns = 1};
}

// The remainder that goes with `out`, which has been read.
inline uint8_t* read_remainder(const Argument& remainder, const Argument& out) {
  constexpr int kAlignment = 8;
  remainder.require_bytes(out);
  if (out.dtype() == HARKEN_FLOAT32) fail_invalid(remainder.name(), " is given, but ", out.name(), " is not rounded");
  if (!std::ranges::equal(remainder.shape(), out.shape())) remainder.fail_shape(ShapeText{out.shape()});
  if (remainder.empty()) return nullptr;
  uint64_t stride = 1;
  for (int axis = out.rank() - 1; axis >= 0; stride *= out.size(axis--)) {
    if (out.size(axis) > 1 && static_cast<uint64_t>(remainder.stride(axis)) != stride) {
      fail_invalid(remainder.name(), " has stride ", remainder.stride(axis), " along axis ", axis, "; expected ",
                   stride);
    }
  }
  if (reinterpret_cast<uintptr_t>(remainder.data()) % kAlignment != 0) {
    fail_invalid(remainder.name(), " starts at address ", remainder.data(), "; expected a multiple of ", kAlignment);
  }
  return static_cast<uint8_t*>(remainder.data());
}

inline Indices indices_of(const Argument& tensor) {
  return {.data = tensor.data(),
          .sequence_stride = tensor.stride(0),
          .column_stride = tensor.rank() == 2 ? tensor.stride(1) : 0,
          .given = true,
          .wide = tensor.dtype() == HARKEN_INT64};
}

inline Indices read_indices(const Argument& tensor, const Argument& first, std::initializer_list<int64_t> shape) {
  if (!tensor.given()) return {};
  tensor.require_integers(first);
  tensor.require_shape(shape);
  return indices_of(tensor);
}

}  // namespace harken
