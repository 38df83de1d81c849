// The second half of a decode of up to 16 rows over an FP8 cache: from the weights of narrow_scorer.cuh to the output.
//
// All four warps work on the same rows, and each takes a quarter of the columns. It widens a stage of kv_rings[1] into
// registers and releases it, after a fence, and only then waits at weight_ring.
#pragma once

#include "providers/hopper/forward/narrow_scorer.cuh"

namespace harken::tensor_core::hopper {

// Counting a split unit's chunk takes microseconds while decoding keeps the memory busy. So a warp of its own does it,
// and the consumer asks for the answer only after its next item.
template <typename Config>
HARKEN_DEVICE void count_chunks(const Params& params, Shared<Config>& shared) {
  uint32_t counts = 0;
  for (Cursor<Config::kItemStages> at;; at.advance()) {
    shared.item_ring.wait_full(at);
    const auto& item = shared.items[at.stage()];
    if (uniform(item.tiles.empty())) return;
    if (uniform(item.chunks[0].size() > 1 && item.split.is_split())) {
      shared.chunk_stored.wait(counts++ % 2);
      if (lane_index() == 0) shared.was_last_chunk = SplitKv<Config>(params, nullptr, item, 0).count_chunk();
      shared.chunk_counted.arrive();
    }
    shared.item_ring.release(at);
  }
}

template <typename Config>
class NarrowConsumer {
  static_assert(Config::kHeadDimV % 64 == 0, "A warp takes whole groups of 16.");

 public:
  HARKEN_DEVICE NarrowConsumer(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), warp_(uniform(threadIdx.x / 32 % 4)) {}

  HARKEN_DEVICE void run() {
    bool is_counting = false;  // The item before.
    for (Cursor<Config::kItemStages> before;; before = item_at_, item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      const bool is_over = uniform(item().tiles.empty());
      if (!is_over) attend();
      if (is_counting) {
        shared_.chunk_counted.wait(counts_++ % 2);
        if (uniform(shared_.was_last_chunk))
          SplitKv<Config>(params_, nullptr, shared_.items[before.stage()], 0).combine_all();
        shared_.item_ring.release(before);
      }
      if (is_over) return;
      is_counting = uniform(subtile().is_chunked() && item().split.is_split());
      is_counting ? shared_.chunk_stored.arrive() : shared_.item_ring.release(item_at_);
    }
  }

 private:
  using Element = typename Config::Element;
  // Both in groups of 16.
  static constexpr int kKeyGroups = Config::kKeys / 16, kOwnColumnGroups = Config::kHeadDimV / 64;
  using Values = uint4[kKeyGroups][kOwnColumnGroups];
  using Out = float[8 * kOwnColumnGroups];

  HARKEN_DEVICE void attend() {
    if (uniform(!split_kv().continues_unit())) begin_unit();
    walk_tiles();
    if (uniform(!subtile().is_chunked() || !split_kv().lacks_others())) {
      // One copy of the code serves both of a lane's rows, so that more of the kernel is fetched at its launch.
#pragma unroll 1
      for (uint32_t first = 0; first < uniform(split_kv().live_rows()); first += kPartialRows) {
        split_kv().store_share(first + lane_index() / 4, rows_[0], sums_[0], warp_);
        rows_[0] = rows_[1];
#pragma unroll
        for (int i = 0; i < kOwnColumnGroups; ++i) sums_[0][i] = sums_[1][i];
      }
    } else if (uniform(item().split.is_split())) {
      split_kv().store(rows_, sums_, warp_);
    }
  }

  HARKEN_DEVICE void begin_unit() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows_[row] = {};
#pragma unroll
      for (float4& four : sums_[row]) four = {};
    }
  }

  HARKEN_DEVICE void walk_tiles() {
    const bool has_second_rows = !uniform(subtile().is_spare(1));
    RowState states[2];  // With the weight of this lane's keys.
    uint32_t weights[kKeyGroups][4] = {};
    Out out = {};
#pragma unroll 1
    for (int32_t tiles = uniform(item().tiles.size()); tiles > 0; --tiles) {
      Values values;
      shared_.kv_rings[1].wait_full(values_at_);
      if (params_.problem.fp8 == HARKEN_FLOAT8_E4M3) {
        read_values<HARKEN_FLOAT8_E4M3>(values);
      } else {
        read_values<HARKEN_FLOAT8_E5M2>(values);
      }
      fence_async_proxy();
      release(shared_.kv_rings[1], values_at_);

      shared_.weight_ring.wait_full(weights_at_);
      const float4 news = shared_.weights[weights_at_.stage()].factors_and_references[lane_index()];
      const Rescale rescale = {true, {news.x, news.y}, {}};
      states[0].reference = news.z, states[1].reference = news.w;
      if (has_second_rows) read_weights(1, rescale, weights, states[1].total_weight);
      read_weights(0, rescale, weights, states[0].total_weight);
      rescale.apply(out);
#pragma unroll
      for (int keys = 0; keys < kKeyGroups; ++keys) {
        const uint32_t* four = weights[keys];
#pragma unroll
        for (int i = 0; i < kOwnColumnGroups; ++i)
          multiply_add<Element>(out + 8 * i, {four[0], four[1], four[2], four[3]}, values[keys][i]);
      }
      release(shared_.weight_ring, weights_at_);
    }
    add_chunk(states, out);
  }

  // Widens the warp's columns: of each 16, first the even ones and then the odd.
  template <harken_dtype kType>
  HARKEN_DEVICE void read_values(Values& values) const {
    const int lane = lane_index();
    const uint32_t rows =
        shared_address(shared_.v[values_at_.stage()]) + lane * kSlabRowBytes + (warp_ ^ lane % 8) * kWideBytes;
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
  }

  // Each word has two columns of one key, and then of the next.
  template <harken_dtype kType>
  static HARKEN_DEVICE uint4 widen_by_column(uint32_t first, uint32_t second) {
    return widen_words<kType>(__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531));
  }

  // The sum is taken here, where a lane meets its weights in the order that it has in the other kernels.
  HARKEN_DEVICE void read_weights(int row, const Rescale& rescale, uint32_t (&weights)[kKeyGroups][4],
                                  float& sum) const {
    const int lane = lane_index();
    sum = __fmul_rn(sum, rescale.factor[row]);
#pragma unroll
    for (int keys = 0; keys < kKeyGroups; ++keys) {
      const auto [x, y, z, w] = shared_.weights[weights_at_.stage()].rows[row][keys][lane];
      sum = __fadd_rn(__fadd_rn(__fadd_rn(__fadd_rn(sum, x), y), z), w);
      weights[keys][row] = pack<Element>(x, y), weights[keys][2 + row] = pack<Element>(z, w);
    }
  }

  // Combines this chunk with those that the block has walked before. There may be none, which changes no bit.
  HARKEN_DEVICE void add_chunk(const RowState (&states)[2], const Out& out) {
    // All rows of a decode walk all its pages, and NaN survives every combine. So no block has to overwrite them later.
    const bool is_bad = shared_.bad_sequences[item_at_.stage()] == item().sequence.index;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = sum_over_row(states[row].total_weight);
      const Combine combine(rows_[row], {states[row].reference, is_bad ? __builtin_nanf("") : total},
                            params_.scoring.scale_log2);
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
  Cursor<Config::kStages> values_at_;
  Cursor<kWeightStages> weights_at_;
  uint32_t counts_ = 0;

  // These last through all the chunks of a unit that one block walks.
  RowState rows_[2];
  typename SplitKv<Config>::Share sums_[2];
};

}  // namespace harken::tensor_core::hopper
