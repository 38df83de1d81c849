// What the borrowed kernels cannot do. Each function returns the reason, or null.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "vendors.hpp"

namespace harken::torch_plugin {

inline constexpr int32_t kMostGridRows = 65535;

inline bool is_causal(const Window& window) { return window.left == Window::kUnbounded && window.right == 0; }

inline bool has_window(const Window& window) {
  return window.left != Window::kUnbounded || (window.right != 0 && window.right != Window::kUnbounded);
}

inline bool is_aligned(const Rows& rows) {
  const auto advances = [](int32_t extent, int64_t stride) { return extent <= 1 || stride > 0; };
  return rows.is_wide(HARKEN_FLOAT16) && advances(rows.pages, rows.page_stride) &&
         advances(rows.rows, rows.row_stride) && advances(rows.heads, rows.head_stride);
}

// The kernel adds up positions and windows in 32 bits, and counts the rows of all heads in as many.
inline bool is_countable(const Problem& problem) {
  constexpr int64_t kMostRows = 1 << 29;
  const int64_t queries = int64_t{problem.q.pages} * problem.q.rows;
  const int64_t keys = problem.paged() ? problem.capacity() : int64_t{problem.k.pages} * problem.k.rows;
  return larger(queries, keys) <= kMostRows && queries * problem.q.heads <= INT32_MAX;
}

// Both are FlashAttention-2.
inline const char* flash_attention_refuses(const Problem& problem) {
  if (problem.dtype == HARKEN_FLOAT32) return "q has dtype float32; it takes bfloat16 and float16";
  if (problem.sinks.data != nullptr) return "it has no learnable_sink";
  if (problem.q.columns % 8 != 0 || problem.v.columns != problem.q.columns) {
    return "it needs one head size for q and v, a multiple of 8";
  }
  if (!(problem.scale > 0)) return "it needs a positive softmax_scale";
  if (problem.k.empty() || problem.sequences == 0) return "it needs at least one key";
  if (problem.sequences > kMostGridRows || problem.q.heads > kMostGridRows) {
    return "it takes up to 65535 sequences and heads";
  }
  if (!is_countable(problem)) return "it takes up to 2^29 queries and keys, and under 2^31 queries times heads";
  if (!is_aligned(problem.q) || !is_aligned(problem.k) || !is_aligned(problem.v) || !is_aligned(problem.out)) {
    return "it needs contiguous rows on 16-byte boundaries, with positive strides";
  }
  for (const Indices* indices : {&problem.cu_seqlens_q, &problem.cu_seqlens_k, &problem.seqused_k, &problem.k_table}) {
    if (indices->sequence_stride < 0 || indices->column_stride < 0) return "it takes no negative strides";
  }
  if (problem.alibi_slopes.sequence_stride < 0 || problem.alibi_slopes.head_stride < 0)
    return "it takes no negative strides";
  return nullptr;
}

inline const char* aten_refuses(const Vendor& vendor, const Problem& problem) {
  if (problem.paged()) return "it has no block_table";
  if (problem.alibi_slopes.data != nullptr) return "it has no alibi_slopes";
  if (problem.softcap > 0) return "it has no softcap";
  if (!vendor.is_flash_attention) {
    if (problem.packed()) return "it has no cu_seqlens_q on this device";
    if (has_window(problem.window)) return "it has no window_size on this device";
    if (is_causal(problem.window) && problem.q.rows != problem.k.rows) {
      return "it has no causal mask for unequal numbers of queries and keys on this device";
    }
  }
  if (!vendor.has_lse && problem.lse.data != nullptr) return "it has no lse with this PyTorch";
  if (problem.q.columns > vendor.largest_head) return "it needs a smaller head size on this device";
  return flash_attention_refuses(problem);
}

inline const char* linked_refuses(const Problem& problem) {
  if (problem.paged() && problem.k.rows % 256 != 0) return "it needs a page size that is a multiple of 256";
  const Indices &k = problem.k_table, &v = problem.v_table;
  if (k.data != v.data || k.sequence_stride != v.sequence_stride || k.column_stride != v.column_stride ||
      k.wide != v.wide) {
    return "it has no v_block_table";
  }
  return flash_attention_refuses(problem);
}

inline const char* linked_refuses_dropout(const Problem& problem) {
  if (problem.paged()) return "it needs a dropout_p of 0 with a block_table";
  if (problem.softcap > 0) return "it needs a dropout_p of 0 with a softcap";
  return nullptr;
}

}  // namespace harken::torch_plugin
