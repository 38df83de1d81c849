// Split-KV's combine, inside the forward kernel: a subtile's partial results on their way through the workspace.
//
// A block that walks all of a unit's chunks keeps the running result in a place of its own, which only the warp that
// wrote it reads. In a split unit each chunk's block stores its partial and counts itself in Control::chunks_done, and
// the last to be counted combines them all. No block waits for another, so kernels that share a GPU cannot deadlock.
#pragma once

#include "gpu/tensor_core/epilogue/epilogue.cuh"

namespace harken::tensor_core {

// A partial keeps the order of the fragments, so that a warp moves whole lines: for every 16 columns it has a float4
// for each lane, with columns 2q, 2q + 1, 2q + 8 and 2q + 9 of row lane / 4, where q is lane % 4. In a narrow kernel
// they are columns 4q to 4q + 3.
template <typename Config, int kWarps = 4>  // That share a row in a combine.
class SplitKv {
 public:
  using Out = float[Config::kHeadDimV / 2];
  static constexpr int kGroups = Config::kHeadDimV / 16;
  // Where the warps share a row, they take the groups of columns in turn.
  static constexpr int kWarpGroups = divide_up(kGroups, kWarps);
  using Share = float4[kWarpGroups];

  HARKEN_DEVICE SplitKv(const Launch& launch, char* shared_partials, const typename Config::Item& item, int subtile)
      : launch_(launch), shared_partials_(shared_partials), item_(item), subtile_(subtile) {}

  // All that follows an item's last product, for a kernel that has waited for it. `staging` is as for store_subtile.
  HARKEN_DEVICE void deliver(RowState (&rows)[2], Out& out, uint32_t staging) const {
    const Subtile<Config> subtile{launch_, item_, subtile_};
    const bool chunked = !Config::kRunsJobs && uniform(subtile.is_chunked());
    if (chunked && uniform(has_earlier())) combine_earlier(rows, out, [] {});
    if (chunked && uniform(lacks_others())) {
      if constexpr (Config::kCombinesApart) {
        store(rows, out);
      } else if (hand_on(rows, out)) {
        combine_all();
      }
    } else {
      store_subtile(subtile, rows, out, staging, [] {});
    }
  }

  // Whether the result over earlier chunks waits for this one.
  HARKEN_DEVICE bool has_earlier() const { return !item_.split.is_split() && item_.chunk > chunks().begin; }

  // The same for an item that may have no chunks: whether the block's item before had the same rows.
  HARKEN_DEVICE bool continues_unit() const { return chunks().size() > 1 && has_earlier(); }

  // Whether the result is partial still, once that is combined in.
  HARKEN_DEVICE bool lacks_others() const { return item_.split.is_split() || item_.chunk + 1 < chunks().end; }

  // This warp stored what it reads here. The reads start before the last product is waited for.
  template <typename Wait>
  HARKEN_DEVICE void combine_earlier(RowState (&rows)[2], Out& out, Wait wait_for_product) const {
    constexpr int kBatch =
        kGroups <= 8 && !Config::kCombinesInSteps ? kGroups : 4;  // As many as the registers of the scores can take.
    const int lane = lane_index();
    const Partial* from = walking_partials() + lane_row() / 16 * 2;
    const bool live[2] = {lane_row() < live_rows(), lane_row() + 8 < live_rows()};
    float4 values[2][kBatch];
    const auto read = [&](int first) {
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int row = i / kBatch;
        values[row][i % kBatch] = live[row] ? from[row].values[first + i % kBatch][lane] : float4{};
      }
    };
    RowState earlier[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (live[row]) earlier[row] = from[row].states[lane / 4];
    }
    read(0);
    wait_for_product();

    const Combine combines[2] = {{earlier[0], rows[0], launch_.scoring.scale_log2},
                                 {earlier[1], rows[1], launch_.scoring.scale_log2}};
#pragma unroll
    for (int first = 0; first < kGroups; first += kBatch) {
      if (first > 0) read(first);
      // Without this branch between the batches, ptxas would start on all of them at once and spill.
      if (Config::kCombinesInSteps && !__any_sync(kAllLanes, live[0])) break;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int row = i / kBatch;
        const float4 value = values[row][i % kBatch];
        float* own = out + 8 * (first + i % kBatch) + 2 * row;
        own[0] = combines[row](value.x, own[0]);
        own[1] = combines[row](value.y, own[1]);
        own[4] = combines[row](value.z, own[4]);
        own[5] = combines[row](value.w, own[5]);
      }
    }
    rows[0] = earlier[0];
    rows[1] = earlier[1];
    __syncwarp();  // Between the four lanes' reads of a row's state and one's write of it.
  }

  // Stores a result that lacks others. True for the last chunk of a split unit to get here, which must then
  // combine_all.
  [[nodiscard]] HARKEN_DEVICE bool hand_on(const RowState (&rows)[2], const Out& out) const {
    store(rows, out);
    return uniform(item_.split.is_split()) && is_last_chunk_done();
  }

  // Stores a chunk of a split unit whose rows the warps share. It must then be counted.
  HARKEN_DEVICE void store(const RowState (&rows)[2], const Share (&sums)[2], int warp) const {
    const int lane = lane_index();
    Partial* to = split_partials(item_.chunk);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (lane / 4 + 8 * row >= live_rows()) continue;
      if (warp == 0 && lane % 4 == 0) to[row].states[lane / 4] = rows[row];
#pragma unroll
      for (int i = 0; i < kWarpGroups; ++i) to[row].values[warp + kWarps * i][lane] = sums[row][i];
    }
  }

  // By one thread, once the chunk is stored. True for the unit's last.
  [[nodiscard]] HARKEN_DEVICE bool count_chunk() const {
    const uint32_t counter = item_.split.counter(unit_partials(), item_.kv_head, first_row());
    return count_and_test_last(&launch_.control->chunks_done[counter], chunks().size());
  }

  // Combines all chunks into the output, a partial at a time.
  HARKEN_DEVICE void combine_all() const {
    const int warp = uniform(threadIdx.x % kWarpgroupThreads / 32);
    const uint32_t rows = uniform(live_rows());
#pragma unroll 1
    for (uint32_t first = 0; first < rows; first += kPartialRows) combine_share(first, rows, warp);
  }

  // Combines all chunks into `rows` and `out`, each warp for its own 16 rows. With more than that many, it keeps more
  // reads under way than combine_all, in a kernel that has the registers.
  HARKEN_DEVICE void combine_own_rows(RowState (&rows)[2], Out& out) const {
    constexpr int kBatch = kGroups <= 8 ? kGroups : 4;
    struct Read {
      float2 states[2];
      float4 values[2][kBatch];
    };
    const int lane = lane_index(), count = uniform(chunks().size());
    const int counts[2] = {lane_row() < live_rows() ? count : 0, lane_row() + 8 < live_rows() ? count : 0};
    const Partial* first_partial = split_partials(chunks().begin) + lane_row() / 16 * 2;
#pragma unroll
    for (int first = 0; first < kGroups; first += kBatch) {
      const auto read = [&](int chunk, Read& to) {
        const Partial* from = first_partial + chunk * unit_partials();
        to = {{{-kInfinity, 0}, {-kInfinity, 0}}, {}};
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          load_past_l1_if(chunk < counts[row], &from[row].states[lane / 4], to.states[row]);
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            load_past_l1_if(chunk < counts[row], &from[row].values[first + i][lane], to.values[row][i]);
        }
      };
      const auto add = [&](const Read& next) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const Combine combine(rows[row], {next.states[row].x, next.states[row].y}, launch_.scoring.scale_log2);
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const float4 value = next.values[row][i];
            float* own = out + 8 * (first + i) + 2 * row;
            own[0] = combine(own[0], value.x), own[1] = combine(own[1], value.y);
            own[4] = combine(own[4], value.z), own[5] = combine(own[5], value.w);
          }
        }
      };
      rows[0] = rows[1] = {};
#pragma unroll
      for (int i = 0; i < 8 * kBatch; ++i) out[8 * first + i] = 0;
#pragma unroll 1
      for (int chunk = 0; chunk < count; chunk += 2) {
        Read reads[2];
        read(chunk, reads[0]), read(chunk + 1, reads[1]);
        add(reads[0]), add(reads[1]);
      }
    }
  }

  // The same as combine_all for one warp's share of the partial that starts at row `first`.
  HARKEN_DEVICE void combine_share(uint32_t first, uint32_t rows, int warp) const {
    const uint32_t row = first + lane_index() / 4;
    RowState state;
    Share sums = {};
    const Partial* from = split_partials(chunks().begin) + first / kPartialRows;
#pragma unroll 1
    for (int left = uniform(chunks().size()); left > 0; left -= kChunksInFlight) {
      combine_chunks(from, row < rows ? left : 0, warp, state, sums);
    }
    store_share(row, state, sums, warp);
  }

  HARKEN_DEVICE uint32_t live_rows() const {
    if (Config::kCombinesApart && unit_rows() < first_row()) return 0;  // The second block of a pair may have none.
    return smaller<uint32_t>(unit_rows() - first_row(), Config::kIsNarrow ? kWarpRows : kSubtileRows);
  }

  // Writes a warp's share of one of the subtile's rows to the output.
  HARKEN_DEVICE void store_share(uint32_t row, RowState state, const Share& sums, int warp) const {
    constexpr int kSecondPair = Config::kIsNarrow ? 2 : 8;
    const int column = warp * 16 + lane_index() % 4 * (Config::kIsNarrow ? 4 : 2);
    const Destination to = finish_row<Config>(launch_, item_, first_row() + row, state, column);
#pragma unroll
    for (int i = 0; i < kWarpGroups; ++i) {
      store_pair<Config>(launch_, to, 16 * kWarps * i, sums[i].x, sums[i].y);
      store_pair<Config>(launch_, to, 16 * kWarps * i + kSecondPair, sums[i].z, sums[i].w);
    }
    if (!keeps_remainder<Config>(launch_)) return;
    const RemainderRow<Config> remainder(launch_, item_, subtile_, first_row() + row, to, column);
#pragma unroll
    for (int i = 0; i < kWarpGroups; ++i) {
      remainder.store_pair(16 * kWarps * i, sums[i].x, sums[i].y);
      remainder.store_pair(16 * kWarps * i + kSecondPair, sums[i].z, sums[i].w);
    }
  }

 private:
  // Twice as many would cost small decodes up to 3 us, as there is more code to fetch.
  static constexpr int kChunksInFlight = Config::kCombinesApart ? 16 / kWarpGroups : kWarpGroups <= 2 ? 8 : 4;

  struct Partial {
    float4 values[kGroups][32];
    RowState states[2 * kPartialRows];  // Half are padding.
  };
  static_assert(sizeof(Partial) == partial_bytes(Config::kHeadDimV));

  HARKEN_DEVICE void store(const RowState (&rows)[2], const Out& out) const {
    const int lane = lane_index();
    Partial* to = (item_.split.is_split() ? split_partials(item_.chunk) : walking_partials()) + lane_row() / 16 * 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (lane_row() + 8 * row >= live_rows()) continue;
      if (lane % 4 == 0) to[row].states[lane / 4] = rows[row];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const float* own = out + 8 * i + 2 * row;
        to[row].values[i][lane] = {own[0], own[1], own[4], own[5]};
      }
    }
  }

  HARKEN_DEVICE bool is_last_chunk_done() const {
    named_barrier_wait(Config::barrier_of_subtile(subtile_), kWarpgroupThreads);
    const bool last = threadIdx.x % kWarpgroupThreads == 0 && count_chunk();
    return uniform(named_barrier_any(Config::barrier_of_subtile(subtile_), kWarpgroupThreads, last));
  }

  // Combines up to kChunksInFlight of the `count` chunks at `from`, and moves it on.
  HARKEN_DEVICE void combine_chunks(const Partial*& from, int count, int warp, RowState& state, Share& sums) const {
    const int lane = lane_index();
    const uint32_t stride = unit_partials();
    float2 states[kChunksInFlight];
    float4 values[kChunksInFlight][kWarpGroups];
    const char* first_state = reinterpret_cast<const char*>(&from->states[lane / 4]);
    const char* first_values = reinterpret_cast<const char*>(&from->values[warp][lane]);
    const uint32_t stride_bytes = stride * sizeof(Partial);
#pragma unroll
    for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
      states[chunk] = {-kInfinity, 0};
      load_past_l1_if(chunk < count, first_state + chunk * stride_bytes, states[chunk]);
#pragma unroll
      for (int i = 0; i < kWarpGroups; ++i) {
        values[chunk][i] = {};
        const bool exists = chunk < count && (kGroups % kWarps == 0 || warp + kWarps * i < kGroups);
        const char* own = first_values + chunk * stride_bytes + kWarps * i * sizeof from->values[0];
        // Those that come from memory must not push the others out of L2.
        Config::kCombinesApart ? load_once_if(exists, own, values[chunk][i])
                               : load_past_l1_if(exists, own, values[chunk][i]);
      }
    }
    from += kChunksInFlight * stride;
    // Without a branch here, ptxas would wait for the first reads before it starts the others.
    if (Config::kCombinesApart && !__any_sync(kAllLanes, count > 0)) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
      const Combine combine(state, {states[chunk].x, states[chunk].y}, launch_.scoring.scale_log2);
#pragma unroll
      for (int i = 0; i < kWarpGroups; ++i) {
        const float4 next = values[chunk][i];
        sums[i] = {combine(sums[i].x, next.x), combine(sums[i].y, next.y), combine(sums[i].z, next.z),
                   combine(sums[i].w, next.w)};
      }
    }
  }

  HARKEN_DEVICE Partial* workspace() const { return reinterpret_cast<Partial*>(launch_.workspace); }

  HARKEN_DEVICE Partial* split_partials(int32_t chunk) const {
    return workspace() + (item_.split.partial(unit_partials(), item_.kv_head, chunk) + first_row() / kPartialRows);
  }

  HARKEN_DEVICE Partial* walking_partials() const {
    if (subtile_ == 0 && live_rows() <= Config::kSharedPartials * kPartialRows) {
      return reinterpret_cast<Partial*>(shared_partials_);
    }
    const uint32_t row = blockIdx.x * Config::kRows + subtile_ * kSubtileRows;
    return workspace() + (kSplitPartials + row / kPartialRows);
  }

  HARKEN_DEVICE uint32_t unit_rows() const { return item_.sequence.q_len * launch_.group.divisor(); }
  HARKEN_DEVICE uint32_t unit_partials() const { return (unit_rows() + kPartialRows - 1) / kPartialRows; }
  HARKEN_DEVICE uint32_t first_row() const { return item_.first_row + subtile_ * kSubtileRows; }

  HARKEN_DEVICE Range chunks() const { return item_.chunks[subtile_]; }

  const Launch& launch_;
  char* shared_partials_;
  const typename Config::Item& item_;
  const int subtile_;
};

}  // namespace harken::tensor_core
