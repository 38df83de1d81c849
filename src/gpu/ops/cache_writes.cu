// The kernels that write a KV cache, for every GPU provider. A team of threads takes one head of one token at a time.
#include "gpu/ops/store_row.cuh"
#include "gpu/provider.hpp"

namespace harken::gpu {
namespace {

// The rows of the new keys come first, then those of the queries. Both are packs of P.
template <typename P, bool kQuantises>
__global__ void append_rows(const Problem problem, const Append append) {
  const int64_t keys = count_head_rows(append.k);
  for_head_rows(keys + count_head_rows(append.q), [&](int64_t index) {
    const bool is_key = index < keys;
    const HeadRow place = is_key ? nth_head_row(append.k, index) : nth_head_row(append.q, index - keys);
    const Sequence sequence = cached_sequence(problem, place.page);
    const int32_t first = first_new_position(problem, sequence);
    if (!is_key) {
      const int64_t position = int64_t{first} + (append.rotary.queries_advance ? place.row : 0);
      store_row<P, false>(append.q, place, problem.q, place, {problem.fp8, problem.q_descale, place.page},
                          first == kNoPosition ? nullptr : &append.rotary, position);
    } else if (first != kNoPosition) {
      const int32_t position = first + place.row;
      const Slot k_slot = slot_at(problem.k, problem.k_table, sequence, position);
      const Slot v_slot = slot_at(problem.v, problem.v_table, sequence, position);
      if (k_slot.page == kBadPage || v_slot.page == kBadPage) return;
      store_row<P, kQuantises>(append.k, place, problem.k, {k_slot.page, k_slot.row, place.head},
                               {problem.fp8, problem.k_descale, place.page}, &append.rotary, position);
      store_row<P, kQuantises>(append.v, place, problem.v, {v_slot.page, v_slot.row, place.head},
                               {problem.fp8, problem.v_descale, place.page});
    }
  });
}

template <typename P, bool kQuantises>
__global__ void scatter_rows(const Scatter scatter) {
  for_head_rows(count_head_rows(scatter.k), [&](int64_t index) {
    const HeadRow from = nth_head_row(scatter.k, index);
    const Slot slot = scatter.slot_of(from.row);
    if (slot.page == kBadPage) return;
    const HeadRow to{slot.page, slot.row, from.head};
    store_row<P, kQuantises>(scatter.k, from, scatter.k_cache, to, {scatter.cache_dtype, scatter.k_descale, 0});
    store_row<P, kQuantises>(scatter.v, from, scatter.v_cache, to, {scatter.cache_dtype, scatter.v_descale, 0});
  });
}

// Calls `body` with a pack of the rows' type, and whether they are quantised as a constant.
template <typename Body>
void with_conversion(harken_dtype rows, harken_dtype cache, bool wide, Body body) {
  if (rows != cache) return with_pack(rows, wide, [&](auto pack) { body(pack, std::true_type{}); });
  if (!is_fp8(rows)) return with_pack(rows, wide, [&](auto pack) { body(pack, std::false_type{}); });
  with_dtype<HARKEN_FLOAT8_E4M3, HARKEN_FLOAT8_E5M2>(rows, [&](auto type) {
    using Type = Element<decltype(type)::value>;
    wide ? body(Pack<Type>{}, std::false_type{}) : body(Pack<Type, 1>{}, std::false_type{});
  });
}

// For queries and new keys of append.dtype, which go to tensors of `cache_dtype` if they are keys.
void launch_append(const Problem& problem, const Append& append, harken_dtype cache_dtype, void* stream) {
  if (append.empty()) return;
  // A wide pack is rotated whole or not at all, and its partners are in itself or in one other pack. The rotated
  // queries are contiguous, so they are aligned if the caller's are.
  const Rotary& rotary = append.rotary;
  const int32_t span_bytes = (rotary.interleaved ? 2 * rotary.pairs : rotary.pairs) * dtype_bytes(append.dtype);
  const bool wide = span_bytes % kWideBytes == 0 && take_wide_packs(append.dtype, {&append.q, &append.k, &append.v}) &&
                    take_wide_packs(cache_dtype, {&problem.k, &problem.v});
  const int64_t rows = count_head_rows(append.k) + count_head_rows(append.q);
  with_conversion(append.dtype, cache_dtype, wide, [&](auto pack, auto quantises) {
    launch_teams(append_rows<decltype(pack), decltype(quantises)::value>, problem.device, stream, rows, problem,
                 append);
  });
}

}  // namespace

void GpuProvider::append(const Problem& problem, const Append& append, void* stream) const {
  if (append.dtype == problem.q_dtype()) return launch_append(problem, append, problem.kv_dtype(), stream);
  Append keys = append, queries = append;
  keys.q = queries.k = queries.v = {};
  queries.dtype = problem.q_dtype();
  launch_append(problem, keys, problem.kv_dtype(), stream);
  launch_append(problem, queries, queries.dtype, stream);
}

void GpuProvider::scatter(const Scatter& scatter, void* stream) const {
  const bool wide = take_wide_packs(scatter.dtype, {&scatter.k, &scatter.v}) &&
                    take_wide_packs(scatter.cache_dtype, {&scatter.k_cache, &scatter.v_cache});
  with_conversion(scatter.dtype, scatter.cache_dtype, wide, [&](auto pack, auto quantises) {
    launch_teams(scatter_rows<decltype(pack), decltype(quantises)::value>, scatter.device, stream,
                 count_head_rows(scatter.k), scatter);
  });
}

}  // namespace harken::gpu
