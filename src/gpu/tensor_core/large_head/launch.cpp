#include "gpu/tensor_core/large_head/launch.hpp"

namespace harken::tensor_core {
namespace {

Rows columns_of(Rows rows, harken_dtype dtype, int32_t first, int32_t most) {
  rows.columns = clamped(rows.columns - first, 0, most);
  if (rows.columns > 0 && rows.data != nullptr)
    rows.data = static_cast<char*>(rows.data) + first * rows.column_stride * dtype_bytes(dtype);
  return rows;
}

Problem as_scheduled(const Problem& problem) {
  if (!problem.indexed()) return problem;
  const int32_t unit_heads = smaller(problem.key_indices.heads_of_a_list, problem.group_size());
  Problem queries;
  queries.device = problem.device;
  queries.dtype = problem.dtype;
  queries.sequences = problem.q.pages * problem.q.rows;
  queries.q = {.rows = 1, .heads = problem.q.heads};
  queries.k = {.rows = problem.listed_keys(), .heads = problem.q.heads / unit_heads};
  queries.key_indices = problem.key_indices;
  queries.attn_mask = problem.attn_mask;
  queries.v.columns = problem.v.columns;
  queries.out = problem.out;
  queries.out_remainder = problem.out_remainder;
  queries.lse = problem.lse;
  queries.scale = problem.scale;
  queries.softcap = problem.softcap;
  queries.alibi_slopes = problem.alibi_slopes;
  queries.sinks = problem.sinks;
  queries.fp8 = problem.fp8;
  queries.q_descale = problem.q_descale;
  queries.k_descale = problem.k_descale;
  queries.v_descale = problem.v_descale;
  queries.invariance = HARKEN_INVARIANCE_TOKEN;  // Chunks at fixed places, so that a list's padding changes no bit.
  return queries;
}

Launch half_launch(const Problem& problem, const Dropout& dropout, const Tiling& tiling, const Resources& resources,
                   int half) {
  Launch launch(problem, dropout, tiling, resources);
  launch.problem.out = columns_of(problem.out, problem.dtype, half * tiling.columns_v, tiling.columns_v);
  if (half == 0) return launch;
  launch.problem.lse.data = nullptr;
  if (launch.problem.out_remainder != nullptr) launch.problem.out_remainder += tiling.columns_v;
  if (launch.workspace != nullptr) launch.workspace += chunk_workspace_bytes(tiling);
  return launch;
}

bool v_is_in_k(const Problem& problem) {
  const Rows &k = problem.k, &v = problem.v;
  return v.data == k.data && v.columns <= k.columns && problem.v_table == problem.k_table && v.pages == k.pages &&
         v.page_stride == k.page_stride && v.row_stride == k.row_stride && v.column_stride == k.column_stride &&
         (k.heads == 1 || v.head_stride == k.head_stride);
}

bool are_same(const Descale& a, const Descale& b) {
  return a.data == b.data && a.number == b.number && a.sequence_stride == b.sequence_stride &&
         a.head_stride == b.head_stride;
}

}  // namespace

LargeHeadLaunch::LargeHeadLaunch(const Problem& given, const Dropout& dropout, const Tiling& tiling,
                                 const Resources& resources, bool has_chunks)
    : LargeHeadLaunch(given, as_scheduled(given), dropout, tiling, resources, has_chunks) {}

LargeHeadLaunch::LargeHeadLaunch(const Problem& given, const Problem& scheduled, const Dropout& dropout,
                                 const Tiling& tiling, const Resources& resources, bool has_chunks)
    : halves{half_launch(scheduled, dropout, tiling, resources, 0),
             half_launch(scheduled, dropout, tiling, resources, 1)},
      problem(given),
      page_size(larger(given.k.rows, 1)),
      q(given.has_qv() ? given.qv : columns_of(given.q, given.dtype, 0, 2 * tiling.columns_v)),
      q_tail(columns_of(given.q, given.dtype, given.has_qv() ? 0 : 2 * tiling.columns_v, kSlabColumns)),
      keys{given.has_qv() ? given.v : columns_of(given.k, given.kv_dtype(), 0, 2 * tiling.columns_v), given.has_qv()},
      tail{columns_of(given.k, given.kv_dtype(), given.has_qv() ? 0 : 2 * tiling.columns_v, kSlabColumns)},
      values{given.v, true},
      values_are_keys(given.has_qv() || v_is_in_k(given)),
      aligned(is_aligned(q) && (q_tail.columns == 0 || is_aligned(q_tail)) && given.k.is_wide(given.kv_dtype()) &&
              (given.v.is_wide(given.kv_dtype()) || (values_are_keys && !given.has_qv()))) {
  if (has_chunks || workspace_bytes(scheduled, tiling) > 0)
    split_rows = halves[0].workspace + 2 * chunk_workspace_bytes(tiling);
}

void LargeHeadLaunch::use_for_jobs(const PrefixPlan& plan) {
  for (const int half : {0, 1}) halves[half].workspace = plan.partials_of(half);
  jobs = plan.queue;
}

Refusal large_head_refusal(const Problem& problem) {
  const Features& needs = problem.features;
  if (problem.has_qv() && !are_same(problem.k_descale, problem.v_descale))
    return "it has no qv beside two different descales";
  if (problem.has_qv() && needs.has(Feature::kDropoutMask)) return "it has no s_dmask with qv";
  if (problem.has_qv() && problem.q.columns > kSlabColumns) return "it has no qv beside a q of over 64 columns";
  if (int64_t{problem.q.pages} * problem.q.rows > INT32_MAX)
    return "it takes fewer than 2^31 queries with head sizes over 256, qv or key_indices";
  return std::nullopt;
}

size_t large_head_workspace_bytes(const Problem& problem, const Tiling& tiling, bool has_chunks) {
  if (!has_chunks && workspace_bytes(as_scheduled(problem), tiling) == 0) return 0;
  return 2 * chunk_workspace_bytes(tiling) + kMostSplitRows * kSplitRowsBytes;
}

}  // namespace harken::tensor_core
