// How an item of the backward pass is drawn, waits for dq's semaphore, and stores its dk and dv.
#pragma once

#include "gpu/tensor_core/backward/params.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core {

template <typename Config>
constexpr int32_t kMostSteps = Limits<typename Config::Element>::kMostSummedRows / Config::kRows;

// An instance has lists of steps always, never, or if it is general as the call needs.
template <typename Config>
HARKEN_DEVICE bool has_lists(const Backward& backward) {
  return Config::kListed || (Config::kGeneral && backward.lists.given());
}

// By one thread. Only running blocks draw, and each takes its items in order, so the earliest item left never waits.
template <typename Config>
HARKEN_DEVICE BackwardItem draw_item(const Backward& backward) {
  const Problem& problem = backward.problem;
  const uint32_t all_tiles = backward.counters->tiles, number = atomicAdd(&backward.counters->items_drawn, 1);
  const uint32_t index = number / backward.parts;
  if (index >= all_tiles) return {};
  KeyTile tile;
  if (backward.tiles != nullptr) {
    tile = backward.tiles[index];
  } else {
    const Window window = has_lists<Config>(backward) ? Window{} : problem.window;
    const uint32_t heads = problem.k.heads, tiles = count_key_tiles(dense_sequence(problem, 0), window, Config::kKeys);
    const Place place = TileOrder(problem.sequences * heads, tiles, 0, gridDim.x, backward.dense_spacing,
                                  backward.gradients.deterministic)[index];
    tile = {static_cast<int32_t>(place.unit / heads), static_cast<int32_t>(place.unit % heads),
            static_cast<int32_t>(place.row_tile)};
  }
  const uint32_t part = number % backward.parts;
  if (has_lists<Config>(backward)) return backward.lists.item(problem, tile, part, backward.parts, kMostSteps<Config>);
  return backward_item(problem, tile, {Config::kRows, Config::kKeys, 0}, part, backward.parts, kMostSteps<Config>);
}

// By one thread. `item` may be `last`, which before a block's first item is empty.
template <typename Config>
HARKEN_DEVICE void write_next_item(const Backward& backward, const BackwardItem& last, BackwardItem& item) {
  if (last.has_continuation()) {
    item = last;
    item.become_continuation(kMostSteps<Config>);
  } else {
    item = draw_item<Config>(backward);
  }
}

// `index` is among the item's `steps`.
template <typename Config>
HARKEN_DEVICE FlaggedStep step_at(const Backward& backward, const BackwardItem& item, int32_t index) {
  if (has_lists<Config>(backward)) return backward.lists.step_of(item, index);
  return {index, item.unmasked.contains(index) ? 0 : FlaggedStep::for_all(kBounded)};
}

HARKEN_DEVICE void wait_for_count(const uint32_t* semaphore, uint32_t count) {
  while (load_acquire(semaphore) < count) {
  }
}

template <typename Config>
struct Step : FlaggedStep, StepRows<Config::kRows> {
  HARKEN_DEVICE Step(const Backward& backward, const BackwardItem& item, int32_t index)
      : FlaggedStep(step_at<Config>(backward, item, index)),
        StepRows<Config::kRows>(backward, item, step),
        index(index) {}

  HARKEN_DEVICE uint32_t* semaphore(const Backward& backward, const BackwardItem& item, int piece) const {
    return backward.semaphore(item.sequence, this->head, this->first_query / Config::kRows, Config::kRows) + piece;
  }

  // How many earlier key tiles add to these rows of dq.
  HARKEN_DEVICE uint32_t turn(const Backward& backward, const BackwardItem& item) const {
    return has_lists<Config>(backward)
               ? backward.lists.turns[backward.lists.entry_of(item, index)]
               : tiles_adding_before(item, backward.problem.window, this->first_query, Config::kKeys);
  }

  // By one thread, in a deterministic pass: waits until they all have. Call release_semaphore once this one's additions
  // are complete.
  HARKEN_DEVICE uint32_t* acquire_semaphore(const Backward& backward, const BackwardItem& item, int piece) const {
    uint32_t* own = semaphore(backward, item, piece);
    wait_for_count(own, turn(backward, item));
    return own;
  }

  int32_t index;
};

HARKEN_DEVICE void release_semaphore(uint32_t* semaphore) { count_release(semaphore, UINT32_MAX); }

// Adds what this warp stored after the block's last item. `first` is this lane's first column.
template <typename Element, int kValues>
HARKEN_DEVICE void add_stored(const Rows& gradient, const Rows& sums, const BackwardItem& item, int key, int first,
                              float (&values)[kValues]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int64_t own_row = int64_t{item.sequence.k_begin} + item.keys.begin + key + 8 * row;
    const int columns = key + 8 * row < item.keys.size() ? gradient.columns - first : 0;
    const auto add = [&](auto read) {
#pragma unroll
      for (int matrix = 0; matrix < kValues / 4; ++matrix) {
        const float2 stored = 8 * matrix < columns ? read(8 * matrix) : float2{};
        values[4 * matrix + 2 * row] += stored.x;
        values[4 * matrix + 2 * row + 1] += stored.y;
      }
    };
    if (sums.data != nullptr) {
      const float* from = static_cast<const float*>(sums.data) + first +
                          sums.offset(item.part * gradient.pages + item.sequence.k_page, own_row, item.kv_head);
      add([=](int later) { return *reinterpret_cast<const float2*>(from + later); });
    } else {
      const uint16_t* from = static_cast<const uint16_t*>(gradient.data) + first +
                             gradient.offset(item.sequence.k_page, own_row, item.kv_head);
      add([=](int later) { return unpack<Element>(*reinterpret_cast<const uint32_t*>(from + later)); });
    }
  }
  __syncwarp();  // Lanes store each other's columns.
}

// Rounds one of the two rows that a lane has of a warp's fragment. `start` is that of the row in memory, `columns` its
// length, or zero to write nothing, and the fragment starts at `column`.
template <typename Element, int kValues>
HARKEN_DEVICE void store_fragment_row(uint16_t* start, int columns, int column, int row,
                                      const float (&values)[kValues]) {
  // Neighbouring lanes swap pairs, so that a row's four lanes write a whole sector.
  const int lane = lane_index();
  const bool odd = lane % 2 == 1;
  const int first = column + lane % 2 * 8 + lane / 2 % 2 * 4, left_over = columns - first;
  uint16_t* to = start + first;
#pragma unroll
  for (int matrix = 0; matrix < kValues / 4; matrix += 2) {
    const float* own = values + 4 * matrix + 2 * row;
    const uint32_t left = pack<Element>(own[0], own[1]), right = pack<Element>(own[4], own[5]);
    const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
    store_global_8_if(8 * matrix < left_over, to + 8 * matrix, {odd ? other : left, odd ? right : other});
  }
}

// A warp's 16 keys of dk or else dv, from `column` on. `key` is this lane's first in the item's tile.
template <typename Element, int kValues>
HARKEN_DEVICE void store_key_gradient(const Backward& backward, const BackwardItem& item, bool is_dk, int key,
                                      int column, float (&values)[kValues]) {
  const Rows& gradient = is_dk ? backward.gradients.dk : backward.gradients.dv;
  const Rows& sums = is_dk ? backward.dk_sums : backward.dv_sums;
  const float factor = is_dk ? backward.problem.scale : backward.dropout_gain / (1 << Limits<Element>::kWeightShift);
  const int lane = lane_index();
#pragma unroll
  for (float& value : values) value *= factor;
  if (uniform(item.continues)) add_stored<Element>(gradient, sums, item, key, column + lane % 4 * 2, values);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const bool live = key + 8 * row < item.keys.size();
    const int64_t own_row = int64_t{item.sequence.k_begin} + item.keys.begin + key + 8 * row;
    const auto at = [&](int matrix, int i) { return values[4 * matrix + 2 * row + i]; };
    if (sums.data != nullptr) {
      const int first = column + lane % 4 * 2, columns = live ? sums.columns - first : 0;
      float* to = static_cast<float*>(sums.data) + first +
                  sums.offset(item.part * gradient.pages + item.sequence.k_page, own_row, item.kv_head);
#pragma unroll
      for (int matrix = 0; matrix < kValues / 4; ++matrix) {
        if (8 * matrix < columns) *reinterpret_cast<float2*>(to + 8 * matrix) = {at(matrix, 0), at(matrix, 1)};
      }
      continue;
    }
    store_fragment_row<Element>(
        static_cast<uint16_t*>(gradient.data) + gradient.offset(item.sequence.k_page, own_row, item.kv_head),
        live ? gradient.columns : 0, column, row, values);
  }
}

}  // namespace harken::tensor_core
