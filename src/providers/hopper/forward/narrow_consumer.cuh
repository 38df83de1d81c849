// The consumer for decodes of up to 16 rows over an FP8 cache. It widens K and V in registers, and multiplies with
// mma.sync, so no tile is written to shared memory twice.
//
// All four warps work on the same rows. Each takes a quarter of a tile's keys in Q K, and a quarter of the columns in
// P V. Between the two they hand each other their scores, at the subtile's named barrier, and all do the same softmax.
// A row thus sees the operations of the other kernels in their order, and gets their bits. Only the 16 terms of one
// step of Q K change places, and a Hopper chip adds those all at once.
//
// It releases a stage of q_rings or kv_rings as soon as that is in registers, after a fence, since TMA overwrites it.
#pragma once

#include "gpu/tensor_core/fp8/score_units.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "gpu/tensor_core/softmax/score_step.cuh"
#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/hopper/forward/block.cuh"
#include "providers/hopper/forward/products.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
class NarrowConsumer {
  static_assert(Config::kFp8 && Config::kConsumers == 1 && !Config::kGathersKeys && !Config::kHasSoftcapAndAlibi);
  static_assert(Config::kKeys % 64 == 0 && Config::kHeadDimV % 64 == 0, "A warp takes whole groups of 16.");

 public:
  HARKEN_DEVICE NarrowConsumer(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), warp_(uniform(threadIdx.x / 32 % 4)) {}

  HARKEN_DEVICE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      if (uniform(item().tiles.empty())) return;
      const bool chunked = uniform(subtile().is_chunked());
      shared_.q_rings[0].wait_full(q_at_);
      if (!chunked || !uniform(split_kv().has_earlier())) begin_unit();
      release(shared_.q_rings[0], q_at_);
      walk_tiles();
      if (!chunked || !uniform(split_kv().lacks_others())) {
#pragma unroll
        for (int row = 0; row < 2; ++row)
          split_kv().store_share(lane_index() / 4 + 8 * row, rows_[row], sums_[row], warp_);
      } else if (uniform(item().split.is_split()) && split_kv().hand_on(rows_, sums_, warp_)) {
        split_kv().combine_all();
      }
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  using Element = typename Config::Element;
  // All in groups of 16. The last two are a warp's.
  static constexpr int kSteps = Config::kHeadDim / 16, kKeyGroups = Config::kKeys / 16;
  static constexpr int kOwnKeyGroups = kKeyGroups / 4, kOwnColumnGroups = Config::kHeadDimV / 64;
  using OwnScores = float[8 * kOwnKeyGroups];
  using Values = uint4[kKeyGroups][kOwnColumnGroups];

  // Of each 16 columns, a lane takes the four neighbours that it will get of K.
  HARKEN_DEVICE void begin_unit() {
    const int lane = lane_index();
    const uint32_t first =
        shared_address(shared_.q[q_at_.stage()]) + lane / 4 * kSlabRowBytes + (lane % 4 * 8 ^ lane / 4 * kWideBytes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t address = (first ^ step % 4 * 2 * kWideBytes) + step / 4 * Config::kQuerySlabBytes;
      // With `+ 4` ptxas would join two loads, and then have to move their registers before every product.
      const auto pair = [=](int row, int second) {
        return load_shared((address ^ 4 * second) + 8 * row * kSlabRowBytes);
      };
      queries_[step] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
    fence_async_proxy();
    units_ = ScoreUnits::convert_queries(params_.problem, queries_);
    units_.add_descales(subtile());
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows_[row] = {};
#pragma unroll
      for (float4& four : sums_[row]) four = {};
    }
  }

  HARKEN_DEVICE void walk_tiles() {
    const Range tiles = {uniform(item().tiles.begin), uniform(item().tiles.end)};
    const Range unmasked = item().spans[0].unmasked;
    const bool has_second_rows = !uniform(subtile().is_spare(1));
    const float scale_log2 = params_.scoring.scale_log2;
    OnlineSoftmax softmax;
    float out[8 * kOwnColumnGroups] = {};
#pragma unroll 1
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      OwnScores own = {};
      Values values;
      if (params_.problem.fp8 == HARKEN_FLOAT8_E4M3) {
        read_tile<HARKEN_FLOAT8_E4M3>(own, values);
      } else {
        read_tile<HARKEN_FLOAT8_E5M2>(own, values);
      }
      units_.apply(own);
      Scores<Config> scores;
      share_scores(own, scores, has_second_rows);

      const Rescale rescale = score_step(subtile(), softmax, scores, tile, unmasked, {});
      softmax.exponentiate_row(scores, 0, scale_log2, rescale);
      if (has_second_rows) softmax.exponentiate_row(scores, 1, scale_log2, rescale);
      typename Products<Config>::Weights weights;
      Products<Config>::pack(scores, weights);
      rescale.apply(out);
#pragma unroll
      for (int keys = 0; keys < kKeyGroups; ++keys) {
        const uint32_t* four = weights + 4 * keys;
#pragma unroll
        for (int i = 0; i < kOwnColumnGroups; ++i)
          multiply_add<Element>(out + 8 * i, {four[0], four[1], four[2], four[3]}, values[keys][i]);
      }
    }
    add_chunk(softmax, out);
  }

  // Finds the scores of the warp's keys, and widens its columns of V: of each 16, first the even ones and then the odd.
  template <harken_dtype kType>
  HARKEN_DEVICE void read_tile(OwnScores& scores, Values& values) {
    const int lane = lane_index();
    const uint32_t keys = shared_address(shared_.k[kv_at_.stage()]) +
                          (warp_ * kOwnKeyGroups * 16 + lane % 16) * kSlabRowBytes +
                          (lane / 16 ^ lane % 8) * kWideBytes;
    shared_.kv_rings[0].wait_full(kv_at_);
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int i = 0; i < kOwnKeyGroups; ++i) {
        const auto [x, y, z, w] =
            load_matrices((keys ^ step % 8 * kWideBytes) + i * 16 * kSlabRowBytes + step / 8 * Config::kKeySlabBytes);
        multiply_add<Element>(scores + 8 * i, queries_[step], widen_words<kType>(x, y));
        multiply_add<Element>(scores + 8 * i, queries_[step + 1], widen_words<kType>(z, w));
      }
    }

    const uint32_t rows =
        shared_address(shared_.v[kv_at_.stage()]) + lane * kSlabRowBytes + (warp_ ^ lane % 8) * kWideBytes;
    shared_.kv_rings[1].wait_full(kv_at_);
#pragma unroll
    for (int group = 0; group < kKeyGroups; group += 2) {
#pragma unroll
      for (int i = 0; i < kOwnColumnGroups; ++i) {
        const auto [x, y, z, w] = load_matrices_transposed((rows ^ i % 2 * 4 * kWideBytes) +
                                                           group * 16 * kSlabRowBytes + i / 2 * Config::kKeySlabBytes);
        values[group][i] = widen_by_column<kType>(x, y);
        values[group + 1][i] = widen_by_column<kType>(z, w);
      }
    }
    fence_async_proxy();
    shared_.kv_rings[0].release(kv_at_);
    release(shared_.kv_rings[1], kv_at_);
  }

  // Each word has two columns of one key, and then of the next.
  template <harken_dtype kType>
  static HARKEN_DEVICE uint4 widen_by_column(uint32_t first, uint32_t second) {
    return widen_words<kType>(__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531));
  }

  // With two buffers one barrier is enough: a warp writes to one again only after all have passed the next.
  HARKEN_DEVICE void share_scores(const OwnScores& own, Scores<Config>& scores, bool has_second_rows) {
    const int lane = lane_index();
    auto& buffer = shared_.scores[scores_at_.stage()];
    scores_at_.advance();
#pragma unroll
    for (int i = 0; i < 2 * kOwnKeyGroups; ++i) {
      const float* from = own + i / 2 * 8 + i % 2 * 2;
      if (i % 2 == 0 || has_second_rows)
        buffer[i % 2][warp_ * kOwnKeyGroups + i / 2][lane] = {from[0], from[1], from[4], from[5]};
    }
    named_barrier_wait(Config::barrier_of_subtile(0), kWarpgroupThreads);
#pragma unroll
    for (int i = 0; i < 2 * kKeyGroups; ++i) {
      const float4 four = i % 2 == 0 || has_second_rows ? buffer[i % 2][i / 2][lane] : float4{};
      float* to = scores + i / 2 * 8 + i % 2 * 2;
      to[0] = four.x, to[1] = four.y, to[4] = four.z, to[5] = four.w;
    }
  }

  // Combines this chunk with those that the block has walked before. There may be none, which changes no bit.
  HARKEN_DEVICE void add_chunk(const OnlineSoftmax& softmax, const float (&out)[8 * kOwnColumnGroups]) {
    // All rows of a decode walk all its pages, and NaN survives every combine. So no block has to overwrite them later.
    const bool is_bad = shared_.bad_sequences[item_at_.stage()] == item().sequence.index;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      RowState state = softmax.state(row);
      if (is_bad) state.total_weight = __builtin_nanf("");
      const Combine combine(rows_[row], state, params_.scoring.scale_log2);
#pragma unroll
      for (int i = 0; i < kOwnColumnGroups; ++i) {
        const float* next = out + 8 * i + 2 * row;
        float4& sum = sums_[row][i];
        sum = {combine(sum.x, next[0]), combine(sum.y, next[4]), combine(sum.z, next[1]), combine(sum.w, next[5])};
      }
    }
  }

  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE Subtile<Config> subtile() const { return {params_, item(), 0}; }
  HARKEN_DEVICE SplitKv<Config> split_kv() const { return {params_, nullptr, item(), 0}; }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;

  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kQueryStages> q_at_;
  Cursor<Config::kStages> kv_at_;
  Cursor<2> scores_at_;

  // These last through all the chunks of a unit that one block walks.
  uint4 queries_[kSteps];
  ScoreUnits units_;
  RowState rows_[2];
  typename SplitKv<Config>::Share sums_[2];
};

}  // namespace harken::tensor_core::hopper
