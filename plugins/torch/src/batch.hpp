// A problem's sequences in the packed form that FlashAttention-2 takes. That kernel trusts every length, page and
// maximum. So the lengths and pages are checked here, on the device and without waiting, and the hints are not used.
#pragma once

#include <optional>

#include "tensors.hpp"

namespace harken::torch_plugin {

// Its integers are int64, and none of them leads outside a tensor.
struct Batch {
  // A sequence with more queries or keys than these limits is bad.
  explicit Batch(const Tensors& tensors, int32_t limit_q = INT32_MAX, int32_t limit_k = INT32_MAX);

  // The kernel starts blocks for most_queries queries of every sequence. This lowers that number to about twice the
  // average, by making several sequences of each long one, if the mask allows. Not for s_dmask, which counts sequences.
  void cut_long_sequences();

  // Takes out the queries that see no key. Returns the order in which the kernel must then get the rows of q.
  at::Tensor drop_blind_queries();

  // Takes the kernel's [total, heads, columns] and [heads, total], and adds the rows that it did not compute.
  void store(const at::Tensor& out, const at::Tensor& lse) const;

  at::Tensor cu_seqlens_q() const { return starts_q.to(at::kInt); }
  at::Tensor cu_seqlens_k() const;
  at::Tensor seqused_k() const { return lengths_k.to(at::kInt); }
  std::optional<at::Tensor> block_table() const;

  // The kernel's form of one side of the window.
  int bound(int32_t distance) const { return distance >= most_keys ? -1 : distance; }

  at::Tensor starts_q;  // One more than there are sequences.
  at::Tensor starts_k;
  at::Tensor lengths_k;
  // Keys left of every window, which the two above leave out unless they are paged. The kernel would multiply their
  // values by zero, and those may be NaN.
  at::Tensor skipped_k;
  std::optional<at::Tensor> slopes;
  int32_t most_queries;  // At least 2: at 1, the kernel assumes that every sequence has exactly one query.
  int32_t most_keys;     // No fewer than the queries, as the kernel ignores a window that is wider than this.

 private:
  void read_dense();
  void read_packed(int32_t limit_q, int32_t limit_k);
  at::Tensor read_keys();
  at::Tensor read_table();
  at::Tensor sequence_of(const at::Tensor& rows) const;

  const Tensors& tensors_;
  const Problem& problem_;
  at::Tensor table_;
  at::Tensor blank_rows_;   // Those whose result is not the kernel's. Undefined in a dense call.
  at::Tensor spoilt_rows_;  // Those among them that must be NaN.
};

}  // namespace harken::torch_plugin
