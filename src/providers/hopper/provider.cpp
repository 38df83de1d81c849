// The hopper provider: bf16 and fp16 on sm_90a.
#include "cuda/provider.hpp"

#include "providers/hopper/params.hpp"

namespace harken {
namespace hopper {
namespace {

cuda::Tiling tiling_of(const Shape& shape, const Problem& problem) {
  return {shape.rows(), shape.keys, shape.head_dim_v, gpu::gpus()[problem.device.index].multiprocessors};
}

// The hint and the guess that no sequence is empty only choose between kernels that give the same bits.
bool seems_to_decode(const Problem& problem) {
  int64_t most_queries = problem.q.rows;
  if (problem.packed()) most_queries -= smaller(problem.sequences, problem.q.rows) - 1;
  if (problem.max_seqlen_q > 0) most_queries = smaller<int64_t>(most_queries, problem.max_seqlen_q);
  return most_queries * problem.group_size() <= cuda::kMostDecodeRows;
}

Kind kind_of(const Params& params, bool general) {
  if (general) return kGeneral;
  if (params.even_batch.items > 0 || params.may_gather || params.problem.sequences > cuda::kKeptSequences)
    return kPlain;
  return seems_to_decode(params.problem) ? kDecode : kLean;
}

template <harken_dtype kType>
constexpr std::array kLaunchers = {launch_forward<kType, kDecode>, launch_forward<kType, kLean>,
                                   launch_forward<kType, kPlain>, launch_forward<kType, kGeneral>};

template <harken_dtype kType>
constexpr std::array kBackwardLaunchers = {launch_backward<kType, false>, launch_backward<kType, true>};

class HopperProvider final : public cuda::TensorCoreProvider {
 public:
  HopperProvider() : TensorCoreProvider(90, 90) {}

  const char* name() const override { return "hopper"; }
  int rank() const override { return 100; }

  // No kind of kernel has larger tiles than these.
  size_t workspace_bytes(const Problem& problem) const override {
    return cuda::workspace_bytes(problem, tiling_of(kShapes[cuda::choose_shape(kShapes, problem)], problem));
  }

 private:
  void launch_forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const override {
    const size_t index = cuda::choose_shape(kShapes, problem);
    const bool general = cuda::needs_general_kernel(problem, dropout);
    const cuda::Tiling tiling = tiling_of(shape_of(index, general ? kGeneral : kPlain), problem);
    const Params params(problem, dropout, tiling, resources);
    const auto launch = (problem.dtype == HARKEN_FLOAT16 ? kLaunchers<HARKEN_FLOAT16>
                                                         : kLaunchers<HARKEN_BFLOAT16>)[kind_of(params, general)];
    const uint32_t most_items = params.even_batch.items > 0 ? params.even_batch.items : UINT32_MAX;
    launch(index, params, smaller<uint32_t>(most_items, tiling.blocks), static_cast<cudaStream_t>(resources.stream));
  }

  void launch_backward(const cuda::Backward& backward, cudaStream_t stream) const override {
    const bool general = cuda::needs_general_backward(backward.problem, backward.dropout);
    const auto launch =
        (backward.problem.dtype == HARKEN_FLOAT16 ? kBackwardLaunchers<HARKEN_FLOAT16>
                                                  : kBackwardLaunchers<HARKEN_BFLOAT16>)[general ? 1 : 0];
    launch(cuda::choose_backward_shape(kBackwardShapes, backward.problem), BackwardParams(backward), stream);
  }

  cuda::BackwardTiling backward_tiling(const Problem& problem, bool general) const override {
    const BackwardShape shape = backward_shape_of(cuda::choose_backward_shape(kBackwardShapes, problem), general);
    return {kConsumerRows, shape.keys(), gpu::gpus()[problem.device.index].multiprocessors};
  }
};

}  // namespace
}  // namespace hopper

const Provider& hopper_provider() {
  static const hopper::HopperProvider kProvider;
  return kProvider;
}

}  // namespace harken
