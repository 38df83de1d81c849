// At head sizes 192 and 128, a consumer's registers cannot hold a step's weights as floats while it multiplies dout and
// V. So they wait in 16 bits, and the score gradients are found from the rounded weights, as in standard attention.
#pragma once

#include "gpu/tensor_core/backward/params.hpp"
#include "providers/hopper/wgmma.cuh"

namespace harken::tensor_core::hopper {

// ptxas gives a product's operands none of the first 24 registers, and the rest are too few. These pairs wait with
// their halves swapped, which makes them ordinary values.
inline constexpr int kSwappedPairs = 8;

// Before that product starts. `weights` are the rounded `factors`.
template <typename Element, int kPairs>
HARKEN_DEVICE void keep_weights_packed(const Backward& backward, const float (&factors)[2 * kPairs],
                                       uint32_t (&weights)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kSwappedPairs; ++i) weights[i] = pack<Element>(factors[2 * i + 1], factors[2 * i]);
    // These stores never run. Without them ptxas puts off most of the exp2 until after the product, and spills.
#pragma unroll
  for (int i = 0; i < kPairs; i += 4)
    store_global_16_if(backward.parts == 0, backward.dq_sums,
                       {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]});
}

// After it has ended.
template <typename Element, int kPairs>
HARKEN_DEVICE void unpack_weights(uint32_t (&weights)[kPairs], float (&factors)[2 * kPairs]) {
  pin(weights);
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (i < kSwappedPairs) weights[i] = __byte_perm(weights[i], 0, 0x1032);
    const float2 pair = unpack<Element>(weights[i]);
    factors[2 * i] = pair.x;
    factors[2 * i + 1] = pair.y;
  }
}

}  // namespace harken::tensor_core::hopper
