// The only consumer of the decode instances. It waits at the same rings as Consumer and gives its bits, but has no
// pipeline and skips the exponentials of spare rows. Decoding waits for memory, so what counts is little code between
// the last load and the result: a pipeline, or Q in registers, gains nothing.
#pragma once

#include "gpu/tensor_core/epilogue/epilogue.cuh"
#include "gpu/tensor_core/softmax/score_step.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/hopper/forward/block.cuh"
#include "providers/hopper/forward/products.cuh"
#include "providers/hopper/forward/widening.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class DecodeConsumer {
  static_assert(Config::kConsumers == 1 && !Config::kHasAllScoreOps);

 public:
  HARKEN_DEVICE DecodeConsumer(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  HARKEN_DEVICE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      if (uniform(item().tiles.empty())) return;
      walk_tiles();
      if (deliver()) combine();
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  // On return the last product is still running.
  HARKEN_DEVICE void walk_tiles() {
    const Range tiles = {uniform(item().tiles.begin), uniform(item().tiles.end)};
    const Range unmasked = item().spans[0].unmasked;
    const bool has_second_rows = !uniform(subtile().is_spare(1));
    const float scale_log2 = params_.scoring.scale_log2;
    const Alibi alibi = read_alibi(subtile());
    softmax_ = {};
    shared_.q_rings[0].wait_full(q_at_);
    if (params_.q.box_rows == 0) fence_async_proxy();
    ScoreUnits units;
    if constexpr (Config::kFp8) {
      units = convert_queries<Config>(params_, shared_.q[q_at_.stage()][0], 0);
      units.add_descales(subtile());
    }

    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      Scores<Config> scores;
      wait_for_tile(0, keys_at_);
      Products<Config>::start_scores(scores, shared_address(shared_.q[q_at_.stage()]),
                                     shared_address(shared_.k[keys_at_.stage()]));
      wait_for_products();
      pin(scores);
      if (tile > tiles.begin) release(shared_.kv_rings[1], values_at_);
      release(shared_.kv_rings[0], keys_at_);

      if constexpr (Config::kFp8) units.apply(scores);
      const Rescale rescale = score_step(subtile(), softmax_, scores, tile, unmasked, alibi);
      softmax_.exponentiate_row(scores, 0, scale_log2, rescale);
      if (has_second_rows) softmax_.exponentiate_row(scores, 1, scale_log2, rescale);
      Products<Config>::pack(scores, weights_);
      rescale.apply(out_);

      wait_for_tile(1, values_at_);
      Products<Config>::start_output(out_, weights_, shared_address(shared_.v[values_at_.stage()]), tile > tiles.begin);
    }
    release(shared_.q_rings[0], q_at_);
  }

  // True for the last chunk of a split unit.
  HARKEN_DEVICE bool deliver() {
    RowState rows[2] = {softmax_.state(0), softmax_.state(1)};
    // All rows of a decode walk all its pages, and NaN survives every combine. So no block has to overwrite them later.
    if (shared_.bad_sequences[item_at_.stage()] == item().sequence.index) {
      rows[0].total_weight = rows[1].total_weight = __builtin_nanf("");
    }
    wait_for_products();
    release(shared_.kv_rings[1], values_at_);

    const SplitKv<Config> split_kv(params_, shared_.partials, item(), 0);
    const bool chunked = uniform(subtile().is_chunked());
    if (chunked && uniform(split_kv.has_earlier())) split_kv.combine_earlier(rows, out_, [] {});
    if (chunked && uniform(split_kv.lacks_others())) return split_kv.hand_on(rows, out_);
    store_output(rows);
    return false;
  }

  // It is apart from `deliver` so that its code follows that of the common case, which is then fetched at the launch.
  HARKEN_DEVICE void combine() {
    const SplitKv<Config> split_kv(params_, nullptr, item(), 0);
    if (Config::kFp8 || uniform(split_kv.live_rows()) <= kWarpRows) return split_kv.combine_all();
    RowState rows[2];
    split_kv.combine_own_rows(rows, out_);
    store_output(rows);
  }

  HARKEN_DEVICE void store_output(const RowState (&rows)[2]) const {
    store_subtile(subtile(), rows, out_, shared_address(shared_.staging[threadIdx.x / 32 % 4]), [] {});
  }

  HARKEN_DEVICE void wait_for_tile(int operand, Cursor<Config::kStages> at) {
    shared_.kv_rings[operand].wait_full(at);
    if (Config::kGathersKeys && !Config::kFp8 && params_.may_gather) fence_async_proxy();
  }

  HARKEN_DEVICE void wait_for_products() {
    wgmma_wait<0>();
    pin(out_);
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE Subtile<Config> subtile() const { return {params_, item(), 0}; }

  const Params& params_;
  Shared<Config>& shared_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> keys_at_, values_at_;

  typename Products<Config>::Weights weights_;
  float out_[Config::kHeadDimV / 2];
  OnlineSoftmax softmax_;
};

}  // namespace harken::tensor_core::hopper
