// An item of many rows, bound by arithmetic. K and V are converted once, for all its rows.
#pragma once

#include "providers/portable/attention.cuh"

namespace harken::portable {

template <typename Type, int kGroups>
class TallItem : public Attention<Type, kGroups, kTall> {
  using Base = Attention<Type, kGroups, kTall>;
  using Base::kOwnRows;
  using Base::params_;
  using Base::problem_;
  using Teams = Products<kTeamThreads>;
  using Quads = float[kOwnRows][kQuad];

  static constexpr int kSlice = 32;
  using Queries = Tile<gpu::Float32, Base::kRows, kSlice>;
  using Keys = Tile<gpu::Float32, kTileKeys, kSlice>;
  using Values = Tile<gpu::Float32, kTileKeys / 2, kGroupColumns>;

 public:
  static constexpr int kResidentBlocks = kGroups == 2 ? 2 : 3;

  struct Shared {
    struct Scoring {
      Queries q;
      Keys k;
    };
    struct Averaging {
      typename Base::Weights weights;
      Values v;
    };
    union {
      Scoring scoring;
      Averaging averaging;
    };
    KeyOffsets offsets;
    typename Base::Header header;
  };

  __device__ __forceinline__ TallItem(const Params& params, Shared& shared, const Item& item)
      : Base(params, shared.header, item), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const Range tiles = Base::tiles_of(this->seen());
#pragma unroll 1
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      this->locate(tile, shared_.offsets);
      __syncthreads();
      Quads scores = {};
#pragma unroll 1
      for (int column = 0; column < problem_.q.columns; column += kSlice) score(column, scores);
      __syncthreads();  // The weights take the place of Q and K.
      float factors[kOwnRows];
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        factors[own] = this->weigh(own, tile * kTileKeys, scores[own], shared_.averaging.weights);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group == 0 || group * kGroupColumns < problem_.v.columns) average(group, factors);
      }
    }
#pragma unroll
    for (Result<kGroups>& result : this->results_) result.weight = sum_over_team(result.weight);
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) this->write(own, this->results_[own]);
  }

 private:
  __device__ __forceinline__ void score(int first_column, Quads& scores) {
    const Staging<Type, Queries> queries(problem_.q, params_.q_wide, shared_.header.q_offsets, first_column);
    const Staging<Type, Keys> keys(problem_.k, params_.k_wide, shared_.offsets.k, first_column);
    if (first_column > 0) __syncthreads();
    queries.store(shared_.scoring.q);
    keys.store(shared_.scoring.k);
    __syncthreads();
    Teams::add_scores<kOwnRows>(shared_.scoring.q, shared_.scoring.k, problem_.q.columns - first_column, scores);
  }

  __device__ __forceinline__ void average(int group, const float (&factors)[kOwnRows]) {
    Quads sums = {};
#pragma unroll 1
    for (int first_key = 0; first_key < kTileKeys; first_key += Values::kRows) {
      const Staging<Type, Values> values(problem_.v, params_.v_wide, shared_.offsets.v + first_key,
                                         group * kGroupColumns);
      if (first_key > 0 || group > 0) __syncthreads();
      values.store(shared_.averaging.v);
      __syncthreads();
      Teams::add_values<kOwnRows>(shared_.averaging.weights, shared_.averaging.v, first_key, sums);
    }
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) Base::accumulate(this->results_[own].sums[group], factors[own], sums[own]);
  }

  Shared& shared_;
};

}  // namespace harken::portable
