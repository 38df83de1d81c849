// The scorers: from Q and K to the masked scores, which they write into a stage of score_ring. All four warps have the
// same rows, and each takes a quarter of a tile's keys.
#pragma once

#include "gpu/tensor_core/mma.cuh"
#include "providers/hopper/small_decode/block.cuh"

namespace harken::tensor_core::hopper::small_decode {

template <typename Config>
class Scorer {
 public:
  HARKEN_DEVICE Scorer(const Params& params, Shared<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        first_keys_(shared.kv[0][0].address(warp * Config::kWarpKeys + lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2)) {}

  HARKEN_DEVICE void run() {
    for_each_item(shared_, [&](const Item& item) {
      const Range tiles = {uniform(item.tiles.begin), uniform(item.tiles.end)};
      const Range visible[2] = {visible_keys(item, 0), visible_keys(item, 1)};
      const bool has_second_rows = uniform(live_rows(params_, item)) > kPartialRows;
      read_queries();
#pragma unroll 1
      for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
        const int32_t first_key = tile * Config::kKeys + warp_ * Config::kWarpKeys;
        const bool is_masked =
            __any_sync(kAllLanes, first_key < visible[1].begin || visible[0].end - first_key < Config::kWarpKeys);
        Scores scores = {};
        find_scores(scores);
        if (params_.problem.softcap > 0) cap_scores(scores, params_.scoring);
        if (is_masked) mask_row(scores, 0, visible[0], first_key), mask_row(scores, 1, visible[1], first_key);
        release(shared_.kv_rings[0], keys_at_);
        hand_over(scores, has_second_rows);
      }
    });
  }

 private:
  // Both in groups of 16.
  static constexpr int kSteps = Config::kHeadDim / 16, kKeyGroups = Config::kWarpKeys / 16;
  using Scores = typename Config::WarpScores;

  // A spare row stands in for the last query.
  HARKEN_DEVICE Range visible_keys(const Item& item, int row) const {
    const Sequence& sequence = item.sequence;
    const uint32_t query = params_.group.quotient(item.first_row + lane_ / 4 + 8 * row);
    return params_.problem.window.visible(sequence.position(smaller<uint32_t>(query, sequence.q_len - 1)),
                                          sequence.k_len);
  }

  HARKEN_DEVICE void read_queries() {
    const uint32_t first = shared_.q[q_at_.stage()].address(lane_ % 16, lane_ / 16);
    shared_.q_ring.wait_full(q_at_);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) queries_[step] = load_matrices(Config::QueryTile::moved(first, 0, step));
    release(shared_.q_ring, q_at_);
  }

  HARKEN_DEVICE void find_scores(Scores& scores) {
    const uint32_t first = first_keys_ + keys_at_.stage() * sizeof(typename Config::KeyTile);
    shared_.kv_rings[0].wait_full(keys_at_);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kKeyGroups; ++i) {
        multiply_add<typename Config::Element>(scores + 8 * i, queries_[step],
                                               load_matrices(Config::KeyTile::moved(first, 16 * i, step)));
      }
    }
  }

  HARKEN_DEVICE void hand_over(const Scores& scores, bool has_second_rows) {
    float top[2];
    find_tops(scores, top);
    TileScores<Config>& tile = shared_.scores[scores_at_.stage()];
    shared_.score_ring.wait_empty(scores_at_);
    tile.write(warp_, lane_, has_second_rows, scores);
    tile.tops[warp_][lane_] = {top[0], top[1]};
    shared_.scored[scores_at_.stage()].arrive();
    scores_at_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;
  const int lane_ = lane_index();
  const uint32_t first_keys_;  // This lane's address for ldmatrix.
  Cursor<kQueryStages> q_at_;
  Cursor<Config::kStages> keys_at_;
  Cursor<kScoreStages> scores_at_;
  uint4 queries_[kSteps];
};

}  // namespace harken::tensor_core::hopper::small_decode
