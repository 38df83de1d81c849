// The choice between aten and portable on other vendors' GPUs. The emulator's devices have Moore Threads' type.
#include <cstdlib>
#include <iostream>

#include "core/borrowed.hpp"
#include "gpu/runtime/architectures.hpp"
#include "problems.hpp"
#include "refusals.hpp"
#include "vendors.hpp"

namespace harken::test {
namespace {

using torch_plugin::aten_refuses, torch_plugin::kMusa;

constexpr BorrowedKernel kAten = {"aten",
                                  60,
                                  kMusa.device_type,
                                  0,
                                  torch_plugin::aten_features(kMusa),
                                  []() -> const char* { return nullptr; },
                                  [](const Problem& problem) { return aten_refuses(kMusa, problem); },
                                  nullptr};

struct Musa : testing::Test, Problems {
  Musa() : Problems(HARKEN_BFLOAT16) {}

  Problem dense(int32_t queries, int32_t keys, Window window = {}) {
    Problem problem;
    problem.dtype = dtype;
    problem.sequences = 2;
    problem.q = problem.out = unwritten(2, queries, 2, 64, dtype);
    problem.k = problem.v = unwritten(2, keys, 2, 64, dtype);
    problem.window = window;
    return problem;
  }

  std::string chosen(Problem problem, harken_invariance invariance = HARKEN_INVARIANCE_NONE,
                     const char* name = nullptr) {
    problem.device = {kMusa.device_type, 0};
    problem.invariance = invariance;
    problem.features.set(Feature::kPaged, problem.paged());
    problem.features.set(Feature::kWindow, torch_plugin::has_window(problem.window));
    return choose_provider(providers, problem, name).name();
  }

  const BorrowedProvider aten{kAten};
  const Provider* providers[2] = {&aten, &find_provider(built_providers(), "portable")};
};

TEST_F(Musa, DenseCallsGoToAtenAndTheRestToPortable) {
  EXPECT_EQ(chosen(dense(8, 20)), "aten");
  EXPECT_EQ(chosen(dense(8, 8, kCausal)), "aten");
  EXPECT_EQ(chosen(dense(8, 20, kCausal)), "portable");
  EXPECT_EQ(chosen(dense(8, 8, {3, 0})), "portable");
  EXPECT_EQ(chosen(paged({{1, 20}}, 2, 1, 64, 64)), "portable");
  EXPECT_THAT(take_warning(),
              testing::HasSubstr("runs on portable, without tensor cores (aten: it has no causal mask"));
  EXPECT_EQ(take_warning(), nullptr);
}

TEST_F(Musa, AGpuTooOldForAtenGoesToPortable) {
  BorrowedKernel kernel = kAten;
  kernel.oldest_capability = 80;
  const BorrowedProvider demanding(kernel);
  providers[0] = &demanding;
  EXPECT_EQ(chosen(dense(8, 20)), "portable");
}

TEST_F(Musa, ABorrowedProviderNeedsInvarianceWaivedOrItsName) {
  EXPECT_EQ(chosen(dense(8, 20), HARKEN_INVARIANCE_BATCH), "portable");
  EXPECT_EQ(chosen(dense(8, 20), HARKEN_INVARIANCE_BATCH, "aten"), "aten");
  EXPECT_THROW(chosen(dense(8, 20, kCausal), HARKEN_INVARIANCE_BATCH, "aten"), Failure);
  EXPECT_STREQ(choose_provider(providers, Device{kMusa.device_type, 0}, nullptr).name(), "portable");
}

TEST_F(Musa, LargeHeadsGoToPortable) {
  Problem problem = dense(8, 20);
  problem.q = problem.out = problem.k = problem.v = unwritten(2, 8, 2, 192, dtype);
  EXPECT_THAT(aten.refuses(problem), testing::Optional(testing::HasSubstr("head size")));
}

TEST_F(Musa, AnLseOfUnknownMeaningIsRefused) {
  for (const auto& vendor : {torch_plugin::kOldRocm, torch_plugin::kIluvatar, torch_plugin::kMetax}) {
    EXPECT_STREQ(aten_refuses(vendor, dense(8, 20)), nullptr);
    EXPECT_FALSE(torch_plugin::aten_features(vendor).has(Feature::kLse));
  }
  EXPECT_TRUE(torch_plugin::aten_features(torch_plugin::kRocm).has(Feature::kLse));
}

TEST_F(Musa, MoreRowsThanTheKernelCanCountAreRefused) {
  Problem problem = dense(8, 20);
  problem.k.rows = problem.v.rows = (1 << 28) + 1;
  EXPECT_THAT(aten.refuses(problem), testing::Optional(testing::HasSubstr("2^29")));
}

TEST(Architectures, CodeRunsOnItsChipIfThatHasTheFeaturesItNames) {
  EXPECT_TRUE(gpu::has_code_for("gfx90a,gfx942", "gfx942:sramecc+:xnack-"));
  EXPECT_TRUE(gpu::has_code_for("gfx90a:xnack+,gfx90a:xnack-", "gfx90a:sramecc+:xnack-"));
  EXPECT_FALSE(gpu::has_code_for("gfx90a:xnack+", "gfx90a:sramecc+:xnack-"));
  EXPECT_FALSE(gpu::has_code_for("gfx90a", "gfx942:sramecc+:xnack-"));
  EXPECT_TRUE(gpu::has_code_for("", "gfx942"));
  EXPECT_TRUE(gpu::has_code_for("xcore1000", ""));
}

// GPUs are counted once in a process, before its tests start, so this takes a new one.
TEST(Architectures, PortableIsUnavailableOnAChipWithoutCode) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  setenv("HARKEN_EMULATED_ARCH", "gfx942", 1);
  const auto report = [] {
    const Provider& portable = find_provider(built_providers(), "portable");
    std::cerr << portable.unavailable().value_or("") << '|' << portable.refuses({}).value_or("");
    std::_Exit(0);
  };
  EXPECT_EXIT(report(), testing::ExitedWithCode(0),
              "(emulated GPU is a gfx942, but this build's HARKEN_ARCHS is emulated.?){2}");
  unsetenv("HARKEN_EMULATED_ARCH");
}

}  // namespace
}  // namespace harken::test
