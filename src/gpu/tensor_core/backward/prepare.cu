// What comes before the backward kernel: it lists the key tiles, writes each query's statistics and clears the
// semaphores, and the sums of dq unless they are chained.
#include <bit>
#include <cfloat>

#include "gpu/tensor_core/backward/params.hpp"
#include "gpu/tensor_core/pieces.cuh"

namespace harken::tensor_core {
namespace {

// If `lists` marks the keys that are named, the others become zeros.
template <typename Element>
__global__ void copy_rows(const PieceTensor<Element> from, const PieceTensor<Element> to, const StepLists lists) {
  for_pieces(to.rows, [&](gpu::HeadRow place, int column) {
    const bool is_kept = lists.named == nullptr || *lists.is_named(to.rows, place.page, place.row, place.head) != 0;
    to.write(place, column, is_kept ? from.read(place, column) : Piece{});
  });
}

// By one block. Sequences with more queries go first, by powers of two. With a bad length anywhere the sequences may
// overlap, so nothing is listed.
__device__ void list_key_tiles(const Backward& backward) {
  __shared__ uint32_t class_starts[32], all_tiles;
  __shared__ unsigned long long covered[2];  // Queries and keys.
  const auto tokens = [](const Rows& rows) { return static_cast<uint64_t>(rows.pages) * rows.rows; };
  const Problem& problem = backward.problem;
  const uint32_t heads = problem.k.heads, sequences = problem.sequences;
  const auto class_of = [](const Sequence& sequence) { return __clz(sequence.q_len | 1); };
  const auto tiles_of = [&](const Sequence& sequence) {
    return count_key_tiles(sequence, backward.tile_window(), backward.tiling.keys);
  };

  if (!problem.ragged()) {  // Equal sequences need no list.
    const uint32_t tiles = sequences * heads * tiles_of(dense_sequence(problem, 0));
    if (threadIdx.x == 0)
      *backward.counters = {.tiles = tiles, .items_drawn = 0, .has_fault = 0, .cuts_tiles = 0, .has_gaps = 0};
    return;
  }
  if (threadIdx.x < 32) class_starts[threadIdx.x] = 0;
  if (threadIdx.x < 2) covered[threadIdx.x] = 0;
  __syncthreads();
  bool has_fault = false;
  for (uint32_t index = threadIdx.x; index < sequences; index += kPassThreads) {
    const Sequence sequence = resolve_sequence(problem, static_cast<int32_t>(index));
    has_fault |= sequence.fault != Fault::kNone;
    atomicAdd(&class_starts[class_of(sequence)], heads * tiles_of(sequence));
    if (!is_covered(sequence, backward.tile_window())) continue;
    atomicAdd(&covered[0], sequence.q_len);
    atomicAdd(&covered[1], sequence.k_len);
  }
  has_fault = __syncthreads_or(has_fault) != 0;
  if (threadIdx.x == 0) {
    uint32_t total = 0;
    for (uint32_t& start : class_starts) {
      total += start;
      start = total - start;
    }
    all_tiles = total;
    *backward.counters = {.tiles = has_fault ? 0 : total,
                          .items_drawn = 0,
                          .has_fault = has_fault,
                          .cuts_tiles = 0,
                          .has_gaps = covered[0] != tokens(problem.q) || covered[1] != tokens(problem.k)};
  }
  __syncthreads();
  if (has_fault) return;

  for (uint32_t first = threadIdx.x / 32 * 32; first < sequences; first += kPassThreads) {
    const uint32_t own = first + lane_index();
    const Sequence sequence = own < sequences ? resolve_sequence(problem, static_cast<int32_t>(own)) : Sequence{};
    const uint32_t own_tiles = tiles_of(sequence), own_spacing = backward.spacing_of(sequence);
    const uint32_t own_start = atomicAdd(&class_starts[class_of(sequence)], heads * own_tiles);
    for (int lane = 0; lane < 32; ++lane) {
      const uint32_t tiles = __shfl_sync(kAllLanes, own_tiles, lane), start = __shfl_sync(kAllLanes, own_start, lane);
      const uint32_t spacing = __shfl_sync(kAllLanes, own_spacing, lane);
      if (tiles == 0) continue;
      const TileOrder order(heads, tiles, all_tiles - start - heads * tiles, backward.tiling.blocks, spacing,
                            backward.gradients.deterministic);
      for (uint32_t index = lane_index(); index < heads * tiles; index += 32) {
        const Place place = order[index];
        backward.tiles[start + index] = {static_cast<int32_t>(first + lane), static_cast<int32_t>(place.unit),
                                         static_cast<int32_t>(place.row_tile)};
      }
    }
  }
}

HARKEN_DEVICE float read_stat(const Rows& rows, gpu::HeadRow place) {
  return rows.data == nullptr ? 0
                              : static_cast<const float*>(rows.data)[rows.offset(place.page, place.row, place.head)];
}

template <typename Element>
__device__ void write_stats(const Backward& backward, gpu::HeadRow place, float lse, float dout_by_out) {
  const Problem& problem = backward.problem;
  const size_t row = static_cast<size_t>(place.page) * problem.q.rows + place.row;
  const int shift = Limits<Element>::kWeightShift;
  const float dlse = read_stat(backward.gradients.dlse, place);
  const bool is_blind = lse == -kInfinity;
  *backward.stat(kLseStat, place.head, row) = is_blind ? FLT_MAX : clamped(lse * kLog2E - shift, -FLT_MAX, FLT_MAX);
  *backward.stat(kDeltaStat, place.head, row) = is_blind ? 0 : (dout_by_out - dlse) / (1 << shift);
  if (!backward.dropout.active()) return;

  const int32_t sequence =
      problem.packed() ? sequence_at(problem.cu_seqlens_q, problem.sequences, place.row) : place.page;
  const int64_t first_row = problem.cu_seqlens_q.at(sequence);  // Zero if not given.
  const RowMask mask(backward.dropout, sequence, place.head, place.row - first_row);
  *backward.stat(kDropoutStats, place.head, row) = __uint_as_float(mask.offset());
  *backward.stat(kDropoutStats + 1, place.head, row) = __uint_as_float(mask.salt());
}

constexpr int kTeam = kSlabColumns / 8, kTeams = 32 / kTeam;
constexpr int kMostRowsAtOnce = 4;
constexpr int kPrepareBlocks = 2;  // On a multiprocessor, with the registers for that many.

// A team of lanes takes `team_rows` rows from `first` on, a slab at a time. Its m-th member gets the m-th's dout . out.
template <bool kWhole, int kRowsAtOnce, typename Element>
__device__ float multiply_rows(const PieceTensor<Element>& out, const uint8_t* remainder,
                               const PieceTensor<Element>& dout, gpu::HeadRow first, int team_rows) {
  const int member = lane_index() % kTeam;
  float own = 0;
#pragma unroll 1
  for (int done = 0; done < team_rows; done += kRowsAtOnce) {
    float sums[kRowsAtOnce] = {};
#pragma unroll 1
    for (int column = 8 * member; column < out.rows.columns; column += kSlabColumns) {
      typename PieceTensor<Element>::Bits outs[kRowsAtOnce], douts[kRowsAtOnce];
      uint64_t remainders[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const gpu::HeadRow place = {first.page, smaller(first.row + done + i, out.rows.rows - 1), first.head};
        outs[i] = out.template load<kWhole>(place, column);
        douts[i] = dout.template load<kWhole>(place, column);
        remainders[i] = out.template load_remainder<kWhole>(remainder, place, column);
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const Piece refined = out.refined(outs[i], remainders[i], remainder != nullptr);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[i] = fmaf(refined.values[j], douts[i].get(j), sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
      for (int step = 1; step < kTeam; step *= 2) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], step);
      if (member == done + i) own = sums[i];
    }
  }
  return own;
}

// A warp takes a run of one head's rows, whose statistics are neighbours.
HARKEN_HOST_DEVICE Rows in_runs(Rows rows, int team_rows) {
  rows.rows = divide_up(rows.rows, kTeams * team_rows);
  return rows;
}

// As many as leave work for all the device's warps.
int choose_team_rows(const Rows& out, const BackwardTiling& tiling) {
  const int64_t teams = int64_t{tiling.blocks} * kPrepareBlocks * kPassWarps * kTeams;
  const int64_t rows = smaller<int64_t>(divide_up(gpu::count_head_rows(out), teams), divide_up(out.rows, kTeams));
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(smaller<int64_t>(rows, kTeam))));
}

template <typename Element>
__global__ void __launch_bounds__(kPassThreads, kPrepareBlocks)
    prepare(const __grid_constant__ Backward backward, const PieceTensor<Element> out, const PieceTensor<Element> dout,
            int team_rows) {
  if (blockIdx.x == 0) list_key_tiles(backward);
  const Rows runs = in_runs(out.rows, team_rows);
  for_warps(gpu::count_head_rows(runs), [&](int64_t index) {
    const int team = lane_index() / kTeam, member = lane_index() % kTeam;
    gpu::HeadRow first = gpu::nth_head_row(runs, index);
    first.row = (first.row * kTeams + team) * team_rows;
    const gpu::HeadRow own = {first.page, first.row + member, first.head};
    const bool is_live = member < team_rows && own.row < out.rows.rows;
    const float lse = is_live ? read_stat(backward.problem.lse, own) : 0;  // Early, to hide the wait.
    const uint8_t* remainder = backward.problem.out_remainder;
    const float sum =
        !out.aligned() || !dout.aligned() ? multiply_rows<false, 1>(out, remainder, dout, first, team_rows)
        : team_rows < kMostRowsAtOnce     ? multiply_rows<true, 1>(out, remainder, dout, first, team_rows)
                                      : multiply_rows<true, kMostRowsAtOnce>(out, remainder, dout, first, team_rows);
    if (is_live) write_stats<Element>(backward, own, lse, sum);
  });

  auto* const end = reinterpret_cast<float4*>(backward.counters);
  for (auto* to = static_cast<float4*>(backward.first_zero()) + blockIdx.x * kPassThreads + threadIdx.x; to < end;
       to += gridDim.x * kPassThreads) {
    *to = {};
  }
}

}  // namespace

void prepare_backward(const Backward& backward, const Problem& given, const Rows& given_dout, void* stream) {
  with_element(given.dtype, [&]<typename Element>(Element) {
    using Pieces = PieceTensor<Element>;
    const auto copy = [&](const Rows& from, const Rows& to, const StepLists& lists) {
      if (from.data != to.data)
        gpu::launch(copy_rows<Element>, blocks_for(to), kPassThreads, stream, Pieces(from), Pieces(to), lists);
    };
    copy(given.q, backward.problem.q, {});
    copy(given_dout, backward.gradients.dout, {});
    const int team_rows = choose_team_rows(given.out, backward.tiling);
    const int64_t to_clear =
        backward.chains_dq
            ? 0
            : smaller<int64_t>(larger(blocks_for(given.q), walks_key_lists(given) ? blocks_for(given.k) : 0),
                               kPrepareBlocks * backward.tiling.blocks);
    const int64_t blocks = larger(blocks_for_warps(gpu::count_head_rows(in_runs(given.out, team_rows))), to_clear);
    gpu::launch(prepare<Element>, blocks, kPassThreads, stream, backward, Pieces(given.out),
                Pieces(backward.gradients.dout), team_rows);
    if (backward.lists.given()) write_step_lists(backward, stream);
    copy(given.k, backward.problem.k, backward.lists);
    copy(given.v, backward.problem.v, backward.lists);
  });
}

}  // namespace harken::tensor_core
