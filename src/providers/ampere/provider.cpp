// The ampere provider: bf16 and fp16 on sm_80 and later.
#include "cuda/provider.hpp"

#include "providers/ampere/variants.hpp"

namespace harken {
namespace ampere {
namespace {

bool needs_general_kernel(const Problem& problem, const Dropout& dropout) {
  return cuda::needs_modifiers(problem) || cuda::needs_rare_paths(problem, dropout);
}

cuda::Tiling tiling_of(const Shape& shape, const Problem& problem) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  const int device = problem.device.index;
  int shared_bytes = 0;
  gpu::check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
             "reading a GPU's properties");
  const int resident = smaller(shared_bytes / (shape.shared_bytes() + kReservedBytes), shape.blocks);
  return {shape.rows(), shape.keys, shape.head_dim_v, resident * gpu::gpus()[device].multiprocessors};
}

template <harken_dtype kType>
auto launcher(Kind kind) {
  return kind == kEven    ? launch_forward<kType, kEven>
         : kind == kPlain ? launch_forward<kType, kPlain>
                          : launch_forward<kType, kGeneral>;
}

template <harken_dtype kType>
constexpr std::array kBackwardLaunchers = {launch_backward<kType, false>, launch_backward<kType, true>};

class AmpereProvider final : public cuda::TensorCoreProvider {
 public:
  AmpereProvider() : TensorCoreProvider(HARKEN_OLDEST_ARCH, kAnyLater) {}

  const char* name() const override { return "ampere"; }
  int rank() const override { return 80; }

  // Dropout turns a plain kernel into a general one, which needs no more.
  size_t workspace_bytes(const Problem& problem) const override {
    const Shape shape = shape_of(cuda::choose_shape(kShapes, problem), needs_general_kernel(problem, {}));
    return cuda::workspace_bytes(problem, tiling_of(shape, problem));
  }

 private:
  void launch_forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const override {
    const size_t index = cuda::choose_shape(kShapes, problem);
    const bool general = needs_general_kernel(problem, dropout);
    const cuda::Tiling tiling = tiling_of(shape_of(index, general), problem);
    const Params params(problem, dropout, tiling, resources);
    const uint32_t items = params.even_batch.items;
    const bool even = items > 0 && items <= INT32_MAX && problem.q.rows * params.group.divisor() > cuda::kBandRows;
    const Kind kind = general ? kGeneral : even ? kEven : kPlain;
    const auto launch =
        problem.dtype == HARKEN_FLOAT16 ? launcher<HARKEN_FLOAT16>(kind) : launcher<HARKEN_BFLOAT16>(kind);
    launch(index, params, kind == kEven ? items : tiling.blocks, static_cast<cudaStream_t>(resources.stream));
  }

  void launch_backward(const cuda::Backward& backward, cudaStream_t stream) const override {
    const bool general = cuda::needs_general_backward(backward.problem, backward.dropout);
    const auto launch =
        (backward.problem.dtype == HARKEN_FLOAT16 ? kBackwardLaunchers<HARKEN_FLOAT16>
                                                  : kBackwardLaunchers<HARKEN_BFLOAT16>)[general ? 1 : 0];
    launch(cuda::choose_backward_shape(kBackwardShapes, backward.problem), backward, stream);
  }

  cuda::BackwardTiling backward_tiling(const Problem& problem, bool /*general*/) const override {
    const BackwardShape& shape = kBackwardShapes[cuda::choose_backward_shape(kBackwardShapes, problem)];
    return {shape.rows(), shape.keys, gpu::gpus()[problem.device.index].multiprocessors, cuda::SumOrder::kFragments};
  }
};

}  // namespace
}  // namespace ampere

const Provider& ampere_provider() {
  static const ampere::AmpereProvider kProvider;
  return kProvider;
}

}  // namespace harken
