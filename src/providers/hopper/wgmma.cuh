// Warpgroup matrix products: 64 rows by N columns, 32 bytes deep, on tiles in the 128-byte swizzle.
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core::hopper {

// The half of a matrix descriptor that varies. Adding bytes / 16 moves it along.
HARKEN_DEVICE uint32_t descriptor(uint32_t address, int slab_bytes) { return address / 16 + (slab_bytes / 16 << 16); }

HARKEN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HARKEN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
HARKEN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// The fence and the wait name no registers, so this keeps the compiler from moving their uses across them.
template <int kCount>
HARKEN_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
HARKEN_DEVICE void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// An asm statement must list its registers one by one. Operands 0 to 5 are the others, so that one list serves all N.
// clang-format off
#define HARKEN_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define HARKEN_VALUES_16 HARKEN_8(0)
#define HARKEN_VALUES_64 HARKEN_8(0), HARKEN_8(8), HARKEN_8(16), HARKEN_8(24)
#define HARKEN_VALUES_96 HARKEN_VALUES_64, HARKEN_8(32), HARKEN_8(40)
#define HARKEN_VALUES_128 HARKEN_VALUES_96, HARKEN_8(48), HARKEN_8(56)
#define HARKEN_VALUES_192 HARKEN_VALUES_128, HARKEN_8(64), HARKEN_8(72), HARKEN_8(80), HARKEN_8(88)
#define HARKEN_VALUES_256 HARKEN_VALUES_192, HARKEN_8(96), HARKEN_8(104), HARKEN_8(112), HARKEN_8(120)
#define HARKEN_NAMES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define HARKEN_NAMES_64 "%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21" \
                         ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37"
#define HARKEN_NAMES_96 HARKEN_NAMES_64 ",%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53"
#define HARKEN_NAMES_128 HARKEN_NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69"
#define HARKEN_NAMES_192 HARKEN_NAMES_128 ",%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85" \
                         ",%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101"
#define HARKEN_NAMES_256 HARKEN_NAMES_192 ",%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117" \
                         ",%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132,%133"

// The descriptors' fixed half: 1,024 bytes between groups of 8 rows, and the 128-byte swizzle.
#define HARKEN_WGMMA(N, K, TYPE, OPERANDS)                                                           \
  asm volatile("{\n.reg .pred add;\n.reg .b64 a, b;\nsetp.ne.b32 add, %5, 0;\n"                      \
               "mov.b64 a, {%0, 0x40000040};\nmov.b64 b, {%4, 0x40000040};\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #N "k" #K ".f32." TYPE "." TYPE                   \
               " {" HARKEN_NAMES_##N "}, " OPERANDS ";\n}"                                           \
               : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+r"(b), "+r"(add), HARKEN_VALUES_##N)
#define HARKEN_WGMMA_OF_TYPE(N, TYPE)                                                                \
  if constexpr (kForm == Form::kQueriesByKeys) HARKEN_WGMMA(N, 16, TYPE, "a, b, add, 1, 1, 0, 0");   \
  else if constexpr (kForm == Form::kTransposeByValues) HARKEN_WGMMA(N, 16, TYPE, "a, b, add, 1, 1, 1, 1"); \
  else if constexpr (kForm == Form::kRowsByValues) HARKEN_WGMMA(N, 16, TYPE, "a, b, add, 1, 1, 0, 1"); \
  else if constexpr (kForm == Form::kWeightsByRows) HARKEN_WGMMA(N, 16, TYPE, "{%0, %1, %2, %3}, b, add, 1, 1, 0"); \
  else HARKEN_WGMMA(N, 16, TYPE, "{%0, %1, %2, %3}, b, add, 1, 1, 1")
#define HARKEN_WGMMA_OF_E4M3(N)                                                                      \
  static_assert(kForm == Form::kQueriesByKeys || kForm == Form::kWeightsByRows);                     \
  if constexpr (kForm == Form::kQueriesByKeys) HARKEN_WGMMA(N, 32, "e4m3", "a, b, add, 1, 1");       \
  else HARKEN_WGMMA(N, 32, "e4m3", "{%0, %1, %2, %3}, b, add, 1, 1")
#define HARKEN_DEFINE_WGMMA(N)                                                                       \
  template <typename Element, Form kForm>                                                            \
  HARKEN_DEVICE void wgmma(float (&d)[N / 2], uint4 a, uint32_t b, uint32_t add) {                   \
    if constexpr (Element::value == HARKEN_FLOAT8_E4M3) { HARKEN_WGMMA_OF_E4M3(N); }                 \
    else if constexpr (Limits<Element>::kIsFp16) { HARKEN_WGMMA_OF_TYPE(N, "f16"); }                 \
    else { HARKEN_WGMMA_OF_TYPE(N, "bf16"); }                                                        \
  }
// clang-format on

enum class Form {
  kQueriesByKeys,      // a.x and b describe tiles whose rows run along the depth.
  kWeightsByValues,    // a is a fragment in registers, and b describes a tile whose columns run along the depth.
  kTransposeByValues,  // a.x and b describe tiles whose columns run along the depth.
  kRowsByValues,       // a.x describes a tile whose rows run along the depth, and b one whose columns do.
  kWeightsByRows,      // a is a fragment in registers, and b describes a tile whose rows run along the depth.
};

// d = a * b, plus d if `add`.
HARKEN_DEFINE_WGMMA(16)
HARKEN_DEFINE_WGMMA(64)
HARKEN_DEFINE_WGMMA(96)
HARKEN_DEFINE_WGMMA(128)
HARKEN_DEFINE_WGMMA(192)
HARKEN_DEFINE_WGMMA(256)

// These start a whole product as one group, on tiles in slabs at the given shared addresses.

// d = a times the transpose of b, over their first kDepth columns, plus d if it `adds`.
template <typename Element, int kDepth, int kCount>
HARKEN_DEVICE void start_rows_by_rows(float (&d)[kCount], uint32_t a, int a_slab_bytes, uint32_t b, int b_slab_bytes,
                                      bool adds = false) {
  constexpr int kStepColumns = Element::value == HARKEN_FLOAT8_E4M3 ? 32 : 16;
  static_assert(kDepth % kStepColumns == 0);
  const uint32_t first_a = descriptor(a, 0), first_b = descriptor(b, 0);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kStepColumns; ++step) {
    const auto skip = [=](int slab_bytes) { return (step / 4 * slab_bytes + step % 4 * 32) / 16; };
    wgmma<Element, Form::kQueriesByKeys>(d, {first_a + skip(a_slab_bytes), 0, 0, 0}, first_b + skip(b_slab_bytes),
                                         step > 0 || adds);
  }
  wgmma_commit();
}

// d = a times b, where a is in registers. Unless it `adds`, it overwrites d, which saves clearing it.
template <typename Element, int kCount, int kPairs>
HARKEN_DEVICE void start_registers_by_tile(float (&d)[kCount], uint32_t (&a)[kPairs], uint32_t b, int b_slab_bytes,
                                           bool adds) {
  static_assert(kPairs % 4 == 0);
  const uint32_t first_b = descriptor(b, b_slab_bytes);
  pin(d);
  pin(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kPairs / 4; ++step) {
    const uint32_t* own = a + 4 * step;
    wgmma<Element, Form::kWeightsByValues>(d, {own[0], own[1], own[2], own[3]}, first_b + step * kSlabRowBytes,
                                           step > 0 || adds);
  }
  wgmma_commit();
}

// d = a times the transpose of b, plus d if it `adds`, where a is in registers and b is one slab.
template <typename Element, int kCount>
HARKEN_DEVICE void start_registers_by_rows(float (&d)[kCount], const uint32_t (&a)[kSlabRowBytes / 8], uint32_t b,
                                           bool adds) {
  const uint32_t first_b = descriptor(b, 0);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSlabRowBytes / 32; ++step) {
    const uint32_t* own = a + 4 * step;
    wgmma<Element, Form::kWeightsByRows>(d, {own[0], own[1], own[2], own[3]}, first_b + 2 * step, step > 0 || adds);
  }
  wgmma_commit();
}

}  // namespace harken::tensor_core::hopper
