// Where a lane's two rows of a subtile are: in the unit, among the heads and in the sequence.
#pragma once

#include "gpu/tensor_core/schedule/item.cuh"

namespace harken::tensor_core {

// The first of this lane's two rows in its subtile. The second is 8 further.
HARKEN_DEVICE uint32_t lane_row() { return threadIdx.x % kWarpgroupThreads / 32 * 16 + lane_index() / 4; }

// Below, `row` is 0 or 1.
template <typename Config>
struct Subtile {
  HARKEN_DEVICE bool is_chunked() const { return !Config::kRunsJobs && item.chunks[index].size() > 1; }

  HARKEN_DEVICE uint32_t unit_row(int row) const {
    if constexpr (Config::kIsNarrow) return item.first_row + lane_index() / 4 + 8 * row;  // The same in every warp.
    return item.first_row + index * kSubtileRows + lane_row() + 8 * row;
  }

  // Past the sequence's last query. Such a row is computed like any other, and never stored.
  HARKEN_DEVICE bool is_spare(int row) const { return unit_row(row) >= item.sequence.q_len * launch.group.divisor(); }

  HARKEN_DEVICE uint32_t head(int row) const {
    return item.kv_head * launch.group.divisor() + launch.group.remainder(unit_row(row));
  }

  HARKEN_DEVICE uint32_t query(int row) const { return launch.group.quotient(unit_row(row)); }

  // A spare row stands in for the last query.
  HARKEN_DEVICE int32_t live_query(int row) const { return smaller<uint32_t>(query(row), item.sequence.q_len - 1); }

  // Among the keys.
  HARKEN_DEVICE int32_t position(int row) const { return item.sequence.position(live_query(row)); }

  const Launch& launch;
  const typename Config::Item& item;
  const int index;
};

}  // namespace harken::tensor_core
