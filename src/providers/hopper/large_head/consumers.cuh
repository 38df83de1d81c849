// The two consumers. 64 rows of 512 columns are more than one warpgroup's registers hold, so each has half the columns
// of the output. The first also finds the scores and the weights, and hands the weights to the second.
//
// There is no pipeline from tile to tile: shared memory holds Q and two tiles, and one of them must be loading.
//
// Each widens its half of an FP8 tile in place. The first then waits for both at kKeysWidenedBarrier.
#pragma once

#include "gpu/tensor_core/fp8/score_units.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/hopper/forward/products.cuh"
#include "providers/hopper/large_head/producers.cuh"

namespace harken::tensor_core::hopper::large_head {

inline constexpr int kKeysWidenedBarrier = 2;
inline constexpr int kFirstHalfBarrier = 3;  // A consumer's own is this plus its half.

template <typename Config>
class Consumer {
 public:
  HARKEN_DEVICE Consumer(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), half_(warp / 4) {}

  HARKEN_DEVICE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      const Range tiles = {uniform(item().tiles.begin), uniform(item().tiles.end)};
      if (tiles.empty()) return;
      RowState rows[2];
      float out[Config::kHeadDimV / 2];
      half_ == 0 ? lead(tiles, rows, out) : follow(tiles, rows, out);
      SplitKv<Config>(params_.halves[half_], nullptr, item(), 0)
          .deliver(rows, out, shared_address(shared_.staging[warp_]));
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  using Element = typename Config::Element;
  using Out = float[Config::kHeadDimV / 2];
  using Weights = typename Products<Config>::Weights;
  using QueryTail = uint32_t[kSlabColumns / 4];

  HARKEN_DEVICE void lead(Range tiles, RowState (&rows)[2], Out& out) {
    QueryTail q_tail;
    if constexpr (Config::kHasTail) read_query_tail(q_tail);
    shared_.q_ring.wait_full(q_at_);
    ScoreUnits units;
    if constexpr (Config::kFp8) {
      units = ScoreUnits::convert_queries < Config::kHeadDim,
      Config::kHasTail ? kSlabColumns : 0 > (params_.problem, shared_address(shared_.q), Config::kSlabs, q_tail);
      units.add_descales(Subtile<Config>{launch(), item(), 0});
    }
    OnlineSoftmax softmax;
    int32_t tile = tiles.begin;
#pragma unroll 1
    do {
      const bool is_last = tile + 1 == tiles.end;
      Scores<Config> scores;
      find_scores(scores, q_tail);
      if (is_last) release(shared_.q_ring, q_at_);
      if constexpr (Config::kFp8) units.apply(scores);
      const Rescale rescale = weigh_scores(softmax, scores, tile);
      Weights weights;
      Products<Config>::pack(scores, weights);
      hand_over(weights, rescale, softmax, is_last);
      add_values(out, weights, rescale, tile > tiles.begin);
      tile_at_.advance();
    } while (++tile < tiles.end);
    rows[0] = softmax.state(0), rows[1] = softmax.state(1);
  }

  HARKEN_DEVICE void follow(Range tiles, RowState (&rows)[2], Out& out) {
    int32_t tile = tiles.begin;
#pragma unroll 1
    do {
      if constexpr (Config::kFp8) {
        shared_.tile_ring.wait_full(at_);
        widen_own_half();
        fence_async_proxy();
        named_barrier_arrive(kKeysWidenedBarrier, 2 * kWarpgroupThreads);
      }
      const Handover& handover = shared_.handover;
      const uint32_t thread = thread_index() % kWarpgroupThreads;
      shared_.handover_ring.wait_full(step_at_);
      Weights weights;
#pragma unroll
      for (int i = 0; i < Config::kKeys / 16; ++i) {
        const uint4 four = handover.weights[i][thread];
        weights[4 * i] = four.x, weights[4 * i + 1] = four.y, weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
      }
      const float2 factors = handover.factors[thread / 4];
      rows[0] = handover.states[thread / 4][0], rows[1] = handover.states[thread / 4][1];
      release(shared_.handover_ring, step_at_);
      if (!params_.values_are_keys) at_.advance();
      const bool rescales = __any_sync(kAllLanes, factors.x != 1 || factors.y != 1);
      add_values(out, weights, {rescales, {factors.x, factors.y}, {}}, tile > tiles.begin);
    } while (++tile < tiles.end);
  }

  // It stays in registers, as shared memory is full.
  HARKEN_DEVICE void read_query_tail(QueryTail& q_tail) const {
    const Rows& q = params_.q_tail;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto* from =
          reinterpret_cast<const uint16_t*>(query_address(q, launch().group, item(), lane_row() + 8 * row));
      const int columns = from == nullptr ? 0 : q.columns;
      const auto element = [&](int column) -> uint32_t {
        return column < columns ? __ldg(from + column * q.column_stride) : 0;
      };
#pragma unroll
      for (int i = 0; i < kSlabColumns / 8; ++i) {
        const int column = 8 * i + lane_index() % 4 * 2;
        q_tail[2 * i + row] = element(column) | element(column + 1) << 16;
      }
    }
  }

  HARKEN_DEVICE void find_scores(Scores<Config>& scores, QueryTail& q_tail) {
    shared_.tile_ring.wait_full(at_);
    if constexpr (Config::kFp8) widen_own_half();
    if constexpr (Config::kHasTail) {
      shared_.tail_ring.wait_full(step_at_);
      const uint32_t tail = shared_address(shared_.tail);
      if constexpr (Config::kFp8) widen_tile<Config::kKeys, kSlabColumns>(params_.problem.fp8, tail, tail);
    }
    fence_async_proxy();
    if constexpr (Config::kFp8) named_barrier_wait(kKeysWidenedBarrier, 2 * kWarpgroupThreads);
    Products<Config>::start_scores(scores, shared_address(shared_.q), shared_address(shared_.tiles[at_.stage()]));
    if constexpr (Config::kHasTail)
      start_registers_by_rows<Element>(scores, q_tail, shared_address(shared_.tail), true);
    wgmma_wait<0>();
    pin(scores);
    if constexpr (Config::kHasTail) shared_.tail_ring.release(step_at_);
    if (!params_.values_are_keys) {
      shared_.tile_ring.release(at_);  // For the second consumer, which never reads K.
      release(shared_.tile_ring, at_);
    }
  }

  HARKEN_DEVICE Rescale weigh_scores(OnlineSoftmax& softmax, Scores<Config>& scores, int32_t tile) const {
    const Subtile<Config> rows{launch(), item(), 0};
    if (params_.problem.indexed()) {
      scale_and_cap<true>(scores, launch().scoring, launch().problem.softcap > 0);
      apply_list(rows, scores);
    } else {
      apply_score_ops<Config>(launch(), scores, tile, read_alibi(rows));
      if (!item().spans[0].unmasked.contains(tile)) apply_mask(rows, scores, tile);
    }
    const Rescale rescale = softmax.update_max(scores, launch().scoring.scale_log2);
    softmax.exponentiate(scores, launch().scoring.scale_log2, rescale);
    return rescale;
  }

  // ALiBi and the mask, for the keys that a list has named.
  HARKEN_DEVICE void apply_list(const Subtile<Config>& rows, Scores<Config>& scores) const {
    const int2* pairs = shared_.listed_keys[tile_at_.stage()] + lane_index() % 4;
    const auto key = [=](int i) { return i % 2 == 0 ? pairs[i / 4 * 4].x : pairs[i / 4 * 4].y; };
    if (launch().problem.alibi_slopes.data != nullptr) {
      const Alibi alibi = read_alibi(rows);
#pragma unroll
      for (int i = 0; i < Config::kKeys / 2; ++i) {
        const auto distance = static_cast<int32_t>(static_cast<uint32_t>(key(i)) - item().position);
        scores[i] = __fmaf_rn(-alibi.slopes[row_of(i)], fabsf(static_cast<float>(distance)), scores[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; ++i) scores[i] = key(i) == kNoKey ? -kInfinity : scores[i];
  }

  HARKEN_DEVICE void hand_over(const Weights& weights, const Rescale& rescale, const OnlineSoftmax& softmax,
                               bool is_last) {
    Handover& handover = shared_.handover;
    const uint32_t thread = thread_index() % kWarpgroupThreads;
    shared_.handover_ring.wait_empty(step_at_);
#pragma unroll
    for (int i = 0; i < Config::kKeys / 16; ++i)
      handover.weights[i][thread] = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]};
    if (thread % 4 == 0) handover.factors[thread / 4] = {rescale.factor[0], rescale.factor[1]};
    if (is_last) {
      const RowState rows[2] = {softmax.state(0), softmax.state(1)};
      if (thread % 4 == 0) handover.states[thread / 4][0] = rows[0], handover.states[thread / 4][1] = rows[1];
    }
    shared_.handover_ring.full[0].arrive();
    step_at_.advance();
  }

  HARKEN_DEVICE void add_values(Out& out, Weights& weights, const Rescale& rescale, bool adds) {
    rescale.apply(out);
    if (half_ == 1 || !params_.values_are_keys) {
      shared_.tile_ring.wait_full(at_);
      const bool widens = Config::kFp8 && !params_.values_are_keys;
      if (widens) widen_own_half();
      fence_async_proxy();
      if (widens) named_barrier_wait(kFirstHalfBarrier + half_, kWarpgroupThreads);
    }
    Products<Config>::start_output(out, weights, own_half(), adds);
    wgmma_wait<0>();
    pin(out);
    release(shared_.tile_ring, at_);
  }

  HARKEN_DEVICE void widen_own_half() const {
    widen_tile<Config::kKeys, Config::kHeadDimV>(params_.problem.fp8, own_half(), own_half());
  }

  HARKEN_DEVICE uint32_t own_half() const {
    return shared_address(shared_.tiles[at_.stage()]) + half_ * (Config::kSlabs / 2 * Config::kKeySlabBytes);
  }

  // The first consumer's, which differs from the second's only in where results go.
  HARKEN_DEVICE const Launch& launch() const { return params_.halves[0]; }
  HARKEN_DEVICE const Item& item() const { return shared_.items[item_at_.stage()]; }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;  // Among the consumers' warps.
  const int half_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kStages> at_, tile_at_;  // As the producers'.
  Cursor<1> q_at_, step_at_;              // The second serves tail_ring and handover_ring.
};

}  // namespace harken::tensor_core::hopper::large_head
