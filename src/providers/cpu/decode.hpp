// The products of a few rows with keys and values that are read where they lie. Their sums are those of product.hpp.
//
// Each takes a short run of keys, and asks for as many bytes of the next run as it reads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "providers/cpu/prefetcher.hpp"

namespace harken::cpu::HARKEN_ISA {

// So many keys of all a unit's heads, and the next as many, about fill the first level of cache.
inline constexpr int kRunKeys = smaller(kPanel, 16);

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

// The order in which a narrow unit reads rows: a tile's K, its V, and the next tile's K. A place counts rows in that
// order, from the tile's first panel.
template <typename Type>
struct ReadingOrder {
  static constexpr int32_t kPagesAhead =
      2 * kRunKeys;  // The rows from those that are asked for to Prefetcher's `later`.
  static constexpr int32_t kNextKeys = kPanel + kPagesAhead;  // What it may name of the next tile.

  const TileRows<Type>& k;
  const TileRows<Type>& v;
  Range keys;
  int32_t heads;
  Range next_keys = {};  // Once `k` has located them.

  // For some rows within a panel.
  Prefetcher at(int32_t place, int32_t count) const {
    const Rows now = find(place, count), later = find(place + kPagesAhead, count);
    return {now.tile, now.keys, heads, later.keys.size() == count ? later.tile.rows() + later.keys.begin : nullptr};
  }

 private:
  struct Rows {
    const TileRows<Type>& tile;
    Range keys;
  };

  Rows find(int32_t place, int32_t count) const {
    const Range panels = whole_panels(keys);
    const auto part = [count](Range of, int32_t first) { return intersection(of, {first, first + count}); };
    if (place < panels.size()) return {k, part(keys, panels.begin + place)};
    if (place < 2 * panels.size()) return {v, part(keys, panels.begin + place - panels.size())};
    return {k, part(next_keys, place - 2 * panels.size())};
  }
};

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

// Gives each word of kLanes rows a vector.
[[HARKEN_INLINE_IF_UNROLLED]] inline void load_square(const std::byte* const* rows, int64_t offset,
                                                      Floats (&words)[kLanes]) {
#pragma GCC unroll 16
  for (int key = 0; key < kLanes; ++key) words[key] = load(rows[key] + offset);
  transpose_square(words);
}

// scores = scale · queries · keys, for kLanes keys whose rows are whole lines.
template <typename Type, int kRows>
[[gnu::noinline, gnu::flatten]] void score_in_place(QueriesInPlace queries, typename TileRows<Type>::Readable keys,
                                                    int64_t row_bytes, float scale, Weights scores,
                                                    Prefetcher& prefetcher) {
  constexpr int kPerWord = sizeof(float) / sizeof(typename Type::Bits) / Type::kStepTerms;
  Floats sums[kRows] = {};
  for (int64_t offset = keys.offset; offset < keys.offset + row_bytes; offset += kLineBytes) {
    forget(keys.rows);
    Floats words[kLanes];
    load_square(keys.rows, offset, words);
#pragma GCC unroll kRunUnrolling
    for (int word = 0; word < kLanes; ++word) {
      Floats numbers[kPerWord];
      Type::unpack(Words(words[word]), numbers);
#pragma GCC unroll 2
      for (int part = 0; part < kPerWord; ++part) {
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          Type::add_splat(sums[row], queries.row(row)[word * kPerWord + part], numbers[part]);
        }
      }
      if (word % 4 == 0) prefetcher.ask(kBurstBytes);
    }
    queries = queries.from(0, int64_t{kLanes} * kPerWord);
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) store(scores.row(row), sums[row] * scale);
}

// sums += weights · values, for up to a run of keys. The sums lie panel by panel, and their columns are unsorted.
template <typename Type, int kRows>
[[gnu::noinline]] void add_values(Weights weights, typename TileRows<Type>::Readable values, int steps, int64_t columns,
                                  float* sums, Prefetcher& prefetcher) {
  constexpr int kRunSteps = kRunKeys / Type::kStepTerms;
  for (int64_t column = 0; column < columns; column += kPanel, sums += int64_t{kRows} * kPanel) {
    forget(values.rows);
    Block<Type, kRows> block;
    block.for_each_row([=](int64_t row, Pair& sum) { sum = load_pair(sums + row * kPanel); });
    const auto right = unsorted_value_columns<Type>(values, column);
    if (steps == kRunSteps) {
#pragma GCC unroll kRunUnrolling
      for (int first = 0; first < kRunSteps; first += kUnrolledSteps) {
        block.add_steps(weights, first, right, Paced<1>{prefetcher});
      }
    } else {
      for (int step = 0; step < steps; ++step) block.add(weights.from(0, step), right(step));
    }
    block.for_each_row([=](int64_t row, Pair sum) { store_pair(sums + row * kPanel, sum); });
  }
}

}  // namespace harken::cpu::HARKEN_ISA
