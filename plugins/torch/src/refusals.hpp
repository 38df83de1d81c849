// What the borrowed kernels have, and their limits. Each function that refuses returns the reason, or null.
#pragma once

#include <cstdint>

#include "core/fields.hpp"
#include "core/problem.hpp"
#include "vendors.hpp"

namespace harken::torch_plugin {

inline constexpr int32_t kMostGridRows = 65535;

constexpr Features aten_features(const Vendor& vendor) {
  using enum Feature;
  Features features = {kFloat16, kBFloat16, kCausal};
  features.set(kLse, vendor.has_lse);
  return vendor.is_flash_attention ? features | Features{kPacked, kSequsedK, kWindow} : features;
}

constexpr Features linked_features() {
  using enum Feature;
  return {kFloat16, kBFloat16, kLse,   kPacked,  kSequsedK,    kPaged,        kCausal,
          kWindow,  kSoftcap,  kAlibi, kDropout, kDropoutMask, kSharePrefixes};
}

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
  if (!vendor.is_flash_attention && is_causal(problem.window) && problem.q.rows != problem.k.rows) {
    return "it has no causal mask for unequal numbers of queries and keys on this device";
  }
  if (problem.q.columns > vendor.largest_head) return "it needs a smaller head size on this device";
  return flash_attention_refuses(problem);
}

inline const char* linked_refuses(const Problem& problem) {
  if (problem.paged() && problem.k.rows % 256 != 0) return "it needs a page size that is a multiple of 256";
  if (problem.features.has(Feature::kDropout)) {
    if (problem.paged()) return "it needs a dropout_p of 0 with a block_table";
    if (problem.softcap > 0) return "it needs a dropout_p of 0 with a softcap";
  }
  return flash_attention_refuses(problem);
}

}  // namespace harken::torch_plugin
