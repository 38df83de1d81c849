// What a warp does in a step of the backward pass between its products. Scores are transposed there: a lane's two rows
// are keys, 8 apart, and its columns are queries. So the weights and their gradients feed dv and dk from registers.
#pragma once

#include "gpu/tensor_core/backward/step_biases.cuh"

namespace harken::tensor_core {

// A step's row statistics in shared memory. Of every 16 queries, the four that a lane holds are neighbours.
template <typename Config>
struct alignas(16) StepStats {
  static constexpr int kQueries = Config::kRows;
  static_assert(kQueries % 16 == 0 && kQueries <= 128, "A word has a bit for each of a lane's scores in a row.");
  static constexpr int kStats = Config::kGeneral ? kMostStats : kDropoutStats;

  // By one warp, asynchronously. Those of rows past the last query are zeros, like their q and dout.
  HARKEN_DEVICE void load(const Backward& backward, const float* from, int32_t queries) {
    const int lane = lane_index();
    const uint32_t to = shared_address(values) + 4 * (lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2);
#pragma unroll
    for (int stat = 0; stat < kStats; ++stat, from += backward.query_rows) {
      if (stat >= kDropoutStats && !backward.dropout.active()) break;
#pragma unroll
      for (int first = 0; first < kQueries; first += 32) {
        if (kQueries >= 32 || lane < kQueries)
          copy_async_4(to + 4 * (stat * kQueries + first), from + first + lane, first + lane < queries);
      }
    }
  }

  // This lane's four of the 16 queries from `first` on.
  struct Four {
    float4 stats;

    // For one of the eight scores.
    HARKEN_DEVICE float operator[](int score) const {
      return score < 4 ? (score % 2 == 0 ? stats.x : stats.y) : (score % 2 == 0 ? stats.z : stats.w);
    }
  };

  HARKEN_DEVICE Four read(int stat, int first) const {
    return {*reinterpret_cast<const float4*>(&values[stat][first + threadIdx.x % 4 * 4])};
  }

  float values[kStats][kQueries];
};

// Sixteen keys against a step's queries, or the first kQueries of them.
template <typename Config, int kQueries = Config::kRows>
class ScoreGradients {
 public:
  using Element = typename Config::Element;

  // `key` is this lane's first in the item's tile.
  HARKEN_DEVICE ScoreGradients(const Backward& backward, const BackwardItem& item, const StepStats<Config>& stats,
                               int32_t step, int key)
      : backward_(backward), item_(item), stats_(stats), step_(step), key_(key) {}

  // Before weigh. A read behind products takes long, so with registers to spare this is called before they start.
  HARKEN_DEVICE void read_lse_early() {
#pragma unroll
    for (int group = 0; group < kQueries / 16; ++group) early_lse_[group] = stats_.read(kLseStat, 16 * group);
  }

  // Turns q.k into the factors of the weights' gradients, negative where dropped, and gives the weights that multiply
  // dout. `flags` are StepFlag's. Unless the instance is general, any flag stands for the window's bounds.
  HARKEN_DEVICE void weigh(float (&scores)[kQueries / 2], uint32_t flags, uint32_t (&weights)[kQueries / 4]) {
    if constexpr (Config::kGeneral) {
      float biases[kQueries / 2];
      // Without a list a key's own range of queries says all, and that is quicker.
      find_biases<kQueries>(backward_, item_, {step_, backward_.lists.given() ? flags : 0}, key_, biases);
      if (flags != 0) {
        if (!backward_.lists.given()) hide_outside_window(biases);
        zero_hidden(scores, biases);
      }
      uint32_t kept[2];
      find_kept(kept);
      backward_.problem.softcap > 0 ? weigh_modified<true>(scores, biases, kept, weights)
                                    : weigh_modified<false>(scores, biases, kept, weights);
    } else {
      if (flags != 0) hide_outside_window(scores);
#pragma unroll
      for (int group = 0; group < kQueries / 16; ++group) {
        const auto lse = lse_of(group);
#pragma unroll
        for (int i = 8 * group; i < 8 * group + 8; ++i) scores[i] = weight_of(scores[i], lse[i % 8]);
      }
#pragma unroll
      for (int i = 0; i < kQueries / 4; ++i) weights[i] = pack<Element>(scores[2 * i], scores[2 * i + 1]);
    }
  }

  // The gradients of the scores, unscaled, from those factors and dout.v.
  HARKEN_DEVICE void differentiate(const float (&factors)[kQueries / 2], const float (&dweights)[kQueries / 2],
                                   uint32_t (&dscores)[kQueries / 4]) const {
#pragma unroll
    for (int group = 0; group < kQueries / 16; ++group) {
      const auto delta = stats_.read(kDeltaStat, 16 * group);
      const auto gradient = [&](int i) { return gradient_of(factors[i], dweights[i], delta[i % 8]); };
#pragma unroll
      for (int i = 4 * group; i < 4 * group + 4; ++i) dscores[i] = pack<Element>(gradient(2 * i), gradient(2 * i + 1));
    }
  }

  // Turns q.k into the gradients of the biases. Those come after the softcap, so its slope is no factor.
  HARKEN_DEVICE void differentiate_biases(float (&scores)[kQueries / 2], const float (&biases)[kQueries / 2],
                                          const float (&dweights)[kQueries / 2]) const {
    uint32_t kept[2], weights[kQueries / 4];
    find_kept(kept);
    if (backward_.problem.softcap > 0) {
#pragma unroll
      for (float& score : scores) score = tanh_approx(score * backward_.scoring.inner);
    }
    weigh_modified<false>(scores, biases, kept, weights);
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i)
      scores[i] = gradient_of(scores[i], dweights[i], stats_.read(kDeltaStat, i / 8 * 16)[i % 8]);
  }

 private:
  static constexpr int kShift = Limits<Element>::kWeightShift;

  HARKEN_DEVICE float gradient_of(float factor, float dweight, float delta) const {
    const float gain = (Config::kGeneral ? backward_.dropout_gain : 1.0F) / (1 << kShift);
    const bool dropped = Config::kGeneral && signbit(factor);
    return factor * (dropped ? delta : fmaf(dweight, gain, -delta));
  }

  HARKEN_DEVICE auto lse_of(int group) const {
    return Config::kReadsLseEarly ? early_lse_[group] : stats_.read(kLseStat, 16 * group);
  }

  static HARKEN_DEVICE constexpr uint32_t bit_of(int score) { return 1U << (score / 4 * 2 + score % 2); }
  static HARKEN_DEVICE bool is_set(const uint32_t (&bits)[2], int score) {
    return (bits[row_of(score)] & bit_of(score)) != 0;
  }

  // The rounding of a huge lse must not make a weight exceed one.
  HARKEN_DEVICE float weight_of(float score, float lse) const {
    return exp2_approx(min_keeping_nan(fmaf(score, backward_.scoring.scale_log2, -lse), kShift));
  }

  HARKEN_DEVICE int32_t first_query() const { return backward_.group.quotient(step_) * Config::kRows; }

  HARKEN_DEVICE Range seen_by(int row) const {
    const int own = key_ + 8 * row;
    return own < item_.keys.size() ? queries_seeing(item_.sequence, backward_.problem.window, item_.keys.begin + own)
                                   : Range{};
  }

  HARKEN_DEVICE void hide_outside_window(float (&scores)[kQueries / 2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) mask_row(scores, row, seen_by(row), first_query());
  }

  HARKEN_DEVICE void find_kept(uint32_t (&kept)[2]) const {
    const uint32_t key = static_cast<uint32_t>(item_.keys.begin) + key_;
    kept[0] = kept[1] = UINT32_MAX;
    if (!backward_.dropout.active()) return;
    kept[0] = kept[1] = 0;
#pragma unroll 1
    for (int group = 0; group < kQueries / 16; ++group) {
      const auto offsets = stats_.read(kDropoutStats, 16 * group);
      const auto salts = stats_.read(kDropoutStats + 1, 16 * group);
      uint32_t bits[2] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const RowMask mask(backward_.dropout, __float_as_uint(offsets[i]), __float_as_uint(salts[i]));
        if (mask.keeps(key + 8 * row_of(i))) bits[row_of(i)] |= bit_of(i);
      }
      kept[0] |= bits[0] << 4 * group;
      kept[1] |= bits[1] << 4 * group;
    }
  }

  template <bool kCapped>
  HARKEN_DEVICE void weigh_modified(float (&scores)[kQueries / 2], const float (&biases)[kQueries / 2],
                                    const uint32_t (&kept)[2], uint32_t (&weights)[kQueries / 4]) const {
    const Scoring& scoring = backward_.scoring;
    const HeadValues& slopes = backward_.problem.alibi_slopes;
    const uint32_t head = item_.kv_head * backward_.group.divisor() + backward_.group.remainder(step_);
    const float slope =
        slopes.data == nullptr ? 0 : scaled_slope(gpu::head_value(slopes, item_.sequence.index, head), scoring);
    const float distance = static_cast<float>(int64_t{item_.keys.begin} - item_.sequence.position(first_query()) +
                                              key_ - lane_index() % 4 * 2);
#pragma unroll
    for (int group = 0; group < kQueries / 16; ++group) {
      const auto lse = lse_of(group);
      float own[8];
#pragma unroll
      for (int i = 8 * group; i < 8 * group + 8; ++i) {
        const float squeezed = kCapped ? tanh_approx(scores[i] * scoring.inner) : scores[i];
        const float own_distance = distance + static_cast<float>(8 * row_of(i) - i / 4 * 8 - i % 2);
        const float score = fmaf(-slope, fabsf(own_distance), fmaf(squeezed, scoring.outer, biases[i]));
        const float weight = weight_of(score, lse[i % 8]);
        const float factor = kCapped ? weight * fmaf(-squeezed, squeezed, 1) : weight;
        scores[i] = is_set(kept, i) ? factor : -factor;
        own[i % 8] = is_set(kept, i) ? weight : 0.0F;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[4 * group + i] = pack<Element>(own[2 * i], own[2 * i + 1]);
    }
  }

  const Backward& backward_;
  const BackwardItem& item_;
  const StepStats<Config>& stats_;
  const int32_t step_;
  const int key_;
  typename StepStats<Config>::Four early_lse_[kQueries / 16];
};

}  // namespace harken::tensor_core
