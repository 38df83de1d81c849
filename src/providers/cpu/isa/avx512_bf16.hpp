// AVX-512 with its dot product of bfloat16 pairs.
#pragma once

#define HARKEN_HAS_PAIRED_PRODUCTS
#include "providers/cpu/isa/avx512.hpp"

namespace harken::cpu::avx512_bf16 {

// Each 32-bit lane of a and b holds two bfloat16. Adds both products, one after the other. Subnormals count as zero.
inline void add_paired_products(Floats& sum, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

inline void add_splat_paired_products(Floats& sum, const float& a, Floats b) {
  asm("vdpbf16ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(a), "v"(b));
}

// Rounds the numbers of `first` and then of `second` into pairs.
inline Floats to_pairs(Floats first, Floats second) { return Floats(_mm512_cvtne2ps_pbh(second, first)); }

// Pairs each 16-bit element of one half of a with the same element of b.
template <int kHalf>
inline Floats interleave(Words a, Words b) {
  const Words lanes = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + kHalf * kLanes;
  return Floats(_mm512_permutex2var_epi16(__m512i(a), __m512i(lanes | (lanes + 2 * kLanes) << 16), __m512i(b)));
}

}  // namespace harken::cpu::avx512_bf16
