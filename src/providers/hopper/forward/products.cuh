// The two products of the forward pass, started by one warpgroup on tiles at the given shared addresses.
#pragma once

#include "gpu/tensor_core/softmax/score_step.cuh"
#include "providers/hopper/instances.hpp"
#include "providers/hopper/wgmma.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
struct Products {
  using Element = typename Config::Element;
  using Weights = uint32_t[Config::kKeys / 4];

  static HARKEN_DEVICE void start_scores(Scores<Config>& scores, uint32_t queries, uint32_t keys) {
    start_rows_by_rows<Element, Config::kHeadDim>(scores, queries, Config::kQuerySlabBytes, keys,
                                                  Config::kKeySlabBytes);
  }

  static HARKEN_DEVICE void pack(const Scores<Config>& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < Config::kKeys / 4; ++i)
      weights[i] = tensor_core::pack<Element>(scores[2 * i], scores[2 * i + 1]);
  }

  static HARKEN_DEVICE void start_output(float (&out)[Config::kHeadDimV / 2], Weights& weights, uint32_t values,
                                         bool adds) {
    start_registers_by_tile<Element>(out, weights, values, Config::kKeySlabBytes, adds);
  }
};

}  // namespace harken::tensor_core::hopper
