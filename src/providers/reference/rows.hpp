// One head's row of a tensor as float64, and back.
#pragma once

#include <bit>
#include <limits>
#include <span>
#include <vector>

#include "core/problem.hpp"
#include "core/remainder.hpp"
#include "providers/reference/floats.hpp"

namespace harken::reference {

inline constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// Where a row of one head lies in a tensor.
struct Place {
  int64_t page;
  int64_t row;
  int64_t head;
};

inline void append_row(const Rows& tensor, harken_dtype dtype, Place place, std::vector<double>& values) {
  const int64_t start = tensor.offset(place.page, place.row, place.head);
  for (int64_t column = 0; column < tensor.columns; ++column) {
    values.push_back(load(tensor.data, dtype, start + column * tensor.column_stride));
  }
}

inline std::vector<double> read_row(const Rows& tensor, harken_dtype dtype, Place place) {
  std::vector<double> values;
  append_row(tensor, dtype, place, values);
  return values;
}

inline void write_row(const Rows& tensor, harken_dtype dtype, Place place, std::span<const double> values) {
  const int64_t start = tensor.offset(place.page, place.row, place.head);
  for (int64_t column = 0; column < tensor.columns; ++column) {
    store(tensor.data, dtype, start + column * tensor.column_stride, values[column]);
  }
}

// These two are for a row of `out` and its remainder, which may be null.
inline std::vector<double> read_out_row(const Rows& out, const uint8_t* remainder, harken_dtype dtype, Place place) {
  std::vector<double> values = read_row(out, dtype, place);
  if (remainder == nullptr) return values;
  remainder += out.contiguous_offset(place.page, place.row, place.head);
  for (double& value : values) {
    const auto rounded = std::bit_cast<uint32_t>(static_cast<float>(value));
    value = std::bit_cast<float>(with_remainder<uint32_t>(rounded, *remainder++, remainder_window(dtype)));
  }
  return values;
}

inline void write_out_row(const Rows& out, uint8_t* remainder, harken_dtype dtype, Place place,
                          std::span<const double> values) {
  write_row(out, dtype, place, values);
  if (remainder == nullptr) return;
  remainder += out.contiguous_offset(place.page, place.row, place.head);
  for (const double value : values) {
    *remainder++ = remainder_on_top(std::bit_cast<uint32_t>(static_cast<float>(value)), remainder_window(dtype)) >> 24;
  }
}

inline void clear(const Rows& tensor, harken_dtype dtype) {
  const std::vector<double> zeros(tensor.columns);
  for (int32_t page = 0; page < tensor.pages; ++page) {
    for (int32_t row = 0; row < tensor.rows; ++row) {
      for (int32_t head = 0; head < tensor.heads; ++head) write_row(tensor, dtype, {page, row, head}, zeros);
    }
  }
}

}  // namespace harken::reference
