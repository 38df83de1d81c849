// The checks of the operations that only move or mix rows.
#include "core/read_tensor.hpp"
#include "core/validate.hpp"
#include "core/validate_types.hpp"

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

Scatter read_scatter(const Call& call) {
  const Argument &key = call.key, &value = call.value, &slots = call.slot_mapping;
  const Argument &key_cache = call.key_cache, &value_cache = call.value_cache;
  key.require_floats_or_fp8(key);
  slots.require_integers(key);
  if (slots.rank() != 1) slots.fail_shape("[tokens]");

  require_with(value, value_cache);
  require_with(value_cache, value);
  require_with(call.v_descale, value_cache);

  const Rows k = read_slot_rows(key, key, slots);
  const Rows k_cache = read_input(key_cache, key, 4, "[pages, page_size, heads, head_size]");
  key_cache.require_shape({k_cache.pages, k_cache.rows, k.heads, k.columns});
  Rows v, v_cache;
  if (value.given()) {
    v = read_slot_rows(value, key, slots);
    value.require_same_dtype(key);
    value.require_shape({value.size(0), k.heads, v.columns});
    Rows like_k_cache = k_cache;
    like_k_cache.columns = v.columns;
    v_cache = read_like(value_cache, key_cache, 4, like_k_cache);
  }
  Scatter scatter{key.device(),     read_stored_type(key, key_cache), k, v, k_cache, v_cache, indices_of(slots),
                  key_cache.dtype()};
  read_descales(call, scatter);
  return scatter;
}

Merge read_merge(const Call& call) {
  const Argument& out_a = call.out_a;
  out_a.require_floats(out_a);
  const int rank = out_a.rank() == 3 ? 3 : 4;
  const Rows like =
      read_input(out_a, out_a, rank, "[batch, seqlen_q, heads, head_size] or [total_q, heads, head_size]");
  const bool has_remainders =
      call.out_a_remainder.given() || call.out_b_remainder.given() || call.out_remainder.given();
  const auto read_state = [&](const Argument& state_out, const Argument& state_lse, const Argument& remainder) {
    return AttentionState{read_like(state_out, out_a, rank, like), read_lse(state_lse, out_a, like),
                          has_remainders ? read_remainder(remainder, state_out) : nullptr};
  };
  return {out_a.device(), out_a.dtype(), read_state(out_a, call.lse_a, call.out_a_remainder),
          read_state(call.out_b, call.lse_b, call.out_b_remainder), read_state(call.out, call.lse, call.out_remainder)};
}

}  // namespace harken
