// What a plug-in offers the core. It is built from the same release, but perhaps for another C++ library's ABI, so only
// plain data crosses, and no exception. A returned text lasts until the thread's next call.
#pragma once

#include <cstddef>

#include "core/training.hpp"

namespace harken {

// Someone else's attention kernel. Each function returns null, or else a reason.
struct BorrowedKernel {
  const char* name;
  int rank;
  int32_t device_type;
  int oldest_capability;
  const char* (*unavailable)();
  const char* (*refuses)(const Problem& problem);
  const char* (*forward)(const Problem& problem, const Dropout& dropout, void* stream);
  const char* (*refuses_dropout)(const Problem& problem) = nullptr;  // Null if it has no dropout.
};

// Tells apart builds of one version whose structures differ.
inline constexpr size_t kPluginLayoutBytes = sizeof(Problem) + sizeof(Dropout) + sizeof(BorrowedKernel);

// A plug-in exports one of these as `harken_plugin`. The first two fields never move.
struct Plugin {
  const char* version;
  size_t layout_bytes;
  const BorrowedKernel* kernels;
  size_t count;
};

}  // namespace harken
