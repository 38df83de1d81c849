// PyTorch's own FlashAttention-2. The operator is private, so it is found and checked at run time.
#include <ATen/core/dispatch/Dispatcher.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "batch.hpp"
#include "kernels.hpp"
#include "refusals.hpp"
#include "schema.hpp"

namespace harken::torch_plugin {
namespace {

const c10::OperatorHandle& flash_attention() {
  static const auto kOperator = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_flash_attention_forward", "");
  return kOperator;
}

// Takes the arguments up to max_k, and those after scale. Returns out and lse.
std::pair<at::Tensor, at::Tensor> attend(const Problem& problem, std::vector<c10::IValue> stack,
                                         std::initializer_list<c10::IValue> after_scale = {}) {
  stack.insert(stack.end(),
               {/*dropout_p*/ 0.0, is_causal(problem.window), /*return_debug_mask*/ false, double{problem.scale}});
  stack.insert(stack.end(), after_scale);
  stack.resize(flash_attention().schema().arguments().size());  // The rest are None.
  flash_attention().callBoxed(stack);
  return {stack[0].toTensor(), stack[1].toTensor()};
}

void run_dense(const Vendor& vendor, const Problem& problem) {
  const Tensors tensors(vendor, problem);
  const auto swapped = [&](const at::Tensor& tensor) { return vendor.heads_first ? tensor.transpose(1, 2) : tensor; };
  const auto keys = [&](const Rows& rows) {
    const bool repeats = !vendor.has_groups && problem.group_size() > 1;
    return swapped(repeats ? tensors.whole(rows).repeat_interleave(problem.group_size(), 2) : tensors.whole(rows));
  };
  const auto [out, lse] = attend(problem, {swapped(tensors.whole(problem.q)), keys(problem.k), keys(problem.v),
                                           c10::IValue(), c10::IValue(), problem.q.rows, problem.k.rows});
  tensors.store(swapped(out), lse);
}

void run_packed(const Vendor& vendor, const Problem& problem) {
  const Tensors tensors(vendor, problem);
  Batch batch(tensors);
  batch.cut_long_sequences();
  const auto bound = [&](int32_t distance) {
    return has_window(problem.window) ? c10::IValue(batch.bound(distance)) : c10::IValue();
  };
  const auto [out, lse] = attend(problem,
                                 {tensors.packed(problem.q), tensors.packed(problem.k), tensors.packed(problem.v),
                                  batch.cu_seqlens_q(), batch.cu_seqlens_k(), batch.most_queries, batch.most_keys},
                                 {bound(problem.window.left), bound(problem.window.right), batch.seqused_k()});
  if (lse.dim() != 2 && problem.lse.data != nullptr) {
    throw std::runtime_error("this PyTorch pads the lse of packed sequences; use a later one");
  }
  batch.store(out, lse);
}

}  // namespace

void require_aten() {
  const std::string schema = c10::toString(flash_attention().schema());
  if (!is_known_schema(schema)) throw std::runtime_error("this PyTorch's operator has an unknown schema: " + schema);
}

void run_aten(const Vendor& vendor, const Problem& problem, const Dropout& /*dropout*/) {
  // The dense form drops a window that is wider than the keys, though earlier queries may still need it.
  (problem.packed() || has_window(problem.window) ? run_packed : run_dense)(vendor, problem);
}

}  // namespace harken::torch_plugin
