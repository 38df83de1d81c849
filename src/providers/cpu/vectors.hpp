// Arithmetic on the vectors of the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include HARKEN_ISA_HEADER

namespace harken::cpu::HARKEN_ISA {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLargestFloat = __FLT_MAX__;

template <typename Value = Floats>
inline Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

// By a type that aliases only floats, so that a store does not make the compiler reload every pointer and count.
inline void store(float* to, Floats value) {
  using Unaligned [[gnu::vector_size(sizeof(Floats)), gnu::aligned(alignof(float))]] = float;
  *reinterpret_cast<Unaligned*>(to) = value;
}

inline Floats splat(float value) { return value - Floats{}; }

inline Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// Lane i is lane source(i) of a and b laid end to end.
template <typename Source>
inline Floats shuffle(Floats a, Floats b, Source /*source*/) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, Source{}(kLane)...);
  }
  (std::make_integer_sequence<int, kLanes>{});
}

inline Floats lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Floats{kLane...}; }
  (std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance = kLanes / 2, typename Combine>
inline float reduce(Floats x, Combine combine) {
  x = combine(x, shuffle(x, x, [](int lane) { return lane ^ kDistance; }));
  if constexpr (kDistance > 1) return reduce<kDistance / 2>(x, combine);
  return x[0];
}

inline float largest_lane(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return maximum(a, b); });
}

inline float sum_of_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

// Transposes each 4 x 4 square of four vectors, which needs no shuffle across 128-bit lanes.
inline void transpose_quads(Floats (&x)[4]) {
  const auto low_singles = [](int lane) { return (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * kLanes; };
  const auto high_singles = [](int lane) { return (lane & ~3) + 2 + (lane >> 1 & 1) + (lane & 1) * kLanes; };
  const auto low_pairs = [](int lane) { return (lane & ~2) + (lane >> 1 & 1) * kLanes; };
  const auto high_pairs = [](int lane) { return (lane | 2) + (lane >> 1 & 1) * kLanes; };
  const Floats low01 = shuffle(x[0], x[1], low_singles), high01 = shuffle(x[0], x[1], high_singles);
  const Floats low23 = shuffle(x[2], x[3], low_singles), high23 = shuffle(x[2], x[3], high_singles);
  x[0] = shuffle(low01, low23, low_pairs);
  x[1] = shuffle(low01, low23, high_pairs);
  x[2] = shuffle(high01, high23, low_pairs);
  x[3] = shuffle(high01, high23, high_pairs);
}

// Transposes kLanes x kLanes words: first within the quads, and then the quads themselves.
[[gnu::always_inline]] inline void transpose_square(Floats (&x)[kLanes]) {
  const auto evens = [](int lane) { return (lane & ~3) * 2 + lane % 4; };
  const auto odds = [](int lane) { return (lane & ~3) * 2 + lane % 4 + 4; };
  constexpr int kQuads = kLanes / 4;
  Floats groups[kQuads][4];
#pragma GCC unroll 4
  for (int group = 0; group < kQuads; ++group) {
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) groups[group][row] = x[4 * group + row];
    transpose_quads(groups[group]);
  }
#pragma GCC unroll 4
  for (int word = 0; word < 4; ++word) {
    Floats quads[kQuads];
#pragma GCC unroll 4
    for (int group = 0; group < kQuads; ++group) quads[group] = groups[group][word];
#pragma GCC unroll 2
    for (int width = 1; width < kQuads; width *= 2) {
      Floats dealt[kQuads];
#pragma GCC unroll 2
      for (int64_t pair = 0; pair < kQuads / 2; ++pair) {
        dealt[pair] = shuffle(quads[2 * pair], quads[2 * pair + 1], evens);
        dealt[pair + kQuads / 2] = shuffle(quads[2 * pair], quads[2 * pair + 1], odds);
      }
#pragma GCC unroll 4
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = dealt[quad];
    }
#pragma GCC unroll 4
    for (int quad = 0; quad < kQuads; ++quad) x[4 * quad + word] = quads[quad];
  }
}

// Pairs the 16-bit elements in one half of each quad of a with those of b. No shuffle crosses 128-bit lanes.
template <int kHalf>
inline Floats interleave_in_quads(TwoHalves a, TwoHalves b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Floats(
        __builtin_shufflevector(a, b, (kLane / 8 * 8 + 4 * kHalf + kLane % 8 / 2 + kLane % 2 * 2 * kLanes)...));
  }
  (std::make_integer_sequence<int, 2 * kLanes>{});
}

// For 16 lanes: transposes rows of 16-bit elements. Column c becomes half c / 8 % 2 of vector c / 16 * 8 + c % 8.
[[gnu::always_inline]] inline void transpose_halves(Floats (&x)[kLanes]) {
  Floats quads[2][2][4];  // By eight rows, and by four of each quad's eight columns.
#pragma GCC unroll 8
  for (int64_t pair = 0; pair < kLanes / 2; ++pair) {
    const auto even = TwoHalves(x[2 * pair]), odd = TwoHalves(x[2 * pair + 1]);
    quads[pair / 4][0][pair % 4] = interleave_in_quads<0>(even, odd);
    quads[pair / 4][1][pair % 4] = interleave_in_quads<1>(even, odd);
  }
#pragma GCC unroll 4
  for (int group = 0; group < 4; ++group) transpose_quads(quads[group / 2][group % 2]);
  const auto early = [](int lane) { return lane % 4 + lane / 8 * 4 + lane / 4 % 2 * kLanes; };
  const auto late = [](int lane) { return lane % 4 + lane / 8 * 4 + lane / 4 % 2 * kLanes + kLanes / 2; };
#pragma GCC unroll 8
  for (int column = 0; column < kLanes / 2; ++column) {
    const Floats upper = quads[0][column / 4][column % 4], lower = quads[1][column / 4][column % 4];
    x[column] = shuffle(upper, lower, early);
    x[column + kLanes / 2] = shuffle(upper, lower, late);
  }
}

template <typename... Higher>
inline Floats polynomial(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// e^x = power * 2^fraction, for x <= 0. The power is 0 below e^-87.7, and the fraction is within 1/2 of 0.
struct SplitExponent {
  Floats power;
  Floats fraction;

  explicit SplitExponent(Floats x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // Leaves a biased exponent in a sum's last bits.
    const Floats log2_e = splat(1.44269504F);
    x = maximum(splat(-88), x);
    const Floats rounded = multiply_add(x, log2_e, splat(kRounder));
    power = Floats(Words(rounded) << 23);
    fraction = multiply_add(x, log2_e, kRounder - rounded);
  }
};

// For x <= 0. Exactly 1 at 0 and 0 at -inf; NaN stays NaN. The polynomial's relative error is under 1e-7.
inline Floats exponential(Floats x) {
  const SplitExponent split(x);
  return split.power *
         polynomial(split.fraction, 1.0F, 0.693146978F, 0.240222421F, 0.0555073375F, 0.00967151297F, 0.00132647274F);
}

// Through e^x - 1, to keep the relative error small near 0: a large softcap multiplies it back up.
inline Floats hyperbolic_tangent(Floats x) {
  const SplitExponent split(-2 * absolute(x));
  const Floats series = split.fraction * polynomial(split.fraction, 0.693147181F, 0.240226507F, 0.0555041087F,
                                                    0.00961812911F, 0.00133335581F, 1.54035304e-4F, 1.52527338e-5F);
  const Floats less_one = multiply_add(series, split.power, split.power - 1);
  return Floats(Words(absolute(less_one / (less_one + 2))) | (Words(x) & 0x80000000));
}

}  // namespace harken::cpu::HARKEN_ISA
