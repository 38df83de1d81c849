// The hopper provider: bf16 and fp16 on sm_90a.
#include "cuda/provider.hpp"

#include <algorithm>

#include "providers/hopper/params.hpp"

namespace harken {
namespace hopper {
namespace {

cuda::Tiling tiling_of(const Shape& shape, const Problem& problem) {
  return {shape.rows(), shape.keys, shape.head_dim_v, gpu::gpus()[problem.device.index].multiprocessors};
}

Kind kind_of(const Params& params, bool general) {
  if (general) return kGeneral;
  const Problem& problem = params.problem;
  const bool lean = params.even_batch.items == 0 && !params.may_gather && problem.sequences <= cuda::kKeptSequences;
  const bool decodes = lean && seems_to_decode(problem) && problem.out_remainder == nullptr;
  if (cuda::needs_modifiers(problem)) return decodes ? kModifiedDecode : kModified;
  return decodes ? kDecode : lean ? kLean : kPlain;
}

// The kernel for few keys loads every slab of a tile, by TMA alone.
bool suits_short(const Problem& problem, const ShortShape& shape, int multiprocessors) {
  if (problem.ragged() || problem.window.left != Window::kUnbounded || kConsumerRows % problem.group_size() != 0 ||
      smaller(problem.q.columns, problem.v.columns) <= shape.head_dim - kSlabColumns) {
    return false;
  }
  const int64_t items = int64_t{problem.sequences} * problem.k.heads *
                        cuda::count_row_tiles(problem.q.rows, problem.group_size(), kConsumerRows);
  return items <= smaller<int64_t>(int64_t{shape.most_items} * multiprocessors, INT32_MAX) &&
         cuda::item_cost(dense_sequence(problem, 0), problem.window, kShortTileKeys) <= kMostShortItemTiles;
}

// Says whether it has run the call.
bool try_short(const Problem& problem, const Shape& shape, const Resources& resources) {
  const auto* own = std::ranges::find(kShortShapes, shape.head_dim, &ShortShape::head_dim);
  const int multiprocessors = gpu::gpus()[problem.device.index].multiprocessors;
  if (own == kShortShapes.end() || !suits_short(problem, *own, multiprocessors)) return false;
  const cuda::Tiling tiling = {kConsumerRows, kShortTileKeys, own->head_dim, own->blocks * multiprocessors};
  const Params params(problem, {}, tiling, resources);
  if (params.even_batch.items == 0 || params.may_gather || params.q.box_rows == 0) return false;
  const auto launch = problem.dtype == HARKEN_FLOAT16 ? launch_short<HARKEN_FLOAT16> : launch_short<HARKEN_BFLOAT16>;
  launch(own - kShortShapes.begin(), params, static_cast<cudaStream_t>(resources.stream));
  return true;
}

template <harken_dtype kType>
constexpr std::array kLaunchers = {launch_forward<kType, kDecode>,   launch_forward<kType, kLean>,
                                   launch_forward<kType, kPlain>,    launch_forward<kType, kModifiedDecode>,
                                   launch_forward<kType, kModified>, launch_forward<kType, kGeneral>};

template <harken_dtype kType>
constexpr std::array kBackwardLaunchers = {launch_backward<kType, false>, launch_backward<kType, true>};

class HopperProvider final : public cuda::TensorCoreProvider {
 public:
  HopperProvider() : TensorCoreProvider(90, 90) {}

  const char* name() const override { return "hopper"; }
  int rank() const override { return 100; }

  // No kind of kernel has larger tiles than these.
  size_t workspace_bytes(const Problem& problem) const override {
    return cuda::workspace_bytes(problem, tiling_of(kShapes[cuda::choose_shape(kShapes, problem)], problem));
  }

 private:
  void launch_forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const override {
    const size_t index = cuda::choose_shape(kShapes, problem);
    const bool general = cuda::needs_rare_paths(problem, dropout);
    if (!general && !cuda::needs_modifiers(problem) && try_short(problem, kShapes[index], resources)) return;
    const cuda::Tiling tiling = tiling_of(shape_of(index, general ? kGeneral : kPlain), problem);
    const Params params(problem, dropout, tiling, resources);
    const auto launch = (problem.dtype == HARKEN_FLOAT16 ? kLaunchers<HARKEN_FLOAT16>
                                                         : kLaunchers<HARKEN_BFLOAT16>)[kind_of(params, general)];
    const uint32_t most_items = params.even_batch.items > 0 ? params.even_batch.items : UINT32_MAX;
    launch(index, params, smaller<uint32_t>(most_items, tiling.blocks), static_cast<cudaStream_t>(resources.stream));
  }

  void launch_backward(const cuda::Backward& backward, cudaStream_t stream) const override {
    const bool general = cuda::needs_general_backward(backward.problem, backward.dropout);
    const auto launch =
        (backward.problem.dtype == HARKEN_FLOAT16 ? kBackwardLaunchers<HARKEN_FLOAT16>
                                                  : kBackwardLaunchers<HARKEN_BFLOAT16>)[general ? 1 : 0];
    launch(cuda::choose_backward_shape(kBackwardShapes, backward.problem), BackwardParams(backward), stream);
  }

  cuda::BackwardTiling backward_tiling(const Problem& problem, bool general) const override {
    const BackwardShape shape = backward_shape_of(cuda::choose_backward_shape(kBackwardShapes, problem), general);
    return {kConsumerRows, shape.keys(), gpu::gpus()[problem.device.index].multiprocessors};
  }
};

}  // namespace
}  // namespace hopper

const Provider& hopper_provider() {
  static const hopper::HopperProvider kProvider;
  return kProvider;
}

}  // namespace harken
