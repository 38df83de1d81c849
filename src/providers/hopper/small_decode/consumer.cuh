// The consumers: from the weights and V to the output. All four warps have the same rows, and each takes a quarter of
// the columns. In a split unit they store a partial and count it, and the last block to be counted combines them all.
#pragma once

#include "gpu/tensor_core/epilogue/store.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "providers/hopper/small_decode/block.cuh"

namespace harken::tensor_core::hopper::small_decode {

template <typename Config>
class Consumer {
 public:
  HARKEN_DEVICE Consumer(const Params& params, Shared<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        first_values_(Config::KeyTile::moved(shared.kv[1][0].address(lane_ % 16, lane_ / 16), 0, warp * kColumnGroups)),
        scale_log2_(params.scoring.scale_log2) {
    // Hides where it came from, or each step of a combine would wait to read it again.
    scale_log2_ = __shfl_sync(kAllLanes, lane_ == 0 ? scale_log2_ : 0, 0);
  }

  HARKEN_DEVICE void run() {
    for_each_item(shared_, [&](const Item& item) {
      const bool is_split = uniform(item.partials > 1), has_columns = uniform(item.warps.contains(warp_));
      const uint32_t rows = uniform(live_rows(params_, item));
      if (is_split) prefetch_line(counter(item)), prefetch_line(partial(item.partial));
      Result results[2];
      has_columns ? walk_chunks(item, results) : skip_tiles(item);
      if (is_split && has_columns) store_partial(item, rows, results);
      if ((is_split && !is_last_chunk_done(item)) || !has_columns) return;
        // One copy of the code serves both of a lane's rows.
#pragma unroll 1
      for (uint32_t first = 0; first < rows; first += kPartialRows, results[0] = results[1]) {
        const uint32_t row = first + lane_ / 4;
        if (is_split) results[0] = combine_chunks(item, first / kPartialRows, row < rows);
        store_output(item, row, results[0]);
      }
    });
  }

 private:
  using Element = typename Config::Element;
  // Both in groups of 16.
  static constexpr int kKeyGroups = Config::kKeys / 16, kColumnGroups = Config::kWarpColumns / 16;
  static constexpr int kChunksInFlight = kColumnGroups <= 2 ? 8 : 4;
  static_assert(4 % kColumnGroups == 0, "A warp's columns lie in one slab.");
  using Out = float[8 * kColumnGroups];

  // A lane's share of one row over some chunks: of each 16 columns 2q, 2q + 1, 2q + 8 and 2q + 9, where q is lane % 4.
  struct Result {
    RowState state;
    float4 sums[kColumnGroups] = {};

    HARKEN_DEVICE void add(const Result& next, float scale_log2) {
      const Combine combine(state, next.state, scale_log2);
#pragma unroll
      for (int i = 0; i < kColumnGroups; ++i) {
        const float4 own = sums[i], other = next.sums[i];
        sums[i] = {combine(own.x, other.x), combine(own.y, other.y), combine(own.z, other.z), combine(own.w, other.w)};
      }
    }
  };

  struct Partial {
    float4 sums[kTeamWarps][kColumnGroups][32];
    RowState states[2 * kPartialRows];  // Half are padding.
  };
  static_assert(sizeof(Partial) == partial_bytes(Config::kHeadDim));

  HARKEN_DEVICE void walk_chunks(const Item& item, Result (&results)[2]) {
    for_each_chunk(item, [&](int32_t tiles) {
      RowState states[2];  // With the weight of this lane's keys.
      Out out = {};
      with_second_rows(params_, item, [&](auto has_second_rows) {
#pragma unroll 1
        do add_tile<has_second_rows>(states, out);
        while (--tiles > 0);
      });
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        Result own = {{states[row].reference, sum_over_row(states[row].total_weight)}};
#pragma unroll
        for (int i = 0; i < kColumnGroups; ++i) {
          const float* first = out + 8 * i + 2 * row;
          own.sums[i] = {first[0], first[1], first[4], first[5]};
        }
        results[row].add(own, scale_log2_);  // To nothing, it changes no bit.
      }
    });
    // All rows of a decode walk all its pages, and NaN survives every combine.
    if (item.is_bad) results[0].state.total_weight = results[1].state.total_weight = __builtin_nanf("");
  }

  // The weights are summed here, where a lane meets them in the order that it has in the other kernels.
  template <bool kHasSecondRows>
  HARKEN_DEVICE void add_tile(RowState (&states)[2], Out& out) {
    const uint32_t first = first_values_ + values_at_.stage() * sizeof(typename Config::KeyTile);
    const TileScores<Config>& tile = shared_.scores[scores_at_.stage()];
    shared_.kv_rings[1].wait_full(values_at_);
    shared_.score_ring.wait_full(scores_at_);
    const float4 news = tile.factors_and_references[lane_];
    float weights[Config::kKeys / 2];
    tile.read(0, lane_, kHasSecondRows, weights);
    release(shared_.score_ring, scores_at_);
    states[0] = {news.z, __fmul_rn(states[0].total_weight, news.x)};
    if (kHasSecondRows) states[1] = {news.w, __fmul_rn(states[1].total_weight, news.y)};
    Rescale{true, {news.x, news.y}, {}}.apply(out);
    const auto is_live = [](int i) { return kHasSecondRows || row_of(i) == 0; };
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; ++i) {
      if (is_live(i)) states[row_of(i)].total_weight = __fadd_rn(states[row_of(i)].total_weight, weights[i]);
    }
#pragma unroll
    for (int keys = 0; keys < kKeyGroups; ++keys) {
      const auto pair = [&](int i) {
        return is_live(2 * i) ? pack<Element>(weights[8 * keys + 2 * i], weights[8 * keys + 2 * i + 1]) : 0;
      };
#pragma unroll
      for (int i = 0; i < kColumnGroups; ++i) {
        const uint32_t values = Config::KeyTile::moved(first, 16 * keys, i);
        multiply_add<Element>(out + 8 * i, {pair(0), pair(1), pair(2), pair(3)}, load_matrices_transposed(values));
      }
    }
    release(shared_.kv_rings[1], values_at_);
  }

  // Waiting for each keeps this warp from arriving twice in a phase.
  HARKEN_DEVICE void skip_tiles(const Item& item) {
#pragma unroll 1
    for (int32_t tiles = uniform(item.tiles.size()); tiles > 0; --tiles) {
      shared_.score_ring.wait_full(scores_at_);
      release(shared_.score_ring, scores_at_);
      shared_.kv_rings[1].wait_full(values_at_);
      release(shared_.kv_rings[1], values_at_);
    }
  }

  HARKEN_DEVICE void store_partial(const Item& item, uint32_t rows, const Result (&results)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (lane_ / 4 + 8 * row >= rows) continue;
      Partial& to = partial(item.partial)[row];
      if (warp_ == item.warps.begin && lane_ % 4 == 0) to.states[lane_ / 4] = results[row].state;
#pragma unroll
      for (int i = 0; i < kColumnGroups; ++i) to.sums[warp_][i][lane_] = results[row].sums[i];
    }
  }

  HARKEN_DEVICE bool is_last_chunk_done(const Item& item) const {
    named_barrier_wait(kConsumersBarrier, kWarpgroupThreads);
    const bool last = warp_ == 0 && lane_ == 0 && count_and_test_last(counter(item), item.partials);
    return uniform(named_barrier_any(kConsumersBarrier, kWarpgroupThreads, last));
  }

  HARKEN_DEVICE Result combine_chunks(const Item& item, int half, bool is_live) const {
    const char* from = reinterpret_cast<const char*>(partial(item.first_partial) + half);
    const uint32_t stride = 2 * sizeof(Partial) * item.stride;
    Result result;
#pragma unroll 1
    for (auto left = static_cast<int32_t>(uniform(item.partials)); left > 0; left -= kChunksInFlight) {
      const int32_t own_left = is_live ? left : 0;
      float2 states[kChunksInFlight];
      Result chunks[kChunksInFlight];
#pragma unroll
      for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
        const auto& own = *reinterpret_cast<const Partial*>(from + chunk * stride);
        states[chunk] = {-kInfinity, 0};
        load_past_l1_if(chunk < own_left, &own.states[lane_ / 4], states[chunk]);
#pragma unroll
        for (int i = 0; i < kColumnGroups; ++i)
          load_past_l1_if(chunk < own_left, &own.sums[warp_][i][lane_], chunks[chunk].sums[i]);
      }
      from += kChunksInFlight * stride;
#pragma unroll
      for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
        chunks[chunk].state = {states[chunk].x, states[chunk].y};
        result.add(chunks[chunk], scale_log2_);
      }
    }
    return result;
  }

  HARKEN_DEVICE void store_output(const Item& item, uint32_t row, const Result& result) const {
    const int column = warp_ * Config::kWarpColumns + lane_ % 4 * 2;
    const Destination to = finish_row<Config>(params_, item, item.first_row + row, result.state, column);
#pragma unroll
    for (int i = 0; i < kColumnGroups; ++i) {
      store_pair<Config>(params_, to, 16 * i, result.sums[i].x, result.sums[i].y);
      store_pair<Config>(params_, to, 16 * i + 8, result.sums[i].z, result.sums[i].w);
    }
  }

  // An item has one for each of a lane's two rows.
  HARKEN_DEVICE Partial* partial(uint32_t number) const {
    return reinterpret_cast<Partial*>(params_.workspace) + 2 * number;
  }
  HARKEN_DEVICE uint32_t* counter(const Item& item) const { return &params_.control->chunks_done[item.counter]; }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;
  const int lane_ = lane_index();
  const uint32_t first_values_;  // This lane's address for ldmatrix.
  float scale_log2_;
  Cursor<Config::kStages> values_at_;
  Cursor<kScoreStages> scores_at_;
};

}  // namespace harken::tensor_core::hopper::small_decode
