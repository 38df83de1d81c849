// A consumer warpgroup: attention for 64 rows of each item.
//
// A step starts S = Q K for one tile and O += P V for the tile before, and does the softmax of S while the second
// product runs. One consumer's softmax also overlaps the others' products. The pipeline
// runs on from one item to the next: the last P V of one starts together with the first Q K of the other.
#pragma once

#include "cuda/band.cuh"
#include "cuda/partials.cuh"
#include "providers/hopper/block.cuh"
#include "providers/hopper/products.cuh"

namespace harken::hopper {

template <typename Config>
class Consumer {
 public:
  HARKEN_DEVICE Consumer(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), index_(warp / 4) {}

  HARKEN_DEVICE void run() {
    if (index_ == Config::kConsumers - 1) pass_turn();
    for (; wait_for_item(item_at_); finish_item()) {
      const Range own = span().tiles;
      wait_for_queries();
      bool folds = false;
      if (own.empty()) {
        release_queries();
      } else {
        skip_tiles(own.begin - item().tiles.begin);
        begin_pipeline();
        while (true) {
          walk_tiles();
          if (!next_item_follows_on()) break;
          step_into_next_item();
        }
        folds = drain_pipeline();
      }
      if (folds) partials().fold_all();
      skip_tiles(item().tiles.end - (span().tiles.empty() ? item().tiles.begin : span().tiles.end));
    }
  }

 private:
  // On entry the first tile's scores are ready. On return the last tile's weights still wait for their values.
  HARKEN_DEVICE void walk_tiles() {
    const cuda::Span own = span();
    int32_t tile = cuda::uniform(own.tiles.begin);
    const int32_t last_tile = cuda::uniform(own.tiles.end) - 1;
    softmax_ = {};
    if constexpr (Config::kModifies) alibi_ = band().alibi();
    release_keys(tile == last_tile);
    weigh_scores(tile, own.unmasked);
    pack_weights();
    has_output_ = false;

    while (tile < last_tile) {
      ++tile;
      const auto values_at = kv_at_;
      kv_at_.advance();
      wait_for_keys();
      wait_turn();
      start_scores();
      start_output(values_at);
      pass_turn();

      wait_for_scores<1>();
      release_keys(tile == last_tile);
      const cuda::Rescale rescale = weigh_scores(tile, own.unmasked);

      wait_for_output<0>(values_at);
      pack_weights();
      rescale.apply(out_);
      has_output_ = true;
    }
  }

  HARKEN_DEVICE void begin_pipeline() {
    wait_for_keys();
    wait_turn();
    start_scores();
    pass_turn();
    wait_for_scores<0>();
  }

  // Whether this consumer's next tile is the very next in the rings.
  HARKEN_DEVICE bool next_item_follows_on() {
    if (span().tiles.end != item().tiles.end || band().is_chunked()) return false;
    if (!wait_for_item(item_at_.next())) return false;
    const auto& next = shared_.items[item_at_.next().stage()];
    const Range own = next.spans[index_].tiles;
    return !own.empty() && own.begin == next.tiles.begin;
  }

  HARKEN_DEVICE void step_into_next_item() {
    const auto values_at = kv_at_;
    kv_at_.advance();
    wait_turn();
    start_output(values_at);
    wait_for_queries();
    wait_for_keys();
    start_scores();
    pass_turn();

    const cuda::RowState rows[2] = {softmax_.state(0), softmax_.state(1)};
    store_output(rows, [&] { wait_for_output<1>(values_at); });
    finish_item();
    wait_for_scores<0>();
  }

  // Says whether this consumer must fold the chunks of its rows.
  HARKEN_DEVICE bool drain_pipeline() {
    start_output(kv_at_);
    cuda::RowState rows[2] = {softmax_.state(0), softmax_.state(1)};
    const bool chunked = cuda::uniform(band().is_chunked());
    if (chunked && cuda::uniform(partials().has_earlier())) {
      partials().fold_earlier(rows, out_, [&] { wait_for_output<0>(kv_at_); });
    } else {
      wait_for_output<0>(kv_at_);
    }
    kv_at_.advance();

    if (chunked && cuda::uniform(partials().lacks_others())) return partials().hand_on(rows, out_);
    store_output(rows, [] {});
    return false;
  }

  // Tiles that only other consumers need. Waiting for each keeps this one from arriving twice in a phase.
  HARKEN_DEVICE void skip_tiles(int32_t count) {
#pragma unroll 1
    for (count = cuda::uniform(count); count > 0; --count, kv_at_.advance()) {
      wait_turn();
      pass_turn();
      for (auto& ring : shared_.kv_rings) {
        ring.wait_full(kv_at_);
        ring.release(kv_at_);
      }
    }
  }

  HARKEN_DEVICE void start_scores() {
    Products<Config>::start_scores(scores_, cuda::shared_address(shared_.q[q_at_.stage()][index_]),
                                   cuda::shared_address(shared_.k[kv_at_.stage()]));
  }

  HARKEN_DEVICE void start_output(Cursor<Config::kStages> at) {
    shared_.kv_rings[1].wait_full(at);
    if (!Config::kLean && params_.may_gather) fence_async_proxy();
    Products<Config>::start_output(out_, weights_, cuda::shared_address(shared_.v[at.stage()]), has_output_);
  }

  template <int kStillRunning>
  HARKEN_DEVICE void wait_for_scores() {
    wgmma_wait<kStillRunning>();
    pin(scores_);
  }

  template <int kStillRunning>
  HARKEN_DEVICE void wait_for_output(Cursor<Config::kStages> values_at) {
    wgmma_wait<kStillRunning>();
    pin(out_);
    shared_.kv_rings[1].release(values_at);
  }

  HARKEN_DEVICE cuda::Rescale weigh_scores(int32_t tile, Range unmasked) {
    if constexpr (Config::kModifies) band().modify(scores_, tile, alibi_);
    if (!unmasked.contains(tile)) band().mask(scores_, tile);
    const cuda::Rescale rescale = softmax_.weigh(scores_, params_.scoring.scale_log2);
    if constexpr (Config::kGeneral) band().drop(scores_, tile);
    return rescale;
  }

  HARKEN_DEVICE void pack_weights() { Products<Config>::pack(scores_, weights_); }

  template <typename Wait>
  HARKEN_DEVICE void store_output(const cuda::RowState (&rows)[2], Wait wait_for_product) {
    band().store(rows, out_, cuda::shared_address(shared_.staging[warp_]), wait_for_product);
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE cuda::Band<Config> band() const { return {params_, item(), index_}; }
  HARKEN_DEVICE cuda::Partials<Config> partials() const { return {params_, shared_.granules, item(), index_}; }
  HARKEN_DEVICE const cuda::Span& span() const { return item().spans[index_]; }

  HARKEN_DEVICE bool wait_for_item(Cursor<Config::kItemStages> at) {
    shared_.item_ring.wait_full(at);
    return !shared_.items[at.stage()].tiles.empty();
  }

  HARKEN_DEVICE void finish_item() {
    shared_.item_ring.release(item_at_);
    item_at_.advance();
  }

  HARKEN_DEVICE void wait_for_queries() {
    shared_.q_rings[index_].wait_full(q_at_);
    if (params_.q.box_rows == 0) fence_async_proxy();
  }

  HARKEN_DEVICE void wait_for_keys() {
    shared_.kv_rings[0].wait_full(kv_at_);
    if (!Config::kLean && params_.may_gather) fence_async_proxy();
  }

  HARKEN_DEVICE void release_keys(bool last_tile) {
    shared_.kv_rings[0].release(kv_at_);
    if (last_tile) release_queries();
  }

  HARKEN_DEVICE void release_queries() {
    shared_.q_rings[index_].release(q_at_);
    q_at_.advance();
  }

  HARKEN_DEVICE void wait_turn() const {
    if constexpr (Config::kTakesTurns) cuda::named_barrier_wait(kFirstTurnBarrier + index_, 2 * kWarpgroupThreads);
  }

  HARKEN_DEVICE void pass_turn() const {
    if constexpr (Config::kTakesTurns)
      cuda::named_barrier_arrive(kFirstTurnBarrier + (index_ + 1) % Config::kConsumers, 2 * kWarpgroupThreads);
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;  // Among the consumers' warps.
  const int index_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> kv_at_;

  float scores_[Config::kKeys / 2];
  uint32_t weights_[Config::kKeys / 4];
  float out_[Config::kHeadDimV / 2];
  bool has_output_;
  cuda::OnlineSoftmax softmax_;
  cuda::Alibi alibi_;
};

}  // namespace harken::hopper
