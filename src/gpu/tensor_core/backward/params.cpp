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

// A kernel that only scales divides the biases instead, whatever attn_mask is.
Scoring backward_scoring(const Problem& problem, const Dropout& dropout) {
  if (needs_general_backward(problem, dropout)) return make_scoring(problem);
  return {.scale = problem.scale, .scale_log2 = problem.scale * kLog2E};
}

}  // namespace

Backward::Backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                   const BackwardTiling& tiling, void* workspace)
    : problem(problem),
      gradients(gradients),
      dropout(dropout),
      dropout_gain(dropout.gain()),
      scoring(backward_scoring(problem, dropout)),
      tiling(tiling),
      group(problem.group_size()),
      parts(walks_key_lists(problem) ? 1 : count_parts(problem, tiling)),
      dq_slabs(divide_up(problem.q.columns, kSlabColumns)),
      query_rows(divide_up<size_t>(static_cast<size_t>(problem.q.pages) * problem.q.rows, 8) * 8),
      semaphores_per_head(query_rows / tiling.rows + problem.sequences + 1),
      chains_dq(parts == 1 && is_aligned(gradients.dq) && is_worth_chaining(problem, tiling)),
      bias_scale(1 / scoring.scale) {
  const size_t heads = problem.q.heads, kv_heads = problem.k.heads;
  const bool has_scores = !problem.q.empty() && !problem.k.empty();
  if (has_scores && needs_step_lists(problem)) lists = StepLists(problem, tiling);
  if (has_scores && gradients.dattn_mask.data != nullptr)
    mask_gradient = MaskGradientPlan(problem, gradients.dattn_mask, tiling.blocks);
  const size_t entries = lists.count() * lists.capacity;

  dense_spacing = spacing_of(dense_sequence(problem, 0));

  Allotter memory(workspace);
  dq_sums = memory.take<float>(heads * dq_slabs * query_rows * kSlabColumns);
  if (gradients.deterministic || chains_dq)
    semaphores = memory.take<uint32_t>(kMostDqPieces * heads * semaphores_per_head);
  if (gradients.deterministic)
    lists.turns_given = memory.take<uint32_t>(lists.runs.count() * lists.kv_heads * lists.places_of_a_run);
  if (problem.indexed()) lists.entries = memory.take<uint32_t>(entries);
  const bool clears_keys = lists.given() && problem.indexed() && problem.index_block.keys % kSubtileRows != 0;
  if (clears_keys)
    lists.named = memory.take<uint8_t>(static_cast<size_t>(lists.kv_heads) * problem.k.pages * problem.k.rows);
  if (mask_gradient.parts > 1) mask_gradient.parts_done = memory.take<uint32_t>(mask_gradient.tiles);
  const auto take_key_sums = [&] {
    dk_sums = memory.take_like<float>(problem.k, static_cast<int32_t>(parts));
    dv_sums = memory.take_like<float>(problem.v, static_cast<int32_t>(parts));
  };
  if (walks_key_lists(problem)) take_key_sums();
  counters = memory.take<Counters>(1);
  if (lists.given()) {
    if (!problem.indexed()) lists.entries = memory.take<uint32_t>(entries);
    if (gradients.deterministic) lists.turns = memory.take<uint32_t>(entries);
    lists.tiles = memory.take<ListedTile>(lists.count());
    lists.sights = memory.take<Range>(2 * lists.runs.count());
    cells = MaskCells(problem.attn_mask, memory.take<uint8_t>(MaskCells(problem.attn_mask, nullptr).bytes()));
  }
  if (mask_gradient.parts > 1) {
    constexpr size_t kTileSums = size_t{MaskGradientPlan::kSize} * MaskGradientPlan::kSize;
    mask_gradient.partials = memory.take<float>(mask_gradient.tiles * mask_gradient.parts * kTileSums);
  }
  stats = memory.take<float>(heads * kMostStats * query_rows);
  if (problem.ragged()) {
    const size_t whole_tiles = static_cast<size_t>(problem.k.pages) * (problem.k.rows / tiling.keys);
    tiles = memory.take<KeyTile>(kv_heads * (whole_tiles + problem.sequences));
  }
  if (!walks_key_lists(problem) && (parts > 1 || !is_aligned(gradients.dk) || !is_aligned(gradients.dv)))
    take_key_sums();
  for (Rows* input : {&this->problem.q, &this->gradients.dout}) {
    if (!loads_in_place(*input)) *input = memory.take_like<uint16_t>(*input);
  }
  for (Rows* input : {&this->problem.k, &this->problem.v}) {
    if (clears_keys || !loads_in_place(*input)) *input = memory.take_like<uint16_t>(*input);
  }
  workspace_bytes = memory.used();
}

}  // namespace harken::tensor_core
