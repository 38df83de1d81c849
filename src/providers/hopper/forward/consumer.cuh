// A consumer warpgroup: attention for one subtile, 64 rows, of each item.
//
// A step starts S = Q K for one key tile and O += P V for the tile before, and does the softmax of S while the second
// product runs. One consumer's softmax also overlaps the others' products. The pipeline runs on from one item to the
// next: the last P V of one starts together with the first Q K of the other.
//
// It waits for a stage of kv_rings[0] before Q K and releases it as soon as S is ready, and does the same with
// kv_rings[1] around P V. It holds its stage of q_rings until the item's last S, and of item_ring until the output is
// stored.
#pragma once

#include "gpu/tensor_core/epilogue/epilogue.cuh"
#include "gpu/tensor_core/softmax/score_step.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/hopper/forward/block.cuh"
#include "providers/hopper/forward/products.cuh"
#include "providers/hopper/forward/staged_mask.cuh"
#include "providers/hopper/forward/widening.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class Consumer {
 public:
  HARKEN_DEVICE Consumer(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), index_(warp / 4), mask_(params, shared.masks, warp) {}

  HARKEN_DEVICE void run() {
    if (index_ == Config::kConsumers - 1) pass_ping_pong();
    for (; wait_for_item(item_at_); finish_item()) {
      const Range own = span().tiles;
      wait_for_queries();
      if (own.empty()) {
        release_queries();
        skip_tiles(item().tiles.size());
        continue;
      }
      prepare_queries();
      begin_item(item());
      skip_tiles(own.begin - item().tiles.begin);
      begin_pipeline();
      while (true) {
        walk_tiles();
        if constexpr (kHurries) start_output(kv_at_);
        if (!next_item_follows_on()) break;
        step_into_next_item();
      }
      if (drain_pipeline()) split_kv().combine_all();
    }
  }

 private:
  static constexpr bool kReadsGathered = Config::kGathersKeys && !Config::kFp8;
  // Between items, it reads shared memory only while a product runs: it starts the last P V before it looks for the
  // next item, and keeps that item's span. This loses where the consumer then waits for its turn or for Q. With
  // jobs, ptxas would serialise the products.
  static constexpr bool kHurries = !Config::kPingPong && Config::kQueryStages > 1 && !Config::kRunsJobs;

  // On entry the first tile's scores are ready. On return the last tile's weights still wait for their values.
  HARKEN_DEVICE void walk_tiles() {
    const Span own = kHurries ? span_ : span();
    int32_t tile = uniform(own.tiles.begin);
    const int32_t last_tile = uniform(own.tiles.end) - 1;
    softmax_ = {};
    alibi_ = read_alibi(subtile());
    if constexpr (Config::kFp8) units_.add_descales(subtile());
    release_keys(tile == last_tile);
    weigh_scores(tile, item().is_unmasked(own.unmasked, tile), tile == last_tile);
    pack_weights();
    has_output_ = false;

    while (tile < last_tile) {
      ++tile;
      const bool is_unmasked = item().is_unmasked(own.unmasked, tile);  // Before the products slow shared memory down.
      const auto values_at = kv_at_;
      kv_at_.advance();
      wait_for_keys();
      wait_ping_pong();
      start_scores();
      start_output(values_at);
      pass_ping_pong();

      wait_for_scores<1>();
      release_keys(tile == last_tile);
      const Rescale rescale = weigh_scores(tile, is_unmasked, tile == last_tile);

      wait_for_output<0>(values_at);
      pack_weights();
      rescale.apply(out_);
      has_output_ = true;
    }
  }

  HARKEN_DEVICE void begin_pipeline() {
    wait_for_keys();
    wait_ping_pong();
    start_scores();
    pass_ping_pong();
    wait_for_scores<0>();
  }

  // Whether this consumer's next tile is the very next in the rings.
  HARKEN_DEVICE bool next_item_follows_on() {
    // Shared memory is slow while products run, so `|` and `&` keep the reads of each test together.
    if (int{span().tiles.end != item().tiles.end} | int{subtile().is_chunked()}) return false;
    shared_.item_ring.wait_full(item_at_.next());
    const auto& next = shared_.items[item_at_.next().stage()];
    const Range all = next.tiles, own = next.spans[index_].tiles;
    return int{!all.empty()} & int{!own.empty()} & int{own.begin == all.begin};
  }

  HARKEN_DEVICE void step_into_next_item() {
    const auto values_at = kv_at_;
    kv_at_.advance();
    wait_ping_pong();
    if constexpr (!kHurries) start_output(values_at);
    begin_item(shared_.items[item_at_.next().stage()]);
    wait_for_queries();
    prepare_queries();
    wait_for_keys();
    start_scores();
    pass_ping_pong();

    const RowState rows[2] = {softmax_.state(0), softmax_.state(1)};
    store_output(rows, [&] { wait_for_output<1>(values_at); });
    finish_item();
    wait_for_scores<0>();
  }

  // Says whether this consumer must combine the chunks of its rows.
  HARKEN_DEVICE bool drain_pipeline() {
    if constexpr (!kHurries) start_output(kv_at_);
    RowState rows[2] = {softmax_.state(0), softmax_.state(1)};
    const bool chunked = !Config::kRunsJobs && uniform(subtile().is_chunked());
    if (chunked && uniform(split_kv().has_earlier())) {
      split_kv().combine_earlier(rows, out_, [&] { wait_for_output<0>(kv_at_); });
    } else {
      wait_for_output<0>(kv_at_);
    }
    kv_at_.advance();
    skip_tiles(item().tiles.end - span().tiles.end);  // Before the store, as the other consumers wait for it.

    if (chunked && uniform(split_kv().lacks_others())) return split_kv().hand_on(rows, out_);
    store_output(rows, [] {});
    return false;
  }

  // Tiles that only other consumers need. Waiting for each keeps this one from arriving twice in a phase.
  HARKEN_DEVICE void skip_tiles(int32_t count) {
#pragma unroll 1
    for (count = uniform(count); count > 0; --count, kv_at_.advance()) {
      wait_ping_pong();
      pass_ping_pong();
      for (auto& ring : shared_.kv_rings) {
        ring.wait_full(kv_at_);
        ring.release(kv_at_);
      }
    }
  }

  HARKEN_DEVICE void start_scores() {
    Products<Config>::start_scores(scores_, shared_address(shared_.q[q_at_.stage()][index_]),
                                   shared_address(shared_.k[kv_at_.stage()]));
  }

  HARKEN_DEVICE void start_output(Cursor<Config::kStages> at) {
    shared_.kv_rings[1].wait_full(at);
    if (kReadsGathered && must_fence_) {
      fence_async_proxy();
      must_fence_ = gathers_later_tiles();
    }
    Products<Config>::start_output(out_, weights_, shared_address(shared_.v[at.stage()]), has_output_);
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

  HARKEN_DEVICE Rescale weigh_scores(int32_t tile, bool is_unmasked, bool last_tile) {
    if constexpr (Config::kFp8) units_.apply(scores_);
    const Rescale rescale = score_step(subtile(), softmax_, scores_, tile, is_unmasked, alibi_, [&] {
      if constexpr (Config::kStagesMask) {
        return mask_.add_to(scores_, last_tile ? Step{} : item().step(tile + 1));
      } else {
        return mask_from_global(subtile(), scores_, tile)();
      }
    });
    exponentiate_step(subtile(), softmax_, scores_, tile, rescale);
    return rescale;
  }

  // With maps, and without lists, only a tile that an item's keys start inside is gathered.
  HARKEN_DEVICE bool gathers_later_tiles() const {
    return params_.kv[0].box_rows == 0 || params_.kv[1].box_rows == 0 ||
           (Config::kHasRanges && params_.problem.indexed());
  }

  HARKEN_DEVICE bool gathers_first_tile(const typename Config::Item& next) const {
    int32_t first_key;
    if constexpr (Config::kHasRanges) {
      first_key = next.keys.begin;
    } else {
      first_key = next.sequence.keys_in_use(params_.problem.window).begin;
    }
    return __any_sync(kAllLanes, first_key > next.first_key(next.tiles.begin));
  }

  HARKEN_DEVICE void begin_item(const typename Config::Item& next) {
    if constexpr (kHurries) span_ = next.spans[index_];
    if constexpr (kReadsGathered)
      must_fence_ = params_.may_gather && (gathers_later_tiles() || gathers_first_tile(next));
    if constexpr (Config::kStagesMask) mask_.begin({params_, next, index_}, next.step(next.spans[index_].tiles.begin));
  }

  HARKEN_DEVICE void pack_weights() { Products<Config>::pack(scores_, weights_); }

  template <typename Wait>
  HARKEN_DEVICE void store_output(const RowState (&rows)[2], Wait wait_for_product) {
    store_subtile(subtile(), rows, out_, shared_address(shared_.staging[warp_]), wait_for_product);
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE Subtile<Config> subtile() const { return {params_, item(), index_}; }
  HARKEN_DEVICE SplitKv<Config> split_kv() const { return {params_, shared_.partials, item(), index_}; }
  HARKEN_DEVICE const Span& span() const { return item().spans[index_]; }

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

  HARKEN_DEVICE void prepare_queries() {
    if constexpr (Config::kFp8) units_ = convert_queries<Config>(params_, shared_.q[q_at_.stage()][index_], index_);
  }

  HARKEN_DEVICE void wait_for_keys() {
    shared_.kv_rings[0].wait_full(kv_at_);
    if (kReadsGathered && must_fence_) fence_async_proxy();
  }

  HARKEN_DEVICE void release_keys(bool last_tile) {
    shared_.kv_rings[0].release(kv_at_);
    if (last_tile) release_queries();
  }

  HARKEN_DEVICE void release_queries() {
    shared_.q_rings[index_].release(q_at_);
    q_at_.advance();
  }

  HARKEN_DEVICE void wait_ping_pong() const {
    if constexpr (Config::kPingPong) named_barrier_wait(kFirstPingPongBarrier + index_, 2 * kWarpgroupThreads);
  }

  HARKEN_DEVICE void pass_ping_pong() const {
    if constexpr (Config::kPingPong)
      named_barrier_arrive(kFirstPingPongBarrier + (index_ + 1) % Config::kConsumers, 2 * kWarpgroupThreads);
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;  // Among the consumers' warps.
  const int index_;
  StagedMask<Config> mask_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> kv_at_;

  Scores<Config> scores_;
  uint32_t weights_[Config::kKeys / 4];
  float out_[Config::kHeadDimV / 2];
  Span span_;
  bool has_output_;
  bool must_fence_;  // For gathered keys. The fence is slow, as it also waits for the last output's stores.
  OnlineSoftmax softmax_;
  Alibi alibi_;
  ScoreUnits units_;
};

}  // namespace harken::tensor_core::hopper
