// The two products of the forward pass, started by one warpgroup on tiles at the given shared addresses.
#pragma once

#include "gpu/tensor_core/softmax/score_step.cuh"
#include "providers/hopper/instances.hpp"
#include "providers/hopper/wgmma.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
struct Products {
  static_assert(Config::kHeadDim % 16 == 0, "A wgmma is 16 deep.");
  using Element = typename Config::Element;
  using Weights = uint32_t[Config::kKeys / 4];

  static HARKEN_DEVICE void start_scores(Scores<Config>& scores, uint32_t queries, uint32_t keys) {
    const uint32_t q = descriptor(queries, 0), k = descriptor(keys, 0);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Config::kHeadDim / 16; ++step) {
      const auto skip = [=](int slab_bytes) { return (step / 4 * slab_bytes + step % 4 * 32) / 16; };
      wgmma<Element, Form::kQueriesByKeys>(scores, {q + skip(Config::kQuerySlabBytes), 0, 0, 0},
                                           k + skip(Config::kKeySlabBytes), step > 0);
    }
    wgmma_commit();
  }

  static HARKEN_DEVICE void pack(const Scores<Config>& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < Config::kKeys / 4; ++i)
      weights[i] = tensor_core::pack<Element>(scores[2 * i], scores[2 * i + 1]);
  }

  // Unless it `adds`, it overwrites `out`, which saves clearing it.
  static HARKEN_DEVICE void start_output(float (&out)[Config::kHeadDimV / 2], Weights& weights, uint32_t values,
                                         bool adds) {
    const uint32_t v = descriptor(values, Config::kKeySlabBytes);
    pin(out);
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Config::kKeys / 16; ++step) {
      const uint32_t* p = weights + 4 * step;
      wgmma<Element, Form::kWeightsByValues>(out, {p[0], p[1], p[2], p[3]}, v + step * kSlabRowBytes, step > 0 || adds);
    }
    wgmma_commit();
  }
};

}  // namespace harken::tensor_core::hopper
