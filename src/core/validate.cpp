#include "core/validate.hpp"

#include <cmath>
#include <string>

#include "core/check_values.hpp"
#include "core/read_tensor.hpp"
#include "core/validate_types.hpp"

namespace harken {
namespace {

// Dense, packed and paged calls are told apart by which arguments are there.
void check_form(const Call& call) {
  require_with(call.cu_seqlens_k, call.cu_seqlens_q);
  require_with(call.block_table, call.cu_seqlens_q);
  require_with(call.v_block_table, call.block_table);
  if (call.cu_seqlens_q.given() && !call.cu_seqlens_k.given() &&
      !(call.block_table.given() && call.seqused_k.given())) {
    fail_invalid(call.cu_seqlens_k.name(), " is missing; only a call with both ", call.block_table.name(), " and ",
                 call.seqused_k.name(), " can do without it");
  }
}

void check_cache_form(const Call& call) {
  require_with(call.v, call.k);
  require_with(call.rotary_cos, call.rotary_sin);
  require_with(call.rotary_sin, call.rotary_cos);
  require_with(call.rotary_cos, call.k);
  require_with(call.v_block_table, call.block_table);
  if (!call.cache_seqlen) require_with(call.k, call.cache_seqlens);
  if (call.cache_seqlen && call.cache_seqlens.given()) {
    fail_invalid(call.cache_seqlens.name(), " and cache_seqlen are both given; expected at most one");
  }
  for (const Argument* argument : {&call.cache_batch_idx, &call.cache_leftpad}) {
    if (argument->given() && call.block_table.given()) {
      fail_invalid(argument->name(), " is for a contiguous cache, but ", call.block_table.name(), " makes it paged");
    }
  }
}

void read_inputs(const Call& call, Problem& problem) {
  const Argument &q = call.q, &k = call.keys(), &v = call.values();
  const bool dense = !call.cu_seqlens_q.given();
  const bool paged = call.block_table.given();
  problem.q = dense ? read_input(q, q, 4, "[batch, seqlen_q, heads, head_size]")
                    : read_input(q, q, 3, "[total_q, heads, head_size]");
  const int key_rank = dense || paged ? 4 : 3;
  const char* key_layout = paged   ? "[pages, page_size, heads, head_size] with a block table"
                           : dense ? "[batch, seqlen_k, heads, head_size]"
                                   : "[total_k, heads, head_size] without a block table";
  problem.k = read_input(k, q, key_rank, key_layout);
  problem.v = read_input(v, q, key_rank, key_layout);
  problem.device = q.device();
  read_types(call, problem);

  const bool too_few = problem.k.pages < problem.q.pages && !call.cache_batch_idx.given();
  if (dense && !paged && (call.is(op::kCache) ? too_few : problem.k.pages != problem.q.pages)) {
    fail_invalid(k.name(), " has batch size ", problem.k.pages, " but ", q.name(), " has batch size ", problem.q.pages);
  }
  if (problem.k.columns != problem.q.columns) {
    fail_invalid(k.name(), " has head size ", problem.k.columns, " but ", q.name(), " has head size ",
                 problem.q.columns);
  }
  if (problem.q.heads % problem.k.heads != 0) {
    fail_invalid(q.name(), " has ", problem.q.heads, " heads, not a multiple of ", k.name(), "'s ", problem.k.heads);
  }
  if (paged && problem.k.rows == 0) k.fail_shape("a page size of at least 1");

  Rows like_k = problem.k;
  like_k.columns = problem.v.columns;
  if (call.v_block_table.given()) like_k.pages = problem.v.pages;
  read_like(v, k, key_rank, like_k);
}

void read_outputs(const Call& call, Problem& problem) {
  Rows like_q = problem.q;
  like_q.columns = problem.v.columns;
  problem.out = read_like(call.out, problem.q_is_fp8 ? call.out : call.q, call.q.rank(), like_q);
  if (call.lse.given() || call.is(op::kBackward)) problem.lse = read_lse(call.lse, call.q, like_q);
  if (call.out_remainder.given()) problem.out_remainder = read_remainder(call.out_remainder, call.out);
  if (call.qv.given()) problem.qv = read_like(call.qv, call.q, call.q.rank(), like_q);
}

void read_sequences(const Call& call, Problem& problem) {
  const Argument& starts = call.cu_seqlens_q;
  if (!starts.given()) {
    problem.sequences = problem.q.pages;
    return;
  }
  starts.require_integers(call.q);
  if (starts.rank() != 1 || starts.empty()) starts.fail_shape("[batch + 1]");
  problem.sequences = starts.count(0, /*spare=*/1);
  problem.cu_seqlens_q = indices_of(starts);
  problem.cu_seqlens_k = read_indices(call.cu_seqlens_k, call.q, {starts.size(0)});
  problem.max_seqlen_q = static_cast<int32_t>(clamped<int64_t>(call.max_seqlen_q, 0, INT32_MAX));
  problem.max_seqlen_k = static_cast<int32_t>(clamped<int64_t>(call.max_seqlen_k, 0, INT32_MAX));
}

float require_finite(const char* name, float number) {
  if (!std::isfinite(number)) fail_invalid(name, " is ", number, "; expected a finite number");
  return number;
}

// These two flags become part of the window and of the gradients.
constexpr bool has_no_namesake(Feature feature) {
  return feature == Feature::kCausal || feature == Feature::kDeterministic;
}

// Lengths, numbers and flags go by themselves to the member of Problem that has their name, which must exist. The
// parameters are a Call and a Problem, left open so that the other rows compile.
void read_namesakes(const auto& call, auto& problem) {
#define HARKEN_READ(name, kind, readers, writers, gradient, feature)                                \
  if constexpr (FieldKind::kind == FieldKind::kLengths) {                                           \
    problem.name = read_indices(call.name, call.q, {problem.sequences});                            \
  } else if constexpr (FieldKind::kind == FieldKind::kNumber) {                                     \
    problem.name = require_finite(#name, call.name);                                                \
  } else if constexpr (FieldKind::kind == FieldKind::kFlag && !has_no_namesake(Feature::feature)) { \
    problem.name = call.name;                                                                       \
  }
  HARKEN_OPTIONAL_FIELDS(HARKEN_READ)
#undef HARKEN_READ
}

void read_tables(const Call& call, Problem& problem) {
  const Argument& table = call.block_table;
  if (!table.given()) return;
  table.require_integers(call.q);
  if (table.rank() != 2 || table.size(0) != problem.sequences) table.fail_shape('[', problem.sequences, ", width]");
  problem.table_width = table.count(1);
  problem.k_table = indices_of(table);
  problem.v_table = call.v_block_table.given()
                        ? read_indices(call.v_block_table, call.q, {problem.sequences, problem.table_width})
                        : problem.k_table;
}

void read_head_values(const Call& call, Problem& problem) {
  const Argument& q = call.q;
  const int32_t heads = problem.q.heads;
  if (const Argument& slopes = call.alibi_slopes; slopes.given()) {
    slopes.require_floats(q);
    const bool per_sequence = slopes.has_shape({problem.sequences, heads});
    if (!per_sequence && !slopes.has_shape({heads})) {
      slopes.fail_shape('[', heads, "] or [", problem.sequences, ", ", heads, ']');
    }
    problem.alibi_slopes = {slopes.data(), per_sequence ? slopes.stride(0) : 0, slopes.stride(slopes.rank() - 1),
                            slopes.dtype()};
  }
  if (const Argument& sinks = call.learnable_sink; sinks.given()) {
    sinks.require_floats(q);
    sinks.require_shape({heads});
    problem.sinks = {sinks.data(), 0, sinks.stride(0), sinks.dtype()};
  }
}

int32_t window_bound(int64_t size) {
  return size < 0 || size > Window::kUnbounded ? Window::kUnbounded : static_cast<int32_t>(size);
}

void read_scalars(const Call& call, Problem& problem) {
  const double terms = static_cast<double>(problem.q.columns) + problem.qv.columns;
  problem.scale = call.softmax_scale ? *call.softmax_scale : static_cast<float>(1 / std::sqrt(terms));
  require_finite("softmax_scale", problem.scale);
  if (call.softcap < 0) {
    fail_invalid("softcap is ", call.softcap, "; expected a finite number above 0, or 0 for none");
  }
  if (call.window_size) problem.window = {window_bound((*call.window_size)[0]), window_bound((*call.window_size)[1])};
  if (call.causal) problem.window.right = 0;
  if (call.invariance < HARKEN_INVARIANCE_BATCH || call.invariance > HARKEN_INVARIANCE_NONE) {
    fail_invalid("invariance is ", call.invariance, "; expected a harken_invariance");
  }
  problem.invariance = static_cast<harken_invariance>(call.invariance);
}

void require_supported_head_size(const Argument& input, const Rows& rows, int most) {
  if (rows.columns > most) {
    fail_unsupported(input.name(), " has head size ", rows.columns, "; sizes up to ", most, " are supported");
  }
}

void read_new_keys(const Call& call, Problem& problem, Append& append) {
  Rows like = read_input(call.k, call.q, 4, "[batch, seqlen_new, heads, head_size]");
  call.k.require_shape({problem.sequences, like.rows, problem.k.heads, problem.k.columns});
  append.k = like;
  append.dtype = read_stored_type(call.k, call.k_cache);
  like.columns = problem.v.columns;
  if (call.v.given()) append.v = read_like(call.v, call.k, 4, like);

  Cache& cache = problem.cache;
  if (like.rows > cache.most_cached) {
    fail_invalid(call.k.name(), " has ", like.rows, " new keys, but ", call.keys().name(), " holds ", cache.most_cached,
                 " for each sequence");
  }
  cache.appended = like.rows;
  cache.most_cached -= like.rows;
}

RotaryTable rotary_table_of(const Argument& table) {
  return {table.data(), table.stride(0), table.stride(1), table.dtype()};
}

// By the caller's options: a Window cannot tell a very wide bound from none.
bool is_masked(const Call& call) {
  return call.causal || (call.window_size && ((*call.window_size)[0] >= 0 || (*call.window_size)[1] >= 0));
}

void read_rotary(const Call& call, Problem& problem, Append& append) {
  const bool masked = is_masked(call);
  const Argument &cos = call.rotary_cos, &sin = call.rotary_sin;
  const Rows q = problem.q;
  cos.require_floats(call.q);
  sin.require_floats(call.q);
  if (cos.rank() != 2 || cos.size(1) > q.columns / 2) {
    cos.fail_shape("[positions, pairs] with at most ", q.columns / 2, " pairs, half of the head size");
  }
  sin.require_shape({cos.size(0), cos.size(1)});
  if (cos.size(1) == 0) return;

  const int32_t positions = larger(append.k.rows, masked ? q.rows : smaller(q.rows, 1));
  if (cos.size(0) < positions) cos.fail_shape("at least ", positions, " positions");
  Cache& cache = problem.cache;
  cache.most_cached = static_cast<int32_t>(smaller<int64_t>(cache.most_cached, cos.size(0) - positions));
  append.rotary = {rotary_table_of(cos), rotary_table_of(sin), cos.count(1), call.rotary_interleaved, masked};

  // Strides of zero let q's shape describe more than any workspace can hold.
  if (static_cast<double>(q.pages) * q.rows * q.heads * q.columns > 0x1p56) {
    fail_unsupported(call.q.name(), " has shape ", ShapeText{call.q.shape()}, ", which is too large to rotate");
  }
  append.q = q;
  problem.q.data = nullptr;
  problem.q.column_stride = 1;
  problem.q.head_stride = q.columns;
  problem.q.row_stride = problem.q.head_stride * q.heads;
  problem.q.page_stride = q.pages > 0 ? problem.q.row_stride * q.rows : 0;
}

void read_cache(const Call& call, Problem& problem, Append& append) {
  const auto capacity = static_cast<int32_t>(problem.capacity());
  problem.cache = {.given = true,
                   .lengths = read_indices(call.cache_seqlens, call.q, {problem.sequences}),
                   .length = capacity,
                   .most_cached = capacity,
                   .rows = read_indices(call.cache_batch_idx, call.q, {problem.sequences}),
                   .left_pads = read_indices(call.cache_leftpad, call.q, {problem.sequences})};
  if (call.k.given()) read_new_keys(call, problem, append);
  if (call.rotary_cos.given()) read_rotary(call, problem, append);
  if (!call.cache_seqlen) return;
  if (*call.cache_seqlen > problem.cache.most_cached) {
    fail_invalid(call.cache_seqlens.name(), " is ", *call.cache_seqlen, "; expected ",
                 cache_length_limit(problem, call));
  }
  problem.cache.length = static_cast<int32_t>(larger<int64_t>(*call.cache_seqlen, -1));
}

// Those of the fields that are not at their defaults. A field that the operation lacks would be ignored, so it fails.
Features features_of_fields(const Call& call) {
  Features features;
  for_each_field(call, [&](const Field& field, const auto& value) {
    if (!static_cast<bool>(value)) return;
    if (!call.is(field.readers | field.writers))
      fail_invalid(field.name, " is given, but this call has no such argument");
    features = features | field.needs;
  });
  return features;
}

Feature feature_of(Dtype<HARKEN_FLOAT16> /*dtype*/) { return Feature::kFloat16; }
Feature feature_of(Dtype<HARKEN_BFLOAT16> /*dtype*/) { return Feature::kBFloat16; }
Feature feature_of(Dtype<HARKEN_FLOAT32> /*dtype*/) { return Feature::kFloat32; }

// Adds those that no single field stands for, and drops those of options that change nothing.
void settle_features(const Call& call, Problem& problem) {
  Features& features = problem.features;
  features.set(with_dtype<HARKEN_FLOAT16, HARKEN_BFLOAT16, HARKEN_FLOAT32>(problem.dtype,
                                                                           [](auto type) { return feature_of(type); }));
  features.set(Feature::kFp8Keys, problem.fp8 != HARKEN_ABSENT);
  features.set(Feature::kFp8Queries, problem.q_is_fp8);
  features.set(Feature::kBackward, call.is(op::kBackward) || call.will_train);
  features.set(Feature::kCache, call.is(op::kCache));
  features.set(Feature::kTokenInvariance, problem.invariance == HARKEN_INVARIANCE_TOKEN);
  features.set(Feature::kDenseSequsedK, problem.seqused_k.given && !problem.packed());
  features.set(Feature::kLargeHeads, larger(problem.q.columns, problem.v.columns) > kMaxHeadDim);
  const auto [left, right] = problem.window;
  features.set(Feature::kCausal, right == 0);
  features.set(Feature::kWindow, left != Window::kUnbounded || (right != 0 && right != Window::kUnbounded));
  if (problem.v_table == problem.k_table) features.set(Feature::kValueTable, false);
  problem.share_prefixes = problem.share_prefixes && problem.paged();
  features.set(Feature::kSharePrefixes, problem.share_prefixes);
}

void read_attention(const Call& call, Work& work) {
  Problem& problem = work.problem;
  call.is(op::kCache) ? check_cache_form(call) : check_form(call);
  read_inputs(call, problem);
  read_outputs(call, problem);
  read_sequences(call, problem);
  read_namesakes(call, problem);
  read_tables(call, problem);
  read_masks(call, problem);
  read_head_values(call, problem);
  read_scalars(call, problem);
  require_supported_head_size(call.q, problem.q, kMaxKeyDim);
  require_supported_head_size(call.values(), problem.v, kMaxValueDim);
  if (call.is_for_training()) require_gradients(call, problem);
  read_dropout(call, problem, work.dropout);
  if (call.is(op::kCache)) read_cache(call, problem, work.append);
  read_descales(call, problem);
  if (call.is(op::kBackward)) read_gradients(call, problem, work.gradients);
  settle_features(call, problem);
}

}  // namespace

Work validate(const Call& call) {
  Work work;
  work.problem.features = features_of_fields(call);
  if (call.is(op::kAttention)) {
    read_attention(call, work);
  } else if (call.is(op::kScatter)) {
    work.scatter = read_scatter(call);
    work.problem.device = work.scatter.device;
  } else {
    work.merge = read_merge(call);
    work.problem.device = work.merge.device;
  }
  return work;
}

}  // namespace harken
