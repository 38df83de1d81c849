// The kernel of an installed flash-attn, called without its Python layer.
#include <ATen/core/Generator.h>
#include <ATen/ops/bucketize.h>
#include <c10/core/DefaultDtype.h>
#include <dlfcn.h>

#include <cfloat>
#include <stdexcept>
#include <vector>

#include "refusals.hpp"
#include "resolver.hpp"
#include "signed_weights.hpp"
#include "tensors.hpp"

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

// Its paged kernel writes the lse of a sequence without keys out of bounds. So each such sequence is lent a key from
// the first page. Returns which rows must be cleared afterwards.
Tensor lend_keys(const Tensors& tensors, int64_t rows, Optional& used_k, Optional& table) {
  const Tensor lengths = used_k ? *used_k : tensors.starts_k().diff();
  const Tensor keyless = lengths.eq(0), starts = tensors.starts_q();
  used_k = lengths.clamp_min(1);
  table = table.value().masked_fill(keyless.unsqueeze(1), 0);
  const Tensor sequence = at::bucketize(at::arange(rows, starts.options()), starts.slice(0, 1, -1), false, true);
  return keyless.index_select(0, sequence);
}

}  // namespace

void require_linked() { mha_varlen_fwd(); }

void run_linked(const Problem& problem, const Dropout& dropout) {
  const Tensors tensors(problem);
  const Rows& s_dmask = dropout.s_dmask;
  const bool shows_mask = !s_dmask.empty() && s_dmask.columns > 0;
  if (shows_mask && (s_dmask.page_stride | s_dmask.row_stride | s_dmask.head_stride | s_dmask.column_stride) < 0) {
    throw std::runtime_error("it takes no negative strides in s_dmask");
  }
  if (shows_mask) tensors.whole(s_dmask).zero_();
  if (problem.out.empty()) return;
  // Where 1 - p rounds to 1, it would pick a kernel that writes no mask.
  const float dropout_p = dropout.active() ? larger(dropout.probability, FLT_EPSILON) : 0;

  const auto keys = [&](const Rows& rows) { return problem.paged() ? tensors.whole(rows) : tensors.packed(rows); };
  Tensor q = tensors.packed(problem.q);
  Optional out = tensors.packed(problem.out), used_k = tensors.used_k(), table = tensors.table(),
           slopes = tensors.slopes();
  std::optional<const Tensor> no_left_pads;
  const Tensor keyless_rows = problem.paged() ? lend_keys(tensors, problem.q.rows, used_k, table) : Tensor();

  // Its causal kernel shifts the lse of ALiBi. A window that hides nothing more picks the kernel that does not.
  const int32_t most_keys = smaller(tensors.most_keys(), INT32_MAX - 1);
  int left = Vendor::bound(problem.window.left, most_keys);
  if (left < 0 && slopes && problem.window.right == 0) left = most_keys;

  const std::vector<Tensor> results = mha_varlen_fwd()(
      q, keys(problem.k), keys(problem.v), out, tensors.starts_q(), tensors.starts_k(), used_k, no_left_pads, table,
      slopes, tensors.most_queries(), most_keys + 1, dropout_p, problem.scale, false, false, left,
      Vendor::bound(problem.window.right, most_keys), problem.softcap, shows_mask, std::nullopt);
  if (problem.paged()) {
    results[0].masked_fill_(keyless_rows.view({-1, 1, 1}), 0);
    results[1].masked_fill_(keyless_rows, INFINITY);
  }
  if (results[0].data_ptr() != problem.out.data) {
    const Tensor whole = tensors.whole(problem.out);
    whole.copy_(results[0].reshape(whole.sizes()));
  }
  tensors.store_lse(results[1]);
  if (shows_mask) store_signed_weights(problem, results[2], s_dmask);
}

}  // namespace harken::torch_plugin
