// What a plug-in offers the core. It is built from the same release, but perhaps for another C++ library's ABI, so only
// plain data crosses, and no exception. A returned text lasts until the thread's next call.
#pragma once

#include <cstddef>

#include "core/fields.hpp"
#include "core/training.hpp"

namespace harken {

// Someone else's attention kernel. Each function returns null, or else a reason.
struct BorrowedKernel {
  const char* name;
  int rank;
  int32_t device_type;
  int oldest_capability;
  Features features;  // As Provider::features. It may not have kBackward or kCache.
  const char* (*unavailable)();
  const char* (*refuses)(const Problem& problem);
  const char* (*forward)(const Problem& problem, const Dropout& dropout, void* stream);
};

// Tells apart builds of one version whose structures or features differ.
inline constexpr size_t kPluginLayoutBytes =
    sizeof(Problem) + sizeof(Dropout) + sizeof(BorrowedKernel) + static_cast<size_t>(Feature::kCount);

// A plug-in exports one of these as `harken_plugin`. The first two fields never move.
struct Plugin {
  const char* version;
  size_t layout_bytes;
  const BorrowedKernel* kernels;
  size_t count;
};

}  // namespace harken
