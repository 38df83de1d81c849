// The backward pass on tensor cores from C++, in layouts that PyTorch cannot make, against the reference.
#include <cuda_bf16.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <list>
#include <memory>
#include <random>

#include "gpu_memory.cuh"
#include "harken/harken.hpp"

namespace harken::test {
namespace {

using Bf16 = __nv_bfloat16;

enum class Layout { kPlain, kOddRows, kReversedRows };

struct Scenario {
  int64_t head_dim;
  Layout inputs, gradients;
  Fence fence;
  bool own_workspace;
};

constexpr int64_t kBatch = 2, kQueries = 150, kKeys = 210, kHeads = 4, kKvHeads = 2;
constexpr float kUntouched = 1024;

class GpuBackward : public testing::TestWithParam<std::tuple<const char*, Scenario, bool>> {
 protected:
  // The same tensor on both devices. Under kOddRows an element that belongs to no row comes before each.
  struct Pair {
    std::vector<Bf16> host;
    GpuMemory device;
    int64_t row_size;
  };

  void SetUp() override {
    if (harken_provider_available(std::get<0>(GetParam())) != HARKEN_OK) GTEST_SKIP() << harken_last_error();
  }

  const Scenario& scenario() const { return std::get<1>(GetParam()); }

  Pair& add(harken_tensor harken_backward_args::*field, int64_t rows, int64_t heads, Layout layout, bool is_input) {
    const int64_t columns = scenario().head_dim, gap = layout == Layout::kOddRows ? 1 : 0, size = columns + gap;
    std::vector<Bf16> values(kBatch * rows * heads * size, Bf16(kUntouched));
    if (is_input) std::ranges::generate(values, [&] { return Bf16(std::normal_distribution<float>()(random_)); });
    Pair& pair = *pairs_.emplace_back(new Pair{values, {values, scenario().fence}, size});
    const bool reversed = layout == Layout::kReversedRows;
    const auto view = [&](void* data) {
      return Tensor(static_cast<Bf16*>(data) + gap + (reversed ? (rows - 1) * heads * size : 0), HARKEN_BFLOAT16,
                    {kBatch, rows, heads, columns})
          .with_strides({rows * heads * size, (reversed ? -heads : heads) * size, size, 1});
    };
    on_cpu_.*field = view(pair.host.data());
    on_gpu_.*field = view(pair.device.data()).on(HARKEN_CUDA);
    return pair;
  }

  void expect_close(const Pair& pair, const char* name) const {
    const std::vector<Bf16> got = pair.device.read<Bf16>(nullptr);
    double error = 0, norm = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      if (pair.row_size > scenario().head_dim && i % pair.row_size == 0) {
        ASSERT_EQ(static_cast<float>(got[i]), kUntouched) << name << " at " << i;
        continue;
      }
      error = std::hypot(error, static_cast<float>(got[i]) - static_cast<float>(pair.host[i]));
      norm = std::hypot(norm, static_cast<float>(pair.host[i]));
    }
    EXPECT_LE(error, 5e-3 * norm) << name;
  }

  BackwardArgs on_cpu_, on_gpu_;

 private:
  std::mt19937 random_{1};
  std::list<std::unique_ptr<Pair>> pairs_;
};

TEST_P(GpuBackward, MatchesTheReferenceAndTouchesNothingElse) {
  const auto [head_dim, inputs, gradients, fence, own_workspace] = scenario();
  add(&BackwardArgs::q, kQueries, kHeads, inputs, true);
  add(&BackwardArgs::k, kKeys, kKvHeads, inputs, true);
  add(&BackwardArgs::v, kKeys, kKvHeads, inputs, true);
  add(&BackwardArgs::dout, kQueries, kHeads, inputs, true);
  Pair& out = add(&BackwardArgs::out, kQueries, kHeads, inputs, false);
  const Pair& dq = add(&BackwardArgs::dq, kQueries, kHeads, gradients, false);
  const Pair& dk = add(&BackwardArgs::dk, kKeys, kKvHeads, gradients, false);
  const Pair& dv = add(&BackwardArgs::dv, kKeys, kKvHeads, gradients, false);

  std::vector<float> lse(kBatch * kHeads * kQueries);
  ForwardArgs first;
  first.q = on_cpu_.q;
  first.k = on_cpu_.k;
  first.v = on_cpu_.v;
  first.out = on_cpu_.out;
  first.lse = on_cpu_.lse = Tensor(lse.data(), HARKEN_FLOAT32, {kBatch, kHeads, kQueries});
  Options options;
  options.causal = 1;
  Context context;
  context.provider = "reference";
  forward(first, options, context);
  backward(on_cpu_, options, context);

  must(cudaMemcpy(out.device.data(), out.host.data(), out.host.size() * sizeof(Bf16), cudaMemcpyHostToDevice));
  const GpuMemory device_lse(lse, fence);
  on_gpu_.lse = Tensor(device_lse.data(), HARKEN_FLOAT32, {kBatch, kHeads, kQueries}).on(HARKEN_CUDA);
  on_gpu_.deterministic = std::get<2>(GetParam());
  context.provider = std::get<0>(GetParam());
  const size_t bytes = backward_workspace(on_gpu_, options, context);
  const GpuMemory workspace(std::vector<char>(bytes, -1), fence);
  if (own_workspace) {
    context.workspace = workspace.data();
    context.workspace_bytes = bytes;
  }
  backward(on_gpu_, options, context);
  backward(on_gpu_, options, context);

  expect_close(dq, "dq");
  expect_close(dk, "dk");
  expect_close(dv, "dv");
}

INSTANTIATE_TEST_SUITE_P(
    Calls, GpuBackward,
    testing::Combine(testing::Values("hopper", "ampere"),
                     testing::Values(Scenario{128, Layout::kPlain, Layout::kPlain, Fence::kBefore, true},
                                     Scenario{128, Layout::kPlain, Layout::kOddRows, Fence::kAfter, true},
                                     Scenario{64, Layout::kReversedRows, Layout::kReversedRows, Fence::kAfter, false},
                                     Scenario{200, Layout::kPlain, Layout::kPlain, Fence::kAfter, true},
                                     Scenario{59, Layout::kOddRows, Layout::kPlain, Fence::kAfter, true}),
                     testing::Bool()));

}  // namespace
}  // namespace harken::test
