// The forward kernel for heads over 256, qv and key_indices. It is persistent, with eight warps in a block. They all
// load (loader.cuh) and attend (mainloop.cuh), and between items the first also runs the tile scheduler. An item has 64
// rows, and a tile 16 keys, so that three loads are under way within 99 KB.
//
// The combine and the report of bad sequences are a second launch: tensor_core/large_head/combine.cuh.
#include "gpu/tensor_core/large_head/combine.cuh"
#include "gpu/tensor_core/launch.cuh"
#include "providers/ampere/large_head/mainloop.cuh"

namespace harken::tensor_core::ampere {
namespace large_head {
namespace {

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ LargeHeadLaunch params) {
  extern __shared__ __align__(kSlabRowBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const Launch& launch = params.halves[0];
  const auto warp = [] { return uniform(threadIdx.x / 32); };

  shared.scheduler.summary.read_lengths(launch.problem, launch.group);
  zero_padding(params.problem, warp(), kWarps);
  if (params.problem.ragged() && blockIdx.x == gridDim.x - 1) check_lengths(params, threadIdx.x, kThreads);
  for (bool is_first = true;; is_first = false) {
    __syncthreads();
    if (warp() == 0)
      write_next_item<Config>(launch, shared, is_first, [&] { return complete_item<Config>(params, shared.item); });
    __syncthreads();
    if (uniform(shared.item.tiles.empty())) return;
    if (warp() == kWarps - 1) list_if_split<Config>(params, shared.item);
    Mainloop<Config>(params, shared).run();
  }
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) run_jobs(const __grid_constant__ LargeHeadLaunch params) {
  extern __shared__ __align__(kSlabRowBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  while (true) {
    __syncthreads();
    if (uniform(threadIdx.x < 32)) {
      const bool exists = shared.item.draw(params.halves[0], params.jobs) > 0;
      exists ? complete_without_list<Config>(params, shared.item) : void(shared.item.tiles = {});
    }
    __syncthreads();
    if (uniform(shared.item.tiles.empty())) return;
    Mainloop<Config>(params, shared).run();
  }
}

template <typename Element, Storage kStorage>
void launch_as(const LargeHeadLaunch& params, unsigned blocks, cudaStream_t stream) {
  using General = Config<Element, for_fp8(kGeneral, kStorage)>;
  using Jobs = Config<Element, for_fp8(kJobPolicies, kStorage)>;
  static_assert(larger(sizeof(Shared<General>), sizeof(Shared<Jobs>)) <= kLeastSharedBytes);
  if (params.jobs.capacity > 0)
    return launch_with_shared<run_jobs<Jobs>>(params, {blocks, kThreads, sizeof(Shared<Jobs>)}, stream);
  launch_with_shared<attend<General>>(params, {blocks, kThreads, sizeof(Shared<General>)}, stream);
  launch_combine<General>(params, stream);
}

}  // namespace
}  // namespace large_head

void launch_large_head(const LargeHeadLaunch& params, unsigned blocks, cudaStream_t stream) {
  using large_head::launch_as;
  if (is_fp8(params.problem.fp8)) return launch_as<Dtype<HARKEN_FLOAT16>, Storage::kFp8>(params, blocks, stream);
  with_element(params.problem.dtype,
               [&]<typename Element>(Element) { launch_as<Element, Storage::k16Bits>(params, blocks, stream); });
}

}  // namespace harken::tensor_core::ampere
