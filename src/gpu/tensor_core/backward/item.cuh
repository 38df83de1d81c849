// How an item of the backward pass is drawn, waits for dq's semaphore, and stores its dk and dv.
#pragma once

#include "gpu/tensor_core/backward/params.hpp"
#include "gpu/tensor_core/ptx.cuh"

namespace harken::tensor_core {

template <typename Config>
constexpr int32_t kMostSteps = Limits<typename Config::Element>::kMostSummedRows / Config::kRows;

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
    const uint32_t heads = problem.k.heads,
                   tiles = count_key_tiles(dense_sequence(problem, 0), problem.window, Config::kKeys);
    const Place place =
        TileOrder(problem.sequences * heads, tiles, 0, gridDim.x, backward.semaphores != nullptr)[index];
    tile = {static_cast<int32_t>(place.unit / heads), static_cast<int32_t>(place.unit % heads),
            static_cast<int32_t>(place.row_tile)};
  }
  return backward_item(problem, tile, {Config::kRows, Config::kKeys, 0}, number % backward.parts, backward.parts,
                       kMostSteps<Config>);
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

// The rows of q, dout and dq that a step works on.
template <typename Config>
struct Step {
  HARKEN_DEVICE Step(const Backward& backward, const BackwardItem& item, int32_t step)
      : head(item.kv_head * backward.group.divisor() + backward.group.remainder(step)),
        first_query(backward.group.quotient(step) * Config::kRows),
        queries(smaller(item.sequence.q_len - first_query, Config::kRows)) {}

  // By one thread, in a deterministic pass: waits until the earlier key tiles have added to these rows of dq. Call
  // release_semaphore once this one's additions are complete.
  HARKEN_DEVICE uint32_t* acquire_semaphore(const Backward& backward, const BackwardItem& item, int half) const {
    uint32_t* semaphore = backward.semaphore(item.sequence, head, first_query / Config::kRows, Config::kRows) + half;
    const uint32_t own = tiles_adding_before(item, backward.problem.window, first_query, Config::kKeys);
    while (load_acquire(semaphore) != own) {
    }
    return semaphore;
  }

  uint32_t head;
  int32_t first_query, queries;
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
    // Neighbouring lanes swap pairs, so that a row's four lanes write a whole sector.
    const bool odd = lane % 2 == 1;
    const int first = column + lane % 2 * 8 + lane / 2 % 2 * 4, columns = live ? gradient.columns - first : 0;
    uint16_t* to =
        static_cast<uint16_t*>(gradient.data) + gradient.offset(item.sequence.k_page, own_row, item.kv_head) + first;
#pragma unroll
    for (int matrix = 0; matrix < kValues / 4; matrix += 2) {
      const uint32_t left = pack<Element>(at(matrix, 0), at(matrix, 1));
      const uint32_t right = pack<Element>(at(matrix + 1, 0), at(matrix + 1, 1));
      const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      if (8 * matrix < columns) *reinterpret_cast<uint2*>(to + 8 * matrix) = {odd ? other : left, odd ? right : other};
    }
  }
}

}  // namespace harken::tensor_core
