// Which of hopper's compiled kernels a call takes.
#include "providers/hopper/instances.hpp"

#include <gtest/gtest.h>

#include <string>

namespace harken::tensor_core::hopper {
namespace {

Problem aligned_problem() {
  Problem problem;
  problem.dtype = HARKEN_BFLOAT16;
  problem.q = problem.k = problem.v =
      problem.out = {.column_stride = 1, .pages = 1, .rows = 1, .heads = 1, .columns = 64};
  return problem;
}

// As if the provider had found the schedule, and maps for aligned keys.
std::string instance_for(const Problem& problem, Schedule schedule, const Dropout& dropout = {}) {
  Policies needs = policies_needed(problem, dropout);
  needs.schedule = schedule;
  if (needs.keys == KeySource::kAlignedRows) needs.keys = KeySource::kTma;
  return kInstances[choose_instance(kInstances, needs)].name;
}

TEST(Instances, CommonCallsTakeTheSmallKernels) {
  Problem problem = aligned_problem();
  problem.window.right = 0;
  EXPECT_EQ(instance_for(problem, Schedule::kNarrowDecode), "decode");
  EXPECT_EQ(instance_for(problem, Schedule::kDecode), "decode");
  EXPECT_EQ(instance_for(problem, Schedule::kVarlen), "varlen");
  EXPECT_EQ(instance_for(problem, Schedule::kEvenBatch), "any_batch");
  problem.window.left = 127;
  EXPECT_EQ(instance_for(problem, Schedule::kDecode), "any_decode");
  problem.softcap = 30;
  EXPECT_EQ(instance_for(problem, Schedule::kDecode), "any_decode");
  EXPECT_EQ(instance_for(problem, Schedule::kVarlen), "any_batch_score_ops");
}

TEST(Instances, MasksTakeTheirOwn) {
  Problem problem = aligned_problem();
  problem.key_ranges.given = true;
  EXPECT_EQ(instance_for(problem, Schedule::kDecode), "ranges");
  problem.attn_mask = {.values = problem.q, .dtype = HARKEN_BOOL};
  EXPECT_EQ(instance_for(problem, Schedule::kEvenBatch), "attn_mask");
  problem.attn_mask.dtype = HARKEN_BFLOAT16;
  EXPECT_EQ(instance_for(problem, Schedule::kEvenBatch), "attn_mask");
  problem.attn_mask.dtype = HARKEN_FLOAT32;
  EXPECT_EQ(instance_for(problem, Schedule::kEvenBatch), "general");
}

TEST(Instances, RareCallsTakeTheLargeKernels) {
  EXPECT_EQ(instance_for(aligned_problem(), Schedule::kDecode, {.probability = 0.5F, .seed = {}, .s_dmask = {}}),
            "any_batch_dropout");
  for (const float scale : {-1.0F, 0.0F, 0x1p70F}) {
    Problem problem = aligned_problem();
    problem.scale = scale;
    EXPECT_EQ(instance_for(problem, Schedule::kDecode), "any_batch_dropout") << scale;
  }
  for (Rows Problem::*tensor : {&Problem::q, &Problem::k, &Problem::v, &Problem::out}) {
    Problem problem = aligned_problem();
    (problem.*tensor).column_stride = 2;
    EXPECT_EQ(instance_for(problem, Schedule::kDecode), "general");
  }
}

TEST(Instances, Fp8CallsTakeTheirOwn) {
  Problem problem = aligned_problem();
  problem.fp8 = HARKEN_FLOAT8_E4M3;
  EXPECT_EQ(instance_for(problem, Schedule::kNarrowDecode), "fp8_narrow_decode");
  EXPECT_EQ(instance_for(problem, Schedule::kDecode), "fp8_decode");
  EXPECT_EQ(instance_for(problem, Schedule::kVarlen), "fp8_any_batch");
  problem.k.columns = 72;  // Aligned in 16 bits, but not in 8.
  EXPECT_EQ(instance_for(problem, Schedule::kDecode), "fp8_general");
}

TEST(Instances, NoneIsHiddenByAnEarlierOne) {
  for (size_t index = 0; index < kInstances.size(); ++index) {
    EXPECT_EQ(choose_instance(kInstances, kInstances[index].policies), index) << kInstances[index].name;
  }
}

}  // namespace
}  // namespace harken::tensor_core::hopper
