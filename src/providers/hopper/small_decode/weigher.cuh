// The weighers: the online softmax, from a tile's scores to its weights, in place. Each warp takes the keys of one
// scorer, and the largest scores of all four.
#pragma once

#include "providers/hopper/small_decode/block.cuh"

namespace harken::tensor_core::hopper::small_decode {

template <typename Config>
class Weigher {
 public:
  HARKEN_DEVICE Weigher(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  HARKEN_DEVICE void run() {
    for_each_item(shared_, [&](const Item& item) {
      for_each_chunk(item, [&](int32_t tiles) {
        with_second_rows(params_, item, [&](auto has_second_rows) {
          OnlineSoftmax softmax;
#pragma unroll 1
          do weigh_tile<has_second_rows>(softmax);
          while (--tiles > 0);
        });
      });
    });
  }

 private:
  template <bool kHasSecondRows>
  HARKEN_DEVICE void weigh_tile(OnlineSoftmax& softmax) {
    const float scale_log2 = params_.scoring.scale_log2;
    TileScores<Config>& tile = shared_.scores[at_.stage()];
    shared_.scored[at_.stage()].wait(at_.parity());
    float top[2] = {tile.tops[0][lane_].x, tile.tops[0][lane_].y};
#pragma unroll
    for (int warp = 1; warp < kTeamWarps; ++warp)
      top[0] = fmaxf(top[0], tile.tops[warp][lane_].x), top[1] = fmaxf(top[1], tile.tops[warp][lane_].y);
    if (!kHasSecondRows) top[1] = 0;
    typename Config::WarpScores scores;
    tile.read(warp_, lane_, kHasSecondRows, scores);
    const Rescale rescale = softmax.update_max(scores, top, scale_log2);
    softmax.exponentiate(scores, scale_log2, rescale);
    tile.write(warp_, lane_, kHasSecondRows, scores);
    if (warp_ == 0)
      tile.factors_and_references[lane_] = {rescale.factor[0], rescale.factor[1], softmax.reference(0),
                                            softmax.reference(1)};
    shared_.score_ring.full[at_.stage()].arrive();
    at_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;
  const int lane_ = lane_index();
  Cursor<kScoreStages> at_;
};

}  // namespace harken::tensor_core::hopper::small_decode
