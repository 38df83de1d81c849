// How each vendor's PyTorch differs. Nothing here needs PyTorch, so that it is tested without one.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace harken::torch_plugin {

struct Vendor {
  int32_t device_type = HARKEN_CUDA;
  const char* device = "cuda";  // PyTorch's name.
  int oldest_capability = 0;
  // Other kernels have never been run here, so they get only dense calls on which every alignment of masks agrees.
  bool is_flash_attention = false;
  bool has_lse = true;       // As a natural logarithm.
  bool has_groups = true;    // Fewer heads of keys than of queries.
  bool heads_first = false;  // Dense tensors are [sequences, heads, rows, columns].
  int32_t largest_head = kMaxHeadDim;
};

inline constexpr Vendor kNvidia = {.oldest_capability = 80, .is_flash_attention = true};

inline constexpr Vendor kRocm = {.device_type = HARKEN_ROCM};

// Before PyTorch 2.9 the lse is in base 2 or e, by a setting that may change at any time. The oldest have no groups.
inline constexpr Vendor kOldRocm = {.device_type = HARKEN_ROCM, .has_lse = false, .has_groups = false};

// Which larger heads it takes depends on the chip and the version.
inline constexpr Vendor kMusa = {.device_type = HARKEN_EXTENSION_DEVICE,
                                 .device = "privateuseone",
                                 .oldest_capability = 22,
                                 .heads_first = true,
                                 .largest_head = 128};

// These two do not publish their operators' sources, and nothing shows what their lse means.
inline constexpr Vendor kIluvatar = {.oldest_capability = 71, .has_lse = false, .has_groups = false};
inline constexpr Vendor kMetax = {.has_lse = false, .has_groups = false};

}  // namespace harken::torch_plugin
