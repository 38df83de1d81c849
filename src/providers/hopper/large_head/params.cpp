#include "providers/hopper/large_head/params.hpp"

#include "gpu/runtime/platform.hpp"

namespace harken::tensor_core::hopper::large_head {
namespace {

size_t choose_shape(const Problem& problem) {
  return problem.features.has(Feature::kLargeHeads) || problem.has_qv() ? 1 : 0;
}

}  // namespace

Tiling tiling_of(const Problem& problem) {
  return {kConsumerRows, kLargeHeadTileKeys, kLargeHeadShapes[choose_shape(problem)].columns / 2,
          gpu::gpus()[problem.device.index].multiprocessors};
}

Params::Params(const Problem& given, const Dropout& dropout, const Resources& resources)
    : LargeHeadLaunch(given, dropout, tiling_of(given), resources) {
  // A box can be cut short at its end, but not at a window's left edge.
  if (!aligned || given.indexed() || is_fp8(given.fp8) || given.window.left != Window::kUnbounded) return;
  const int32_t rows = key_box_rows(given, kLargeHeadTileKeys);
  const auto encode = [=](CUtensorMap& map, const KeyPart& part) {
    return !part.rows.empty() && encode_map(map, part.rows, rows, 1, true);
  };
  if (rows > 0 && encode(keys_map, keys) && (tail.slabs == 0 || encode(tail_map, tail)) &&
      (values_are_keys || encode(values_map, values))) {
    box_rows = rows;
    tile_boxes = kLargeHeadTileKeys / rows;
  }
}

Policies Params::needs() const {
  Policies needs = policies_needed(problem, halves[0].dropout);
  if (!aligned) needs.keys = KeySource::kAnyStrides;
  if (needs.keys == KeySource::kAlignedRows && box_rows > 0) needs.keys = KeySource::kTma;
  return needs;
}

void forward(const Problem& problem, const Dropout& dropout, const Resources& resources) {
  const Params params(problem, dropout, resources);
  const uint32_t items = params.halves[0].even_batch.items, blocks = tiling_of(problem).blocks;
  launch(choose_shape(problem), params, items > 0 ? smaller(items, blocks) : blocks,
         static_cast<cudaStream_t>(resources.stream));
}

}  // namespace harken::tensor_core::hopper::large_head
