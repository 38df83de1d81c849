// The first half of a consumer's step: the product K.Q^T for 64 keys, and the weights that come of it.
#pragma once

#include "providers/hopper/backward/block.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class StepWeights {
 public:
  // `first_key` counts from an item's first.
  HARKEN_DEVICE StepWeights(const Backward& backward, BackwardShared<Config>& shared, int first_key)
      : backward_(backward), shared_(shared), first_key_(first_key) {}

  HARKEN_DEVICE void begin_item(const BackwardItem& item) {
    if constexpr (!Config::kFlagsSteps) {
      const Range band = band_of(item, backward_.problem.window, {Config::kRows, Config::kKeys, 0});
      band_ = uniform(band);
      keys_ = uniform(item.keys.size());
      unmasked_ = uniform(steps_seeing_all(item, band, backward_.group.divisor(),
                                           {first_key_, first_key_ + kConsumerRows}, Config::kRows));
    }
  }

  // Waits for the queries of the item's step `index`. The flags are for this consumer's keys alone.
  HARKEN_DEVICE FlaggedStep wait_for_step(int32_t index, Cursor<Config::kQueryStages> at) const {
    shared_.q_ring.wait_full(at);
    if constexpr (!Config::kFlagsSteps) return {index, unmasked_.contains(index) ? 0U : kBounded};
    const FlaggedStep step = shared_.steps[at.stage()];
    return {step.step, uniform(step.flags_at(first_key_))};
  }

  // Leaves `factors` for ScoreGradients::differentiate. `meanwhile` starts kLater more products behind this one.
  template <int kLater, int kScores>
  HARKEN_DEVICE void find(const BackwardItem& item, FlaggedStep step, uint32_t stage, float (&factors)[kScores],
                          uint32_t (&weights)[kScores / 2], auto meanwhile) const {
    const int key = first_key_ + lanes_row();
    // Without a softcap the product can start from the biases, which then need no registers of their own.
    if constexpr (Config::kListed) {
      find_biases<Config::kRows>(backward_, item, step, key, factors);
      pin(factors);
    }
    ScoreGradients<Config, 2 * kScores> gradients(backward_, item, shared_.stats[stage], step.step, key);
    if constexpr (Config::kReadsLseEarly) gradients.read_lse_early();
    start_rows_by_rows<typename Config::Element, Config::kHeadDim>(
        factors, shared_address(shared_.inputs.k) + first_key_ * kSlabRowBytes, Config::kKeySlabBytes,
        shared_address(shared_.inputs.q[stage]), Config::kQuerySlabBytes, Config::kListed);
    meanwhile();

    const bool is_masked = !Config::kFlagsSteps && step.flags != 0;
    uint32_t visible[2] = {};
    if (is_masked) find_visible<kScores>(step.step, visible);
    wgmma_wait<kLater>();
    pin(factors);
    if (is_masked) {
#pragma unroll
      for (int row = 0; row < 2; ++row) keep_only(factors, row, visible[row], -kInfinity);
    }
    gradients.weigh(factors, Config::kGeneral ? step.flags : 0, weights);
  }

 private:
  template <int kScores>
  HARKEN_DEVICE void find_visible(int32_t step, uint32_t (&visible)[2]) const {
    const int32_t first_query = backward_.group.quotient(step) * Config::kRows;
    const uint32_t thread = thread_index();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_key_ + thread / 32 % 4 * 16 + thread % 32 / 4 + 8 * row;
      const auto left_of = [&](int32_t query) {
        return scores_left_of<uint32_t>(query - first_query + key, thread % 4, 2 * kScores);
      };
      visible[row] = left_of(band_.end) & ~left_of(band_.begin) & (key < keys_ ? UINT32_MAX : 0);
    }
    pin(visible);  // Or the compiler finds them after the wait.
  }

  const Backward& backward_;
  BackwardShared<Config>& shared_;
  const int first_key_;
  Range band_, unmasked_;
  int32_t keys_;
};

}  // namespace harken::tensor_core::hopper
