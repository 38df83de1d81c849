// A problem's memory as PyTorch's tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <cmath>
#include <optional>

#include "vendors.hpp"

namespace harken::torch_plugin {

class Tensors {
 public:
  Tensors(const Vendor& vendor, const Problem& problem)
      : problem_(problem),
        options_(c10::Device(c10::Device(vendor.device).type(), static_cast<c10::DeviceIndex>(problem.device.index))) {}

  const Problem& problem() const { return problem_; }
  at::TensorOptions options(at::ScalarType type) const { return options_.dtype(type); }

  // [pages, rows, heads, columns]. PyTorch takes no negative stride, even for an axis of one.
  at::Tensor whole(const Rows& rows, harken_dtype dtype) const {
    const auto stride = [&](int32_t extent, int64_t given) { return extent > 1 ? given : rows.columns; };
    return view(rows.data, {rows.pages, rows.rows, rows.heads, rows.columns},
                {stride(rows.pages, rows.page_stride), stride(rows.rows, rows.row_stride),
                 stride(rows.heads, rows.head_stride), rows.columns > 1 ? rows.column_stride : 1},
                type_of(dtype));
  }
  at::Tensor whole(const Rows& rows) const { return whole(rows, problem_.dtype); }

  // [total, heads, columns]. A dense batch whose sequences do not lie end to end is copied.
  at::Tensor packed(const Rows& rows) const { return whole(rows).flatten(0, 1); }

  // [rows, columns] of int64, which may be the caller's own memory.
  at::Tensor integers(const Indices& indices, int64_t rows, int64_t columns) const {
    const int64_t column_stride = columns > 1 ? indices.column_stride : 1;
    return view(indices.data, {rows, columns}, {indices.sequence_stride, column_stride},
                indices.wide ? at::kLong : at::kInt)
        .to(at::kLong);
  }

  std::optional<at::Tensor> slopes() const {
    const HeadValues& values = problem_.alibi_slopes;
    if (values.data == nullptr) return std::nullopt;
    return view(values.data, {problem_.sequences, problem_.q.heads}, {values.sequence_stride, values.head_stride},
                type_of(values.dtype))
        .to(at::kFloat, false, true, at::MemoryFormat::Contiguous);
  }

  // Takes an lse of [heads, total] or [sequences, heads, queries], and reads it only if one is wanted.
  void store(const at::Tensor& out, const at::Tensor& lse) const {
    const at::Tensor to_out = whole(problem_.out);
    if (out.data_ptr() != problem_.out.data) to_out.copy_(out.reshape(to_out.sizes()));
    if (problem_.lse.data == nullptr) return;
    const at::Tensor to_lse = whole(problem_.lse, HARKEN_FLOAT32);
    const at::Tensor from = lse.transpose(-1, -2).reshape(to_lse.sizes());
    // The kernel gives +inf both to a row without keys and to a row of NaN. Their out tells them apart.
    to_lse.copy_(from.where(from.ne(INFINITY), to_out.slice(-1, 0, 1).to(at::kFloat).sub(INFINITY)));
  }

 private:
  static at::ScalarType type_of(Dtype<HARKEN_FLOAT16> /*dtype*/) { return at::kHalf; }
  static at::ScalarType type_of(Dtype<HARKEN_BFLOAT16> /*dtype*/) { return at::kBFloat16; }
  static at::ScalarType type_of(Dtype<HARKEN_FLOAT32> /*dtype*/) { return at::kFloat; }
  static at::ScalarType type_of(harken_dtype dtype) {
    return with_dtype<HARKEN_FLOAT16, HARKEN_BFLOAT16, HARKEN_FLOAT32>(dtype, [](auto type) { return type_of(type); });
  }

  at::Tensor view(const void* data, at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) const {
    return at::for_blob(const_cast<void*>(data), sizes)
        .strides(strides)
        .options(options(type))
        .target_device(options_.device())
        .make_tensor();
  }

  const Problem& problem_;
  at::TensorOptions options_;
};

}  // namespace harken::torch_plugin
