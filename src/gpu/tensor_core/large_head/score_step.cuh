// The score operations and the mask of a kernel for large heads, where a tile's keys may come from a list.
#pragma once

#include "core/key_list.hpp"
#include "gpu/tensor_core/large_head/launch.hpp"
#include "gpu/tensor_core/softmax/score_step.cuh"

namespace harken::tensor_core {

// With a list, `listed` has the key at each of the tile's places, or kNoKey.
template <typename Config>
HARKEN_DEVICE void modify_scores(const Subtile<Config>& rows, Scores<Config>& scores, int32_t tile,
                                 const int2* listed) {
  const Launch& launch = rows.launch;
  if (!Config::kGathers || !launch.problem.indexed()) {
    if constexpr (Config::kHasSoftcapAndAlibi) apply_score_ops<Config>(launch, scores, tile, read_alibi(rows));
    if (!rows.item.spans[0].unmasked.contains(tile)) apply_mask(rows, scores, tile);
    return;
  }
  const int2* pairs = listed + lane_index() % 4;
  const auto key = [=](int i) { return i % 2 == 0 ? pairs[i / 4 * 4].x : pairs[i / 4 * 4].y; };
  if constexpr (Config::kHasSoftcapAndAlibi) scale_and_cap<true>(scores, launch.scoring, launch.problem.softcap > 0);
  if (Config::kHasSoftcapAndAlibi && launch.problem.alibi_slopes.data != nullptr) {
    const Alibi alibi = read_alibi(rows);
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; ++i) {
      const auto distance = static_cast<int32_t>(static_cast<uint32_t>(key(i)) - rows.item.position);
      scores[i] = __fmaf_rn(-alibi.slopes[row_of(i)], fabsf(static_cast<float>(distance)), scores[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < Config::kKeys / 2; ++i) scores[i] = key(i) == kNoKey ? -kInfinity : scores[i];
}

}  // namespace harken::tensor_core
