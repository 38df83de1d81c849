// A lane's two rows of a band: what their place in the sequence does to their scores, and where their results go.
#pragma once

#include "cuda/remainder.cuh"

namespace harken::cuda {

// What ALiBi needs of each row. Finding it takes a division and a read of global memory, too slow for every tile.
struct Alibi {
  float slopes[2] = {};
  int32_t positions[2] = {};
};

template <typename Config>
class Band {
 public:
  using Scores = float[Config::kKeys / 2];

  HARKEN_DEVICE Band(const Launch& launch, const typename Config::Item& item, int index)
      : launch_(launch), item_(item), index_(index) {}

  HARKEN_DEVICE bool is_chunked() const { return item_.chunks[index_].size() > 1; }

  HARKEN_DEVICE bool is_spare(int row) const { return unit_row(row) >= item_.sequence.q_len * launch_.group.divisor(); }

  HARKEN_DEVICE Alibi alibi() const {
    Alibi alibi;
    if (!has_alibi()) return alibi;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float slope =
          gpu::head_value(launch_.problem.alibi_slopes, item_.sequence.index, static_cast<int32_t>(head(row)));
      alibi.slopes[row] = scaled_slope(slope, launch_.scoring);
      alibi.positions[row] = position(row);
    }
    return alibi;
  }

  HARKEN_DEVICE void modify(Scores& scores, int32_t tile, const Alibi& alibi) const {
    scale_and_cap<Config::kGeneral>(scores, launch_.scoring, launch_.problem.softcap > 0);
    if (!has_alibi()) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      add_alibi(scores, row, alibi.slopes[row], static_cast<float>(tile * Config::kKeys - alibi.positions[row]));
    }
  }

  HARKEN_DEVICE void mask(Scores& scores, int32_t tile) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      mask_row(scores, row, launch_.problem.window.visible(position(row), item_.sequence.k_len), tile * Config::kKeys);
    }
  }

  // After the weights have been summed. A loop finds the mask, as the hash is too long to repeat for every weight.
  HARKEN_DEVICE void drop(Scores& weights, int32_t tile) const {
    if (!launch_.dropout.active()) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const RowMask mask(launch_.dropout, item_.sequence.index, head(row), launch_.group.quotient(unit_row(row)));
      const uint32_t first_key = tile * Config::kKeys + lane_index() % 4 * 2;
      uint32_t kept = 0;
#pragma unroll 1
      for (int key = Config::kKeys - 16; key >= 0; key -= 16) {
        const auto bit = [&](uint32_t later) { return mask.keeps(first_key + key + later) ? 1U : 0U; };
        kept = kept << 4 | bit(9) << 3 | bit(8) << 2 | bit(1) << 1 | bit(0);
      }
      keep_only(weights, row, kept, 0);
    }
  }

  // `staging` is 512 bytes of the warp's own.
  template <typename Wait>
  HARKEN_DEVICE void store(const RowState (&rows)[2], const float (&out)[Config::kHeadDimV / 2], uint32_t staging,
                           Wait wait_for_product) const {
    const int column = lane_index() % 4 * 8;
    const Destination to[2] = {finish_row<Config>(launch_, item_, unit_row(0), rows[0], column),
                               finish_row<Config>(launch_, item_, unit_row(1), rows[1], column)};
    wait_for_product();
#pragma unroll
    for (int row = 0; row < 2; ++row) store_row<Config>(launch_, staging, out, row, to[row]);
    if (keeps_remainder<Config>(launch_)) {
      store_remainders<Config>(launch_, staging, out, {launch_, item_, index_, unit_row(0), to[0], column},
                               {launch_, item_, index_, unit_row(1), to[1], column});
    }
  }

 private:
  HARKEN_DEVICE bool has_alibi() const { return launch_.problem.alibi_slopes.data != nullptr; }

  HARKEN_DEVICE uint32_t unit_row(int row) const { return item_.first_row + index_ * kBandRows + lane_row() + 8 * row; }

  HARKEN_DEVICE uint32_t head(int row) const {
    return item_.kv_head * launch_.group.divisor() + launch_.group.remainder(unit_row(row));
  }

  // Spare rows past the sequence's end stand in for its last query.
  HARKEN_DEVICE int32_t position(int row) const {
    const Sequence& sequence = item_.sequence;
    return sequence.position(smaller<uint32_t>(launch_.group.quotient(unit_row(row)), sequence.q_len - 1));
  }

  const Launch& launch_;
  const typename Config::Item& item_;
  const int index_;
};

}  // namespace harken::cuda
