// The end of an item, for a subtile whose rows have seen all their keys.
#pragma once

#include "gpu/tensor_core/epilogue/remainder.cuh"
#include "gpu/tensor_core/prefixes/job_item.cuh"

namespace harken::tensor_core {

// Writes lse, and then, once the last product has ended, the output and its remainder. `staging` is 512 bytes of the
// warp's own.
template <typename Config, typename Wait>
HARKEN_DEVICE void store_results(const Subtile<Config>& rows, const RowState (&states)[2],
                                 const float (&out)[Config::kHeadDimV / 2], uint32_t staging, Wait wait_for_product) {
  const auto& [launch, item, index] = rows;
  const int column = lane_index() % 4 * 8;
  const Destination to[2] = {finish_row<Config>(launch, item, rows.unit_row(0), states[0], column),
                             finish_row<Config>(launch, item, rows.unit_row(1), states[1], column)};
  wait_for_product();
#pragma unroll
  for (int row = 0; row < 2; ++row) store_row<Config>(launch, staging, out, row, to[row]);
  if (keeps_remainder<Config>(launch)) {
    store_remainders<Config>(launch, staging, out, {launch, item, index, rows.unit_row(0), to[0], column},
                             {launch, item, index, rows.unit_row(1), to[1], column});
  }
}

template <typename Config, typename Wait>
HARKEN_DEVICE void store_subtile(const Subtile<Config>& rows, const RowState (&states)[2],
                                 const float (&out)[Config::kHeadDimV / 2], uint32_t staging, Wait wait_for_product) {
  if constexpr (Config::kRunsJobs) {
    wait_for_product();
    store_partials(rows, states, out);
  } else {
    store_results(rows, states, out, staging, wait_for_product);
  }
}

}  // namespace harken::tensor_core
