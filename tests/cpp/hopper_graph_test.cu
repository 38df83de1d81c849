// Calls in the body of a conditional graph node, with the library's own control blocks.
#include <cuda_bf16.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "gpu_memory.cuh"
#include "harken/harken.hpp"

namespace harken::test {
namespace {

// A graph of one node, whose body always runs.
cudaGraph_t add_conditional_node(cudaGraph_t graph) {
  cudaGraphConditionalHandle handle{};
  EXPECT_EQ(cudaGraphConditionalHandleCreate(&handle, graph, 1, cudaGraphCondAssignDefault), cudaSuccess);
  cudaGraphNodeParams params{};
  params.type = cudaGraphNodeTypeConditional;
  params.conditional.handle = handle;
  params.conditional.type = cudaGraphCondTypeIf;
  params.conditional.size = 1;
  cudaGraphNode_t node = nullptr;
#if CUDART_VERSION >= 13000
  EXPECT_EQ(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &params), cudaSuccess);
#else
  EXPECT_EQ(cudaGraphAddNode(&node, graph, nullptr, 0, &params), cudaSuccess);
#endif
  return params.conditional.phGraph_out[0];
}

TEST(HopperGraphs, ASplitDecodeRunsInConditionalNodesThatComeAndGo) {
  if (harken_provider_available("hopper") != HARKEN_OK) GTEST_SKIP() << harken_last_error();
  constexpr int64_t kKeys = 3000, kColumns = 64;
  std::vector<__nv_bfloat16> values(kKeys * kColumns);
  std::mt19937 random(0);
  std::ranges::generate(values, [&] { return __nv_bfloat16(std::normal_distribution<float>()(random)); });
  GpuMemory keys(values, Fence::kAfter), out(std::vector<uint16_t>(kColumns), Fence::kAfter);
  ForwardArgs args;
  args.q = Tensor(keys.data(), HARKEN_BFLOAT16, {1, 1, 1, kColumns}).on(HARKEN_CUDA);
  args.k = args.v = Tensor(keys.data(), HARKEN_BFLOAT16, {1, kKeys, 1, kColumns}).on(HARKEN_CUDA);
  args.out = Tensor(out.data(), HARKEN_BFLOAT16, {1, 1, 1, kColumns}).on(HARKEN_CUDA);
  GpuMemory workspace(std::vector<char>(forward_workspace(args)), Fence::kAfter);
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  Context context;
  context.stream = stream;
  context.workspace = workspace.data();
  context.workspace_bytes = forward_workspace(args);
  forward(args, {}, context);
  const auto right = out.read<uint16_t>(stream);

  for (int round = 0; round < 300; ++round) {  // More than the graphs that keep their blocks.
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaGraphCreate(&graph, 0), cudaSuccess);
    cudaGraph_t body = add_conditional_node(graph);
    ASSERT_EQ(cudaStreamBeginCaptureToGraph(stream, body, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal),
              cudaSuccess);
    forward(args, {}, context);
    ASSERT_EQ(cudaStreamEndCapture(stream, &body), cudaSuccess);
    cudaGraphExec_t executable = nullptr;
    ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess) << round;
    cudaGraphDestroy(graph);
    cudaMemsetAsync(out.data(), 0, kColumns * sizeof(uint16_t), stream);
    ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
    ASSERT_EQ(out.read<uint16_t>(stream), right) << round;
    cudaGraphExecDestroy(executable);
  }
  cudaStreamDestroy(stream);
}

}  // namespace
}  // namespace harken::test
