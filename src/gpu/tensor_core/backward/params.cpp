#include "gpu/tensor_core/backward/params.hpp"

namespace harken::tensor_core {
namespace {

// Hands out consecutive pieces of a workspace.
class Allotter {
 public:
  explicit Allotter(void* workspace) : start_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <typename T>
  T* take(size_t count) {
    constexpr size_t kAlignment = 256;
    auto* piece = reinterpret_cast<T*>(start_ + used_);  // NOLINT(*-int-to-ptr): the start may be null.
    used_ += divide_up(count * sizeof(T), kAlignment) * kAlignment;
    return piece;
  }

  // Contiguous, with rows padded to a multiple of eight columns.
  template <typename T>
  Rows take_like(Rows rows, int32_t copies = 1) {
    rows.pages *= copies;
    rows.columns = divide_up(rows.columns, 8) * 8;
    rows.column_stride = 1;
    rows.head_stride = rows.columns;
    rows.row_stride = rows.heads * rows.head_stride;
    rows.page_stride = rows.rows * rows.row_stride;
    rows.data = take<T>(rows.pages * rows.page_stride);
    return rows;
  }

  size_t used() const { return used_; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

// A tensor map holds positive strides below 2^40 bytes.
bool loads_in_place(const Rows& rows) {
  const auto fits = [](int32_t extent, int64_t stride) {
    return extent == 1 || (stride > 0 && stride < (int64_t{1} << 39));
  };
  return rows.empty() || (is_aligned(rows) && fits(rows.pages, rows.page_stride) && fits(rows.rows, rows.row_stride) &&
                          fits(rows.heads, rows.head_stride));
}

}  // namespace

Backward::Backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                   const BackwardTiling& tiling, void* workspace)
    : problem(problem),
      gradients(gradients),
      dropout(dropout),
      dropout_gain(dropout.gain()),
      scoring(make_scoring(problem)),
      tiling(tiling),
      group(problem.group_size()),
      parts(problem.indexed() ? 1 : count_parts(problem, tiling)),
      dq_slabs(divide_up(problem.q.columns, kSlabColumns)),
      query_rows(divide_up<size_t>(static_cast<size_t>(problem.q.pages) * problem.q.rows, 8) * 8),
      semaphores_per_head(query_rows / tiling.rows + problem.sequences + 1) {
  const size_t heads = problem.q.heads, kv_heads = problem.k.heads;
  Allotter memory(workspace);
  dq_sums = memory.take<float>(heads * dq_slabs * query_rows * kSlabColumns);
  if (gradients.deterministic) semaphores = memory.take<uint32_t>(2 * heads * semaphores_per_head);
  counters = memory.take<Counters>(1);
  stats = memory.take<float>(heads * kMostStats * query_rows);
  if (problem.ragged()) {
    const size_t whole_tiles = static_cast<size_t>(problem.k.pages) * (problem.k.rows / tiling.keys);
    tiles = memory.take<KeyTile>(kv_heads * (whole_tiles + problem.sequences));
  }
  if (parts > 1 || problem.indexed() || !is_aligned(gradients.dk) || !is_aligned(gradients.dv)) {
    dk_sums = memory.take_like<float>(problem.k, static_cast<int32_t>(parts));
    dv_sums = memory.take_like<float>(problem.v, static_cast<int32_t>(parts));
  }
  for (Rows* input : {&this->problem.q, &this->problem.k, &this->problem.v, &this->gradients.dout}) {
    if (!loads_in_place(*input)) *input = memory.take_like<uint16_t>(*input);
  }
  workspace_bytes = memory.used();
}

}  // namespace harken::tensor_core
