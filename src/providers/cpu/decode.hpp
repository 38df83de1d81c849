// The products of a few rows with keys and values that are read where they lie. Their sums are those of product.hpp.
//
// Each takes a short run of keys, and asks for as many bytes of the next run as it reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "providers/cpu/prefetcher.hpp"

namespace harken::cpu::HARKEN_ISA {

// Unrolled, every key has a load instruction of its own. A loop teaches the CPU the keys' stride, which it follows past
// the end of the page. Debug builds and narrower vectors keep their loops, as unrolled ones are slow to compile.
#if defined(__AVX512F__) && defined(NDEBUG)
inline constexpr int kRunUnrolling = kRunKeys;
#define HARKEN_INLINE_IF_UNROLLED gnu::always_inline
#else
inline constexpr int kRunUnrolling = 1;
#define HARKEN_INLINE_IF_UNROLLED gnu::noinline
#endif

// Whether a square of kLanes by kLanes words is a line of each key of a run. It then fits the registers, beside a
// block's sums. FP8 gains nothing by that, as converting it takes the time.
template <typename Type>
inline constexpr bool kScoresInPlace = sizeof(Floats) == kLineBytes && !kIsFp8<Type>;

// Rows at a constant stride, so that one register addresses them all.
template <int64_t kStride>
struct FixedMatrix {
  float* data;

  float* row(int64_t index) const { return data + index * kStride; }
  FixedMatrix from(int64_t first_row, int64_t first_column) const { return {row(first_row) + first_column}; }
};

inline constexpr int kMostStepsInPlace = 256;
inline constexpr int kInPlaceStride = kMostStepsInPlace + 16;  // The spare line spreads rows over the cache's sets.
static_assert(kInPlaceStride <= kMostScoreTerms);
using QueriesInPlace = FixedMatrix<kInPlaceStride>;
using Weights = FixedMatrix<Scratch::kScoreStride>;

// Whether score_in_place serves a unit.
template <typename Type>
inline bool scores_in_place(const Problem& problem, const Unit& unit) {
  const bool has_whole_lines = problem.k.columns * TileRows<Type>::kSize % kLineBytes == 0;
  return kScoresInPlace<Type> && unit.narrow && unit.head_rows <= kBlockRows && !problem.has_qv() && has_whole_lines &&
         problem.k.columns <= kMostStepsInPlace * Type::kStepTerms;
}

// Has a loop read through this pointer anew. GCC would else load all that it points to ahead, and spill it.
template <typename Pointer>
[[gnu::always_inline]] inline void forget(Pointer& pointer) {
  asm volatile("" : "+r"(pointer));
}

// A line of each of kLanes keys, transposed: a vector for each step of their scores.
template <typename Type>
class Square {
 public:
  static constexpr int kPerWord = sizeof(float) / sizeof(typename Type::Bits) / Type::kStepTerms;

  [[HARKEN_INLINE_IF_UNROLLED]] Square(const std::byte* const* rows, int64_t offset) {
#pragma GCC unroll 16
    for (int key = 0; key < kLanes; ++key) words_[key] = load(rows[key] + offset);
    kByHalves ? transpose_halves(words_) : transpose_square(words_);
  }

  [[gnu::always_inline]] Floats operator[](int step) const {
    Floats numbers[kPerWord];
    if constexpr (kByHalves) {
      from_two_float16(TwoHalves(words_[step / 16 * 8 + step % 8]), numbers[0], numbers[1]);
      return numbers[step / 8 % 2];
    } else {
      Type::unpack(Words(words_[step / kPerWord]), numbers);
      return numbers[step % kPerWord];
    }
  }

 private:
  // float16 is converted from half a vector, so its words would have to be shuffled once more.
  static constexpr bool kByHalves = std::is_same_v<Type, Float16>;

  Floats words_[kLanes];
};

// scores = scale · queries · keys, for kLanes keys whose rows are whole lines.
template <typename Type, int kRows>
[[gnu::noinline, gnu::flatten]] void score_in_place(QueriesInPlace queries, typename TileRows<Type>::Readable keys,
                                                    int64_t row_bytes, float scale, Weights scores,
                                                    Prefetcher& prefetcher) {
  constexpr int kPerWord = Square<Type>::kPerWord;
  Floats sums[kRows] = {};
  for (int64_t offset = keys.offset; offset < keys.offset + row_bytes; offset += kLineBytes) {
    forget(keys.rows);
    const Square<Type> square(keys.rows, offset);
    forget(keys.rows);
    LinePaced<Type> pace(prefetcher);
#pragma GCC unroll kRunUnrolling
    for (int word = 0; word < kLanes; ++word) {
#pragma GCC unroll 2
      for (int step = word * kPerWord; step < (word + 1) * kPerWord; ++step) {
        const Floats numbers = square[step];
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) Type::add_splat(sums[row], queries.row(row)[step], numbers);
      }
      pace(word, keys.rows[word] + offset);
    }
    queries = queries.from(0, int64_t{kLanes} * kPerWord);
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) store(scores.row(row), sums[row] * scale);
}

// block += weights · values, for a whole run of keys and the panel that begins at `column`.
template <typename Type, int kRows>
[[gnu::always_inline]] inline void add_run(Block<Type, kRows>& block, Weights weights,
                                           typename TileRows<Type>::Readable values, int64_t column,
                                           Prefetcher& prefetcher) {
  constexpr int kSteps = kRunKeys / Type::kStepTerms;
  const auto right = unsorted_value_columns<Type>(values, column);
  if constexpr (kScoresInPlace<Type>) {
    constexpr int kKeyLines = kPanel * TileRows<Type>::kSize / kLineBytes, kStepLines = kKeyLines * Type::kStepTerms;
    const int64_t offset = values.offset + column * TileRows<Type>::kSize;
    LinePaced<Type> pace(prefetcher);
#pragma GCC unroll kRunUnrolling
    for (int step = 0; step < kSteps; ++step) {
      block.add(weights.from(0, step), right(step));
#pragma GCC unroll 2
      for (int line = step * kStepLines; line < (step + 1) * kStepLines; ++line) {
        pace(line, values.rows[line / kKeyLines] + offset + line % kKeyLines * kLineBytes);
      }
    }
  } else {
#pragma GCC unroll kRunUnrolling
    for (int first = 0; first < kSteps; first += kUnrolledSteps) {
      block.add_steps(weights, first, right, Paced<1>{prefetcher});
    }
  }
}

// sums += weights · values, for up to a run of keys. The sums lie panel by panel, and their columns are unsorted.
template <typename Type, int kRows>
[[gnu::noinline]] void add_values(Weights weights, typename TileRows<Type>::Readable values, int steps, int64_t columns,
                                  float* sums, Prefetcher& prefetcher) {
  for (int64_t column = 0; column < columns; column += kPanel, sums += int64_t{kRows} * kPanel) {
    forget(values.rows);
    Block<Type, kRows> block;
    block.for_each_row([=](int64_t row, Pair& sum) { sum = load_pair(sums + row * kPanel); });
    if (steps == kRunKeys / Type::kStepTerms) {
      add_run(block, weights, values, column, prefetcher);
    } else {
      const auto right = unsorted_value_columns<Type>(values, column);
      for (int step = 0; step < steps; ++step) block.add(weights.from(0, step), right(step));
    }
    block.for_each_row([=](int64_t row, Pair sum) { store_pair(sums + row * kPanel, sum); });
  }
}

}  // namespace harken::cpu::HARKEN_ISA
