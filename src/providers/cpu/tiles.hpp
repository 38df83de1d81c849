// Finding a tile's keys and values where they lie, and bringing them into the form that a register block reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "providers/cpu/elements.hpp"
#include "providers/cpu/product.hpp"
#include "providers/cpu/work.hpp"

namespace harken::cpu::HARKEN_ISA {

inline int32_t round_down(int32_t value, int32_t step) { return value / step * step; }
inline int32_t round_up(int32_t value, int32_t step) { return round_down(value + step - 1, step); }
inline Range whole_panels(Range keys) { return {round_down(keys.begin, kPanel), round_up(keys.end, kPanel)}; }
// The part of `keys` in the tile that begins at `start`, counted from there.
inline Range within_tile(Range keys, int64_t start) {
  const auto place = [&](int32_t key) { return static_cast<int32_t>(clamped<int64_t>(key - start, 0, kTileKeys)); };
  return {place(keys.begin), place(keys.end)};
}

// The keys of one tile: a stretch of the sequence, or some of a list's.
struct TileKeys {
  int64_t start;
  const int32_t* listed;  // Null, or kTileKeys of them.
  const int32_t* named;   // Null but for blocks: the same, with kNoKey for the holes.
  Range filled;           // The part that has keys to walk.

  int64_t operator[](int32_t index) const { return listed != nullptr ? listed[index] : start + index; }

  // These two are for a vector's worth, from `index` on.
  Words numbers(int32_t index) const {
    if (listed != nullptr) return load<Words>(listed + index);
    return static_cast<uint32_t>(start + index) + __builtin_convertvector(lane_numbers(), Words);
  }
  Floats distances_from(int32_t position, int32_t index) const {
    if (listed == nullptr) return static_cast<float>(start + index - position) + lane_numbers();
    return __builtin_convertvector(Vector<int32_t, kLanes>(numbers(index) - static_cast<uint32_t>(position)), Floats);
  }
};

// The addresses of one tile of K or V, in a unit's first KV head.
template <typename Type>
class TileRows {
 public:
  using Bits = typename Type::Bits;
  static constexpr int64_t kSize = sizeof(Bits);

  // Readers take rows whose length is rounded up to `multiple`.
  TileRows(const Rows& tensor, const Indices& table, const Unit& unit, int32_t multiple)
      : tensor_(tensor), table_(table), unit_(unit), read_columns_(round_up(tensor.columns, multiple)) {}

  // The rest of a panel repeats its nearest key, which is then masked: other memory and table entries are never read.
  void locate(const TileKeys& tile, Range keys) { locate(unit_, tile, keys); }
  void locate(const Unit& unit, const TileKeys& tile, Range keys) {
    keys_ = keys;
    const Sequence& sequence = unit.sequence;
    for (int32_t key = keys.begin; key < keys.end;) {
      int32_t page = sequence.k_page;
      auto row = static_cast<int32_t>(sequence.k_begin + tile[key]);
      if (table_.given) {
        page = resolve_page(table_, tensor_, sequence.index, row / tensor_.rows);
        row %= tensor_.rows;
      }
      const auto* first =
          static_cast<const std::byte*>(tensor_.data) + tensor_.offset(page, row, unit.kv_heads.begin) * kSize;
      const int32_t run = tile.listed != nullptr ? 1 : smaller(keys.end - key, tensor_.rows - row);
      const int64_t stride = tensor_.row_stride * kSize;
      for (int32_t next = 0; next < run; ++next) rows_[key++] = first + next * stride;
    }
    const Range panels = whole_panels(keys);
    for (int32_t key = panels.begin; key < keys.begin; ++key) rows_[key] = rows_[keys.begin];
    for (int32_t key = keys.end; key < panels.end; ++key) rows_[key] = rows_[keys.end - 1];
  }

  struct Readable {
    const std::byte* const* rows;
    int64_t offset;  // To add to each of them.
  };

  // Up to a panel of keys, in place if readers may take them so and else copied into `staging` and padded with zeros.
  Readable readable(Range keys, int32_t head, std::byte* staging) {
    const int64_t offset = head * head_bytes();
    if (tensor_.column_stride == 1 && read_columns_ == tensor_.columns) return {rows_ + keys.begin, offset};
    for (int32_t index = 0; index < keys.size(); ++index) {
      const auto* from = reinterpret_cast<const Bits*>(rows_[keys.begin + index] + offset);
      Bits* to = reinterpret_cast<Bits*>(staging) + int64_t{index} * read_columns_;
      if (tensor_.column_stride == 1) {
        std::memcpy(to, from, row_bytes());
      } else {
        for (int32_t column = 0; column < tensor_.columns; ++column) to[column] = from[column * tensor_.column_stride];
      }
      std::memset(to + tensor_.columns, 0, (read_columns_ - tensor_.columns) * kSize);
      staged_[index] = reinterpret_cast<const std::byte*>(to);
    }
    return {staged_, 0};
  }

  Range keys() const { return keys_; }
  const std::byte* const* rows() const { return rows_; }
  int64_t row_bytes() const { return tensor_.columns * kSize; }
  int64_t key_bytes() const { return tensor_.row_stride * kSize; }
  int64_t head_bytes() const { return tensor_.head_stride * kSize; }
  bool contiguous() const { return tensor_.column_stride == 1; }

 private:
  const Rows& tensor_;
  const Indices& table_;
  const Unit& unit_;
  int32_t read_columns_;
  Range keys_;
  const std::byte* rows_[kTileKeys] = {};
  const std::byte* staged_[kPanel] = {};
};

// Reads a quad at `offset` of kLanes rows, and calls use(step, numbers) with a row in each lane. Narrow elements are
// moved a word at a time, which saves shuffles.
template <typename Type, typename Meanwhile, typename Use>
[[gnu::always_inline]] inline void read_transposed(const std::byte* const* rows, int64_t offset, Meanwhile&& meanwhile,
                                                   Use use) {
  constexpr int kPerWord = sizeof(float) / sizeof(typename Type::Bits) / Type::kStepTerms;
  Floats words[4];
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) words[row] = gather_quads(rows + row, offset);
  transpose_quads(words);
  meanwhile(int64_t{kLanes} * kQuadBytes);
#pragma GCC unroll 4
  for (int64_t word = 0; word < 4; ++word) {
    Floats numbers[kPerWord];
    Type::unpack(Words(words[word]), numbers);
#pragma GCC unroll 4
    for (int part = 0; part < kPerWord; ++part) use(word * kPerWord + part, numbers[part]);
  }
}

// Transposes kPanel keys into panel[step][key]. `meanwhile` is told the bytes as they are read.
template <typename Type, typename Meanwhile = Idle>
[[gnu::noinline, gnu::flatten]] void pack_keys(typename TileRows<Type>::Readable keys, int32_t columns, float* panel,
                                               Meanwhile meanwhile = {}) {
  constexpr int kSize = sizeof(typename Type::Bits);
  for (int64_t half = 0; half < kPanel; half += kLanes) {
    const std::byte* rows[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = keys.rows[half + lane] + keys.offset;
    for (int64_t column = 0; column < columns; column += kQuadBytes / kSize) {
      read_transposed<Type>(rows, column * kSize, meanwhile, [&](int64_t step, Floats numbers) {
        store(panel + (column / Type::kStepTerms + step) * kPanel + half, numbers);
      });
    }
  }
}

// kPanel columns of some values, from where they lie, as the operands of one step after another.
template <typename Type>
inline auto value_columns(typename TileRows<Type>::Readable values, int64_t column) {
  const int64_t offset = values.offset + column * TileRows<Type>::kSize;
  return [rows = values.rows, offset](int64_t step) {
    if constexpr (Type::kStepTerms == 2) {
      const auto even = load<Words>(rows[2 * step] + offset), odd = load<Words>(rows[2 * step + 1] + offset);
      return Pair{Type::template pair_rows<0>(even, odd), Type::template pair_rows<1>(even, odd)};
    } else if constexpr (kIsFp8<Type>) {
      Pair pair;
      Type::unpack_row(rows[step] + offset, pair.low, pair.high);
      return pair;
    } else {
      const std::byte* from = rows[step] + offset;
      return Pair{load_as<Type>(from), load_as<Type>(from + sizeof(typename Type::Packed))};
    }
  };
}

// As value_columns, but bfloat16 columns are dealt to the two vectors in the way that is cheapest: one at a time, or
// four at a time if rows are paired.
template <typename Type>
inline auto unsorted_value_columns(typename TileRows<Type>::Readable values, int64_t column) {
  if constexpr (std::is_same_v<Type, BFloat16>) {
    return [rows = values.rows, offset = values.offset + column * TileRows<Type>::kSize](int64_t key) {
      Floats numbers[2];
      Type::unpack(load<Words>(rows[key] + offset), numbers);
      return Pair{numbers[0], numbers[1]};
    };
  } else if constexpr (Type::kStepTerms == 2) {
    return [rows = values.rows, offset = values.offset + column * TileRows<Type>::kSize](int64_t step) {
      const auto even = load<TwoHalves>(rows[2 * step] + offset), odd = load<TwoHalves>(rows[2 * step + 1] + offset);
      return Pair{interleave_in_quads<0>(even, odd), interleave_in_quads<1>(even, odd)};
    };
  } else {
    return value_columns<Type>(values, column);
  }
}

template <typename Type>
inline Pair sorted(Pair x) {
  if constexpr (!std::is_base_of_v<BFloat16, Type>) return x;
  constexpr int kDealt = Type::kStepTerms == 2 ? 4 : 1;
  const auto low = [](int lane) { return lane / (2 * kDealt) * kDealt + lane % kDealt + lane / kDealt % 2 * kLanes; };
  const auto high = [](int lane) { return decltype(low){}(lane + kLanes); };
  return {shuffle(x.low, x.high, low), shuffle(x.low, x.high, high)};
}

}  // namespace harken::cpu::HARKEN_ISA
