// AVX-512 F, BW, DQ and VL. baseline.hpp and portable.hpp say what each definition means.
#pragma once

// GCC 12 takes the deliberately undefined operands inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "providers/cpu/isa/vector_type.hpp"

namespace harken::cpu::HARKEN_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kBlockRows = 8;
#if defined(HARKEN_HAS_PAIRED_PRODUCTS)
inline constexpr int kDecodeLocality = 3;  // This set is AMD's default, where the first level gains a sixth.
#else
inline constexpr int kDecodeLocality = 2;
#endif

using Floats = Vector<float, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Halves = Vector<uint16_t, kLanes>;
using TwoHalves = Vector<uint16_t, 2 * kLanes>;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline void add_product(Floats& sum, Floats a, Floats b) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
inline void add_splat_product(Floats& sum, const float& a, Floats b) {
  asm("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(a), "v"(b));
}
inline Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Floats from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Halves to_float16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline TwoHalves widen_bytes(const void* from) {
  return TwoHalves(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

inline void from_two_float16(TwoHalves x, Floats& first, Floats& second) {
  first = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(x)));
  second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(x), 1));
}

inline void from_float16_pairs(Words pairs, Floats& low, Floats& high) {
  const TwoHalves evens_first = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  from_two_float16(TwoHalves(_mm512_permutexvar_epi16(__m512i(evens_first), __m512i(pairs))), low, high);
}

inline Floats gather_quads(const std::byte* const* rows, size_t offset) {
  const auto quad = [&](int row) { return _mm_loadu_ps(reinterpret_cast<const float*>(rows[row] + offset)); };
  const __m512 two = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(4), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(two, quad(8), 2), quad(12), 3);
}

}  // namespace harken::cpu::HARKEN_ISA
