#include "core/check_overlap.hpp"

#include <array>
#include <cstddef>

#include "core/overlap.hpp"

namespace harken {
namespace {

ptrdiff_t bytes_between(const Argument& from, const Argument& to) {
  return static_cast<ptrdiff_t>(reinterpret_cast<uintptr_t>(to.data()) - reinterpret_cast<uintptr_t>(from.data()));
}

bool steps_alike(const Argument& a, const Argument& b) {
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

// The column of `whole` at which `part` starts, or -1 if it is not some of those columns.
int64_t column_of(const Argument& whole, const Argument& part) {
  const int last = whole.rank() - 1;
  const int64_t step = whole.stride(last) * whole.element_bytes(), bytes = bytes_between(whole, part);
  const int64_t column = step == 0 ? 0 : bytes / step;
  const bool is_inside = column >= 0 && column + part.size(last) <= whole.size(last);
  return steps_alike(part, whole) && column * step == bytes && is_inside ? column : -1;
}

bool has_value_table(const Call& call) {
  const Argument &table = call.block_table, &v_table = call.v_block_table;
  return v_table.given() && !(v_table.data() == table.data() && steps_alike(v_table, table));
}

// Otherwise the queries would attend to values that nobody has stored.
void require_values_among_keys(const Call& call) {
  if (column_of(call.k_cache, call.v_cache) >= 0 && !has_value_table(call)) return;
  fail_invalid(call.k.name(), " needs ", call.v.name(), ", which is missing; only if ", call.v_cache.name(),
               " is a view of some columns of ", call.k_cache.name(), ", in the same pages, can it do without");
}

// Whether V's cache is some columns of K's, from `least_column` on, and the new values the same columns of the new
// keys.
bool values_are_in_keys(const Argument& k, const Argument& v, const Argument& k_cache, const Argument& v_cache,
                        int64_t least_column) {
  const int64_t column = column_of(k_cache, v_cache);
  return column >= least_column && column == column_of(k, v);
}

// Whether K's cache and V's may share memory: they get the same values wherever they meet, or lie in different pages.
bool caches_may_meet(const Call& call) {
  if (call.is(op::kScatter)) {
    return pages_apart(call.key_cache, call.value_cache).value_or(0) != 0 ||
           (values_are_in_keys(call.key, call.value, call.key_cache, call.value_cache, 0) &&
            are_stored_alike(call, call.key, call.key_cache));
  }
  if (!call.v.given()) return true;
  const int64_t rotated_columns = call.rotary_cos.given() ? 2 * call.rotary_cos.size(1) : 0;
  return (call.block_table.given() && pages_apart(call.k_cache, call.v_cache).value_or(0) != 0) ||
         has_value_table(call) ||
         (values_are_in_keys(call.k, call.v, call.k_cache, call.v_cache, rotated_columns) &&
          are_stored_alike(call, call.k, call.k_cache));
}

bool are_the_caches(const Call& call, const Argument& first, const Argument& second) {
  return (&first == &call.k_cache && &second == &call.v_cache) ||
         (&first == &call.key_cache && &second == &call.value_cache);
}

}  // namespace

bool are_stored_alike(const Call& call, const Argument& rows, const Argument& cache) {
  const Argument &k = call.k_descale, &v = call.v_descale;
  if (rows.dtype() == cache.dtype() || (!k.given() && !v.given())) return true;
  if (!k.given() || !v.given() || !std::ranges::equal(k.shape(), v.shape()) || k.device() != v.device()) return false;
  const bool are_numbers = k.rank() == 0 && k.device().type == HARKEN_CPU;
  return are_numbers ? *static_cast<const float*>(k.data()) == *static_cast<const float*>(v.data())
                     : k.data() == v.data() && steps_alike(k, v);
}

std::optional<int64_t> pages_apart(const Argument& k_cache, const Argument& v_cache) {
  const int64_t bytes = bytes_between(k_cache, v_cache), page = k_cache.stride(0) * k_cache.element_bytes();
  if (bytes == 0) return 0;
  if (k_cache.size(0) < 2 || page == 0 || bytes % page != 0 || !steps_alike(v_cache, k_cache)) return std::nullopt;
  return ByteSpan(k_cache).meets(ByteSpan(v_cache)) ? std::optional(bytes / page) : std::nullopt;
}

void check_overlap(const Call& call) {
  if (call.is(op::kScatter) && call.slot_mapping.empty()) return;
  const op::Set doing = call.operation | (call.is(op::kCache) && call.k.given() && !call.k.empty() ? op::kAppend : 0);
  if ((doing & op::kAppend) != 0 && !call.v.given()) require_values_among_keys(call);
  struct Entry {
    const Argument* tensor;
    __int128 begin, end;
    bool is_written;
  };
  std::array<Entry, kFieldCount> storage;
  size_t count = 0;
  for_each_tensor(call, [&](const Field& field, const Argument& tensor) {
    const ByteSpan span(tensor);
    storage[count++] = {&tensor, span.begin, span.end, (field.writers & doing) != 0};
  });

  const auto entries = std::span(storage).first(count);
  for (const Entry& own : entries) {
    if (!own.is_written) continue;
    const Argument& written = *own.tensor;
    if (overlaps_itself(written)) {
      fail_invalid(written.name(), " has shape ", ShapeText{written.shape()}, " and strides ",
                   ShapeText{written.strides()}, "; an output must not overlap itself");
    }
    for (const Entry& other : entries) {
      if ((other.is_written && &other <= &own) || other.end <= own.begin || own.end <= other.begin) continue;
      if (are_the_caches(call, written, *other.tensor) && caches_may_meet(call)) continue;
      if (!overlap(written, *other.tensor)) continue;
      fail_invalid(written.name(), " overlaps ", other.tensor->name(), " in memory, and the call writes ",
                   written.name(), "; expected separate tensors, or slices that share no element");
    }
  }
}

}  // namespace harken
