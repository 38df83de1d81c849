// The backward pass and dropout through the C++ interface, on each provider that takes CPU tensors.
#include <string>

#include "calls.hpp"

namespace harken::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::HasSubstr;
using testing::IsNan;
using testing::Pointwise;
using testing::ThrowsMessage;

std::vector<float> values_of(const harken_tensor& contiguous) {
  const auto* first = static_cast<const float*>(contiguous.data);
  return {first, first + contiguous.shape[0] * contiguous.strides[0]};
}

// One query of 1 over the keys 0 and log 3, so with weights of 1/4 and 3/4. The values are 4 and 8, and out is 7.
struct Backward : testing::TestWithParam<std::string> {
  static constexpr float kLog3 = 1.0986123F;

  void SetUp() override {
    call.context.provider = GetParam().c_str();
    call.args.q = args.q = call.floats({1, 1, 1, 1}, {1});
    call.args.k = args.k = call.floats({1, 2, 1, 1}, {0, kLog3});
    call.args.v = args.v = call.floats({1, 2, 1, 1}, {4, 8});
    call.add_outputs();
    args.out = call.args.out;
    args.lse = call.args.lse;
    args.dout = call.floats({1, 1, 1, 1}, {2});
    args.dq = call.filled({1, 1, 1, 1}, kNan);
    args.dk = call.filled({1, 2, 1, 1}, kNan);
    args.dv = call.filled({1, 2, 1, 1}, kNan);
  }

  void run() const { backward(args, call.options, call.context); }

  static void expect(const harken_tensor& tensor, const std::vector<float>& want) {
    EXPECT_THAT(values_of(tensor), Pointwise(FloatNear(1e-5F), want));
  }

  void expect_backward_refused(const char* message) const {
    EXPECT_THAT([&] { run(); }, ThrowsMessage<InvalidArgument>(HasSubstr(message)));
    EXPECT_THAT(values_of(args.dq), Each(IsNan()));
  }

  Call call;
  BackwardArgs args;
};

TEST_P(Backward, GradientsWorkedOutByHand) {
  call.run();
  run();
  expect(args.dv, {0.5, 1.5});
  expect(args.dk, {-1.5, 1.5});  // weight · dout · (value − out)
  expect(args.dq, {1.5F * kLog3});

  args.dlse = call.floats({1, 1, 1}, {4});  // It adds 4 · weight to each score's gradient.
  run();
  expect(args.dk, {-0.5, 4.5});
}

TEST_P(Backward, ABiasGetsTheGradientOfItsScores) {
  args.dattn_mask = call.filled({2}, kNan);
  expect_backward_refused("dattn_mask needs attn_mask");
  args.attn_mask = call.floats({1, 2}, {0, 0});
  expect_backward_refused("dattn_mask has shape [2]; expected [1, 2]");
  bool visible[] = {true, true};
  args.attn_mask = Tensor(visible, HARKEN_BOOL, {2});
  expect_backward_refused("a boolean mask has no gradient");

  call.args.attn_mask = args.attn_mask = call.floats({2}, {kLog3, 0});  // It evens the weights, so out is 6.
  call.run();
  run();
  expect(args.dv, {1, 1});
  expect(args.dattn_mask, {-2, 2});
}

TEST_P(Backward, ASinkTakesItsShare) {
  call.options.learnable_sink = call.floats({1}, {std::log(4.0F)});  // It halves the weights.
  args.dsink = call.filled({1}, kNan);
  call.run();
  run();
  expect(args.dv, {0.25, 0.75});
  expect(args.dsink, {-3.5});
}

TEST_P(Backward, OneBlockOfKeysUsesTheResultsOverAll) {
  call.run();
  args.k = call.floats({1, 1, 1, 1}, {kLog3});
  args.v = call.floats({1, 1, 1, 1}, {8});
  args.dk = call.filled({1, 1, 1, 1}, kNan);
  args.dv = call.filled({1, 1, 1, 1}, kNan);
  run();
  expect(args.dv, {1.5});
  expect(args.dk, {1.5});
}

TEST_P(Backward, BothPassesDropWhatTheMaskShows) {
  call.options.dropout_p = 0.5;
  call.args.s_dmask = call.filled({1, 1, 1, 2}, kNan);
  int dropped = 0;
  for (int64_t seed = 0; seed < 16; ++seed) {
    call.options.dropout_seed = call.longs({2}, {seed, 0});
    call.run();
    run();
    const std::vector<float> signs = values_of(call.args.s_dmask);
    const float first = signs[0] > 0 ? 0.5F : 0, second = signs[1] > 0 ? 1.5F : 0;
    expect(args.out, {4 * first + 8 * second});
    expect(args.dv, {2 * first, 2 * second});
    dropped += static_cast<int>(signs[0] < 0);
  }
  EXPECT_THAT(dropped, testing::AllOf(testing::Gt(0), testing::Lt(16)));
}

TEST_P(Backward, QuestionsRunNothing) {
  EXPECT_EQ(backward_provider(args, call.options, call.context), GetParam());
  EXPECT_EQ(backward_workspace(args, call.options, call.context), 0U);
  EXPECT_THAT(values_of(args.dq), Each(IsNan()));
  EXPECT_EQ(harken_backward(nullptr, nullptr, nullptr), HARKEN_INVALID_ARGUMENT);
}

TEST_P(Backward, BadTensorsAreNamed) {
  const BackwardArgs right = args;
  const auto expect_named = [&](harken_tensor& field, const harken_tensor& wrong, const char* message) {
    field = wrong;
    expect_backward_refused(message);
    args = right;
  };
  expect_named(args.lse, {}, "lse is missing");
  expect_named(args.dout, {}, "dout is missing");
  expect_named(args.dk, args.dout, "dk has shape [1, 1, 1, 1]; expected [1, 2, 1, 1]");
  expect_named(args.dv, call.filled({1, 2, 1, 1}, 0).with_strides({2, 0, 1, 1}),
               "dv has shape [1, 2, 1, 1] and strides [2, 0, 1, 1]; an output must not overlap itself");
  expect_named(args.dlse, call.filled({1, 2, 1}, 0), "dlse has shape [1, 2, 1]");
  expect_named(args.dsink, call.filled({1}, 0), "dsink needs learnable_sink");
}

TEST_P(Backward, BadDropoutIsRefusedByBothPasses) {
  const auto expect_both_refused = [&](const char* message) {
    expect_refused(call, HasSubstr(message));
    expect_backward_refused(message);
  };
  for (const float probability : {-0.1F, 1.0F, kNan}) {
    call.options.dropout_p = probability;
    expect_both_refused("expected at least 0 and less than 1");
  }
  call.options.dropout_p = 0.5;
  expect_both_refused("dropout_seed is missing");
  call.options.dropout_seed = call.ints({2}, {0, 0});
  expect_both_refused("dropout_seed has dtype int32; expected int64");
  call.options.dropout_seed = call.longs({1}, {0});
  expect_both_refused("dropout_seed has shape [1]; expected [2]");

  call.options.dropout_seed = call.longs({2}, {0, 0});
  call.args.s_dmask = call.filled({1, 1, 1, 1}, 0);
  expect_refused(call, HasSubstr("room for 1 queries and 2 keys"));
  call.options.dropout_p = 0;
  expect_refused(call, HasSubstr("s_dmask needs a dropout_p above 0"));
}

TEST_P(Backward, ACacheCallHasNoDropout) {
  KvcacheArgs cached;
  cached.q = args.q;
  cached.k_cache = args.k;
  cached.v_cache = args.v;
  cached.out = args.out;
  call.options.dropout_p = 0.5;
  call.options.dropout_seed = call.longs({2}, {0, 0});
  EXPECT_THAT([&] { kvcache(cached, call.options, call.context); },
              ThrowsMessage<Unsupported>(HasSubstr("a KV cache has no dropout")));
}

std::vector<std::string> cpu_providers() {
  std::vector<std::string> names;
  for (const ProviderInfo& provider : providers()) {
    if (provider.name == "cpu" || provider.name == "reference") names.push_back(provider.name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(, Backward, testing::ValuesIn(cpu_providers()), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace harken::test
