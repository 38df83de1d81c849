// What comes after the backward kernel: it rounds the sums that are left into the gradients, zeroes the rows that no
// item wrote, and sums the sinks' gradient. After a bad length every gradient is NaN.
#include "gpu/tensor_core/backward/params.hpp"
#include "gpu/tensor_core/pieces.cuh"

namespace harken::tensor_core {
namespace {

HARKEN_DEVICE void add_piece(Piece& sum, const float* from) {
  const float4 low = __ldcs(reinterpret_cast<const float4*>(from)),
               high = __ldcs(reinterpret_cast<const float4*>(from) + 1);
  const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) sum.values[i] += values[i];
}

HARKEN_DEVICE Piece scaled(Piece piece, float factor) {
#pragma unroll
  for (float& value : piece.values) value *= factor;
  return piece;
}

HARKEN_DEVICE bool is_in_use(const Backward& backward, gpu::HeadRow key) {
  const Problem& problem = backward.problem;
  const StepLists& lists = backward.lists;
  if (problem.sequences == 0) return false;
  const Sequence sequence = resolve_sequence(
      problem, problem.packed() ? sequence_at(problem.cu_seqlens_k, problem.sequences, key.row) : key.page);
  const int32_t own = key.row - sequence.k_begin;
  if (!sequence.keys_in_use(backward.tile_window()).contains(own)) return false;
  return !lists.given() ||
         lists.tiles[lists.list_of({sequence.index, key.head, lists.key_tiles.tile_of(own)})].keys.contains(own);
}

HARKEN_DEVICE bool sees_keys(const Problem& problem, gpu::HeadRow query) {
  if (problem.sequences == 0) return false;
  const Sequence sequence = resolve_sequence(
      problem, problem.packed() ? sequence_at(problem.cu_seqlens_q, problem.sequences, query.row) : query.page);
  const int32_t own = query.row - sequence.q_begin;
  return Range{0, sequence.q_len}.contains(own) &&
         !problem.window.visible(sequence.position(own), sequence.k_len).empty();
}

// A block tests this many tokens at once.
constexpr int kRunTokens = 32;

HARKEN_HOST_DEVICE int64_t count_runs(const Rows& rows) {
  return divide_up<int64_t>(int64_t{rows.pages} * rows.rows, kRunTokens);
}

// Zeroes all heads of the tokens that the main kernel has not written. `factor` is 1, or NaN to overwrite every token.
template <typename Element, typename Test>
__device__ void fill_other_tokens(const PieceTensor<Element>& gradient, float factor, Test is_written) {
  const Rows& rows = gradient.rows;
  const int shift = team_shift(rows);
#pragma unroll 1
  for (int64_t run = blockIdx.x; run < count_runs(rows); run += gridDim.x) {
    const int64_t token = run * kRunTokens + lane_index();
    const gpu::HeadRow own = {static_cast<int32_t>(token / rows.rows), static_cast<int32_t>(token % rows.rows), 0};
    uint32_t others = __ballot_sync(kAllLanes, own.page < rows.pages && !(factor == 1 && is_written(own)));
    for (; others != 0; others &= others - 1) {
      const int lane = __ffs(others) - 1;
      gpu::HeadRow place = {__shfl_sync(kAllLanes, own.page, lane), __shfl_sync(kAllLanes, own.row, lane), 0};
#pragma unroll 1
      for (place.head = threadIdx.x >> shift; place.head < rows.heads; place.head += kPassThreads >> shift)
        gradient.write(place, (threadIdx.x & ((1 << shift) - 1)) * 8, scaled({}, factor));
    }
  }
}

HARKEN_HOST_DEVICE bool has_dense_gaps(const Backward& backward) {
  return !is_covered(dense_sequence(backward.problem, 0), backward.tile_window());
}

// Whether dk and dv need a look at each of their pieces.
HARKEN_HOST_DEVICE bool passes_over_keys(const Backward& backward) {
  return backward.dk_sums.data != nullptr || backward.lists.given();
}

template <typename Element>
__device__ void finish_keys(const Backward& backward, const PieceTensor<Element>& gradient, const Rows& sums,
                            float factor) {
  if (!passes_over_keys(backward))
    return fill_other_tokens(gradient, factor, [&](gpu::HeadRow key) { return is_in_use(backward, key); });
  for_pieces(gradient.rows, [&](gpu::HeadRow place, int column) {
    const bool has_items = factor == 1 && is_in_use(backward, place);
    if ((has_items && sums.data == nullptr) || column >= gradient.rows.columns) return;
    Piece sum;
#pragma unroll 2  // More would spill on sm_120.
    for (uint32_t part = 0; has_items && part < backward.parts; ++part) {
      const int64_t page = part * gradient.rows.pages + place.page;
      add_piece(sum, static_cast<const float*>(sums.data) + sums.offset(page, place.row, place.head) + column);
    }
    gradient.write(place, column, scaled(sum, factor));
  });
}

template <typename Element>
__device__ void round_dq(const Backward& backward, const PieceTensor<Element>& dq, float factor) {
  Rows by_heads = dq.rows;  // Neighbouring teams take neighbouring rows, as the sums lie.
  by_heads.rows = dq.rows.heads;
  by_heads.heads = dq.rows.rows;
  for_pieces(by_heads, [&](gpu::HeadRow swapped, int column) {
    if (column >= dq.rows.columns) return;
    const gpu::HeadRow place = {swapped.page, swapped.head, swapped.row};
    const size_t row = static_cast<size_t>(place.page) * dq.rows.rows + place.row;
    Piece sum;
    add_piece(sum, backward.dq_sum(place.head, column / kSlabColumns, 0) + (backward.tiling.order == SumOrder::kRows
                                                                                ? row_order(row, column / 8 % 8)
                                                                                : fragment_order(row, column / 8 % 8)));
    dq.write(place, column, scaled(sum, backward.problem.scale * factor));
  });
}

// By one block, in a fixed order.
template <typename Element>
__device__ float sum_sink_gradient(const Backward& backward, int32_t head) {
  __shared__ float sums[kPassThreads];
  const Problem& problem = backward.problem;
  const float sink = gpu::head_value(problem.sinks, 0, head);
  const Range used = problem.packed() ? rows_in_sequences(problem) : Range{0, problem.q.rows};
  float sum = 0;
#pragma unroll 4
  for (size_t index = threadIdx.x; index < static_cast<size_t>(problem.q.pages) * problem.q.rows;
       index += kPassThreads) {
    const uint32_t page = static_cast<uint32_t>(index) / problem.q.rows, row = index - page * problem.q.rows;
    const float lse = static_cast<const float*>(problem.lse.data)[problem.lse.offset(page, row, head)];
    const float share = expf(fminf(sink - lse, 0)) * *backward.stat(kDeltaStat, head, index);
    if (used.contains(static_cast<int32_t>(row)) && !is_unused_query(problem, page, row)) sum -= share;
  }
  for (unsigned width = kPassThreads / 2; width > 0; width /= 2) {
    __syncthreads();
    sums[threadIdx.x] = sum;
    __syncthreads();
    sum += sums[threadIdx.x ^ width];
  }
  return sum * (1 << Limits<Element>::kWeightShift);
}

template <typename Element>
__global__ void __launch_bounds__(kPassThreads, kPassBlocks)
    finish(const __grid_constant__ Backward backward, const PieceTensor<Element> dq, const PieceTensor<Element> dk,
           const PieceTensor<Element> dv) {
  const Problem& problem = backward.problem;
  const Gradients& gradients = backward.gradients;
  const float factor = backward.counters->has_fault != 0 ? __builtin_nanf("") : 1.0F;
  for (int64_t head = blockIdx.x; gradients.dsink != nullptr && head < problem.q.heads; head += gridDim.x) {
    const float sum = sum_sink_gradient<Element>(backward, static_cast<int32_t>(head));
    if (threadIdx.x == 0) gradients.dsink[head * gradients.dsink_stride] = sum * factor;
  }
  const bool has_gaps = problem.ragged() ? backward.counters->has_gaps != 0 || factor != 1 : has_dense_gaps(backward);
  if (!backward.chains_dq) {
    round_dq(backward, dq, factor);
  } else if (has_gaps) {
    fill_other_tokens(dq, factor, [&](gpu::HeadRow query) { return sees_keys(problem, query); });
  }
  if (!has_gaps && backward.counters->cuts_tiles == 0 && backward.dk_sums.data == nullptr) return;
  finish_keys(backward, dk, backward.dk_sums, factor);
  finish_keys(backward, dv, backward.dv_sums, factor);
}

}  // namespace

void finish_backward(const Backward& backward, void* stream) {
  const Gradients& gradients = backward.gradients;
  if (backward.chains_dq && !passes_over_keys(backward) && gradients.dsink == nullptr && !backward.problem.ragged() &&
      !has_dense_gaps(backward)) {
    return;
  }
  with_element(backward.problem.dtype, [&]<typename Element>(Element) {
    using Pieces = PieceTensor<Element>;
    const auto blocks = [](const Rows& rows, bool passes) {
      return passes ? blocks_for(rows) : smaller(count_runs(rows) + rows.heads, blocks_for(rows));
    };
    gpu::launch(finish<Element>,
                larger(blocks(gradients.dq, !backward.chains_dq), blocks(gradients.dk, passes_over_keys(backward))),
                kPassThreads, stream, backward, Pieces(gradients.dq), Pieces(gradients.dk), Pieces(gradients.dv));
  });
}

}  // namespace harken::tensor_core
