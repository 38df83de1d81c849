// PyTorch's own FlashAttention-2. The operator is private, so it is found and checked at run time.
#include <ATen/core/dispatch/Dispatcher.h>

#include <stdexcept>
#include <string>

#include "refusals.hpp"
#include "schema.hpp"
#include "tensors.hpp"

namespace harken::torch_plugin {
namespace {

const c10::OperatorHandle& flash_attention() {
  static const auto kOperator = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_flash_attention_forward", "");
  return kOperator;
}

}  // namespace

void require_aten() {
  const std::string schema = c10::toString(flash_attention().schema());
  if (!is_known_schema(schema)) throw std::runtime_error("this PyTorch's operator has an unknown schema: " + schema);
}

void run_aten(const Problem& problem, const Dropout& /*dropout*/) {
  const Tensors tensors(problem);
  // The dense form drops a window that is wider than the keys, though earlier queries may still need it.
  const bool packs = problem.packed() || has_window(problem.window);
  const auto rows = [&](const Rows& tensor) { return packs ? tensors.packed(tensor) : tensors.whole(tensor); };
  const auto bound = [&](int32_t distance) {
    return has_window(problem.window) ? c10::IValue(Vendor::bound(distance, tensors.most_keys())) : c10::IValue();
  };
  std::vector<c10::IValue> stack{rows(problem.q),
                                 rows(problem.k),
                                 rows(problem.v),
                                 packs ? tensors.starts_q() : c10::IValue(),
                                 packs ? tensors.starts_k() : c10::IValue(),
                                 packs ? tensors.most_queries() : problem.q.rows,
                                 packs ? tensors.most_keys() : problem.k.rows,
                                 0.0,  // dropout_p
                                 is_causal(problem.window),
                                 false,  // return_debug_mask
                                 double{problem.scale},
                                 bound(problem.window.left),
                                 bound(problem.window.right),
                                 tensors.used_k()};
  stack.resize(flash_attention().schema().arguments().size());  // The rest are None.
  flash_attention().callBoxed(stack);

  const at::Tensor out = tensors.whole(problem.out);
  out.copy_(stack[0].toTensor().reshape(out.sizes()));
  const at::Tensor& lse = stack[1].toTensor();
  if (packs && lse.dim() != 2 && problem.lse.data != nullptr) {
    throw std::runtime_error("this PyTorch pads the lse of packed sequences; use a later one");
  }
  tensors.store_lse(lse);
}

}  // namespace harken::torch_plugin
