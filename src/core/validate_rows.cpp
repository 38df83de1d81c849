// The checks of the operations that only move or mix rows.
#include "core/read_tensor.hpp"
#include "core/validate.hpp"

namespace harken {
namespace {

// Engines pad their keys and values, so rows past the last slot are left out.
Rows read_slot_rows(const Argument& tensor, const Argument& key, const Argument& slots) {
  Rows rows = read_input(tensor, key, 3, "[tokens, heads, head_size]");
  if (rows.rows < slots.size(0)) {
    fail_invalid(tensor.name(), " has ", rows.rows, " rows but ", slots.name(), " has ", slots.size(0), " slots");
  }
  rows.rows = slots.count(0);
  return rows;
}

}  // namespace

Scatter validate(const harken_scatter_args& args) {
  const Argument key(args.key, "key"), value(args.value, "value"), slots(args.slot_mapping, "slot_mapping");
  const Argument key_cache(args.key_cache, "key_cache"), value_cache(args.value_cache, "value_cache");
  key.require_floats(key);
  slots.require_integers(key);
  if (slots.rank() != 1) slots.fail_shape("[tokens]");

  const Rows k = read_slot_rows(key, key, slots);
  const Rows v = read_slot_rows(value, key, slots);
  value.require_shape({value.size(0), k.heads, v.columns});
  const Rows k_cache = read_input(key_cache, key, 4, "[pages, page_size, heads, head_size]");
  key_cache.require_shape({k_cache.pages, k_cache.rows, k.heads, k.columns});
  Rows like_k_cache = k_cache;
  like_k_cache.columns = v.columns;
  const Rows v_cache = read_like(value_cache, key, 4, like_k_cache);
  key_cache.require_writable();
  value_cache.require_writable();
  return {key.device(), key.dtype(), k, v, k_cache, v_cache, indices_of(slots)};
}

Merge validate(const harken_merge_args& args) {
  const Argument out_a(args.out_a, "out_a"), out(args.out, "out"), lse(args.lse, "lse");
  const int rank = out_a.rank() == 3 ? 3 : 4;
  const Rows like =
      read_input(out_a, out_a, rank, "[batch, seqlen_q, heads, head_size] or [total_q, heads, head_size]");
  const Argument remainders[] = {{args.out_a_remainder, "out_a_remainder"},
                                 {args.out_b_remainder, "out_b_remainder"},
                                 {args.out_remainder, "out_remainder"}};
  const bool has_remainders = std::ranges::any_of(remainders, &Argument::given);
  const auto read_state = [&](const Argument& state_out, const Argument& state_lse, const Argument& remainder) {
    return AttentionState{read_like(state_out, out_a, rank, like), read_lse(state_lse, out_a, like),
                          has_remainders ? read_remainder(remainder, state_out) : nullptr};
  };
  const Merge merge{out_a.device(), out_a.dtype(), read_state(out_a, {args.lse_a, "lse_a"}, remainders[0]),
                    read_state({args.out_b, "out_b"}, {args.lse_b, "lse_b"}, remainders[1]),
                    read_state(out, lse, remainders[2])};
  out.require_writable();
  lse.require_writable();
  return merge;
}

}  // namespace harken
