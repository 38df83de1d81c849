// The backward pass with lists of single keys or small blocks, on mma.sync and within 99 KB of shared memory.
//
// Queries share no tile of keys, but heads do. So an item is one query in up to 32 heads that have the same list, and a
// step gathers 16 of the list's keys. dq stays in registers. dk and dv are added atomically to float32 sums, or if
// deterministic left to list_backward.cu. There is a warp for each slab of 64 columns, with buffers for that slab of q,
// dout, K and V:
//
//   K q and V dout, over its own columns  |  adds those up for a share of the scores,  |  loads the next keys,
//                                         |  and finds their weights and dscores       |  dv, dk and dq
//
// Each | is a __syncthreads. The first guards `products`, and the second `factors` and the keys that replace
// `products`.
#include "core/key_list.hpp"
#include "gpu/tensor_core/gather.cuh"
#include "gpu/tensor_core/large_head/backward.hpp"
#include "gpu/tensor_core/large_head/row_weigher.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "gpu/tensor_core/tile.cuh"

namespace harken::tensor_core {
namespace {

constexpr int kHeads = 32, kHeadGroups = kHeads / 16, kStepKeys = 16, kDepth = kSlabColumns / 16;
constexpr int kMostWarps = kMaxGradientDim / kSlabColumns;
constexpr int kPairs = 4 * kHeadGroups;  // Of scores, that a lane has.

using HeadSlab = Tile<kHeads, kSlabColumns>;
using KeySlab = Tile<kStepKeys, kSlabColumns>;

// Operand 0 is q or K, and operand 1 dout or V.
struct WarpBuffers {
  HeadSlab heads[2];
  union {
    KeySlab keys[2];
    float2 products[2][kPairs][32];
  };
};

// A launch leaves out the buffers of the warps that it does not have.
template <typename Element>
struct Shared {
  uint32_t factors[2][kHeadGroups][32][4];  // The score gradients and the weights, as fragments.
  RowWeigher<Element> weighers[kHeads];
  WarpBuffers warps[kMostWarps];
};

template <typename Element>
class QueryGradients {
 public:
  HARKEN_DEVICE QueryGradients(const Backward& backward, Shared<Element>& shared, const RowPlace& first, int heads)
      : backward_(backward), shared_(shared), first_(first), heads_(heads), warp_(uniform(threadIdx.x / 32)) {}

  HARKEN_DEVICE void run() {
    const KeyList list(backward_.problem, first_.sequence, first_.query, first_.head);
    const int own = threadIdx.x % kStepKeys;
    if (threadIdx.x < heads_) shared_.weighers[threadIdx.x] = RowWeigher<Element>(backward_, row(threadIdx.x));
    load_heads();
    int32_t key = list.key(own);
    load_keys(key);
#pragma unroll 1
    for (uint32_t end = kStepKeys, places = list.places(); end < places + kStepKeys; end += kStepKeys) {
      const int32_t next = list.key(smaller(end + own, places));
      const bool has_keys = __any_sync(kAllLanes, key != kNoKey);
      uint4 k_transposed[kDepth];
      wait_for_copies();
      __syncwarp();
      if (has_keys) {
        multiply(k_transposed);
        __syncthreads();
        weigh(key);
        __syncthreads();
      }
      load_keys(next);
      if (has_keys && !backward_.gradients.deterministic) {
        add_to_sums(0, backward_.dk_sums, backward_.problem.scale, key);
        add_to_sums(1, backward_.dv_sums, RowWeigher<Element>::gain(backward_), key);
      }
      if (has_keys) add_to_dq(k_transposed);
      if (end >= places || end % Limits<Element>::kMostSummedRows == 0) flush_dq();
      key = next;
    }
    wait_for_copies();
  }

 private:
  // Eight lanes copy a row. A null one, and columns past the tensor's, become zeros.
  template <typename Slab, typename RowAt>
  HARKEN_DEVICE void load(Slab& slab, const Rows& rows, RowAt row_at) const {
    const int lane = lane_index(), own_column = column() + lane % 8 * 8;
#pragma unroll
    for (int first = 0; first < Slab::kRows; first += 4) {
      const auto* from = reinterpret_cast<const uint16_t*>(row_at(first + lane / 8));
      copy_async_16(slab.address(first + lane / 8, lane % 8), from + own_column,
                    from != nullptr && own_column < rows.columns);
    }
  }

  HARKEN_DEVICE void load_heads() const {
    const Sequence& sequence = first_.sequence;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const Rows& rows = operand == 0 ? backward_.problem.q : backward_.gradients.dout;
      load(buffers().heads[operand], rows, [&](int head) {
        return head < heads_ ? row_address(rows, sequence.q_page, sequence.q_begin + first_.query, first_.head + head)
                             : 0;
      });
    }
  }

  // Here and below, lane l has key l % 16 of the step.
  HARKEN_DEVICE void load_keys(int32_t key) const {
    const Sequence& sequence = first_.sequence;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const Rows& rows = operand == 0 ? backward_.problem.k : backward_.problem.v;
      const uint64_t own = key == kNoKey ? 0 : row_address(rows, sequence.k_page, sequence.k_begin + key, kv_head());
      load(buffers().keys[operand], rows, [&](int place) { return __shfl_sync(kAllLanes, own, place); });
    }
  }

  // Of this lane, for ldmatrix on the second operand of a product or, transposed, on the first.
  template <typename Slab>
  static HARKEN_DEVICE uint32_t by_rows(const Slab& slab) {
    const int lane = lane_index();
    return slab.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }

  HARKEN_DEVICE void multiply(uint4 (&k_transposed)[kDepth]) const {
    const int lane = lane_index();
    WarpBuffers& own = buffers();
    float products[2][2 * kPairs] = {};
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      k_transposed[depth] = load_matrices_transposed(KeySlab::moved(by_rows(own.keys[0]), 0, depth));
#pragma unroll
      for (int operand = 0; operand < 2; ++operand) {
        const uint4 keys = load_matrices(KeySlab::moved(own.keys[operand].address(lane % 16, lane / 16), 0, depth));
        for_head_groups([&](int group) {
          const uint4 heads = load_matrices(HeadSlab::moved(by_rows(own.heads[operand]), 16 * group, depth));
          multiply_add<Element>(products[operand] + 8 * group, keys, heads);
        });
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float* pair = products[i / kPairs] + i % kPairs * 2;
      own.products[i / kPairs][i % kPairs][lane] = {pair[0], pair[1]};
    }
  }

  HARKEN_DEVICE void weigh(int32_t lanes_key) const {
    const int lane = lane_index(), warps = blockDim.x / 32;
#pragma unroll 1
    for (int pair = warp_; pair < divide_up(heads_, 16) * 4; pair += warps) {
      float sums[2][2] = {};
#pragma unroll 2
      for (int warp = 0; warp < warps; ++warp) {
#pragma unroll
        for (int operand = 0; operand < 2; ++operand) {
          const float2 own = shared_.warps[warp].products[operand][pair][lane];
          sums[operand][0] += own.x, sums[operand][1] += own.y;
        }
      }
      const int32_t key = __shfl_sync(kAllLanes, lanes_key, pair % 2 * 8 + lane / 4);
      typename RowWeigher<Element>::Pair found[2] = {};
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        if (const int head = pair / 2 * 8 + lane % 4 * 2 + odd; key != kNoKey && head < heads_)
          found[odd] = shared_.weighers[head].weigh(backward_, row(head), key, sums[0][odd], sums[1][odd]);
      }
      shared_.factors[0][pair / 4][lane][pair % 4] = pack<Element>(found[0].dscore, found[1].dscore);
      shared_.factors[1][pair / 4][lane][pair % 4] = pack<Element>(found[0].weight, found[1].weight);
    }
  }

  HARKEN_DEVICE uint4 factors(int operand, int group) const {
    return *reinterpret_cast<const uint4*>(shared_.factors[operand][group][lane_index()]);
  }

  // dk from q and the score gradients, or dv from dout and the weights. They are formed transposed, so that eight lanes
  // add to a whole sector.
  HARKEN_DEVICE void add_to_sums(int operand, const Rows& sums, float factor, int32_t lanes_key) const {
    const int lane = lane_index();
    const Sequence& sequence = first_.sequence;
    float products[kDepth][8] = {};
    for_head_groups([&](int group) {
      const auto [x, y, z, w] = factors(operand, group);
#pragma unroll
      for (int depth = 0; depth < kDepth; ++depth) {
        const uint32_t heads = HeadSlab::moved(by_rows(buffers().heads[operand]), 16 * group, depth);
        multiply_add<Element>(products[depth], load_matrices_transposed(heads), {x, z, y, w});
      }
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int32_t key = __shfl_sync(kAllLanes, lanes_key, i / 2 * 8 + lane % 4 * 2 + i % 2);
      const int columns = key == kNoKey ? 0 : sums.columns - column();
      float* to = static_cast<float*>(sums.data) + sums.offset(sequence.k_page, sequence.k_begin + key, kv_head()) +
                  column() + lane / 4;
#pragma unroll
      for (int piece = 0; piece < 2 * kDepth; ++piece) {
        if (8 * piece < columns)
          add_global(to + 8 * piece, factor * products[piece / 2][i / 2 * 4 + piece % 2 * 2 + i % 2]);
      }
    }
  }

  HARKEN_DEVICE void add_to_dq(const uint4 (&k_transposed)[kDepth]) {
    for_head_groups([&](int group) {
      const auto [x, y, z, w] = factors(0, group);
      const uint4 dscores = {transposed(x), transposed(y), transposed(z), transposed(w)};
#pragma unroll
      for (int depth = 0; depth < kDepth; ++depth)
        multiply_add<Element>(dq_[group][depth], k_transposed[depth], dscores);
    });
  }

  // No other thread adds to these sums.
  HARKEN_DEVICE void flush_dq() {
    const int lane = lane_index();
    if (warp_ >= backward_.dq_slabs) return;
#pragma unroll
    for (int i = 0; i < kHeads / 4; ++i) {
      const int head = i / 2 * 8 + lane % 4 * 2 + i % 2;
      if (head >= heads_) continue;
      float* to = backward_.dq_sum(first_.head + head, warp_, 0) +
                  fragment_order(backward_.row_of(first_.sequence, first_.query), 0) + lane / 4;
#pragma unroll
      for (int piece = 0; piece < 2 * kDepth; ++piece) {
        float& sum = dq_[i / 4][piece / 2][i / 2 % 2 * 4 + piece % 2 * 2 + i % 2];
        add_global(to + fragment_order(0, piece), sum);
        sum = 0;
      }
    }
  }

  template <typename Body>
  HARKEN_DEVICE void for_head_groups(Body body) const {
    static_assert(kHeadGroups == 2);
    body(0);
    if (heads_ > 16) body(1);
  }

  HARKEN_DEVICE RowPlace row(int head) const { return {first_.sequence, first_.query, first_.head + head}; }
  HARKEN_DEVICE int32_t kv_head() const { return backward_.group.quotient(first_.head); }
  HARKEN_DEVICE WarpBuffers& buffers() const { return shared_.warps[warp_]; }
  HARKEN_DEVICE int column() const { return warp_ * kSlabColumns; }

  const Backward& backward_;
  Shared<Element>& shared_;
  const RowPlace first_;
  const int heads_, warp_;
  float dq_[kHeadGroups][kDepth][8] = {};
};

// The heads that have the same keys.
HARKEN_HOST_DEVICE int32_t heads_of_a_run(const Problem& problem) {
  return static_cast<int32_t>(rows_of_a_run(problem, {}));
}

HARKEN_HOST_DEVICE int32_t items_of_a_query(const Problem& problem) {
  return problem.q.heads / heads_of_a_run(problem) * divide_up(heads_of_a_run(problem), kHeads);
}

HARKEN_HOST_DEVICE int64_t count_items(const Problem& problem) {
  return int64_t{problem.q.pages} * problem.q.rows * items_of_a_query(problem);
}

template <typename Element>
__global__ void __launch_bounds__(32 * kMostWarps, 1) gather_backward(const __grid_constant__ Backward backward) {
  extern __shared__ __align__(kSlabRowBytes) char shared_bytes[];
  const Problem& problem = backward.problem;
  if (backward.counters->has_fault != 0) return;
  const int32_t run = heads_of_a_run(problem), parts = divide_up(run, kHeads);
#pragma unroll 1
  for (int64_t index = blockIdx.x; index < count_items(problem); index += gridDim.x) {
    const uint32_t token = static_cast<uint32_t>(index) / items_of_a_query(problem);
    const uint32_t own = static_cast<uint32_t>(index) % items_of_a_query(problem);
    const auto row = static_cast<int32_t>(token % problem.q.rows);
    const Sequence sequence = resolve_sequence(
        problem, problem.packed() ? sequence_at(problem.cu_seqlens_q, problem.sequences, row) : token / problem.q.rows);
    const int32_t query = row - sequence.q_begin, skipped = own % parts * kHeads, head = own / parts * run + skipped;
    if (query < 0 || query >= sequence.q_len) continue;
    auto& shared = *reinterpret_cast<Shared<Element>*>(shared_bytes);
    QueryGradients<Element>(backward, shared, {sequence, query, head}, smaller(run - skipped, kHeads)).run();
    __syncthreads();
  }
}

}  // namespace

void launch_gather_backward(const Backward& backward, cudaStream_t stream) {
  const Problem& problem = backward.problem;
  if (problem.sequences == 0) return;
  const int warps = divide_up(larger(problem.q.columns, problem.v.columns), kSlabColumns);
  with_element(problem.dtype, [&]<typename Element>(Element) {
    static_assert(sizeof(Shared<Element>) <= kLeastSharedBytes);
    const int bytes = sizeof(Shared<Element>) - (kMostWarps - warps) * sizeof(WarpBuffers);
    launch_with_shared<gather_backward<Element>>(
        backward, {static_cast<unsigned>(smaller<int64_t>(count_items(problem), INT32_MAX)), 32 * warps, bytes}, stream,
        sizeof(Shared<Element>));
  });
  if (backward.gradients.deterministic) launch_list_backward(backward, stream);
}

}  // namespace harken::tensor_core
