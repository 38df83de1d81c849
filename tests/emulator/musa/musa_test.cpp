// The platform of a build for mp_31, on the runtime of musa_runtime.h.
#include <gtest/gtest.h>

#include "gpu/runtime/platform.hpp"

namespace harken::gpu {
namespace {

int stream;

TEST(Musa, ScratchMemoryIsFreedOnlyAfterItsStreamHasFinished) {
  platform().give_back(0, &stream, platform().borrow(0, &stream, 64));
  EXPECT_EQ(musa_calls, "malloc wait free ");
}

TEST(Musa, ACaptureIsSeen) { EXPECT_EQ(platform().capture_id(0, &stream), 7U); }

TEST(Musa, AnotherChipHasNoCode) {
  EXPECT_EQ(gpus()[0].architecture, "mp_22");
  EXPECT_FALSE(gpus()[0].has_code);
}

}  // namespace
}  // namespace harken::gpu
