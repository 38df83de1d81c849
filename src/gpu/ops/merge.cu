// merge_attn_states, for every GPU provider. A team of threads takes one head of one query at a time. It is compiled
// without contraction, so swapping the two sides changes no bit.
#include <cfloat>
#include <cmath>

#include "core/remainder.hpp"
#include "gpu/ops/row_kernel.cuh"
#include "gpu/provider.hpp"

namespace harken::gpu {
namespace {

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
      if constexpr (kRefined)
        values[i] = __uint_as_float(
            with_remainder<uint32_t>(__float_as_uint(values[i]), bytes.of[i], remainder_window<P::Type::value>()));
    }
  }

  __device__ void write(const float (&values)[P::kColumns]) const {
    P pack;
    Bytes bytes{};
#pragma unroll
    for (int i = 0; i < P::kColumns; ++i) {
      pack.set(i, values[i]);
      if constexpr (kRefined)
        bytes.of[i] = static_cast<uint8_t>(
            remainder_on_top<uint32_t>(__float_as_uint(values[i]), remainder_window<P::Type::value>()) >> 24);
    }
    pack_ = pack;
    if (kRefined) *bytes_ = bytes;
  }

 private:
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
