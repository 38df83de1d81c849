// A warp's matrix products, 16 rows by 8 columns and 16 deep.
#pragma once

#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core {

#define HARKEN_MMA(TYPE)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

template <typename Element>
HARKEN_DEVICE void multiply_add_8(float* sums, uint4 a, uint32_t b_low, uint32_t b_high) {
  if constexpr (Limits<Element>::kIsFp16) {
    HARKEN_MMA("f16");
  } else {
    HARKEN_MMA("bf16");
  }
}

// 16 columns, so eight sums.
template <typename Element>
HARKEN_DEVICE void multiply_add(float* sums, uint4 a, uint4 b) {
  multiply_add_8<Element>(sums, a, b.x, b.y);
  multiply_add_8<Element>(sums + 4, a, b.z, b.w);
}

}  // namespace harken::tensor_core
