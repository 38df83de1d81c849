// The forward kernel for dense calls with few keys, where the time to the first load and after the last product counts
// most. A block is one warpgroup with one item and no pipeline, and several blocks on a multiprocessor hide each
// other's waits. It gives the persistent kernel's bits.
//
// All four warps attend. Warp 0 also loads K, guarded by kv_rings[0]; warp 1 loads V, guarded by kv_rings[1]; warp 2
// loads Q once, guarded by q_full; and warp 3 writes the item, before the block's first __syncthreads.
// With ranges or a window, warp 0 reads which keys the rows see, and starts the first loads of both K and V.
// With attn_mask, each warp stages its own rows of that: see staged_mask.cuh.
#include "gpu/tensor_core/epilogue/epilogue.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "gpu/tensor_core/mask/sight.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/forward/products.cuh"
#include "providers/hopper/forward/staged_mask.cuh"
#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper {

// With ranges or a window, an item's tiles need not start at the first, nor be neighbours.
struct RangedShortItem : Item<1, kShortTileKeys> {
  alignas(16) Range keys;             // Those that are read. Its end is never zero.
  uint32_t tile_bits, unmasked_bits;  // Of the tiles that some row sees, and that every row sees whole.
  alignas(8) Range row_keys[kConsumerRows];

  HARKEN_DEVICE Range keys_of_row(const Problem& /*problem*/, uint32_t row, int32_t /*tile*/) const {
    return row_keys[row];
  }
};

template <typename ElementType, ShortShape kShape, Mask kMask>
struct ShortConfig
    : PolicyConfig<Policies{kShortPolicies.schedule, kShortPolicies.keys, kMask, kShortPolicies.scores}> {
  using Element = ElementType;
  static constexpr bool kStoresMatrices = true;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kHeadDimV = kShape.head_dim;
  static constexpr int kKeys = kShortTileKeys;
  static constexpr int kBlocks = kShape.blocks_for(kMask);
  static constexpr int kConsumerWarps = kWarpgroupThreads / 32;
  static constexpr int kStagedMaskBytes = staged_mask_bytes(kMask);
  static constexpr int kSlabs = kHeadDim / kSlabColumns;
  static constexpr int kQuerySlabBytes = kConsumerRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;
  using Item = std::conditional_t<kMask >= Mask::kRanges, RangedShortItem, tensor_core::Item<1, kKeys>>;
};

static_assert(kMostShortRangeTiles <= 8 * sizeof(RangedShortItem::tile_bits));

template <typename Config>
struct ShortShared {
  alignas(kSwizzleBytes) char q[Config::kSlabs * Config::kQuerySlabBytes];  // In the end, the output's staging.
  char kv[2][Config::kSlabs * Config::kKeySlabBytes];
  [[no_unique_address]] StagedMasks<Config> masks;
  typename Config::Item item;
  Barrier q_full;
  Ring<1> kv_rings[2];
};

template <typename Config>
class ShortBlock {
 public:
  HARKEN_DEVICE ShortBlock(const Params& params, ShortShared<Config>& shared)
      : params_(params),
        shared_(shared),
        warp_(uniform(static_cast<int>(threadIdx.x / 32))),
        mask_(params, shared.masks, warp_) {
    const EvenBatch& even = params_.even_batch;
    const Place place = place_item(blockIdx.x, even.units, even.row_tiles, even.tail_units);
    const Masks::Unit unit = params_.masks.unit_at<Config::kStagesMask>(even, place.unit);
    sequence_ = static_cast<int32_t>(unit.sequence);
    kv_head_ = static_cast<int32_t>(unit.kv_head);
    first_row_ = place.row_tile * kConsumerRows;
    key_head_ = static_cast<int32_t>(params_.masks.units_of_a_kv_head.quotient(kv_head_));
    keys_end_ = params_.problem.k.rows;
    if constexpr (!Config::kHasRanges) {
      span_ = span_of_rows(dense_sequence(params_.problem, sequence_), params_.problem.window, params_.group,
                           first_row_, kConsumerRows, Config::kKeys);
    }
  }

  // Each warp sets up its own barriers, so that no first load waits for another warp.
  HARKEN_DEVICE void start() {
    if (warp_ == 3) {
      if constexpr (Config::kStagesMask) prepare_mask();
      shared_.item.write_dense(params_, sequence_, kv_head_, first_row_ / kConsumerRows);
      return;
    }
    if constexpr (Config::kHasRanges) {
      if (warp_ == 1) return prefetch_map(params_.kv[0].map), prefetch_map(params_.kv[1].map);
      if (warp_ == 0) return start_with_ranges();
    }
    if (is_elected()) warp_ == 2 ? shared_.q_full.init(1) : shared_.kv_rings[warp_].init(4);
    fence_async_proxy();
    Config::kHasRanges || warp_ == 2 ? load_queries() : load_keys(warp_, 0);
  }

  HARKEN_DEVICE void attend() {
    const Subtile<Config> subtile{params_, shared_.item, 0};
    const uint32_t q = shared_address(shared_.q);
    float out[Config::kHeadDimV / 2];
    OnlineSoftmax softmax;
    if constexpr (Config::kHasRanges) {
      tiles_left_ = uniform(shared_.item.tile_bits);
      unmasked_bits_ = uniform(shared_.item.unmasked_bits);
      keys_end_ = uniform(shared_.item.keys.end);
      if constexpr (Config::kStagesMask) start_mask(subtile);
      zero_earlier_values();
    }
    shared_.q_full.wait(0);
    for (int32_t step = 0;; ++step) {
      const int32_t tile = tile_at(step);
      tiles_left_ &= tiles_left_ - 1;
      const bool is_last = Config::kHasRanges ? tiles_left_ == 0 : step + 1 >= span_.tiles.end;
      Scores<Config> scores;
      typename Products<Config>::Weights weights;
      Products<Config>::start_scores(scores, q, wait_for(0, step));
      wgmma_wait<0>();
      pin(scores);
      if (!is_last) replace(0, step);

      const Rescale rescale =
          score_step(subtile, softmax, scores, tile, is_unmasked(tile), {}, [&] { return add_mask(scores); });
      rescale.apply(out);
      // With no branch from here to the product, the weights can take the scores' registers.
      const uint32_t values = wait_for(1, step);
      exponentiate_step(subtile, softmax, scores, tile, rescale);
      Products<Config>::pack(scores, weights);
      Products<Config>::start_output(out, weights, values, step > 0);
      if (is_last) break;
      wgmma_wait<0>();
      pin(out);
      replace(1, step);
    }
    const RowState rows[2] = {softmax.state(0), softmax.state(1)};
    store_subtile(subtile, rows, out, q + warp_ * 16 * kSlabRowBytes, [&] {
      wgmma_wait<0>();
      pin(out);
    });
  }

 private:
  // Of the next step.
  HARKEN_DEVICE int32_t tile_at(int32_t step) const {
    return Config::kHasRanges ? floor_log2(tiles_left_ & -tiles_left_) : step;
  }

  HARKEN_DEVICE bool is_unmasked(int32_t tile) const {
    return Config::kHasRanges ? (unmasked_bits_ >> tile & 1) != 0 : tile < span_.unmasked.end;
  }

  // One warp reads the ranges, and so starts the first loads of both K and V.
  HARKEN_DEVICE void start_with_ranges() {
    if (is_elected()) shared_.kv_rings[0].init(4), shared_.kv_rings[1].init(4);
    fence_async_proxy();
    Range rows[2];
    read_row_keys(params_.problem, dense_sequence(params_.problem, sequence_), params_.group, first_row_, rows);
    SightSum sum;
    sum.add(rows[0]), sum.add(rows[1]);
    const Sight sight = sum.total();
    // A box must have a key. So rows that see nothing load the first, and take it for one before their ranges.
    Range keys = sight.any.empty() ? Range{1, 1} : sight.any;
    const int32_t first_tile = sight.any.begin / uint32_t{Config::kKeys};
    // Under a window alone the persistent kernel reads whole tiles, NaN included.
    if (!Config::kStagesMask && !params_.problem.key_ranges.given) {
      const Range in_use = dense_sequence(params_.problem, sequence_).keys_in_use(params_.problem.window);
      keys = {larger(in_use.begin, first_tile * Config::kKeys), in_use.end};
    }
    keys_end_ = keys.end;
    load_keys(0, first_tile), load_keys(1, first_tile);

    auto& item = shared_.item;
    const uint32_t seen = bits_of_tiles(rows[0], 0, Config::kKeys) | bits_of_tiles(rows[1], 0, Config::kKeys);
    const uint32_t tile_bits = larger(__reduce_or_sync(kAllLanes, seen), 1U);
    item.row_keys[lane_index()] = rows[0], item.row_keys[32 + lane_index()] = rows[1];
    if (lane_index() != 0) return;
    item.keys = keys;
    item.tile_bits = tile_bits;
    item.unmasked_bits = bits_below(sight.all.end / uint32_t{Config::kKeys}) &
                         ~bits_below(divide_up<uint32_t>(sight.all.begin, Config::kKeys));
  }

  HARKEN_DEVICE void prepare_mask() {
    if (params_.mask.box_rows == 0) return;
    prefetch_map(params_.mask.map);
    if (lane_index() < Config::kConsumerWarps) shared_.masks.full[lane_index()].init(1);
    fence_async_proxy();
  }

  // The first tile is walked and its mask read whatever the cells say, so that no first load waits for them.
  HARKEN_DEVICE void start_mask(const Subtile<Config>& subtile) {
    const uint32_t first_bit = reading_bits_ = tiles_left_ & -tiles_left_;
    mask_.begin(subtile, next_step());
    if (tiles_left_ == first_bit) return;
    uint32_t cell = 0;
    if (const int32_t first_key = lane_index() * Config::kKeys; tiles_left_ >> lane_index() & 1) {
      const Sequence& sequence = shared_.item.sequence;
      const auto group = static_cast<int32_t>(params_.group.divisor());
      cell = params_.masks.cells.under(
          params_.problem, sequence, queries_of_rows(sequence, params_.group, first_row_, kConsumerRows),
          {kv_head_ * group, (kv_head_ + 1) * group}, {first_key, smaller(first_key + Config::kKeys, keys_end_)});
    }
    tiles_left_ = __ballot_sync(kAllLanes, cell & MaskCells::kShows) | first_bit;
    reading_bits_ = __ballot_sync(kAllLanes, cell & MaskCells::kChanges);
  }

  HARKEN_DEVICE Step next_step() const {
    const bool reads = (reading_bits_ & tiles_left_ & -tiles_left_) != 0;
    return {reads ? tile_at(0) * Config::kKeys | Step::kReadsMask : 0};
  }

  HARKEN_DEVICE bool add_mask(Scores<Config>& scores) {
    if constexpr (Config::kStagesMask) return mask_.add_to(scores, next_step());
    return false;
  }

  // A box cannot be cut short at its start. Keys before the ranges may hold NaN, which a weight of zero would not
  // cancel.
  HARKEN_DEVICE void zero_earlier_values() {
    const uint32_t bytes = uniform(shared_.item.keys.begin) % uint32_t{Config::kKeys} * kSlabRowBytes;
    if (bytes == 0) return;
    const uint32_t values = wait_for(1, 0);
    if (warp_ < Config::kSlabs) {
      const uint32_t slab = values + warp_ * Config::kKeySlabBytes;
      zero_shared(slab, slab + bytes);
      fence_async_proxy();
    }
    __syncthreads();
  }

  static HARKEN_DEVICE void load(const Box& box, const char* tile, int slab_bytes, Barrier& full) {
    full.arrive_expecting(Config::kSlabs * slab_bytes);
#pragma unroll
    for (int slab = 0; slab < Config::kSlabs; ++slab) {
      if (is_elected()) box.load(slab * kSlabColumns, shared_address(tile) + slab * slab_bytes, full);
    }
    __syncwarp();  // Or ptxas takes the whole loop over tiles for divergent.
  }

  HARKEN_DEVICE void load_queries() {
    const Source& from = params_.q;
    const auto token = static_cast<int32_t>(params_.group.quotient(first_row_));
    load({from.map, from.box_rows, sequence_, token, smaller(from.rows.rows - token, from.box_rows),
          kv_head_ * static_cast<int32_t>(params_.group.divisor())},
         shared_.q, Config::kQuerySlabBytes, shared_.q_full);
  }

  HARKEN_DEVICE void load_keys(int operand, int32_t tile) {
    const int32_t first_key = tile * Config::kKeys;
    load({params_.kv[operand].map, Config::kKeys, sequence_, first_key, smaller(keys_end_ - first_key, Config::kKeys),
          key_head_},
         shared_.kv[operand], Config::kKeySlabBytes, shared_.kv_rings[operand].full[0]);
  }

  HARKEN_DEVICE uint32_t wait_for(int operand, uint32_t step) {
    shared_.kv_rings[operand].full[0].wait(step % 2);
    return shared_address(shared_.kv[operand]);
  }

  // Loads the next tile once all four warps are done with this one.
  HARKEN_DEVICE void replace(int operand, uint32_t step) {
    Barrier& empty = shared_.kv_rings[operand].empty[0];
    empty.arrive();
    if (warp_ != operand) return;
    empty.wait(step % 2);
    load_keys(operand, tile_at(static_cast<int32_t>(step) + 1));
  }

  const Params& params_;
  ShortShared<Config>& shared_;
  const int warp_;
  StagedMask<Config> mask_;
  int32_t sequence_, keys_end_;
  int32_t kv_head_, key_head_;  // The first counts units, of which a head of K may have several.
  uint32_t first_row_;
  Span span_;                                    // Without ranges.
  uint32_t tiles_left_ = 0, unmasked_bits_ = 0;  // With them: a bit for each tile.
  uint32_t reading_bits_ = 0;                    // Of those in which attn_mask changes a score.
};

template <typename Config>
__global__ void __launch_bounds__(kWarpgroupThreads, Config::kBlocks)
    forward_short(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared_bytes[];
  ShortBlock<Config> block(params, *reinterpret_cast<ShortShared<Config>*>(shared_bytes));
  block.start();
  __syncthreads();
  block.attend();
}

template <typename Config>
void launch(const Params& params, cudaStream_t stream) {
  constexpr int kBytes = sizeof(ShortShared<Config>);
  static_assert((kBytes + 1024) * Config::kBlocks <= kMaxSharedBytes + 1024);  // The driver keeps 1 KB a block.
  launch_with_shared<forward_short<Config>>(params, {params.even_batch.items, kWarpgroupThreads, kBytes}, stream);
}

template <harken_dtype kType>
void launch_short(size_t shape, Mask mask, const Params& params, cudaStream_t stream) {
  with_index<kShortShapes.size()>(shape, [&](auto index) {
    constexpr ShortShape kShape = kShortShapes[index];
    if (mask == Mask::kCausal) return launch<ShortConfig<Dtype<kType>, kShape, Mask::kCausal>>(params, stream);
    if (mask <= Mask::kRanges) return launch<ShortConfig<Dtype<kType>, kShape, Mask::kRanges>>(params, stream);
    if constexpr (kShape.blocks_with_mask > 0)
      launch<ShortConfig<Dtype<kType>, kShape, Mask::kFloatRows>>(params, stream);
  });
}

template void launch_short<HARKEN_BFLOAT16>(size_t, Mask, const Params&, cudaStream_t);
template void launch_short<HARKEN_FLOAT16>(size_t, Mask, const Params&, cudaStream_t);

}  // namespace harken::tensor_core::hopper
