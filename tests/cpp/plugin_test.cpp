// The parts of the PyTorch plug-in that need no PyTorch, and the core's side of plug-ins.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "boundary.hpp"
#include "core/borrowed.hpp"
#include "core/dispatch.hpp"
#include "core/error.hpp"
#include "core/registry.hpp"
#include "refusals.hpp"
#include "resolver.hpp"
#include "schema.hpp"

namespace harken::torch_plugin {
namespace {

using testing::HasSubstr;

std::string why_not_resolved(const char* folder) {
  const char* reason =
      failure_of([=] { resolve_mha_varlen_fwd(find_flash_attn(std::filesystem::path(HARKEN_TESTS_FOLDER) / folder)); });
  return reason != nullptr ? reason : "";
}

TEST(Resolver, FindsTheFunction) {
  Dl_info found{};
  ASSERT_NE(dladdr(resolve_mha_varlen_fwd(find_flash_attn(HARKEN_TESTS_FOLDER "/RIGHT")), &found), 0);
  EXPECT_THAT(found.dli_sname, HasSubstr("mha_varlen_fwd"));
}

TEST(Resolver, SaysWhyNot) {
  EXPECT_THAT(why_not_resolved("nowhere"), HasSubstr("flash-attn's library is not in"));
  EXPECT_THAT(why_not_resolved("OTHER_NAME"), HasSubstr("has no flash::mha_varlen_fwd"));
  EXPECT_THAT(why_not_resolved("OTHER_SIGNATURE"), HasSubstr("with another signature: _ZN5flash14mha_varlen_fwdE"));
}

TEST(Resolver, TakesTheLibraryThatTheEnvironmentNames) {
  setenv("HARKEN_FLASH_ATTN_LIBRARY", "/no/such/library.so", 1);
  EXPECT_THAT(why_not_resolved("RIGHT"), HasSubstr("cannot be loaded: /no/such/library.so"));
  unsetenv("HARKEN_FLASH_ATTN_LIBRARY");
}

TEST(Schema, MayGainOnlyArgumentsThatDefaultToNone) {
  const auto schema = [](const std::string& middle, const std::string& last) {
    return "aten::_flash_attention_forward(Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, Tensor? "
           "cum_seq_k, SymInt max_q, SymInt max_k, float dropout_p, bool is_causal, bool return_debug_mask, *, " +
           middle + ", Tensor? seqused_k=None, " + last + ") -> (Tensor output, Tensor softmax_logsumexp, Tensor x)";
  };
  const std::string middle = "float? scale=None, SymInt? window_size_left=None, SymInt? window_size_right=None";
  EXPECT_TRUE(is_known_schema(schema(middle, "Tensor? alibi_slopes=None")));
  EXPECT_TRUE(is_known_schema(schema(middle, "Tensor? alibi_slopes=None, int? num_splits=None")));
  EXPECT_FALSE(is_known_schema(schema(middle, "bool fast=True")));
  EXPECT_FALSE(is_known_schema(schema("float? scale=None", "Tensor? alibi_slopes=None")));
}

std::vector<std::string> events;

struct FakeGuard {
  FakeGuard(int32_t device, void* stream) {
    events.push_back("enter " + std::to_string(device) + ' ' + *static_cast<std::string*>(stream));
  }
  FakeGuard(const FakeGuard&) = delete;
  FakeGuard& operator=(const FakeGuard&) = delete;
  ~FakeGuard() { events.emplace_back("leave"); }
};

void failing_kernel(const Problem& /*problem*/, const Dropout& /*dropout*/) {
  events.emplace_back("run");
  throw std::runtime_error("out of memory\nat some frame");
}

TEST(Boundary, AKernelRunsUnderItsGuardAndNoExceptionEscapes) {
  Problem problem;
  problem.device = {HARKEN_CUDA, 3};
  std::string stream = "stream";
  EXPECT_STREQ((run_guarded<FakeGuard, failing_kernel>(problem, {}, &stream)), "out of memory");
  EXPECT_THAT(events, testing::ElementsAre("enter 3 stream", "run", "leave"));
}

TEST(Plugins, DropoutReachesAKernelThatDeclaresItAndGradientsNone) {
  static float probability;
  BorrowedKernel kernel = {"borrowed",
                           1,
                           HARKEN_CPU,
                           0,
                           aten_features(kNvidia),
                           []() -> const char* { return nullptr; },
                           [](const Problem& /*problem*/) -> const char* { return nullptr; },
                           [](const Problem& /*problem*/, const Dropout& dropout, void* /*stream*/) -> const char* {
                             probability = dropout.probability;
                             return nullptr;
                           }};
  const BorrowedProvider provider(kernel);
  const Provider* providers[] = {&provider};
  Problem problem;
  const auto refusal = [&](Feature feature) -> std::string {
    problem.features = {feature};
    try {
      return choose_provider(providers, problem, "borrowed").name();
    } catch (const Failure& failure) {
      return failure.what();
    }
  };
  EXPECT_THAT(refusal(Feature::kDropout), HasSubstr("it has no dropout_p"));

  kernel.features = linked_features();
  EXPECT_EQ(refusal(Feature::kDropout), "borrowed");
  EXPECT_THAT(refusal(Feature::kBackward), HasSubstr("no backward pass"));
  Dropout dropout;
  dropout.probability = 0.25F;
  provider.forward(problem, dropout, {});
  EXPECT_EQ(probability, 0.25F);

  kernel.refuses = linked_refuses;
  problem.softcap = 5;
  EXPECT_THAT(refusal(Feature::kDropout), HasSubstr("with a softcap"));
  EXPECT_THAT(refusal(Feature::kSoftcap), testing::Not(HasSubstr("softcap")));
}

TEST(Plugins, OneFromOtherSourcesIsRefused) {
  EXPECT_THROW(add_plugin({"0.0.0", kPluginLayoutBytes, nullptr, 0}), Failure);
  EXPECT_THROW(add_plugin({harken_version(), kPluginLayoutBytes - 8, nullptr, 0}), Failure);
}

TEST(Plugins, AFileThatIsNoneIsRefused) {
  EXPECT_EQ(harken_load_plugin("/no/such/plugin.so"), HARKEN_INVALID_ARGUMENT);
  EXPECT_THAT(harken_last_error(), HasSubstr("/no/such/plugin.so"));
  EXPECT_EQ(harken_load_plugin(HARKEN_TESTS_FOLDER "/RIGHT/flash_attn_2_cuda.abi3.so"), HARKEN_INVALID_ARGUMENT);
  EXPECT_THAT(harken_last_error(), HasSubstr("harken_plugin"));
}

}  // namespace
}  // namespace harken::torch_plugin
