// The forward kernel for dense calls with few keys, where the time to the first load and after the last product counts
// most. A block is one warpgroup with one item and no pipeline, and several blocks on a multiprocessor hide each
// other's waits. It gives the persistent kernel's bits.
//
// All four warps attend. Warp 0 also loads K, guarded by kv_rings[0]; warp 1 loads V, guarded by kv_rings[1]; warp 2
// loads Q once, guarded by q_full; and warp 3 writes the item, before the block's one __syncthreads.
#include "gpu/tensor_core/epilogue/epilogue.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/forward/products.cuh"
#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper {

template <typename ElementType, ShortShape kShape>
struct ShortConfig : PolicyConfig<kShortPolicies> {
  using Element = ElementType;
  static constexpr bool kStoresMatrices = true;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kHeadDimV = kShape.head_dim;
  static constexpr int kKeys = kShortTileKeys;
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kSlabs = kHeadDim / kSlabColumns;
  static constexpr int kQuerySlabBytes = kConsumerRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;
  using Item = tensor_core::Item<1, kKeys>;
};

template <typename Config>
struct ShortShared {
  alignas(kSwizzleBytes) char q[Config::kSlabs * Config::kQuerySlabBytes];  // In the end, the output's staging.
  char kv[2][Config::kSlabs * Config::kKeySlabBytes];
  typename Config::Item item;
  Barrier q_full;
  Ring<1> kv_rings[2];
};

template <typename Config>
class ShortBlock {
  static_assert(kShortPolicies.mask == Mask::kCausal, "Every item starts at tile 0.");

 public:
  HARKEN_DEVICE ShortBlock(const Params& params, ShortShared<Config>& shared)
      : params_(params), shared_(shared), warp_(uniform(static_cast<int>(threadIdx.x / 32))) {
    const EvenBatch& even = params_.even_batch;
    const Place place = place_item(blockIdx.x, even.units, even.row_tiles, even.tail_units);
    sequence_ = static_cast<int32_t>(even.heads.quotient(place.unit));
    kv_head_ = static_cast<int32_t>(even.heads.remainder(place.unit));
    first_row_ = place.row_tile * kConsumerRows;
    span_ = span_of_rows(dense_sequence(params_.problem, sequence_), params_.problem.window, params_.group, first_row_,
                         kConsumerRows, Config::kKeys);
  }

  // Each warp sets up its own barriers, so that no first load waits for another warp.
  HARKEN_DEVICE void start() {
    if (warp_ == 3) {
      shared_.item.write_of_even_batch(params_, blockIdx.x);
      return;
    }
    if (is_elected()) warp_ == 2 ? shared_.q_full.init(1) : shared_.kv_rings[warp_].init(4);
    fence_async_proxy();
    warp_ == 2 ? load_queries() : load_keys(warp_, 0);
  }

  HARKEN_DEVICE void attend() {
    const Subtile<Config> subtile{params_, shared_.item, 0};
    const uint32_t q = shared_address(shared_.q);
    float out[Config::kHeadDimV / 2];
    OnlineSoftmax softmax;
    shared_.q_full.wait(0);
    for (int32_t tile = 0;; ++tile) {
      Scores<Config> scores;
      typename Products<Config>::Weights weights;
      Products<Config>::start_scores(scores, q, wait_for(0, tile));
      wgmma_wait<0>();
      pin(scores);
      if (tile + 1 < span_.tiles.end) replace(0, tile);

      const Rescale rescale = score_step(subtile, softmax, scores, tile, {INT32_MIN, span_.unmasked.end}, {});
      rescale.apply(out);
      // With no branch from here to the product, the weights can take the scores' registers.
      const uint32_t values = wait_for(1, tile);
      exponentiate_step(subtile, softmax, scores, tile, rescale);
      Products<Config>::pack(scores, weights);
      Products<Config>::start_output(out, weights, values, tile > 0);
      if (tile + 1 == span_.tiles.end) break;
      wgmma_wait<0>();
      pin(out);
      replace(1, tile);
    }
    const RowState rows[2] = {softmax.state(0), softmax.state(1)};
    store_subtile(subtile, rows, out, q + warp_ * 16 * kSlabRowBytes, [&] {
      wgmma_wait<0>();
      pin(out);
    });
  }

 private:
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
    load({params_.kv[operand].map, Config::kKeys, sequence_, first_key,
          smaller(params_.problem.k.rows - first_key, Config::kKeys), kv_head_},
         shared_.kv[operand], Config::kKeySlabBytes, shared_.kv_rings[operand].full[0]);
  }

  HARKEN_DEVICE uint32_t wait_for(int operand, uint32_t tile) {
    shared_.kv_rings[operand].full[0].wait(tile % 2);
    return shared_address(shared_.kv[operand]);
  }

  // Loads the next tile once all four warps are done with this one.
  HARKEN_DEVICE void replace(int operand, uint32_t tile) {
    Barrier& empty = shared_.kv_rings[operand].empty[0];
    empty.arrive();
    if (warp_ != operand) return;
    empty.wait(tile % 2);
    load_keys(operand, static_cast<int32_t>(tile) + 1);
  }

  const Params& params_;
  ShortShared<Config>& shared_;
  const int warp_;
  int32_t sequence_, kv_head_;
  uint32_t first_row_;
  Span span_;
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

template <harken_dtype kType>
void launch_short(size_t shape, const Params& params, cudaStream_t stream) {
  with_index<kShortShapes.size()>(shape, [&](auto index) {
    using Config = ShortConfig<Dtype<kType>, kShortShapes[index]>;
    constexpr int kBytes = sizeof(ShortShared<Config>);
    static_assert((kBytes + 1024) * Config::kBlocks <= kMaxSharedBytes + 1024);  // The driver keeps 1 KB a block.
    launch_with_shared<forward_short<Config>>(params, params.even_batch.items, kWarpgroupThreads, kBytes, stream);
  });
}

template void launch_short<HARKEN_BFLOAT16>(size_t, const Params&, cudaStream_t);
template void launch_short<HARKEN_FLOAT16>(size_t, const Params&, cudaStream_t);

}  // namespace harken::tensor_core::hopper
