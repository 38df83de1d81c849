// The operations other than attention, for every GPU provider. Like all of src/gpu, it is compiled without contraction,
// so a key's bits depend neither on its pack nor on the compiler, and swapping the sides of a merge changes none.
#include <cfloat>
#include <cmath>
#include <type_traits>

#include "core/remainder.hpp"
#include "gpu/provider.hpp"
#include "gpu/row_kernel.cuh"

namespace harken::gpu {
namespace {

template <typename P>
__device__ void copy_row(const Rows& source, HeadRow from, const Rows& target, HeadRow to) {
  const PackedRow<P> in(source, from), out(target, to);
  for_packs<P>(source.columns, [&](int32_t column) { out[column] = in[column]; });
}

__device__ float read_table(const RotaryTable& table, int64_t position, int32_t pair) {
  return element(table.data, table.dtype, table.offset(position, pair));
}

template <typename P>
__device__ P turn_pack(const Rotary& rotary, int64_t position, const PackedRow<P>& row, int32_t column) {
  const P own = row[column];
  if (column >= 2 * rotary.pairs) return own;
  P partners = own;
  if (P::kColumns > 1 && rotary.interleaved) {
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) partners.bits[i] = own.bits[(i ^ 1) % P::kColumns];
  } else {
    partners = row[rotary.member(column).partner];
  }

  P turned = own;
#pragma unroll
  for (int i = 0; i < P::kColumns; ++i) {
    const PairMember member = rotary.member(column + i);
    const float cos = read_table(rotary.cos, position, member.pair);
    const float sin = read_table(rotary.sin, position, member.pair);
    turned.set(i, fmaf(own.get(i), cos, partners.get(i) * (member.second ? sin : -sin)));
  }
  return turned;
}

template <typename P>
__device__ void turn_row(const Rotary& rotary, int64_t position, const Rows& source, HeadRow from, const Rows& target,
                         HeadRow to) {
  const PackedRow<P> in(source, from), out(target, to);
  for_packs<P>(source.columns, [&](int32_t column) { out[column] = turn_pack(rotary, position, in, column); });
}

// The rows of the new keys come first, then those of the queries.
template <typename P>
__global__ void append_rows(const Problem problem, const Append append) {
  const int64_t keys = count_head_rows(append.k);
  for_head_rows(keys + count_head_rows(append.q), [&](int64_t index) {
    const bool is_key = index < keys;
    const HeadRow place = is_key ? nth_head_row(append.k, index) : nth_head_row(append.q, index - keys);
    const Sequence sequence = cached_sequence(problem, place.page);
    const int32_t first = first_new_position(problem, sequence);
    if (first == kNoPosition) {
      if (!is_key) copy_row<P>(append.q, place, problem.q, place);
    } else if (is_key) {
      const int32_t position = first + place.row;
      const Slot k_slot = slot_at(problem.k, problem.k_table, sequence, position);
      const Slot v_slot = slot_at(problem.v, problem.v_table, sequence, position);
      if (k_slot.page == kBadPage || v_slot.page == kBadPage) return;
      turn_row<P>(append.rotary, position, append.k, place, problem.k, {k_slot.page, k_slot.row, place.head});
      copy_row<P>(append.v, place, problem.v, {v_slot.page, v_slot.row, place.head});
    } else {
      const int64_t position = int64_t{first} + (append.rotary.queries_advance ? place.row : 0);
      turn_row<P>(append.rotary, position, append.q, place, problem.q, place);
    }
  });
}

template <typename P>
__global__ void scatter_rows(const Scatter scatter) {
  for_head_rows(count_head_rows(scatter.k), [&](int64_t index) {
    const HeadRow from = nth_head_row(scatter.k, index);
    const Slot slot = scatter.slot_of(from.row);
    if (slot.page == kBadPage) return;
    copy_row<P>(scatter.k, from, scatter.k_cache, {slot.page, slot.row, from.head});
    copy_row<P>(scatter.v, from, scatter.v_cache, {slot.page, slot.row, from.head});
  });
}

__device__ float& lse_at(const AttentionState& state, HeadRow place) {
  return static_cast<float*>(state.lse.data)[state.lse.offset(place.page, place.row, place.head)];
}

// A pack of a state's `out`, with its remainders if kRefined.
template <typename P, bool kRefined>
class OutPack {
 public:
  __device__ OutPack(const AttentionState& state, HeadRow place, int32_t column)
      : pack_(PackedRow<P>(state.out, place)[column]),
        bytes_(kRefined ? reinterpret_cast<Bytes*>(
                              state.remainder + state.out.contiguous_offset(place.page, place.row, place.head) + column)
                        : nullptr) {}

  __device__ void read(float (&values)[P::kColumns]) const {
    const P pack = pack_;
    const Bytes bytes = kRefined ? *bytes_ : Bytes{};
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) {
      values[i] = pack.get(i);
      if (kRefined)
        values[i] = __uint_as_float(with_remainder<uint32_t>(__float_as_uint(values[i]), bytes.of[i], kIsFp16));
    }
  }

  __device__ void write(const float (&values)[P::kColumns]) const {
    P pack;
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) {
      pack.set(i, values[i]);
      bytes.of[i] = static_cast<uint8_t>(remainder_on_top<uint32_t>(__float_as_uint(values[i]), kIsFp16) >> 24);
    }
    pack_ = pack;
    if (kRefined) *bytes_ = bytes;
  }

 private:
  static constexpr bool kIsFp16 = std::is_same_v<typename P::Type, Float16>;

  struct alignas(P::kColumns) Bytes {
    uint8_t of[P::kColumns];
  };

  P& pack_;
  Bytes* bytes_;
};

template <typename P, bool kRefined>
__global__ void merge_rows(const Merge merge) {
  for_head_rows(count_head_rows(merge.merged.out), [&](int64_t index) {
    const HeadRow place = nth_head_row(merge.merged.out, index);
    const float lse_a = lse_at(merge.a, place), lse_b = lse_at(merge.b, place);
    const float largest = fmaxf(fmaxf(lse_a, lse_b), -FLT_MAX);  // Finite even if both sides are empty.
    const float mass_a = expf(lse_a - largest), mass_b = expf(lse_b - largest);
    const float denominator = mass_a + mass_b;
    if (threadIdx.x % kTeamThreads == 0) lse_at(merge.merged, place) = largest + logf(denominator);

    const float weight_a = mass_a / denominator, weight_b = mass_b / denominator;
    for_packs<P>(merge.merged.out.columns, [&](int32_t column) {
      float a[P::kColumns], b[P::kColumns], merged[P::kColumns];
      OutPack<P, kRefined>(merge.a, place, column).read(a);
      OutPack<P, kRefined>(merge.b, place, column).read(b);
#pragma unroll
      for (int i = 0; i < P::kColumns; ++i) {
        merged[i] = (lse_a == -INFINITY ? 0 : weight_a * a[i]) + (lse_b == -INFINITY ? 0 : weight_b * b[i]);
      }
      OutPack<P, kRefined>(merge.merged, place, column).write(merged);
    });
  });
}

}  // namespace

void GpuProvider::append(const Problem& problem, const Append& append, void* stream) const {
  // A wide pack turns whole or not at all, and its partners are in itself or in one other pack. The turned queries are
  // contiguous, so they are aligned if the caller's are.
  const Rotary& rotary = append.rotary;
  const int32_t span_bytes = (rotary.interleaved ? 2 * rotary.pairs : rotary.pairs) * float_bytes(problem.dtype);
  const bool wide = span_bytes % kWideBytes == 0 &&
                    take_wide_packs(problem.dtype, {&append.q, &append.k, &append.v, &problem.k, &problem.v});
  const int64_t rows = count_head_rows(append.k) + count_head_rows(append.q);
  with_pack(problem.dtype, wide, [&](auto pack) {
    launch_teams(append_rows<decltype(pack)>, problem.device, stream, rows, problem, append);
  });
}

void GpuProvider::scatter(const Scatter& scatter, void* stream) const {
  const bool wide = take_wide_packs(scatter.dtype, {&scatter.k, &scatter.v, &scatter.k_cache, &scatter.v_cache});
  with_pack(scatter.dtype, wide, [&](auto pack) {
    launch_teams(scatter_rows<decltype(pack)>, scatter.device, stream, count_head_rows(scatter.k), scatter);
  });
}

void GpuProvider::merge(const Merge& merge, void* stream) const {
  const bool wide = take_wide_packs(merge.dtype, {&merge.a.out, &merge.b.out, &merge.merged.out});
  with_pack(merge.dtype, wide, [&](auto pack) {
    using P = decltype(pack);
    constexpr bool kIsRounded = sizeof(typename P::Type::Bits) == 2;
    const auto kernel = merge.merged.remainder != nullptr ? merge_rows<P, kIsRounded> : merge_rows<P, false>;
    launch_teams(kernel, merge.device, stream, count_head_rows(merge.merged.out), merge);
  });
}

}  // namespace harken::gpu
