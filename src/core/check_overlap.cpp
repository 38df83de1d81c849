#include "core/check_overlap.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/overlap.hpp"

namespace harken {
namespace {

// The first `written` tensors must overlap neither themselves nor any other. With `first_two_agree`, those two get the
// same values wherever they meet.
template <size_t kCount>
void require_apart(const Argument (&tensors)[kCount], size_t written, bool first_two_agree = false) {
  std::array<ByteSpan, kCount> spans;
  std::ranges::transform(tensors, spans.begin(), [](const Argument& tensor) { return ByteSpan(tensor); });
  for (size_t own = 0; own < written; ++own) {
    if (overlaps_itself(tensors[own])) {
      fail_invalid(tensors[own].name(), " has shape ", ShapeText{tensors[own].shape()}, " and strides ",
                   ShapeText{tensors[own].strides()}, "; an output must not overlap itself");
    }
    for (size_t other = own == 0 && first_two_agree ? 2 : own + 1; other < kCount; ++other) {
      if (!spans[own].meets(spans[other]) || !overlap(tensors[own], tensors[other])) continue;
      fail_invalid(tensors[own].name(), " overlaps ", tensors[other].name(), " in memory, and the call writes ",
                   tensors[own].name(), "; expected separate tensors, or slices that share no element");
    }
  }
}

ptrdiff_t bytes_between(const Argument& from, const Argument& to) {
  return static_cast<ptrdiff_t>(reinterpret_cast<uintptr_t>(to.data()) - reinterpret_cast<uintptr_t>(from.data()));
}

bool steps_alike(const Argument& a, const Argument& b) {
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

// Whether V's cache is some columns of K's, from `least_column` on, and the new values the same columns of the new
// keys.
bool values_are_in_keys(const Argument& k, const Argument& v, const Argument& k_cache, const Argument& v_cache,
                        int64_t least_column) {
  const auto column_of = [](const Argument& whole, const Argument& part) -> int64_t {
    const int last = whole.rank() - 1;
    const int64_t step = whole.stride(last) * whole.element_bytes(), bytes = bytes_between(whole, part);
    const int64_t column = step == 0 ? 0 : bytes / step;
    return steps_alike(part, whole) && column * step == bytes && column + part.size(last) <= whole.size(last) ? column
                                                                                                              : -1;
  };
  const int64_t column = column_of(k_cache, v_cache);
  return column >= least_column && column == column_of(k, v);
}

}  // namespace

void check_overlap(const harken_forward_args& args, const harken_options& options) {
  const ForwardArguments call(args);
  require_apart({call.out,
                 call.lse,
                 call.s_dmask,
                 call.out_remainder,  //
                 call.q,
                 call.k,
                 call.v,
                 call.cu_seqlens_q,
                 call.cu_seqlens_k,
                 call.seqused_k,
                 call.block_table,
                 call.v_block_table,
                 {options.alibi_slopes, "alibi_slopes"},
                 {options.learnable_sink, "learnable_sink"},
                 {options.dropout_seed, "dropout_seed"}},
                4);
}

void check_overlap(const harken_backward_args& args, const harken_options& options) {
  const ForwardArguments call(args);
  require_apart({{args.dq, "dq"},
                 {args.dk, "dk"},
                 {args.dv, "dv"},
                 {args.dsink, "dsink"},  //
                 call.q,
                 call.k,
                 call.v,
                 call.out,
                 call.lse,
                 call.out_remainder,
                 {args.dout, "dout"},
                 {args.dlse, "dlse"},
                 call.cu_seqlens_q,
                 call.cu_seqlens_k,
                 call.seqused_k,
                 {options.alibi_slopes, "alibi_slopes"},
                 {options.learnable_sink, "learnable_sink"},
                 {options.dropout_seed, "dropout_seed"}},
                4);
}

void check_overlap(const harken_kvcache_args& args, const harken_options& options) {
  const ForwardArguments call(args);
  const Argument slopes(options.alibi_slopes, "alibi_slopes"), sinks(options.learnable_sink, "learnable_sink");
  if (!call.new_k.given() || call.new_k.empty()) {
    return require_apart(
        {call.out, call.lse, call.q, call.k, call.v, call.rotary_cos, call.rotary_sin, call.cache_seqlens,
         call.cache_batch_idx, call.cache_leftpad, call.block_table, call.v_block_table, slopes, sinks},
        2);
  }
  // With a table of its own, V may lie in other pages of K's pool.
  const Argument &table = call.block_table, &v_table = call.v_block_table;
  const bool has_own_pages = v_table.given() && !(v_table.data() == table.data() && steps_alike(v_table, table));
  const int64_t turned_columns = call.rotary_cos.given() ? 2 * call.rotary_cos.size(1) : 0;
  require_apart({call.k, call.v, call.out, call.lse,  //
                 call.q, call.new_k, call.new_v, call.rotary_cos, call.rotary_sin, call.cache_seqlens,
                 call.cache_batch_idx, call.cache_leftpad, table, v_table, slopes, sinks},
                4, has_own_pages || values_are_in_keys(call.new_k, call.new_v, call.k, call.v, turned_columns));
}

void check_overlap(const harken_scatter_args& args) {
  const Argument key(args.key, "key"), value(args.value, "value"), slots(args.slot_mapping, "slot_mapping");
  const Argument key_cache(args.key_cache, "key_cache"), value_cache(args.value_cache, "value_cache");
  if (slots.empty()) return;
  require_apart({key_cache, value_cache, key, value, slots}, 2,
                values_are_in_keys(key, value, key_cache, value_cache, 0));
}

void check_overlap(const harken_merge_args& args) {
  require_apart({{args.out, "out"},
                 {args.lse, "lse"},
                 {args.out_remainder, "out_remainder"},  //
                 {args.out_a, "out_a"},
                 {args.lse_a, "lse_a"},
                 {args.out_a_remainder, "out_a_remainder"},
                 {args.out_b, "out_b"},
                 {args.lse_b, "lse_b"},
                 {args.out_b_remainder, "out_b_remainder"}},
                3);
}

}  // namespace harken
