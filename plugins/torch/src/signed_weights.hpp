// flash-attn's s_dmask in the contract's form.
#pragma once

#include "batch.hpp"

namespace harken::torch_plugin {

// `signs` is flash-attn's own, for a call without pages or softcap. What lies beyond it in `s_dmask` is left alone.
void store_signed_weights(const Tensors& tensors, const Batch& batch, const at::Tensor& signs, const Rows& s_dmask);

}  // namespace harken::torch_plugin
