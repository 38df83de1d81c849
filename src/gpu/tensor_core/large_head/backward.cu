// The backward pass for heads of up to 512, on mma.sync and within 99 KB of shared memory.
//
// dk and dv of 32 keys fill half a multiprocessor's registers, so that is an item. Each of eight warps has one slab of
// 64 columns: of K, V, dk and dv in its registers, and of a step's 16 rows of q and dout in buffers that only it
// touches.
//
//   every warp     K q and V dout, over its own columns   |                               | dv, dk and dq
//   warps 0, 1                                            | add those up for 16 keys each, |
//                                                         | and find weights and dscores  |
//
// Each | is a __syncthreads. The first guards `products`, and the second `weights` and `dscores`.
#include "gpu/tensor_core/backward/score_gradients.cuh"
#include "gpu/tensor_core/backward/step_plan.cuh"
#include "gpu/tensor_core/large_head/backward.hpp"
#include "gpu/tensor_core/launch.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "gpu/tensor_core/tile.cuh"

namespace harken::tensor_core {
namespace {

constexpr int kWarps = 8, kStepRows = 16, kItemKeys = 32, kKeyGroups = kItemKeys / 16, kDepth = kSlabColumns / 16;

template <typename ElementType>
struct Config {
  using Element = ElementType;
  static constexpr bool kGeneral = true, kListed = false, kReadsLseEarly = false;
  static constexpr int kRows = kStepRows, kKeys = kItemKeys;
};

using Slab = Tile<kStepRows, kSlabColumns>;

template <typename Config>
struct Shared {
  Slab slabs[kWarps][2][2];                       // For even and odd steps, q and then dout.
  float4 products[kWarps][kKeyGroups][2][2][32];  // With q and with dout. A lane has eight of each.
  uint4 weights[kKeyGroups][32], dscores[kKeyGroups][32];
  StepStats<Config> stats[2];
  BackwardItem item;
  StepPlan plans[4];
  uint32_t* semaphore;
};

template <typename Config>
class SlabGradients {
 public:
  HARKEN_DEVICE SlabGradients(const Backward& backward, Shared<Config>& shared)
      : backward_(backward), shared_(shared), item_(shared.item), warp_(uniform(threadIdx.x / 32)) {}

  HARKEN_DEVICE void run() {
    if (!item_.steps.empty()) walk();
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      const int key = 16 * group + lane_index() / 4;
      store_key_gradient<Element>(backward_, item_, true, key, column(), dk_[group]);
      store_key_gradient<Element>(backward_, item_, false, key, column(), dv_[group]);
    }
  }

 private:
  using Element = typename Config::Element;
  using Held = uint4[kKeyGroups][kDepth];
  using Sums = float[kKeyGroups][8 * kDepth];

  HARKEN_DEVICE void walk() {
    const int32_t first = uniform(item_.steps.end) - 1, last = uniform(item_.steps.begin);
    if (threadIdx.x < 2) plan(first - threadIdx.x);
    __syncthreads();
    load_rows(first);
    hold(k_, backward_.problem.k);
    hold(v_, backward_.problem.v);
#pragma unroll 1
    for (int32_t step = first; step >= last; --step) {
      load_rows(step - 1);
      wait_for_copy_groups<1>();
      __syncwarp();
      multiply(k_, step, 0);
      multiply(v_, step, 1);
      __syncthreads();
      warp_ < kKeyGroups ? weigh(step) : do_chores(step, step == first);
      __syncthreads();
      accumulate(dv_, shared_.weights, step, 1);
      accumulate(dk_, shared_.dscores, step, 0);
      if (column() < backward_.problem.q.columns) add_to_dq(step);
    }
    wait_for_copies();
    __syncthreads();
    if (backward_.semaphores != nullptr && threadIdx.x == 0) release_semaphore(shared_.semaphore);
  }

  HARKEN_DEVICE void plan(int32_t step) const { shared_.plans[step & 3] = plan_step<Config>(backward_, item_, step); }

  // All the last step's additions to dq were issued before the barrier.
  HARKEN_DEVICE void do_chores(int32_t step, bool is_first) const {
    const uint32_t thread = thread_index();
    if (thread == 32 * kKeyGroups) plan(step - 2);
    if (thread == 32 * (kKeyGroups + 1) && backward_.semaphores != nullptr) {
      if (!is_first) release_semaphore(shared_.semaphore);
      shared_.semaphore = Step<Config>(backward_, item_, step).acquire_semaphore(backward_, item_, 0);
    }
  }

  // Rows past the last query, and columns past a tensor's, become zeros.
  HARKEN_DEVICE void load_rows(int32_t step) const {
    const StepPlan& plan = shared_.plans[step & 3];
    const int lane = lane_index(), own_column = column() + lane % 8 * 8;
    __syncwarp();  // Every lane has read what was there.
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const Rows& rows = operand == 0 ? backward_.problem.q : backward_.gradients.dout;
      const auto* from = reinterpret_cast<const uint16_t*>(operand == 0 ? plan.q : plan.dout) + own_column;
#pragma unroll
      for (int first = 0; first < kStepRows; first += 4) {
        const int row = first + lane / 8;
        copy_async_16(slab(step, operand).address(row, lane % 8), from + row * rows.row_stride,
                      row < plan.queries && own_column < rows.columns);
      }
    }
    if (warp_ == kWarps - 1) shared_.stats[step & 1].load(backward_, plan.stats, plan.queries);
    commit_copies();
  }

  HARKEN_DEVICE void hold(Held& held, const Rows& rows) const {
    const int lane = lane_index();
    const uint32_t first_row = item_.sequence.k_begin + item_.keys.begin + lane / 4;
    const auto* from =
        reinterpret_cast<const uint32_t*>(row_address(rows, item_.sequence.k_page, first_row, item_.kv_head));
    const auto pair = [&](int later, int skipped) {
      const bool exists = lane / 4 + later < item_.keys.size() && column() + skipped < rows.columns;
      return exists ? from[later / 2 * rows.row_stride + (column() + skipped) / 2 + lane % 4] : 0;
    };
#pragma unroll
    for (int i = 0; i < kKeyGroups * kDepth; ++i) {
      const int key = i / kDepth * 16, skipped = i % kDepth * 16;
      held[i / kDepth][i % kDepth] = {pair(key, skipped), pair(key + 8, skipped), pair(key, skipped + 8),
                                      pair(key + 8, skipped + 8)};
    }
  }

  // K by q, or V by dout.
  HARKEN_DEVICE void multiply(const Held& held, int32_t step, int operand) const {
    const int lane = lane_index();
    const uint32_t rows = slab(step, operand).address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    float products[kKeyGroups][8] = {};
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      const uint4 columns = load_matrices(Slab::moved(rows, 0, depth));
#pragma unroll
      for (int group = 0; group < kKeyGroups; ++group)
        multiply_add<Element>(products[group], held[group][depth], columns);
    }
#pragma unroll
    for (int i = 0; i < 2 * kKeyGroups; ++i) {
      const float* four = products[i / 2] + i % 2 * 4;
      shared_.products[warp_][i / 2][operand][i % 2][lane] = {four[0], four[1], four[2], four[3]};
    }
  }

  HARKEN_DEVICE void sum_products(int operand, float (&sums)[8]) const {
    const int lane = lane_index();
#pragma unroll 2
    for (int warp = 0; warp < kWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [x, y, z, w] = shared_.products[warp][warp_][operand][i][lane];
        sums[4 * i] += x, sums[4 * i + 1] += y, sums[4 * i + 2] += z, sums[4 * i + 3] += w;
      }
    }
  }

  HARKEN_DEVICE void weigh(int32_t step) const {
    const int lane = lane_index();
    const FlaggedStep flagged = shared_.plans[step & 3].flagged;
    ScoreGradients<Config> gradients(backward_, item_, shared_.stats[step & 1], flagged.step, 16 * warp_ + lane / 4);
    float scores[8] = {}, dweights[8] = {};
    uint32_t packed[4];
    sum_products(0, scores);
    gradients.weigh(scores, flagged.flags_at(0), packed);
    shared_.weights[warp_][lane] = {packed[0], packed[1], packed[2], packed[3]};
    sum_products(1, dweights);
    gradients.differentiate(scores, dweights, packed);
    shared_.dscores[warp_][lane] = {packed[0], packed[1], packed[2], packed[3]};
  }

  // The weights by dout, or the score gradients by q.
  HARKEN_DEVICE void accumulate(Sums& sums, const uint4 (&stored)[kKeyGroups][32], int32_t step, int operand) const {
    const int lane = lane_index();
    const uint32_t rows = slab(step, operand).address(lane % 16, lane / 16);
    const uint4 factors[kKeyGroups] = {stored[0][lane], stored[1][lane]};
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      const uint4 columns = load_matrices_transposed(Slab::moved(rows, 0, depth));
#pragma unroll
      for (int group = 0; group < kKeyGroups; ++group)
        multiply_add<Element>(sums[group] + 8 * depth, factors[group], columns);
    }
  }

  // Shared memory has no room for K, so it is transposed from the registers, 16 columns at a time.
  HARKEN_DEVICE void add_to_dq(int32_t step) const {
    const int lane = lane_index();
    uint4 dscores[kKeyGroups];
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      const auto [x, y, z, w] = shared_.dscores[group][lane];
      dscores[group] = {transposed(x), transposed(y), transposed(z), transposed(w)};
    }
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      float dq[1][8] = {};
#pragma unroll
      for (int group = 0; group < kKeyGroups; ++group) {
        const auto [x, y, z, w] = k_[group][depth];
        multiply_add<Element>(dq[0], {transposed(x), transposed(z), transposed(y), transposed(w)}, dscores[group]);
      }
      add_to_dq_sums<Config>(backward_, shared_.plans[step & 3], column() + 16 * depth, 0, lane, dq);
      __syncwarp();
    }
  }

  HARKEN_DEVICE Slab& slab(int32_t step, int operand) const { return shared_.slabs[warp_][step & 1][operand]; }
  HARKEN_DEVICE int column() const { return warp_ * kSlabColumns; }

  const Backward& backward_;
  Shared<Config>& shared_;
  const BackwardItem& item_;
  const int warp_;
  Held k_, v_;
  Sums dk_ = {}, dv_ = {};
};

template <typename Config>
__global__ void __launch_bounds__(32 * kWarps, 1) large_head_backward(const __grid_constant__ Backward params) {
  extern __shared__ __align__(kSlabRowBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  if (threadIdx.x == 0) shared.item = {};
  while (true) {
    if (threadIdx.x == 0) write_next_item<Config>(params, shared.item, shared.item);
    __syncthreads();
    if (shared.item.keys.empty()) return;
    SlabGradients<Config>(params, shared).run();
    __syncthreads();
  }
}

}  // namespace

BackwardTiling large_head_backward_tiling(const Problem& problem) {
  return {kStepRows, kItemKeys, gpu::gpus()[problem.device.index].multiprocessors, SumOrder::kFragments};
}

void launch_large_head_backward(const Backward& backward, cudaStream_t stream) {
  if (walks_key_lists(backward.problem)) return launch_gather_backward(backward, stream);
  with_element(backward.problem.dtype, [&]<typename Element>(Element) {
    using Own = Config<Element>;
    static_assert(sizeof(Shared<Own>) <= kLeastSharedBytes);
    launch_with_shared<large_head_backward<Own>>(backward, {backward.tiling.blocks, 32 * kWarps, sizeof(Shared<Own>)},
                                                 stream);
  });
}

}  // namespace harken::tensor_core
