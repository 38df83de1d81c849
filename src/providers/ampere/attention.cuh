// Attention for one item, by all four warps. Each has 16 rows of every band.
#pragma once

#include "cuda/band.cuh"
#include "cuda/partials.cuh"
#include "providers/ampere/loader.cuh"
#include "providers/ampere/mma.cuh"

namespace harken::ampere {

template <typename Config>
class Attention {
 public:
  HARKEN_DEVICE Attention(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), load_(params, shared) {}

  HARKEN_DEVICE void run() {
    load_.queries();
    if (Config::kBands == 1 || (!Config::kEven && cuda::uniform(item().spans[Config::kBands - 1].tiles.empty()))) {
      walk_tiles<1>();
    } else {
      walk_tiles<Config::kBands>();
    }
    // A loop, with each band moving into the first one's registers: a second copy of the code would miss the cache.
#pragma unroll 1
    for (int band = 0; band < Config::kBands; ++band) {
      if (!cuda::uniform(item().spans[band].tiles.empty())) finish(band);
      softmax_[0] = softmax_[Config::kBands - 1];
#pragma unroll
      for (int i = 0; i < Config::kHeadDimV / 2; ++i) out_[0][i] = out_[Config::kBands - 1][i];
    }
  }

 private:
  using Element = typename Config::Element;

  // K and V have one buffer each. A barrier after a wait says that a tile has landed, and any barrier that the tile
  // read before it is free. Two bands have work enough to hide one load at a time; one band needs both under way.
  template <int kBands>
  HARKEN_DEVICE void walk_tiles() {
    constexpr bool kLoadsBoth = kBands == 1;
    const int32_t end = cuda::uniform(item().tiles.end);
    int32_t tile = cuda::uniform(item().tiles.begin);
    const bool has_rows = kBands > 1 || cuda::uniform(item().first_row + threadIdx.x / 32 * 16 <
                                                      item().sequence.q_len * params_.group.divisor());
    load_.keys(tile);
    cuda::commit_copies();
#pragma unroll 1
    for (; tile < end; ++tile) {
      if constexpr (kLoadsBoth) {
        __syncthreads();
        load_.values(tile);
        cuda::commit_copies();
        wait_for_tile<1>();
      } else {
        wait_for_tile<0>();
        load_.values(tile);
        cuda::commit_copies();
      }
      float scores[kBands][Config::kKeys / 2] = {};
      if (has_rows) multiply_by_keys(scores);

      wait_for_tile<kLoadsBoth ? 1 : 0>();
      if (tile + 1 < end) load_.keys(tile + 1);
      cuda::commit_copies();
      cuda::Rescale rescales[kBands];
      if (has_rows) follow(scores, tile, rescales);
      if constexpr (kLoadsBoth) wait_for_tile<1>();
      if (has_rows) multiply_by_values(scores, tile, rescales);
    }
  }

  template <int kStillRunning>
  static HARKEN_DEVICE void wait_for_tile() {
    cuda::wait_for_copy_groups<kStillRunning>();
    __syncthreads();
  }

  template <int kBands>
  HARKEN_DEVICE void multiply_by_keys(float (&scores)[kBands][Config::kKeys / 2]) const {
    const int lane = cuda::lane_index();
    const uint32_t q = shared_.q.address(threadIdx.x / 32 * 16 + lane % 16, lane / 16);
    const uint32_t k = shared_.k.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < Config::kHeadDim / 16; ++step) {
      uint4 queries[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        queries[band] = cuda::load_matrices(shared_.q.moved(q, band * cuda::kBandRows, step));
#pragma unroll
      for (int key = 0; key < Config::kKeys; key += 16) {
        const uint4 keys = cuda::load_matrices(shared_.k.moved(k, key, step));
#pragma unroll
        for (int band = 0; band < kBands; ++band) multiply_add<Element>(scores[band] + key / 2, queries[band], keys);
      }
    }
  }

  template <int kBands>
  HARKEN_DEVICE void follow(float (&scores)[kBands][Config::kKeys / 2], int32_t tile,
                            cuda::Rescale (&rescales)[kBands]) {
#pragma unroll
    for (int index = 0; index < kBands; ++index) {
      const cuda::Band<Config> band(params_, item(), index);
      if constexpr (Config::kGeneral) band.modify(scores[index], tile, band.alibi());
      if (!item().spans[index].unmasked.contains(tile)) band.mask(scores[index], tile);
      rescales[index] = softmax_[index].follow(scores[index], params_.scoring.scale_log2);
      rescales[index].apply(out_[index]);
    }
  }

  template <int kBands>
  HARKEN_DEVICE void multiply_by_values(float (&scores)[kBands][Config::kKeys / 2], int32_t tile,
                                        const cuda::Rescale (&rescales)[kBands]) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      softmax_[band].exponentiate(scores[band], params_.scoring.scale_log2, rescales[band]);
      if constexpr (Config::kGeneral) cuda::Band<Config>(params_, item(), band).drop(scores[band], tile);
    }
    const int lane = cuda::lane_index();
    const uint32_t v = shared_.v.address(lane % 16, lane / 16);
#pragma unroll
    for (int key = 0; key < Config::kKeys; key += 16) {
      uint4 weights[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const auto pair = [&](int i) {
          return cuda::pack<Element>(scores[band][key / 2 + i], scores[band][key / 2 + i + 1]);
        };
        weights[band] = {pair(0), pair(2), pair(4), pair(6)};
      }
#pragma unroll
      for (int step = 0; step < Config::kHeadDimV / 16; ++step) {
        const uint4 values = cuda::load_matrices_transposed(shared_.v.moved(v, key, step));
#pragma unroll
        for (int band = 0; band < kBands; ++band) multiply_add<Element>(out_[band] + 8 * step, weights[band], values);
      }
    }
  }

  HARKEN_DEVICE void finish(int index) {
    const cuda::Band<Config> band(params_, item(), index);
    cuda::RowState rows[2] = {softmax_[0].state(0), softmax_[0].state(1)};
    if (!Config::kEven && cuda::uniform(band.is_chunked())) {
      const cuda::Partials<Config> partials(params_, nullptr, item(), index);
      if (cuda::uniform(partials.has_earlier())) partials.fold_earlier(rows, out_[0], [] {});
      if (cuda::uniform(partials.lacks_others())) {
        if (partials.hand_on(rows, out_[0])) partials.fold_all();
        return;
      }
    }
    band.store(rows, out_[0], cuda::shared_address(shared_.staging[threadIdx.x / 32]), [] {});
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.item; }

  const Params& params_;
  Shared<Config>& shared_;
  const Loader<Config> load_;
  float out_[Config::kBands][Config::kHeadDimV / 2] = {};
  cuda::OnlineSoftmax softmax_[Config::kBands];
};

}  // namespace harken::ampere
