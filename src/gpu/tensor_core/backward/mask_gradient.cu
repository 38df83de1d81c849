// The gradient of a float attn_mask, which is that of the scores. It has a kernel of its own, which forms the scores
// and dout.v again, so that the sums over the mask's broadcast axes need no atomics and have a fixed order.
//
// A block takes 64 rows and columns of the gradient, and each of its four warps 16 of the columns. A *term* is a tile
// of scores that adds to them. Its products go slab by slab through one set of buffers, between two __syncthreads.
// Where there are too few tiles to fill the device, several blocks share a tile's terms, and the last to finish adds
// up.
#include "gpu/tensor_core/backward/score_gradients.cuh"
#include "gpu/tensor_core/gather.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "gpu/tensor_core/mma.cuh"
#include "gpu/tensor_core/pieces.cuh"
#include "gpu/tensor_core/tile.cuh"

namespace harken::tensor_core {
namespace {

constexpr int kSize = MaskGradientPlan::kSize, kThreads = kWarpgroupThreads, kSums = kSize * kSize / kThreads;

template <typename ElementType>
struct Config {
  using Element = ElementType;
  static constexpr bool kGeneral = true, kReadsLseEarly = false;
  static constexpr int kRows = kSize;
};

using Slab = Tile<kSize, kSlabColumns>;

// Where a tile of the gradient lies.
struct Target {
  int32_t page, head;   // Of its first term,
  Range queries, keys;  // as are these.
  int64_t offset;
};

HARKEN_DEVICE Target find_target(const Backward& backward, uint32_t tile) {
  const MaskGradientPlan& plan = backward.mask_gradient;
  const Rows& gradient = backward.gradients.dattn_mask;
  const uint32_t tile_row = tile / plan.column_tiles, unit = tile_row / plan.row_tiles,
                 row_tile = tile_row % plan.row_tiles;
  const auto column = static_cast<int32_t>(tile % plan.column_tiles) * kSize;
  Target target = {.page = static_cast<int32_t>(unit / gradient.heads),
                   .head = static_cast<int32_t>(unit % gradient.heads),
                   .queries = plan.queries.rows_of(row_tile, gradient.rows),
                   .keys = {column, column + smaller(gradient.columns - column, kSize)},
                   .offset = 0};
  target.offset = gradient.offset(target.page, target.queries.begin, target.head) + column * gradient.column_stride;
  if (!backward.problem.packed()) return target;

  target.page = plan.queries.sequence_at(row_tile);
  const Sequence sequence = resolve_sequence(backward.problem, target.page);
  target.queries = plan.queries.rows_of(row_tile - plan.queries.first_of(target.page), sequence.q_len);
  const AttnMaskRow row(backward.problem, gradient, sequence, target.queries.begin, target.head);
  target.keys = {larger(row.keys().begin + target.keys.begin, 0), row.keys().begin + target.keys.end};
  target.offset = row.offset(target.keys.begin);
  return target;
}

// As an item of one step, which it lacks if the term is outside its sequence or the window.
HARKEN_DEVICE BackwardItem find_term(const Backward& backward, const Target& target, int64_t index) {
  const MaskGradientPlan& plan = backward.mask_gradient;
  const int64_t tile_row = index / plan.summed_key_tiles;
  const auto unit = static_cast<uint32_t>(tile_row / plan.summed_row_tiles);
  const uint32_t key = target.keys.begin + (index - tile_row * plan.summed_key_tiles) * kSize;
  const int32_t row_tile = target.queries.begin / kSize + (tile_row - int64_t{unit} * plan.summed_row_tiles);
  const uint32_t head = target.head + plan.summed_heads.remainder(unit);
  const Sequence sequence = resolve_sequence(backward.problem, target.page + plan.summed_heads.quotient(unit));

  const uint32_t end = smaller<uint32_t>(plan.sums_columns ? key + kSize : target.keys.end, sequence.k_len);
  BackwardItem item = {sequence,
                       {static_cast<int32_t>(key), static_cast<int32_t>(end)},
                       static_cast<int32_t>(backward.group.quotient(head))};
  const int32_t step = row_tile * backward.group.divisor() + backward.group.remainder(head);
  const Range queries = plan.queries.rows_of(row_tile, sequence.q_len);
  const auto visible = [&](int32_t query) {
    return backward.problem.window.visible(sequence.position(query), sequence.k_len);
  };
  if (queries.empty() || item.keys.empty()) return item;
  const Range first = visible(queries.begin), last = visible(queries.end - 1);
  if (!intersection(item.keys, {first.begin, last.end}).empty()) item.steps = {step, step + 1};
  const bool is_whole = last.begin <= item.keys.begin && first.end >= item.keys.end && item.keys.size() == kSize;
  if (is_whole && !backward.problem.key_ranges.given) item.unmasked = item.steps;
  return item;
}

template <typename Config>
struct Shared {
  Slab slabs[2][2];              // K and q, then V and dout.
  float sums[kSize][kSize + 4];  // By queries. The padding spreads a warp's over all banks.
  StepStats<Config> stats[2];
  BackwardItem terms[32];  // The first warp finds these together.
  Target target;
};

template <typename Config>
class MaskTile {
 public:
  HARKEN_DEVICE MaskTile(const Backward& backward, Shared<Config>& shared)
      : backward_(backward), plan_(backward.mask_gradient), shared_(shared) {}

  HARKEN_DEVICE void run(uint32_t tile, uint32_t part) {
    if (threadIdx.x == 0) shared_.target = find_target(backward_, tile);
    __syncthreads();
    if (shared_.target.queries.empty() || shared_.target.keys.empty()) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sum(i) = 0;
#pragma unroll 1
    for (int64_t first = part; first < plan_.terms; first += 32 * plan_.parts) {
      __syncthreads();
      if (const int64_t own = first + threadIdx.x * plan_.parts; threadIdx.x < 32)
        shared_.terms[threadIdx.x] = own < plan_.terms ? find_term(backward_, shared_.target, own) : BackwardItem{};
      __syncthreads();
      add_terms(__ballot_sync(kAllLanes, !shared_.terms[lane_index()].steps.empty()));
    }
    if (plan_.parts == 1 || combine_parts(tile, part)) store();
  }

 private:
  using Element = typename Config::Element;

  // Those whose bits are set in `left`. A term's first slabs load during the arithmetic of the one before.
  HARKEN_DEVICE void add_terms(uint32_t left) const {
    const Problem& problem = backward_.problem;
    const auto first_of = [&](uint32_t terms) -> auto& { return shared_.terms[__ffs(static_cast<int>(terms)) - 1]; };
    float biases[kSums] = {};
    bool sees_any = false, hides_any = false;
    if (left != 0) start_term(first_of(left), 0);
#pragma unroll 1
    for (int done = 0; left != 0; ++done) {
      const BackwardItem& term = first_of(left);
      if (done == 0 || !plan_.repeats_biases) {
        const uint32_t flags = flags_of_every_rule(problem) & (term.unmasked.empty() ? ~0U : ~kBounded);
        StepBiases<kSize>(backward_, term, term.steps.begin, lanes_key()).find<true>(flags | kBiased, biases);
        sees_any = hides_any = false;
#pragma unroll
        for (const float bias : biases) sees_any |= bias != -kInfinity, hides_any |= bias == -kInfinity;
      }
      float scores[kSums] = {}, dweights[kSums] = {};
      wait_for_copies();
      const bool is_seen = __syncthreads_or(sees_any) != 0;
      if (is_seen) multiply_slabs(term, scores, dweights);
      left &= left - 1;
      if (left != 0) start_term(first_of(left), done + 1);
      if (!is_seen) continue;

      if (hides_any) {
        zero_hidden(scores, biases);
        zero_hidden(dweights, biases);
      }
      ScoreGradients<Config>(backward_, term, shared_.stats[done % 2], term.steps.begin, lanes_key())
          .differentiate_biases(scores, biases, dweights);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sum(i) += scores[i];
    }
  }

  HARKEN_DEVICE void start_term(const BackwardItem& term, int number) const {
    load_slabs(term, 0);
    if (threadIdx.x >= 32) return;
    const StepRows<kSize> step(backward_, term, term.steps.begin);
    const float* stats = backward_.stat(0, step.head, backward_.row_of(term.sequence, step.first_query));
    shared_.stats[number % 2].load(backward_, stats, step.queries);
  }

  // The first have landed.
  HARKEN_DEVICE void multiply_slabs(const BackwardItem& term, float (&scores)[kSums], float (&dweights)[kSums]) const {
#pragma unroll 1
    for (int column = kSlabColumns;; column += kSlabColumns) {
      multiply(scores, shared_.slabs[0]);
      multiply(dweights, shared_.slabs[1]);
      if (column >= larger(backward_.problem.q.columns, backward_.problem.v.columns)) return;
      load_slabs(term, column);
      wait_for_copies();
      __syncthreads();
    }
  }

  HARKEN_DEVICE void load_slabs(const BackwardItem& term, int column) const {
    const Problem& problem = backward_.problem;
    const Sequence& sequence = term.sequence;
    const StepRows<kSize> step(backward_, term, term.steps.begin);
    const gpu::HeadRow key = {sequence.k_page, sequence.k_begin + term.keys.begin, term.kv_head};
    const gpu::HeadRow query = {sequence.q_page, sequence.q_begin + step.first_query, static_cast<int32_t>(step.head)};
    __syncthreads();
    load(shared_.slabs[0][0], problem.k, key, term.keys.size(), column);
    load(shared_.slabs[0][1], problem.q, query, step.queries, column);
    load(shared_.slabs[1][0], problem.v, key, term.keys.size(), column);
    load(shared_.slabs[1][1], backward_.gradients.dout, query, step.queries, column);
  }

  // Rows past `live`, and columns past the tensor's, become zeros.
  static HARKEN_DEVICE void load(Slab& slab, const Rows& rows, gpu::HeadRow first, int live, int first_column) {
    constexpr int kRowsAtOnce = kThreads / 8;
    const int thread = thread_index(), row = thread / 8, piece = thread % 8, column = first_column + 8 * piece;
    const auto* from = reinterpret_cast<const uint16_t*>(row_address(rows, first.page, first.row + row, first.head));
#pragma unroll
    for (int later = 0; later < kSize; later += kRowsAtOnce) {
      copy_async_16(slab.address(row, piece) + later * kSlabRowBytes, from + later * rows.row_stride + column,
                    row + later < live && column < rows.columns);
    }
  }

  static HARKEN_DEVICE void multiply(float (&products)[kSums], const Slab (&slabs)[2]) {
    const int thread = thread_index(), lane = thread % 32;
    const uint32_t keys = slabs[0].address(thread / 32 * 16 + lane % 16, lane / 16);
    const uint32_t queries = slabs[1].address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int depth = 0; depth < kSlabColumns / 16; ++depth) {
      const uint4 own = load_matrices(Slab::moved(keys, 0, depth));
#pragma unroll
      for (int row = 0; row < kSize; row += 16)
        multiply_add<Element>(products + row / 2, own, load_matrices(Slab::moved(queries, row, depth)));
    }
  }

  // True in the last of a tile's blocks, which then has the sums of all.
  HARKEN_DEVICE bool combine_parts(uint32_t tile, uint32_t part) const {
    float* partials = plan_.partials + tile * plan_.parts * kSize * kSize + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kSums; ++i) partials[(part * kSums + i) * kThreads] = sum(i);
    __syncthreads();
    if (__syncthreads_or(threadIdx.x == 0 && count_and_test_last(plan_.parts_done + tile, plan_.parts)) == 0)
      return false;
    float sums[kSums] = {};
#pragma unroll 2
    for (uint32_t other = 0; other < plan_.parts; ++other) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += __ldcg(partials + (other * kSums + i) * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sum(i) = sums[i];
    return true;
  }

  HARKEN_DEVICE void store() const {
    const Rows& gradient = backward_.gradients.dattn_mask;
    __syncthreads();
    const int column = threadIdx.x % kSize;
    if (column >= shared_.target.keys.size()) return;
    float* to = static_cast<float*>(gradient.data) + shared_.target.offset + column * gradient.column_stride;
    for (int row = threadIdx.x / kSize; row < shared_.target.queries.size(); row += kThreads / kSize) {
      float total = shared_.sums[row][column];
      const int columns = plan_.sums_columns ? kSize : 1, count = plan_.sums_rows ? kSize * columns : columns;
#pragma unroll 1
      for (int i = 1; i < count; ++i) total += shared_.sums[row + i / columns][column + i % columns];
      to[row * gradient.row_stride] = total;
    }
  }

  // For this lane's score i.
  HARKEN_DEVICE float& sum(int i) const {
    return shared_.sums[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][lanes_key() + 8 * row_of(i)];
  }

  static HARKEN_DEVICE int lanes_key() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

  const Backward& backward_;
  const MaskGradientPlan& plan_;
  Shared<Config>& shared_;
};

template <typename Config>
__global__ void __launch_bounds__(kThreads, MaskGradientPlan::kBlocks)
    mask_gradient(const __grid_constant__ Backward backward) {
  extern __shared__ __align__(kSlabRowBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const uint32_t parts = backward.mask_gradient.parts;
  if (backward.counters->has_fault == 0) MaskTile<Config>(backward, shared).run(blockIdx.x / parts, blockIdx.x % parts);
}

// With zeros, or after a bad length with NaN.
__global__ void fill(const Rows gradient, const Counters* counters) {
  const float value = counters->has_fault != 0 ? __builtin_nanf("") : 0.0F;
  for_warps(gpu::count_head_rows(gradient), [&](int64_t index) {
    const gpu::HeadRow place = gpu::nth_head_row(gradient, index);
    float* row = static_cast<float*>(gradient.data) + gradient.offset(place.page, place.row, place.head);
    for (int64_t column = lane_index(); column < gradient.columns; column += 32)
      row[column * gradient.column_stride] = value;
  });
}

}  // namespace

void write_mask_gradient(const Backward& backward, void* stream) {
  const Problem& problem = backward.problem;
  const Rows& gradient = backward.gradients.dattn_mask;
  const MaskGradientPlan& plan = backward.mask_gradient;
  if (problem.ragged() || plan.tiles == 0) {
    const Counters* counters = backward.counters;
    gpu::launch(fill, blocks_for_warps(gpu::count_head_rows(gradient)), kPassThreads, stream, gradient, counters);
  }
  if (plan.tiles == 0) return;
  with_element(problem.dtype, [&]<typename Element>(Element) {
    using Own = Config<Element>;
    static_assert(sizeof(Shared<Own>) <= kLeastSharedBytes);
    launch_with_shared<mask_gradient<Own>>(backward, {plan.tiles * plan.parts, kThreads, sizeof(Shared<Own>)},
                                           static_cast<cudaStream_t>(stream));
  });
}

}  // namespace harken::tensor_core
