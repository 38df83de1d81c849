// Which of ampere's forward kernels a call takes on each chip, and how many blocks that leaves on a multiprocessor.
#include <gtest/gtest.h>

#include <string>

#include "providers/ampere/instances.hpp"

namespace harken::tensor_core::ampere {
namespace {

// The shared memory of a multiprocessor. sm_89 and sm_120 have that of sm_86, and sm_100 that of sm_90.
constexpr int kSm80 = 164 * 1024, kSm86 = 100 * 1024, kSm90 = 228 * 1024;

constexpr Policies kDense = {Schedule::kEvenBatch, KeySource::kAlignedRows, Mask::kCausal, ScoreOps::kScale};
constexpr Policies kPaged = {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kCausal, ScoreOps::kScale};

Kernel kernel_for(int head_dim, const Policies& needs, int chip) {
  Problem problem;
  problem.q.columns = problem.v.columns = head_dim;
  return choose_kernel(choose_shape(shapes_for(needs.storage), problem), needs, chip);
}

std::string instance_for(int head_dim, const Policies& needs, int chip) {
  return kInstances[kernel_for(head_dim, needs, chip).instance].name;
}

// Calls `check` with every head size, and with all that each instance serves.
template <typename Check>
void for_every_call(Check check) {
  for (int head_dim = 8; head_dim <= 256; head_dim += 8) {
    for (const Instance& instance : kInstances) {
      SCOPED_TRACE(std::string(instance.name) + " at head size " + std::to_string(head_dim));
      check(head_dim, instance.policies);
    }
  }
}

TEST(AmpereInstances, LargeChipsKeepTwoBlocksOfTheNarrowestInstance) {
  for_every_call([](int head_dim, const Policies& needs) {
    for (const int chip : {kSm80, kSm90}) {
      EXPECT_EQ(kernel_for(head_dim, needs, chip).blocks, 2) << chip;
      EXPECT_EQ(kernel_for(head_dim, needs, chip).instance, choose_instance(kInstances, needs)) << chip;
    }
  });
}

TEST(AmpereInstances, SmallChipsKeepTwoBlocksUpToHeadSize128) {
  for_every_call([](int head_dim, const Policies& needs) {
    // At 192, K and V take 48 KB, which leaves no room for the scheduler. FP8 has no such shape.
    const bool fits_at_192 = needs.schedule != Schedule::kAnyBatch && needs.storage == Storage::k16Bits;
    EXPECT_EQ(kernel_for(head_dim, needs, kSm86).blocks, head_dim <= (fits_at_192 ? 192 : 128) ? 2 : 1);
  });
}

TEST(AmpereInstances, SmallChipsGiveUpASubtileOnlyToGainABlock) {
  EXPECT_EQ(instance_for(64, kDense, kSm86), "even_batch");
  EXPECT_EQ(instance_for(64, kPaged, kSm86), "any_batch_score_ops");
  for (const int head_dim : {96, 128}) {
    EXPECT_EQ(instance_for(head_dim, kDense, kSm86), "any_batch_score_ops");
    EXPECT_EQ(instance_for(head_dim, kPaged, kSm86), "any_batch_score_ops");
  }
  EXPECT_EQ(instance_for(256, kDense, kSm86), "even_batch");
  EXPECT_EQ(instance_for(256, kPaged, kSm86), "any_batch");
  EXPECT_EQ(instance_for(192, kDense, kSm86), "even_batch");
  EXPECT_EQ(instance_for(192, kPaged, kSm86), "any_batch");
}

TEST(AmpereInstances, EveryChipSumsInTheSameOrder) {
  for_every_call([](int head_dim, const Policies& needs) {
    const int keys = kernel_for(head_dim, for_fp8(kGeneral, needs.storage), kSm90).tiles().keys;
    for (const int chip : {kSm80, kSm86, kSm90}) {
      const Kernel kernel = kernel_for(head_dim, needs, chip);
      EXPECT_TRUE(kernel.policies().serve(needs)) << chip;
      EXPECT_EQ(kernel.tiles().keys, keys) << chip;
    }
  });
}

// A workspace is sized without knowing of dropout.
TEST(AmpereInstances, DropoutNeedsNoMoreRoomForPartials) {
  for_every_call([](int head_dim, Policies needs) {
    if (needs.schedule != Schedule::kAnyBatch) return;
    for (const int chip : {kSm80, kSm86, kSm90}) {
      needs.scores = ScoreOps::kScale;
      const Kernel plain = kernel_for(head_dim, needs, chip);
      needs.scores = ScoreOps::kAll;
      const Kernel dropping = kernel_for(head_dim, needs, chip);
      EXPECT_LE(dropping.blocks * dropping.tiles().rows(), plain.blocks * plain.tiles().rows()) << chip;
    }
  });
}

}  // namespace
}  // namespace harken::tensor_core::ampere
