// Attention for one item, by all four warps. Each has 16 rows of every subtile. V loads during Q K, and the next K
// during P V.
#pragma once

#include "gpu/tensor_core/epilogue/epilogue.cuh"
#include "gpu/tensor_core/fp8/score_units.cuh"
#include "gpu/tensor_core/fp8/widen.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "gpu/tensor_core/softmax/score_step.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/ampere/forward/loader.cuh"

namespace harken::tensor_core::ampere {

template <typename Config>
class Mainloop {
 public:
  HARKEN_DEVICE Mainloop(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), load_(params, shared) {}

  HARKEN_DEVICE void run() {
    load_.queries();
    if (Config::kSubtiles == 1 || (!Config::kEven && uniform(item().spans[Config::kSubtiles - 1].tiles.empty()))) {
      walk_tiles<1>();
    } else {
      walk_tiles<Config::kSubtiles>();
    }
    // A loop, with each subtile moving into the first one's registers: a second copy of the code would miss the cache.
#pragma unroll 1
    for (int subtile = 0; subtile < Config::kSubtiles; ++subtile) {
      if (!uniform(item().spans[subtile].tiles.empty())) finish(subtile);
      softmax_[0] = softmax_[Config::kSubtiles - 1];
#pragma unroll
      for (int i = 0; i < Config::kHeadDimV / 2; ++i) out_[0][i] = out_[Config::kSubtiles - 1][i];
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kSteps = Config::kHeadDim / 16, kHeldSteps = Config::kHeldColumns / 16;
  static constexpr int kFirstHeldStep = kSteps - kHeldSteps;

  // K and V have one buffer each. A barrier after a wait says that a tile has landed, and any barrier that the tile
  // read before it is free. Two subtiles have work enough to hide one load at a time; one subtile needs both under way.
  template <int kSubtiles>
  HARKEN_DEVICE void walk_tiles() {
    constexpr bool kLoadsBoth = kSubtiles == 1;
    const int32_t end = uniform(item().tiles.end);
    int32_t tile = uniform(item().tiles.begin);
    const bool has_rows = kSubtiles > 1 || uniform(item().first_row + threadIdx.x / 32 * 16 <
                                                   item().sequence.q_len * params_.group.divisor());
    begin_walk(tile);
#pragma unroll 1
    for (; tile < end; ++tile) {
      if constexpr (kLoadsBoth) {
        __syncthreads();
        load_.values(tile);
        commit_copies();
        wait_for_tile<1>(shared_.k());
      } else {
        wait_for_tile<0>(shared_.k());
        load_.values(tile);
        commit_copies();
      }
      float scores[kSubtiles][Config::kKeys / 2] = {};
      if (has_rows) multiply_by_keys(scores);

      if constexpr (kLoadsBoth) {
        wait_for_copy_groups<1>();
        __syncthreads();
      } else {
        wait_for_tile<0>(shared_.v());
      }
      if (tile + 1 < end) load_.keys(tile + 1);
      commit_copies();
      Rescale rescales[kSubtiles];
      if (has_rows) update_max(scores, tile, rescales);
      if constexpr (kLoadsBoth) wait_for_tile<1>(shared_.v());
      if (has_rows) multiply_by_values(scores, tile, rescales);
    }
  }

  template <int kStillRunning, typename AnyTile>
  HARKEN_DEVICE void wait_for_tile(AnyTile& tile) const {
    wait_for_copy_groups<kStillRunning>();
    if constexpr (Config::kFp8) {
      __syncwarp();
      const uint32_t address = shared_address(tile.bytes);
      widen_tile<AnyTile::kRows, AnyTile::kColumns>(params_.problem.fp8, address, address);
    }
    __syncthreads();
  }

  // Starts the first K on its way, as early as Q lets it, and makes Q ready.
  HARKEN_DEVICE void begin_walk(int32_t tile) {
    constexpr bool kPreparesQueries = Config::kFp8 || kHeldSteps > 0;
    if constexpr (kPreparesQueries) commit_copies();
    if constexpr (Shared<Config>::kQCoversK) {
      prepare_queries<0>();
      __syncthreads();
    }
    load_.keys(tile);
    commit_copies();
    if constexpr (kPreparesQueries && !Shared<Config>::kQCoversK) prepare_queries<1>();
  }

  // Converts Q to float16 in place if K is FP8, and reads the held columns.
  template <int kStillRunning>
  HARKEN_DEVICE void prepare_queries() {
    static_assert(Config::kSubtiles == 1);
    wait_for_copy_groups<kStillRunning>();
    __syncthreads();
    if constexpr (Config::kFp8) {
      units_ = ScoreUnits::convert_queries<Config::kHeadDim>(params_.problem, shared_address(shared_.q().bytes),
                                                             fp8_slabs(Config::kHeadDim));
      units_.add_descales(Subtile<Config>{params_, item(), 0});
      __syncthreads();
    }
    const uint32_t q = lanes_query();
#pragma unroll
    for (int step = kFirstHeldStep; step < kSteps; ++step)
      held_[step - kFirstHeldStep] = load_matrices(shared_.q().moved(q, 0, step));
  }

  HARKEN_DEVICE uint32_t lanes_query() const {
    const int lane = lane_index();
    return shared_.q().address(threadIdx.x / 32 * 16 + lane % 16, lane / 16);
  }

  template <int kSubtiles>
  HARKEN_DEVICE void multiply_by_keys(float (&scores)[kSubtiles][Config::kKeys / 2]) const {
    const int lane = lane_index();
    const uint32_t q = lanes_query();
    const uint32_t k = shared_.k().address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 queries[kSubtiles];
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile)
        queries[subtile] = step >= kFirstHeldStep ? held_[step - kFirstHeldStep]
                                                  : load_matrices(shared_.q().moved(q, subtile * kSubtileRows, step));
#pragma unroll
      for (int key = 0; key < Config::kKeys; key += 16) {
        const uint4 keys = load_matrices(shared_.k().moved(k, key, step));
#pragma unroll
        for (int subtile = 0; subtile < kSubtiles; ++subtile)
          multiply_add<Element>(scores[subtile] + key / 2, queries[subtile], keys);
      }
    }
  }

  template <int kSubtiles>
  HARKEN_DEVICE void update_max(float (&scores)[kSubtiles][Config::kKeys / 2], int32_t tile,
                                Rescale (&rescales)[kSubtiles]) {
#pragma unroll
    for (int index = 0; index < kSubtiles; ++index) {
      const Subtile<Config> rows{params_, item(), index};
      if constexpr (Config::kFp8) units_.apply(scores[index]);
      rescales[index] =
          score_step(rows, softmax_[index], scores[index], tile, item().spans[index].unmasked, read_alibi(rows));
      rescales[index].apply(out_[index]);
    }
  }

  template <int kSubtiles>
  HARKEN_DEVICE void multiply_by_values(float (&scores)[kSubtiles][Config::kKeys / 2], int32_t tile,
                                        const Rescale (&rescales)[kSubtiles]) {
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      exponentiate_step<Config>({params_, item(), subtile}, softmax_[subtile], scores[subtile], tile,
                                rescales[subtile]);
    }
    const int lane = lane_index();
    const uint32_t v = shared_.v().address(lane % 16, lane / 16);
#pragma unroll
    for (int key = 0; key < Config::kKeys; key += 16) {
      uint4 weights[kSubtiles];
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        const auto pair = [&](int i) {
          return pack<Element>(scores[subtile][key / 2 + i], scores[subtile][key / 2 + i + 1]);
        };
        weights[subtile] = {pair(0), pair(2), pair(4), pair(6)};
      }
#pragma unroll
      for (int step = 0; step < Config::kHeadDimV / 16; ++step) {
        const uint4 values = load_matrices_transposed(shared_.v().moved(v, key, step));
#pragma unroll
        for (int subtile = 0; subtile < kSubtiles; ++subtile)
          multiply_add<Element>(out_[subtile] + 8 * step, weights[subtile], values);
      }
    }
  }

  HARKEN_DEVICE void finish(int index) {
    const Subtile<Config> subtile{params_, item(), index};
    RowState rows[2] = {softmax_[0].state(0), softmax_[0].state(1)};
    if (!Config::kEven && !Config::kRunsJobs && uniform(subtile.is_chunked())) {
      const SplitKv<Config> split_kv(params_, nullptr, item(), index);
      if (uniform(split_kv.has_earlier())) split_kv.combine_earlier(rows, out_[0], [] {});
      if (uniform(split_kv.lacks_others())) {
        if (split_kv.hand_on(rows, out_[0])) split_kv.combine_all();
        return;
      }
    }
    const uint32_t thread = Config::kFp8 ? thread_index() : threadIdx.x;  // Or the address would spill.
    store_subtile(subtile, rows, out_[0], shared_.staging(thread / 32), [] {});
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.item; }

  const Params& params_;
  Shared<Config>& shared_;
  const Loader<Config> load_;
  float out_[Config::kSubtiles][Config::kHeadDimV / 2] = {};
  OnlineSoftmax softmax_[Config::kSubtiles];
  ScoreUnits units_;
  uint4 held_[larger(kHeldSteps, 1)];
};

}  // namespace harken::tensor_core::ampere
