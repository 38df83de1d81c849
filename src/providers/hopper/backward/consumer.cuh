// A consumer warpgroup of the backward pass: dk and dv for 64 keys of each item, and its share of dq.
//
// A step has four products, each of the first three with some arithmetic beside it. The fifth, dq, needs the score
// gradients of all the consumers' keys. They take it in turn, a step late, so that none waits for another and they fall
// out of step: one's products then fill the gaps between another's. At the largest head size, two consumers share their
// keys instead, and each has half the columns of all three gradients.
#pragma once

#include "providers/hopper/backward/dq_product.cuh"
#include "providers/hopper/backward/packed_weights.cuh"
#include "providers/hopper/backward/step_weights.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class BackwardConsumer {
 public:
  HARKEN_DEVICE BackwardConsumer(const Backward& backward, BackwardShared<Config>& shared, int index)
      : backward_(backward),
        shared_(shared),
        index_(index),
        weights_(backward, shared, first_key()),
        dq_(backward, shared, index) {
    if (Config::kSharesKeys && index == 1) dscores_at_.advance();
  }

  HARKEN_DEVICE void run() {
    shared_.for_each_item([&](const BackwardItem& item) {
#pragma unroll
      for (float& sum : dk_) sum = 0;
#pragma unroll
      for (float& sum : dv_) sum = 0;
      if (!uniform(item.steps.empty())) walk(item);
      store_key_gradient<Element>(backward_, item, false, lanes_key(), first_slab() * kSlabColumns, dv_);
      store_key_gradient<Element>(backward_, item, true, lanes_key(), first_slab() * kSlabColumns, dk_);
    });
  }

 private:
  using Element = typename Config::Element;

  HARKEN_DEVICE void walk(const BackwardItem& item) {
    const Range steps = uniform(item.steps);
    const int32_t group = backward_.group.divisor();
    const Range seen = uniform(
        steps_seeing(item, backward_.problem.window, group, {first_key(), first_key() + kConsumerRows}, Config::kRows));
    const int32_t first_short =
        uniform(divide_up(larger(item.sequence.q_len - Config::kFewQueries, 0), Config::kRows) * group);
    weights_.begin_item(item);
    dq_.begin_item(item);
    for (auto& ring : shared_.kv_rings) ring.wait_full(kv_at_);
    constexpr int kLag = Config::kSharesKeys ? 0 : 1;
#pragma unroll 1
    for (int32_t index = steps.end - 1; index >= steps.begin - kLag; --index) {
      if (index >= steps.begin) {
        // A consumer waits even for queries that see none of its keys, lest it arrive twice in a phase.
        const FlaggedStep step = weights_.wait_for_step(index, q_at_);
        const bool is_last = index == steps.begin;
        if (!Config::kSharesKeys && (has_lists<Config>(backward_) ? step.flags == kHidden : !seen.contains(index))) {
          skip_step(is_last);
        } else if (Config::kFewQueries == 0 || index < first_short) {
          take_step<Config::kRows>(item, step, is_last);
        } else if constexpr (Config::kFewQueries > 0) {
          take_step<Config::kFewQueries>(item, step, is_last);
        }
      }
      if (index + kLag >= steps.end) continue;
      if (Config::kSharesKeys || dq_owner_.stage() == index_) dq_.multiply(item, index + kLag);
      dq_owner_.advance();
    }
    shared_.kv_rings[0].release(kv_at_);
    kv_at_.advance();
  }

  HARKEN_DEVICE void skip_step(bool is_last) {
    release(shared_.q_ring, q_at_);
    if (is_last) shared_.kv_rings[1].release(kv_at_);
    const uint32_t zeros[Config::kRows / 4] = {};
    share_score_gradients(shared_, dscores_at_, first_key(), zeros);
  }

  template <int kQueries>
  HARKEN_DEVICE void take_step(const BackwardItem& item, FlaggedStep step, bool is_last) {
    const uint32_t stage = q_at_.stage();
    const uint32_t q = shared_address(shared_.inputs.q[stage]);
    const uint32_t dout = shared_address(shared_.inputs.dout[Config::kHasDoutRing ? 0 : stage]);
    float factors[kQueries / 2], dweights[kQueries / 2];
    uint32_t weights[kQueries / 4], dscores[kQueries / 4];
    const auto start_dweights = [&] {
      if constexpr (Config::kHasDoutRing) shared_.dout_ring.wait_full(dout_at_);
      start_rows_by_rows<Element, Config::kHeadDimV>(dweights,
                                                     shared_address(shared_.inputs.v) + first_key() * kSlabRowBytes,
                                                     Config::kKeySlabBytes, dout, Config::kQuerySlabBytes);
    };
    const auto start_dv = [&] { start_by_columns(dv_, weights, dout); };

    weights_.template find<Config::kStartsDweightsEarly ? 1 : 0>(item, step, stage, factors, weights, [&] {
      if constexpr (Config::kStartsDweightsEarly) start_dweights();
    });
    if constexpr (Config::kIsCramped) keep_weights_packed<Element>(backward_, factors, weights);
    if constexpr (!Config::kStartsDweightsEarly) start_dweights();
    if constexpr (Config::kStartsDvEarly) start_dv();

    wgmma_wait<Config::kStartsDvEarly ? 1 : 0>();
    pin(dweights);
    if (is_last) shared_.kv_rings[1].release(kv_at_);
    if constexpr (Config::kIsCramped) unpack_weights<Element>(weights, factors);
    ScoreGradients<Config, kQueries>(backward_, item, shared_.stats[stage], step.step, lanes_key())
        .differentiate(factors, dweights, dscores);
    if constexpr (!Config::kStartsDvEarly) start_dv();
    start_by_columns(dk_, dscores, q);
    share_score_gradients(shared_, dscores_at_, first_key(), dscores);

    if constexpr (Config::kHasDoutRing) {
      wgmma_wait<1>();
      release(shared_.dout_ring, dout_at_);
    }
    wgmma_wait<0>();
    pin(dv_);
    pin(dk_);
    release(shared_.q_ring, q_at_);
  }

  HARKEN_DEVICE void start_by_columns(auto& sums, auto& factors, uint32_t queries) {
    start_registers_by_tile<Element>(sums, factors, queries + first_slab() * Config::kQuerySlabBytes,
                                     Config::kQuerySlabBytes, true);
  }

  HARKEN_DEVICE int first_key() const { return Config::kSharesKeys ? 0 : index_ * kConsumerRows; }
  HARKEN_DEVICE int first_slab() const { return Config::kSharesKeys ? index_ * Config::kSlabs / 2 : 0; }
  HARKEN_DEVICE int lanes_key() const { return first_key() + lanes_row(); }

  const Backward& backward_;
  BackwardShared<Config>& shared_;
  const uint32_t index_;
  StepWeights<Config> weights_;
  DqProduct<Config> dq_;

  Cursor<1> kv_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kDoutStages> dout_at_;  // If it has a ring.
  Cursor<Config::kConsumers> dscores_at_, dq_owner_;

  float dk_[Config::kDkColumns / 2], dv_[Config::kDvColumns / 2];
};

}  // namespace harken::tensor_core::hopper
