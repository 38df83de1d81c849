// The only consumer of the decode kernel. Decoding waits for memory, so what counts is little code between the last
// load and the result. It gives Consumer's bits.
#pragma once

#include "cuda/band.cuh"
#include "cuda/partials.cuh"
#include "providers/hopper/block.cuh"
#include "providers/hopper/products.cuh"

namespace harken::hopper {

template <typename Config>
class Decoder {
 public:
  HARKEN_DEVICE Decoder(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  HARKEN_DEVICE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      if (cuda::uniform(item().tiles.empty())) return;
      walk_tiles();
      deliver();
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  // On return the last product is still running.
  HARKEN_DEVICE void walk_tiles() {
    const Range tiles = {cuda::uniform(item().tiles.begin), cuda::uniform(item().tiles.end)};
    const Range unmasked = item().spans[0].unmasked;
    const bool has_second_rows = !cuda::uniform(band().is_spare(1));
    const float scale_log2 = params_.scoring.scale_log2;
    const cuda::Alibi alibi = Config::kModifies ? band().alibi() : cuda::Alibi{};
    softmax_ = {};
    shared_.q_rings[0].wait_full(q_at_);
    if (params_.q.box_rows == 0) fence_async_proxy();

    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      typename Products<Config>::Scores scores;
      shared_.kv_rings[0].wait_full(keys_at_);
      Products<Config>::start_scores(scores, cuda::shared_address(shared_.q[q_at_.stage()]),
                                     cuda::shared_address(shared_.k[keys_at_.stage()]));
      wait_for_products();
      pin(scores);
      if (tile > tiles.begin) release(shared_.kv_rings[1], values_at_);
      release(shared_.kv_rings[0], keys_at_);

      if constexpr (Config::kModifies) band().modify(scores, tile, alibi);
      if (!unmasked.contains(tile)) band().mask(scores, tile);
      const cuda::Rescale rescale = softmax_.follow(scores, scale_log2);
      softmax_.exponentiate_row(scores, 0, scale_log2, rescale);
      if (has_second_rows) softmax_.exponentiate_row(scores, 1, scale_log2, rescale);
      Products<Config>::pack(scores, weights_);
      rescale.apply(out_);

      shared_.kv_rings[1].wait_full(values_at_);
      Products<Config>::start_output(out_, weights_, cuda::shared_address(shared_.v[values_at_.stage()]),
                                     tile > tiles.begin);
    }
    release(shared_.q_rings[0], q_at_);
  }

  HARKEN_DEVICE void deliver() {
    cuda::RowState rows[2] = {softmax_.state(0), softmax_.state(1)};
    // All rows of a decode walk all its pages, and NaN survives every fold. So no block has to overwrite them later.
    if (shared_.bad_sequences[item_at_.stage()] == item().sequence.index) {
      rows[0].total_weight = rows[1].total_weight = __builtin_nanf("");
    }
    wait_for_products();
    release(shared_.kv_rings[1], values_at_);

    const cuda::Partials<Config> partials(params_, shared_.granules, item(), 0);
    const bool chunked = cuda::uniform(band().is_chunked());
    if (chunked && cuda::uniform(partials.has_earlier())) partials.fold_earlier(rows, out_, [] {});
    if (chunked && cuda::uniform(partials.lacks_others())) {
      if (partials.hand_on(rows, out_)) partials.fold_all();
    } else {
      band().store(rows, out_, cuda::shared_address(shared_.staging[threadIdx.x / 32 % 4]), [] {});
    }
  }

  HARKEN_DEVICE void wait_for_products() {
    wgmma_wait<0>();
    pin(out_);
  }

  template <int kStages>
  static HARKEN_DEVICE void release(Ring<kStages>& ring, Cursor<kStages>& at) {
    ring.release(at);
    at.advance();
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE cuda::Band<Config> band() const { return {params_, item(), 0}; }

  const Params& params_;
  Shared<Config>& shared_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> keys_at_, values_at_;

  typename Products<Config>::Weights weights_;
  float out_[Config::kHeadDimV / 2];
  cuda::OnlineSoftmax softmax_;
};

}  // namespace harken::hopper
