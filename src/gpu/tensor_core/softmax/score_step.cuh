// What a warp does between the two products of a forward kernel: from a tile of q.k to its weights. Every tensor-core
// forward kernel runs this code, which is why they give the same bits. The ScoreOps policy acts here, and the mask is
// applied here too, by the same code for both Mask policies.
//
// It comes in two halves, so that a kernel can wait for V between them: score_step has all the branches, and
// exponentiate_step has none unless there is dropout.
#pragma once

#include "gpu/tensor_core/schedule/subtile.cuh"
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

template <typename Config>
HARKEN_DEVICE void apply_score_ops(const Launch& launch, Scores<Config>& scores, int32_t tile, const Alibi& alibi) {
  scale_and_cap<Config::kHasAllScoreOps>(scores, launch.scoring, launch.problem.softcap > 0);
  if (launch.problem.alibi_slopes.data == nullptr) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    add_alibi(scores, row, alibi.slopes[row], static_cast<float>(tile * Config::kKeys - alibi.positions[row]));
  }
}

// The scores may be a part of the tile's, after `skipped_keys`.
template <typename Config, int kScores>
HARKEN_DEVICE void apply_mask(const Subtile<Config>& rows, float (&scores)[kScores], int32_t tile,
                              int32_t skipped_keys = 0) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    mask_row(scores, row, rows.launch.problem.window.visible(rows.position(row), rows.item.sequence.k_len),
             tile * Config::kKeys + skipped_keys);
  }
}

// A loop finds the mask, as the hash is too long to repeat for every weight.
template <typename Config>
HARKEN_DEVICE void apply_dropout(const Subtile<Config>& rows, Scores<Config>& weights, int32_t tile) {
  if (!rows.launch.dropout.active()) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const RowMask mask(rows.launch.dropout, rows.item.sequence.index, rows.head(row), rows.query(row));
    const uint32_t first_key = tile * Config::kKeys + lane_index() % 4 * 2;
    uint32_t kept = 0;
#pragma unroll 1
    for (int key = Config::kKeys - 16; key >= 0; key -= 16) {
      const auto bit = [&](uint32_t later) { return mask.keeps(first_key + key + later) ? 1U : 0U; };
      kept = kept << 4 | bit(9) << 3 | bit(8) << 2 | bit(1) << 1 | bit(0);
    }
    keep_only(weights, row, kept, 0);
  }
}

// `unmasked` are the tiles that all the subtile's rows see whole.
template <typename Config>
HARKEN_DEVICE Rescale score_step(const Subtile<Config>& rows, OnlineSoftmax& softmax, Scores<Config>& scores,
                                 int32_t tile, const Range& unmasked, const Alibi& alibi) {
  static_assert(Config::kKeys % 16 == 0, "A product of P and V is 16 keys deep.");
  if constexpr (Config::kHasSoftcapAndAlibi) apply_score_ops<Config>(rows.launch, scores, tile, alibi);
  if (!unmasked.contains(tile)) apply_mask(rows, scores, tile);
  return softmax.update_max(scores, rows.launch.scoring.scale_log2);
}

// Dropout comes after the weights have been summed.
template <typename Config>
HARKEN_DEVICE void exponentiate_step(const Subtile<Config>& rows, OnlineSoftmax& softmax, Scores<Config>& scores,
                                     int32_t tile, const Rescale& rescale) {
  softmax.exponentiate(scores, rows.launch.scoring.scale_log2, rescale);
  if constexpr (Config::kHasAllScoreOps) apply_dropout(rows, scores, tile);
}

}  // namespace harken::tensor_core
