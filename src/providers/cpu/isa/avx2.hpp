// AVX2 with FMA and F16C. baseline.hpp and portable.hpp say what each definition means.
#pragma once

#include <immintrin.h>

#include "providers/cpu/isa/vector_type.hpp"

namespace harken::cpu::avx2 {

inline constexpr int kLanes = 8;
inline constexpr int kBlockRows = 6;
inline constexpr int kDecodeLocality = 2;

using Floats = Vector<float, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Halves = Vector<uint16_t, kLanes>;
using TwoHalves = Vector<uint16_t, 2 * kLanes>;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// Left to itself, GCC moves sums from register to register, and spills some.
inline void add_product(Floats& sum, Floats a, Floats b) { asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b)); }
inline void add_splat_product(Floats& sum, const float& a, Floats b) { add_product(sum, _mm256_set1_ps(a), b); }
inline Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Halves to_float16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline TwoHalves widen_bytes(const void* from) {
  return TwoHalves(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

inline void from_two_float16(TwoHalves x, Floats& first, Floats& second) {
  first = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(x)));
  second = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(x), 1));
}

inline void from_float16_pairs(Words pairs, Floats& low, Floats& high) {
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(pairs), order), _MM_SHUFFLE(3, 1, 2, 0));
  from_two_float16(TwoHalves(sorted), low, high);
}

inline Floats gather_quads(const std::byte* const* rows, size_t offset) {
  const auto quad = [&](int row) { return _mm_loadu_ps(reinterpret_cast<const float*>(rows[row] + offset)); };
  return _mm256_set_m128(quad(4), quad(0));
}

}  // namespace harken::cpu::avx2
