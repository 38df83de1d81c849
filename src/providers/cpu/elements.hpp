// Tensors' elements to float32 and back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/fp8.hpp"
#include "core/problem.hpp"
#include "core/remainder.hpp"
#include "providers/cpu/vectors.hpp"

namespace harken::cpu::HARKEN_ISA {

inline constexpr int64_t kLineBytes = 64;

using Bytes = Vector<uint8_t, kLanes>;

// Products of floats: a step of a sum takes one term.
struct PlainProducts {
  static constexpr int kStepTerms = 1;
  static constexpr float kWeightScale = 1;
  static constexpr float kUnit = 1;  // Keys and values reach the products divided by this.

  static void add(Floats& sum, Floats a, Floats b) { add_product(sum, a, b); }
  static void add_splat(Floats& sum, const float& a, Floats b) { add_splat_product(sum, a, b); }
};

// `unpack` turns each 32-bit word of a vector into the operands of the steps that it holds.
struct Float32 : PlainProducts {
  using Bits = uint32_t;
  using Packed = Words;
  static constexpr float kLargest = kLargestFloat;
  static constexpr RemainderWindow kWindow{};  // It is not rounded, so it never has a remainder.

  static Floats decode(Packed x) { return Floats(x); }
  static Packed encode(Floats x) { return Words(x); }
  static void unpack(Words x, Floats (&numbers)[1]) { numbers[0] = Floats(x); }
};

struct Float16 : PlainProducts {
  using Bits = uint16_t;
  using Packed = Halves;
  static constexpr float kLargest = 65504;
  static constexpr RemainderWindow kWindow = remainder_window<HARKEN_FLOAT16>();

  static Floats decode(Packed x) { return from_float16(x); }
  static Packed encode(Floats x) { return to_float16(x); }
  static void unpack(Words x, Floats (&numbers)[2]) { from_float16_pairs(x, numbers[0], numbers[1]); }
};

struct BFloat16 : PlainProducts {
  using Bits = uint16_t;
  using Packed = Halves;
  static constexpr float kLargest = 0x1.fep127F;
  static constexpr RemainderWindow kWindow = remainder_window<HARKEN_BFLOAT16>();

  static Floats decode(Packed x) { return Floats(widen(x) << 16); }
  static Packed encode(Floats x) {
    const auto bits = Words(x);
    const Words nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((absolute(x) <= kInfinity ? nearest_even : bits | 0x400000) >> 16, Halves);
  }
  static void unpack(Words x, Floats (&numbers)[2]) {
    numbers[0] = Floats(x << 16);
    numbers[1] = Floats(x & 0xffff0000);
  }
};

template <harken_dtype kType>
struct Float8 : PlainProducts {
  using Bits = uint8_t;
  using Packed = Bytes;
  static constexpr float kUnit = fp8_unit(kType);

  static Floats decode(Packed x) { return from_float16(from_tops(__builtin_convertvector(x, Halves) << 8)) * kUnit; }
  static Packed encode(Floats x) { return __builtin_convertvector(float_to_fp8(Words(x), kType), Bytes); }
  static void unpack(Words x, Floats (&numbers)[4]) {
    const TwoHalves pairs = evens_first(TwoHalves(x), std::make_integer_sequence<int, kLanes>{});
    from_two_float16(from_tops(pairs << 8), numbers[0], numbers[2]);
    from_two_float16(from_tops(pairs & 0xff00), numbers[1], numbers[3]);
  }
  // Two vectors' worth of neighbouring elements.
  static void unpack_row(const void* from, Floats& first, Floats& second) {
    from_two_float16(mended(widen_bytes(from) << (8 - kSpareBits)), first, second);
  }

 private:
  static constexpr int kSpareBits = kType == HARKEN_FLOAT8_E4M3 ? 1 : 0;  // Of float16's exponent.

  template <int... kLane>
  static TwoHalves evens_first(TwoHalves x, std::integer_sequence<int, kLane...> /*lanes*/) {
    return __builtin_shufflevector(x, x, 2 * kLane..., 2 * kLane + 1 ...);
  }

  // The float16 of elements that lie in the top byte of 16 bits.
  template <typename Tops>
  static Tops from_tops(Tops tops) {
    return mended(Tops(Vector<int16_t, sizeof(Tops) / 2>(tops) >> kSpareBits));
  }

  // A spare bit repeats the sign. It must be clear but in a NaN, the only value whose increment carries into it.
  template <typename Shifted>
  static Shifted mended(Shifted x) {
    return kSpareBits == 0 ? x : x ^ ((x + 0x80) & 0x4000);
  }
};

#if defined(HARKEN_HAS_PAIRED_PRODUCTS)
// Operands stay in pairs, and weights are rounded to join them.
struct PairedBFloat16 : BFloat16 {
  static constexpr int kStepTerms = 2;
  static constexpr float kWeightScale =
      0x1p32F;  // Keeps a small weight's product with a small value from underflowing.

  static void add(Floats& sum, Floats a, Floats b) { add_paired_products(sum, a, b); }
  static void add_splat(Floats& sum, const float& a, Floats b) { add_splat_paired_products(sum, a, b); }
  static void unpack(Words x, Floats (&pairs)[1]) { pairs[0] = Floats(x); }
  static Floats pair_up(Floats first, Floats second) { return to_pairs(first, second); }
  template <int kHalf>
  static Floats pair_rows(Words a, Words b) {
    return interleave<kHalf>(a, b);
  }
};
using FastestBFloat16 = PairedBFloat16;
#else
using FastestBFloat16 = BFloat16;
#endif

inline Float32 type_of(Dtype<HARKEN_FLOAT32> /*dtype*/) { return {}; }
inline Float16 type_of(Dtype<HARKEN_FLOAT16> /*dtype*/) { return {}; }
inline FastestBFloat16 type_of(Dtype<HARKEN_BFLOAT16> /*dtype*/) { return {}; }

template <typename Body>
inline auto with_type(harken_dtype dtype, Body body) {
  return with_dtype<HARKEN_FLOAT16, HARKEN_BFLOAT16, HARKEN_FLOAT32>(dtype,
                                                                     [&](auto type) { return body(type_of(type)); });
}

// For elements that are converted one row at a time, and never paired.
template <typename Body>
inline auto with_plain_type(harken_dtype dtype, Body body) {
  return with_type(dtype, [&]<typename Type>(Type) {
    return body(std::conditional_t<std::is_base_of_v<BFloat16, Type>, BFloat16, Type>{});
  });
}

template <typename Body>
inline auto with_any_type(harken_dtype dtype, Body body) {
  if (dtype == HARKEN_FLOAT8_E4M3) return body(Float8<HARKEN_FLOAT8_E4M3>{});
  if (dtype == HARKEN_FLOAT8_E5M2) return body(Float8<HARKEN_FLOAT8_E5M2>{});
  return with_plain_type(dtype, body);
}

template <typename Type>
inline constexpr bool kIsFp8 = sizeof(typename Type::Bits) == 1;

template <typename Type>
inline Floats load_as(const void* from) {
  return Type::decode(load<typename Type::Packed>(from));
}

// One head of one token, of any stride and length.
template <typename Type>
class RowView {
 public:
  using Bits = typename Type::Bits;
  using Packed = typename Type::Packed;

  RowView(void* data, int64_t offset, int64_t stride, int32_t size)
      : data_(static_cast<Bits*>(data) + offset), stride_(stride), size_(size) {}
  RowView(const Rows& tensor, int64_t page, int64_t row, int64_t head)
      : RowView(tensor.data, tensor.offset(page, row, head), tensor.column_stride, tensor.columns) {}

  // Lanes past the end are zero.
  Floats read(int32_t column) const {
    if (whole(column)) return load_as<Type>(data_ + column);
    Packed packed{};
    for (int lane = 0; lane < lanes(column); ++lane) packed[lane] = data_[(column + lane) * stride_];
    return Type::decode(packed);
  }

  void write(int32_t column, Floats values) const {
    const Packed packed = Type::encode(values);
    if (whole(column)) {
      std::memcpy(data_ + column, &packed, sizeof(packed));
    } else {
      for (int lane = 0; lane < lanes(column); ++lane) data_[(column + lane) * stride_] = packed[lane];
    }
  }

  // So many lie in whole vectors, which the next two take without a check.
  int32_t plain_columns() const { return stride_ == 1 ? size_ / kLanes * kLanes : 0; }
  Floats read_plain(int32_t column) const { return load_as<Type>(data_ + column); }
  void write_plain(int32_t column, Floats values) const {
    const Packed packed = Type::encode(values);
    std::memcpy(data_ + column, &packed, sizeof(packed));
  }

  void prefetch() const {
    if (stride_ != 1) return;
    for (int32_t column = 0; column < size_; column += kLineBytes / sizeof(Bits)) __builtin_prefetch(data_ + column);
    asm volatile("");  // Else GCC finds that the function has no effect, and drops its calls.
  }

  void copy(const RowView& from) const {
    if (stride_ == 1 && from.stride_ == 1) {
      std::memmove(data_, from.data_, size_ * sizeof(Bits));
    } else {
      for (int32_t column = 0; column < size_; ++column) data_[column * stride_] = from.data_[column * from.stride_];
    }
  }

 private:
  bool whole(int32_t column) const { return stride_ == 1 && size_ - column >= kLanes; }
  int lanes(int32_t column) const { return smaller(size_ - column, kLanes); }

  Bits* data_;
  int64_t stride_;
  int32_t size_;
};

// A row of `out`, with its remainder if that is not null.
template <typename Type>
class OutRow {
 public:
  OutRow(const Rows& out, uint8_t* remainder, int64_t page, int64_t row, int64_t head)
      : rounded_(out, page, row, head),
        remainder_(remainder != nullptr ? remainder + out.contiguous_offset(page, row, head) : nullptr),
        size_(out.columns) {}

  Floats read(int32_t column) const {
    const Floats rounded = rounded_.read(column);
    if (remainder_ == nullptr) return rounded;
    Bytes bytes{};
    copy_lanes(&bytes, remainder_ + column, column);
    return Floats(with_remainder(Words(rounded), __builtin_convertvector(bytes, Words), Type::kWindow));
  }

  void write(int32_t column, Floats values) const {
    rounded_.write(column, values);
    if (remainder_ == nullptr) return;
    const Bytes bytes = __builtin_convertvector(remainder_on_top(Words(values), Type::kWindow) >> 24, Bytes);
    copy_lanes(remainder_ + column, &bytes, column);
  }

  int32_t plain_columns() const { return remainder_ == nullptr ? rounded_.plain_columns() : 0; }
  void write_plain(int32_t column, Floats values) const { rounded_.write_plain(column, values); }

 private:
  void copy_lanes(void* to, const void* from, int32_t column) const {
    size_ - column >= kLanes ? std::memcpy(to, from, kLanes) : std::memcpy(to, from, size_ - column);
  }

  RowView<Type> rounded_;
  uint8_t* remainder_;
  int32_t size_;
};

inline float element(const void* data, harken_dtype dtype, int64_t offset) {
  return with_type(dtype, [&]<typename Type>(Type) {
    return Type::decode(typename Type::Packed{static_cast<const typename Type::Bits*>(data)[offset]})[0];
  });
}

inline float head_value(const HeadValues& values, int64_t sequence, int64_t head) {
  return element(values.data, values.dtype, sequence * values.sequence_stride + head * values.head_stride);
}

}  // namespace harken::cpu::HARKEN_ISA
