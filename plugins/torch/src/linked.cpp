// The kernel of an installed flash-attn, called without its Python layer.
#include <ATen/core/Generator.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DefaultDtype.h>
#include <dlfcn.h>

#include <cfloat>
#include <stdexcept>
#include <vector>

#include "batch.hpp"
#include "kernels.hpp"
#include "resolver.hpp"
#include "signed_weights.hpp"

namespace harken::torch_plugin {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

// Returns out, lse, s_dmask and the generator's state.
using MhaVarlenFwd = std::vector<Tensor>(Tensor& q, const Tensor& k, const Tensor& v, Optional& out,
                                         const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, Optional& seqused_k,
                                         std::optional<const Tensor>& leftpad_k, Optional& block_table,
                                         Optional& alibi_slopes, int max_seqlen_q, int max_seqlen_k, float dropout_p,
                                         float softmax_scale, bool zero_tensors, bool is_causal, int window_left,
                                         int window_right, float softcap, bool return_softmax,
                                         std::optional<at::Generator> generator);

// The folder that holds torch/lib/libc10.so.
std::filesystem::path packages() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(c10::get_default_dtype), &library);
  return std::filesystem::weakly_canonical(library.dli_fname).parent_path().parent_path().parent_path();
}

MhaVarlenFwd& mha_varlen_fwd() {
  static void* const kFunction = resolve_mha_varlen_fwd(find_flash_attn(packages()));
  return *reinterpret_cast<MhaVarlenFwd*>(kFunction);
}

// flash-attn's own s_dmask has both lengths rounded up, and is indexed with 32 bits.
void require_addressable_mask(const Problem& problem, const Batch& batch) {
  const auto rounded = [](int32_t length) { return divide_up(length, 128) * 128.0; };
  if (rounded(batch.most_queries) * rounded(batch.most_keys + 1) * problem.sequences * problem.q.heads > INT32_MAX) {
    throw std::runtime_error("it cannot address an s_dmask of 2^31 elements");
  }
}

}  // namespace

void require_linked() { mha_varlen_fwd(); }

void run_linked(const Vendor& vendor, const Problem& problem, const Dropout& dropout) {
  const Tensors tensors(vendor, problem);
  const Rows& s_dmask = dropout.s_dmask;
  const bool shows_mask = !s_dmask.empty() && s_dmask.columns > 0;
  if (shows_mask && (s_dmask.page_stride | s_dmask.row_stride | s_dmask.head_stride | s_dmask.column_stride) < 0) {
    throw std::runtime_error("it takes no negative strides in s_dmask");
  }
  if (shows_mask) tensors.whole(s_dmask).zero_();
  if (problem.out.empty()) return;
  // Where 1 - p rounds to 1, it would pick a kernel that writes no mask.
  const float dropout_p = dropout.active() ? larger(dropout.probability, FLT_EPSILON) : 0;

  Batch batch = shows_mask ? Batch(tensors, s_dmask.rows, s_dmask.columns) : Batch(tensors);
  if (shows_mask) require_addressable_mask(problem, batch);
  if (!dropout.active()) batch.cut_long_sequences();
  // Its paged kernel writes the lse of a tile of queries that see no key in the wrong place, even out of bounds.
  const Tensor order = problem.paged() ? batch.drop_blind_queries() : Tensor();

  const auto keys = [&](const Rows& rows) { return problem.paged() ? tensors.whole(rows) : tensors.packed(rows); };
  Tensor q = problem.paged() ? tensors.packed(problem.q).index_select(0, order) : tensors.packed(problem.q);
  Optional out = problem.paged() ? Optional() : tensors.packed(problem.out);
  Optional used_k = batch.seqused_k(), table = batch.block_table();
  std::optional<const Tensor> no_left_pads;

  // Its causal kernel shifts the lse of ALiBi. A window that hides nothing more picks the kernel that does not.
  int left = batch.bound(problem.window.left);
  if (left < 0 && batch.slopes && problem.window.right == 0) left = batch.most_keys;

  std::vector<Tensor> results = mha_varlen_fwd()(
      q, keys(problem.k), keys(problem.v), out, batch.cu_seqlens_q(), batch.cu_seqlens_k(), used_k, no_left_pads, table,
      batch.slopes, batch.most_queries, batch.most_keys + 1, dropout_p, problem.scale, false, false, left,
      batch.bound(problem.window.right), problem.softcap, shows_mask, std::nullopt);
  if (problem.paged()) {
    results[0] = at::empty_like(results[0]).index_copy_(0, order, results[0]);
    results[1] = at::empty_like(results[1]).index_copy_(1, order, results[1]);
  }
  batch.store(results[0], results[1]);
  if (shows_mask) store_signed_weights(tensors, batch, results[2], s_dmask);
}

}  // namespace harken::torch_plugin
