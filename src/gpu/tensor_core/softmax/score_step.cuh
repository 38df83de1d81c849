// What a warp does between the two products of a forward kernel: from a tile of q.k to its weights. Every tensor-core
// forward kernel runs this code, which is why they give the same bits. The ScoreOps and Mask policies act here.
//
// It comes in two halves, so that a kernel can wait for V between them: score_step has all the branches, and
// exponentiate_step has none unless there is dropout.
#pragma once

#include "gpu/tensor_core/mask/bias.cuh"
#include "gpu/tensor_core/softmax/online_softmax.cuh"

namespace harken::tensor_core {

template <typename Config>
using Scores = float[Config::kKeys / 2];

// What ALiBi needs of each row. Finding it takes a division and a read of global memory, so a kernel with the registers
// keeps it for the whole item.
struct Alibi {
  float slopes[2] = {};
  int32_t positions[2] = {};
};

template <typename Config>
HARKEN_DEVICE Alibi read_alibi(const Subtile<Config>& rows) {
  const HeadValues& slopes = rows.launch.problem.alibi_slopes;
  Alibi alibi;
  if (slopes.data == nullptr || !Config::kHasSoftcapAndAlibi) return alibi;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float slope = gpu::head_value(slopes, rows.item.sequence.index, static_cast<int32_t>(rows.head(row)));
    alibi.slopes[row] = scaled_slope(slope, rows.launch.scoring);
    alibi.positions[row] = rows.position(row);
  }
  return alibi;
}

// add_mask() may apply attn_mask and Scoring::outer together, and says whether it did.
template <typename Config, typename AddMask>
HARKEN_DEVICE void cap_and_scale(const Launch& launch, Scores<Config>& scores, AddMask add_mask) {
  if (Config::kHasSoftcapAndAlibi && launch.problem.softcap > 0) cap_scores(scores, launch.scoring);
  if (!add_mask() && (Config::kHasAllScoreOps || Config::kStagesMask)) scale_scores(scores, launch.scoring);
}

template <typename Config>
HARKEN_DEVICE void apply_alibi(const Launch& launch, Scores<Config>& scores, int32_t first_key, const Alibi& alibi) {
  if (Config::kHasSoftcapAndAlibi && launch.problem.alibi_slopes.data != nullptr) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      add_alibi(scores, row, alibi.slopes[row], static_cast<float>(first_key - alibi.positions[row]));
  }
}

// The scores may be a part of the tile's, after `skipped_keys`.
template <typename Config, int kScores>
HARKEN_DEVICE void apply_mask(const Subtile<Config>& rows, float (&scores)[kScores], int32_t tile,
                              int32_t skipped_keys = 0) {
  const auto& [launch, item, index] = rows;
  const int32_t first_key = item.first_key(tile) + skipped_keys;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Range keys;
    if constexpr (requires { item.row_keys; }) {
      keys = item.keys_of_row(launch.problem, index * kSubtileRows + lane_row() + 8 * row, tile);
    } else if constexpr (Config::kHasRanges) {
      keys = visible_keys(launch.problem, item.sequence, rows.live_query(row));
    } else {
      keys = launch.problem.window.visible(rows.position(row), item.sequence.k_len);
    }
    mask_row(scores, row, keys, first_key);
  }
}

// A bit for each of a lane's weights in one row: whether dropout keeps it. key_at(column) is the key so many columns
// after the lane's first. A loop finds them, as the hash is too long to repeat for every weight.
template <int kKeys, typename KeyAt>
HARKEN_DEVICE uint32_t kept_weights(const RowMask& mask, KeyAt key_at) {
  uint32_t kept = 0;
#pragma unroll 1
  for (int column = kKeys - 16; column >= 0; column -= 16) {
    const auto bit = [&](int later) { return mask.keeps(static_cast<uint32_t>(key_at(column + later))) ? 1U : 0U; };
    kept = kept << 4 | bit(9) << 3 | bit(8) << 2 | bit(1) << 1 | bit(0);
  }
  return kept;
}

template <typename Config>
HARKEN_DEVICE void apply_dropout(const Subtile<Config>& rows, Scores<Config>& weights, int32_t tile) {
  if (!rows.launch.dropout.active()) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const RowMask mask(rows.launch.dropout, rows.item.sequence.index, rows.head(row), rows.query(row));
    const uint32_t lanes_key = rows.item.first_key(tile) + lane_index() % 4 * 2;
    keep_only(weights, row, kept_weights<Config::kKeys>(mask, [=](int column) { return lanes_key + column; }), 0);
  }
}

// `add_mask` is as for cap_and_scale.
template <typename Config, typename AddMask>
HARKEN_DEVICE Rescale score_step(const Subtile<Config>& rows, OnlineSoftmax& softmax, Scores<Config>& scores,
                                 int32_t tile, bool is_unmasked, const Alibi& alibi, AddMask add_mask) {
  static_assert(Config::kKeys % 16 == 0, "A product of P and V is 16 keys deep.");
  cap_and_scale<Config>(rows.launch, scores, add_mask);
  apply_alibi<Config>(rows.launch, scores, rows.item.first_key(tile), alibi);
  if (!is_unmasked) apply_mask(rows, scores, tile);
  return softmax.update_max(scores, rows.launch.scoring.scale_log2);
}

// An add_mask that reads attn_mask straight from global memory.
template <typename Config>
HARKEN_DEVICE auto mask_from_global(const Subtile<Config>& rows, Scores<Config>& scores, int32_t tile) {
  return [rows, &scores, tile] {
    if constexpr (Config::kHasAnyMask) {
      if (uniform(rows.item.step(tile).reads_mask())) {
        const uint32_t lanes_key = rows.item.first_key(tile) + lane_index() % 4 * 2;
        add_biases(rows, rows.item.sequence, scores, [=](int column) { return lanes_key + column; });
        return true;
      }
    }
    return false;
  };
}

// `unmasked` is that of the subtile's span.
template <typename Config>
HARKEN_DEVICE Rescale score_step(const Subtile<Config>& rows, OnlineSoftmax& softmax, Scores<Config>& scores,
                                 int32_t tile, const Range& unmasked, const Alibi& alibi) {
  return score_step(rows, softmax, scores, tile, rows.item.is_unmasked(unmasked, tile), alibi,
                    mask_from_global(rows, scores, tile));
}

// Dropout comes after the weights have been summed.
template <typename Config>
HARKEN_DEVICE void exponentiate_step(const Subtile<Config>& rows, OnlineSoftmax& softmax, Scores<Config>& scores,
                                     int32_t tile, const Rescale& rescale) {
  softmax.exponentiate(scores, rows.launch.scoring.scale_log2, rescale);
  if constexpr (Config::kHasAllScoreOps) apply_dropout(rows, scores, tile);
}

}  // namespace harken::tensor_core
