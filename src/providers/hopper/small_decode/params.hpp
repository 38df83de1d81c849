// What the host hands the kernel for small decodes, and which calls take it.
#pragma once

#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper::small_decode {

// Four warps read the lengths, with a thread for each sequence.
inline constexpr int kMostSequences = kWarpgroupThreads;

// K or V, with all that a loader needs of it side by side. Strides count pieces of 16 bytes.
struct Pool {
  Pool(const Rows& rows, const Indices& table);

  const uint4* data;
  int64_t head_stride;
  const uint32_t* table;  // Null without pages.
  int64_t table_stride;
  uint32_t page_stride, row_stride;
  uint32_t pages;
  int32_t columns;
};

struct Params : Launch {
  Params(const Problem& given, const Tiling& tiling, const Resources& resources, uint32_t partials);

  Pool pools[2];
  Divider heads;
  Divider sequences;
  uint32_t partials;  // That the workspace has room for.
  ReadAhead read_ahead;
};

// Says whether it has run the call. `tiling` is the persistent kernel's, whose bits and workspace it has.
bool try_forward(const Problem& problem, const Policies& needs, const Tiling& tiling, const Resources& resources);

template <harken_dtype kType>
void launch(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);

}  // namespace harken::tensor_core::hopper::small_decode
