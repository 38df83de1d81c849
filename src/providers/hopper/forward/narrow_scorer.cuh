// The first half of a decode of up to 16 rows over an FP8 cache: from Q and K to the weights. narrow_consumer.cuh has
// the second. Both widen FP8 in registers and multiply with mma.sync, so no tile is written to shared memory twice.
//
// All four warps work on the same rows, and each takes a quarter of a tile's keys. They tell each other their largest
// scores at kScorersBarrier, and write their weights into weight_ring. A row thus sees the operations of the other
// kernels in their order, and gets their bits. Only the 16 terms of one step of Q K change places, and a Hopper chip
// adds those all at once.
//
// It releases a stage of q_rings or kv_rings[0] as soon as that is in registers, after a fence, since TMA overwrites
// it.
#pragma once

#include "gpu/tensor_core/fp8/score_units.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "gpu/tensor_core/softmax/score_step.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/hopper/forward/block.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class NarrowScorer {
  static_assert(Config::kFp8 && Config::kConsumers == 1 && !Config::kGathersKeys && !Config::kHasSoftcapAndAlibi);
  static_assert(Config::kKeys % 64 == 0, "A warp takes whole groups of 16.");

 public:
  HARKEN_DEVICE NarrowScorer(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), warp_(uniform(threadIdx.x / 32 % 4)) {}

  HARKEN_DEVICE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      if (uniform(item().tiles.empty())) return;
      shared_.q_rings[0].wait_full(q_at_);
      if (uniform(!SplitKv<Config>(params_, nullptr, item(), 0).continues_unit())) read_queries();
      release(shared_.q_rings[0], q_at_);
      walk_tiles();
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  static constexpr int kScorersBarrier = kFirstPingPongBarrier;
  // Both in groups of 16.
  static constexpr int kSteps = Config::kHeadDim / 16, kOwnKeyGroups = Config::kKeys / 64;
  using OwnScores = float[8 * kOwnKeyGroups];

  // Of each 16 columns, a lane takes the four neighbours that it will get of K.
  HARKEN_DEVICE void read_queries() {
    const int lane = lane_index();
    const uint32_t first =
        shared_address(shared_.q[q_at_.stage()]) + lane / 4 * kSlabRowBytes + (lane % 4 * 8 ^ lane / 4 * kWideBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t address = (first ^ step % 4 * 2 * kWideBytes) + step / 4 * Config::kQuerySlabBytes;
      // With `+ 4` ptxas would join two loads, and then have to move their registers before every product.
      const auto pair = [=](int row, int second) {
        return load_shared((address ^ 4 * second) + 8 * row * kSlabRowBytes);
      };
      queries_[step] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
    fence_async_proxy();
    units_ = ScoreUnits::convert_queries(params_.problem, queries_);
    units_.add_descales(subtile());
  }

  HARKEN_DEVICE void walk_tiles() {
    const Range tiles = {uniform(item().tiles.begin), uniform(item().tiles.end)};
    const Range unmasked = item().spans[0].unmasked;
    const bool has_second_rows = !uniform(subtile().is_spare(1));
    OnlineSoftmax softmax;
#pragma unroll 1
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      OwnScores scores = {};
      shared_.kv_rings[0].wait_full(keys_at_);
      if (params_.problem.fp8 == HARKEN_FLOAT8_E4M3) {
        find_scores<HARKEN_FLOAT8_E4M3>(scores);
      } else {
        find_scores<HARKEN_FLOAT8_E5M2>(scores);
      }
      fence_async_proxy();
      release(shared_.kv_rings[0], keys_at_);
      units_.apply(scores);
      if (!unmasked.contains(tile)) apply_mask(subtile(), scores, tile, warp_ * kOwnKeyGroups * 16);
      float top[2];
      find_tops_of_tile(scores, top);
      const Rescale rescale = softmax.update_max(scores, top, params_.scoring.scale_log2);
      softmax.exponentiate_row(scores, 0, params_.scoring.scale_log2, rescale);
      if (has_second_rows) softmax.exponentiate_row(scores, 1, params_.scoring.scale_log2, rescale);
      hand_over(scores, {rescale.factor[0], rescale.factor[1], softmax.reference(0), softmax.reference(1)});
    }
  }

  template <harken_dtype kType>
  HARKEN_DEVICE void find_scores(OwnScores& scores) const {
    const int lane = lane_index();
    const uint32_t keys = shared_address(shared_.k[keys_at_.stage()]) +
                          (warp_ * kOwnKeyGroups * 16 + lane % 16) * kSlabRowBytes +
                          (lane / 16 ^ lane % 8) * kWideBytes;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int i = 0; i < kOwnKeyGroups; ++i) {
        const auto [x, y, z, w] =
            load_matrices((keys ^ step % 8 * kWideBytes) + i * 16 * kSlabRowBytes + step / 8 * Config::kKeySlabBytes);
        multiply_add<typename Config::Element>(scores + 8 * i, queries_[step], widen_words<kType>(x, y));
        multiply_add<typename Config::Element>(scores + 8 * i, queries_[step + 1], widen_words<kType>(z, w));
      }
    }
  }

  // With two buffers one barrier is enough: a warp writes to one again only after all have passed the next.
  HARKEN_DEVICE void find_tops_of_tile(const OwnScores& scores, float (&top)[2]) {
    auto& tops = shared_.tops[weights_at_.stage()];
    find_tops(scores, top);
    tops[warp_][lane_index()] = {top[0], top[1]};
    named_barrier_wait(kScorersBarrier, kWarpgroupThreads);
#pragma unroll
    for (const auto& warps_tops : tops) {
      const float2 other = warps_tops[lane_index()];
      top[0] = fmaxf(top[0], other.x), top[1] = fmaxf(top[1], other.y);
    }
  }

  HARKEN_DEVICE void hand_over(const OwnScores& weights, float4 factors_and_references) {
    const int lane = lane_index();
    auto& to = shared_.weights[weights_at_.stage()];
    shared_.weight_ring.wait_empty(weights_at_);
#pragma unroll
    for (int i = 0; i < 2 * kOwnKeyGroups; ++i) {
      const float* from = weights + i / 2 * 8 + i % 2 * 2;
      to.rows[i % 2][warp_ * kOwnKeyGroups + i / 2][lane] = {from[0], from[1], from[4], from[5]};
    }
    if (warp_ == 0) to.factors_and_references[lane] = factors_and_references;
    shared_.weight_ring.full[weights_at_.stage()].arrive();
    weights_at_.advance();
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE Subtile<Config> subtile() const { return {params_, item(), 0}; }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> keys_at_;
  Cursor<kWeightStages> weights_at_;

  // These last through all the chunks of a unit that one block walks.
  uint4 queries_[kSteps];
  ScoreUnits units_;
};

}  // namespace harken::tensor_core::hopper
