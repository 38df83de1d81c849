// The kernels that write a KV cache, for every GPU provider. A team of threads takes one head of one token at a time.
#include "gpu/ops/rope.cuh"
#include "gpu/provider.hpp"

namespace harken::gpu {
namespace {

template <typename P>
__device__ void copy_row(const Rows& source, HeadRow from, const Rows& target, HeadRow to) {
  const PackedRow<P> in(source, from), out(target, to);
  for_packs<P>(source.columns, [&](int32_t column) { out[column] = in[column]; });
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
      rotate_row<P>(append.rotary, position, append.k, place, problem.k, {k_slot.page, k_slot.row, place.head});
      copy_row<P>(append.v, place, problem.v, {v_slot.page, v_slot.row, place.head});
    } else {
      const int64_t position = int64_t{first} + (append.rotary.queries_advance ? place.row : 0);
      rotate_row<P>(append.rotary, position, append.q, place, problem.q, place);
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

}  // namespace

void GpuProvider::append(const Problem& problem, const Append& append, void* stream) const {
  // A wide pack is rotated whole or not at all, and its partners are in itself or in one other pack. The rotated
  // queries are contiguous, so they are aligned if the caller's are.
  const Rotary& rotary = append.rotary;
  const int32_t span_bytes = (rotary.interleaved ? 2 * rotary.pairs : rotary.pairs) * dtype_bytes(problem.dtype);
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

}  // namespace harken::gpu
