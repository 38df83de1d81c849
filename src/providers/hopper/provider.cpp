// The hopper provider: bf16, fp16 and FP8 on sm_90a.
#include "gpu/tensor_core/provider.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "providers/hopper/large_head/params.hpp"
#include "providers/hopper/params.hpp"
#include "providers/hopper/small_decode/params.hpp"

namespace harken {
namespace tensor_core::hopper {
namespace {

Tiling tiling_of(const Shape& shape, const Problem& problem) {
  return {shape.rows(), shape.keys, shape.head_dim_v, gpu::gpus()[problem.device.index].multiprocessors};
}

// The contract keeps FP8 products from calls with token invariance, and their kernels have no masks beyond a window.
Storage own_storage(const Problem& problem) {
  const bool may_round = problem.q_is_fp8 && problem.invariance != HARKEN_INVARIANCE_TOKEN;
  return may_round && mask_needed(problem) <= Mask::kWindow ? Storage::kFp8Products : storage_of(problem);
}

// A box of Q holds the same heads of each of its tokens, so the kernel for few keys packs only so many of a group.
int32_t count_packed_heads(const Problem& problem) { return std::gcd(problem.group_size(), kConsumerRows); }

// That kernel loads every slab of a tile, by TMA alone.
bool suits_short(const Problem& problem, Mask mask, const ShortShape& shape, int multiprocessors) {
  if (problem.ragged() || problem.indexed() || shape.blocks_for(mask) == 0 ||
      smaller(problem.q.columns, problem.v.columns) <= shape.head_dim - kSlabColumns ||
      (mask != Mask::kCausal && problem.k.rows > kMostShortRangeTiles * kShortTileKeys)) {
    return false;
  }
  const auto count_items = [&](int32_t heads) {
    return int64_t{problem.sequences} * (problem.q.heads / heads) *
           count_row_tiles(problem.q.rows, heads, kConsumerRows);
  };
  const int64_t items = count_items(count_packed_heads(problem));
  // Other rows would share a tile, and so be spoilt by a NaN that only their neighbours see. With ranges there is none.
  const bool is_banded = problem.window.left != Window::kUnbounded || problem.window.right != Window::kUnbounded;
  if (count_packed_heads(problem) < problem.group_size() && is_banded && !problem.key_ranges.given) return false;
  // Few queries fill their tiles only if the whole group is packed.
  if (4 * items > 5 * count_items(problem.group_size())) return false;
  if (items > smaller<int64_t>(int64_t{shape.most_items} * multiprocessors, INT32_MAX)) return false;
  if (mask == Mask::kFloatRows) return true;  // The persistent kernel has no room to stage it.
  Window window = problem.window;
  if (problem.key_ranges.given) window.right = 0;  // Most ranges are about causal.
  const int64_t tiles = item_cost(dense_sequence(problem, 0), window, kShortTileKeys);
  if (mask == Mask::kTensorRows) return tiles <= kMostShortItemTiles;
  const bool has_whole_sectors = (problem.q.columns | problem.v.columns) % 16 == 0;
  return tiles <= kMostShortItemTiles &&
         (has_whole_sectors || items * tiles <= int64_t{kMostSlowShortTiles} * multiprocessors);
}

// Says whether it has run the call.
bool try_short(const Problem& problem, Mask mask, const MaskCells& cells, const Shape& shape,
               const Resources& resources) {
  const auto* own = std::ranges::find(kShortShapes, shape.head_dim, &ShortShape::head_dim);
  const int multiprocessors = gpu::gpus()[problem.device.index].multiprocessors;
  if (own == kShortShapes.end() || !suits_short(problem, mask, *own, multiprocessors)) return false;
  const Tiling tiling = {kConsumerRows, kShortTileKeys, own->head_dim, own->blocks_for(mask) * multiprocessors,
                         problem.group_size() / count_packed_heads(problem)};
  const Params params(problem, {}, cells, tiling, resources);
  if (params.even_batch.items == 0 || params.q.box_rows == 0 || params.kv[0].box_rows == 0 ||
      params.kv[1].box_rows == 0)
    return false;
  with_element(problem.dtype, [&](auto type) {
    launch_short<type>(own - kShortShapes.begin(), mask, params, static_cast<cudaStream_t>(resources.stream));
  });
  return true;
}

void launch_instance(size_t chosen, size_t shape, const Params& params, unsigned blocks, const Resources& resources) {
  with_element(params.problem.dtype, [&](auto type) {
    with_index<kInstances.size()>(chosen, [&](auto instance) {
      launch_forward<product_type(kInstances[instance].policies.storage, type), instance>(
          shape, params, blocks, static_cast<cudaStream_t>(resources.stream));
    });
  });
}

class HopperProvider final : public TensorCoreProvider {
 public:
  HopperProvider() : TensorCoreProvider(90, 90) {}

  const char* name() const override { return "hopper"; }
  int rank() const override { return 100; }

 private:
  size_t kernel_workspace_bytes(const Problem& problem) const override {
    if (needs_large_head_kernel(problem)) return large_head::workspace_bytes(problem);
    // No instance has larger tiles than these.
    const auto shapes = shapes_for(own_storage(problem));
    return tensor_core::workspace_bytes(problem, tiling_of(shapes[choose_shape(shapes, problem)], problem));
  }

  void launch_forward(const Problem& problem, const Dropout& dropout, const MaskCells& cells,
                      const Resources& resources) const override {
    if (needs_large_head_kernel(problem)) return large_head::forward(problem, dropout, resources);
    Policies needs = policies_needed(problem, dropout);
    needs.storage = own_storage(problem);
    const size_t index = choose_shape(shapes_for(needs.storage), problem);
    if (needs.mask == Mask::kTensorRows && !can_stage_mask(shapes_for(needs.storage)[index]))
      needs.mask = Mask::kAnyTensor;
    if (kShortPolicies.serve({Schedule::kEvenBatch, needs.keys, needs.mask, needs.scores, needs.storage}) &&
        try_short(problem, needs.mask, cells, kShapes[index], resources)) {
      return;
    }
    if (small_decode::try_forward(problem, needs, tiling_of(shapes_for(needs.storage)[index], problem), resources))
      return;
    // The host needs the tiles' height only for an even batch, which never narrows to the decode instances' lower ones.
    const Tiling tiling = tiling_of(shape_of(index, kInstances[choose_instance(kInstances, needs)].policies), problem);
    Params params(problem, dropout, cells, tiling, resources);
    const uint32_t most_items = params.even_batch.items > 0 ? params.even_batch.items : UINT32_MAX;
    const auto blocks = smaller<uint32_t>(most_items, tiling.blocks);
    const auto launch = [&](size_t chosen) { launch_instance(chosen, index, params, blocks, resources); };
    needs = params.narrowed(needs);
    size_t instance = choose_instance(kInstances, needs);

    // The narrow kernel reads FP8 so much faster that a mixed batch's decodes are worth a launch of their own.
    needs.schedule = Schedule::kNarrowDecode;
    const size_t narrow = choose_instance(kInstances, needs);
    if (narrow != instance && kInstances[narrow].policies.schedule == Schedule::kNarrowDecode &&
        params.may_mix_in_narrow_decodes()) {
      params.share = {.least_rows = kWarpRows + 1};
      launch(std::exchange(instance, narrow));
      params.share = {.most_rows = kWarpRows};
    }
    launch(instance);
  }

  Tiling job_tiling(const Problem& problem) const override {
    if (needs_large_head_kernel(problem)) return large_head::job_tiling(problem);
    const Storage storage = storage_of(problem);
    return tiling_of(shape_of(choose_shape(shapes_for(storage), problem), for_fp8(kJobPolicies, storage)), problem);
  }

  void launch_planner(const PrefixPlan& plan, const Resources& resources) const override {
    launch_prefix_planner(plan, resources);
  }

  void launch_jobs(const PrefixPlan& plan, const Resources& resources) const override {
    if (needs_large_head_kernel(plan.problem)) {
      large_head::launch_jobs(plan, resources);
    } else {
      const Storage storage = storage_of(plan.problem);
      launch_instance(choose_instance(kInstances, for_fp8(kJobPolicies, storage)),
                      choose_shape(shapes_for(storage), plan.problem), Params(plan, resources), plan.tiling.blocks,
                      resources);
    }
    launch_prefix_combine(plan, resources);
  }

  void launch_backward(const Backward& backward, cudaStream_t stream) const override {
    const bool general = needs_general_backward(backward.problem, backward.dropout);
    with_element(backward.problem.dtype, [&](auto type) {
      const auto launch = general ? hopper::launch_backward<type, true> : hopper::launch_backward<type, false>;
      launch(choose_shape(kBackwardShapes, backward.problem), BackwardParams(backward), stream);
    });
  }

  BackwardTiling backward_tiling(const Problem& problem, bool general) const override {
    const BackwardShape shape =
        backward_shape_of(choose_shape(kBackwardShapes, problem), !general && !needs_step_lists(problem));
    return {kConsumerRows, shape.keys(), gpu::gpus()[problem.device.index].multiprocessors, SumOrder::kRows,
            needs_step_lists(problem) ? 0 : shape.longest_chain};
  }
};

}  // namespace
}  // namespace tensor_core::hopper

const Provider& hopper_provider() {
  static const tensor_core::hopper::HopperProvider kProvider;
  return kProvider;
}

}  // namespace harken
