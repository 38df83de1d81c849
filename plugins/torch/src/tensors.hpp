// A problem's memory as PyTorch's tensors, in the packed form that FlashAttention-2 takes.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <optional>

#include "kernels.hpp"

namespace harken::torch_plugin {

class Tensors {
 public:
  explicit Tensors(const Problem& problem)
      : problem_(problem),
        options_(
            c10::Device(c10::Device(Vendor::kDevice).type(), static_cast<c10::DeviceIndex>(problem.device.index))) {}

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

  at::Tensor starts_q() const { return starts(problem_.cu_seqlens_q, problem_.q); }
  at::Tensor starts_k() const { return starts(problem_.cu_seqlens_k, problem_.k); }

  std::optional<at::Tensor> used_k() const {
    if (!problem_.seqused_k.given) return std::nullopt;
    return integers(problem_.seqused_k, problem_.sequences, 1).flatten();
  }

  std::optional<at::Tensor> table() const {
    if (!problem_.paged()) return std::nullopt;
    return integers(problem_.k_table, problem_.sequences, problem_.table_width);
  }

  std::optional<at::Tensor> slopes() const {
    const HeadValues& values = problem_.alibi_slopes;
    if (values.data == nullptr) return std::nullopt;
    return view(values.data, {problem_.sequences, problem_.q.heads}, {values.sequence_stride, values.head_stride},
                type_of(values.dtype))
        .to(at::kFloat, false, true, at::MemoryFormat::Contiguous);
  }

  // At least 2: at 1, the kernel assumes that every sequence has exactly one query.
  int32_t most_queries() const { return larger(bound(problem_.max_seqlen_q, problem_.q.rows), 2); }

  // No fewer than the queries, as the kernel ignores a window that is wider than this.
  int32_t most_keys() const {
    return larger(bound(problem_.max_seqlen_k, static_cast<int32_t>(problem_.capacity())), most_queries());
  }

  // Takes [heads, total] or [sequences, heads, queries]. The kernel marks a row without keys by +inf.
  void store_lse(const at::Tensor& lse) const {
    if (problem_.lse.data == nullptr) return;
    const at::Tensor to = whole(problem_.lse, HARKEN_FLOAT32);
    const at::Tensor from = lse.transpose(-1, -2).reshape(to.sizes());
    to.copy_(from.masked_fill(from.eq(INFINITY), -INFINITY));
  }

 private:
  static int32_t bound(int32_t hint, int32_t room) { return hint > 0 ? smaller(hint, room) : room; }

  static at::ScalarType type_of(harken_dtype dtype) {
    return dtype == HARKEN_FLOAT32 ? at::kFloat : dtype == HARKEN_FLOAT16 ? at::kHalf : at::kBFloat16;
  }

  at::Tensor view(const void* data, at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) const {
    return at::for_blob(const_cast<void*>(data), sizes)
        .strides(strides)
        .options(options_.dtype(type))
        .target_device(options_.device())
        .make_tensor();
  }

  at::Tensor integers(const Indices& indices, int64_t rows, int64_t columns) const {
    const int64_t column_stride = columns > 1 ? indices.column_stride : 1;
    return view(indices.data, {rows, columns}, {indices.sequence_stride, column_stride},
                indices.wide ? at::kLong : at::kInt)
        .to(at::kInt)
        .contiguous();
  }

  // Paged keys need none, but the kernel reads them.
  at::Tensor starts(const Indices& given, const Rows& rows) const {
    const int64_t count = problem_.sequences + int64_t{1};
    if (given.given) return integers(given, count, 1).flatten();
    if (problem_.paged()) return at::zeros({count}, options_.dtype(at::kInt));
    return at::arange(0, count * rows.rows, rows.rows, options_.dtype(at::kInt));
  }

  const Problem& problem_;
  at::TensorOptions options_;
};

}  // namespace harken::torch_plugin
