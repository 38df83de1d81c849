// What the host hands the kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "cuda/backward.hpp"
#include "providers/hopper/variants.hpp"

namespace harken::hopper {

// The hint and the guess that no sequence is empty only choose between kernels that give the same bits.
bool seems_to_decode(const Problem& problem);

// How Q, K or V reaches shared memory.
struct Source {
  CUtensorMap map;
  Rows rows;
  Indices table;
  int32_t box_rows;  // Of the map. Zero if there is none, and rows are gathered one by one.
  int32_t slabs;     // That hold some column.
  bool compact;      // See is_compact.
  bool aligned;      // Rows are contiguous and start at multiples of 16 bytes.
};

// See read_ahead.cuh. A lane takes one piece of a page of K, and the same of V.
struct ReadAhead {
  static constexpr uint32_t kPieceBytes = 16 * 1024;

  uint32_t lanes = 0;
  uint32_t columns = 0;  // Of the table.
  uint32_t page_bytes[2] = {};
  uint32_t key_bytes = 0;  // Of all heads of K.
  Indices lengths;         // Not given: all keys are in use.
  cuda::Divider sequences, page_pieces;
};

struct Params : cuda::Launch {
  // For a problem with at least one row of output.
  Params(const Problem& problem, const Dropout& dropout, const cuda::Tiling& tiling, const Resources& resources);

  Source q;
  Source kv[2];
  bool may_gather;  // Keys.
  ReadAhead read_ahead;
};

struct BackwardParams : cuda::Backward {
  // For a problem with queries and keys.
  explicit BackwardParams(const cuda::Backward& backward);

  Source q, dout;
  Source kv[2];
};

// The device is the current one.
template <harken_dtype kType, Kind kKind>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);
template <harken_dtype kType>
void launch_short(size_t shape, const Params& params, cudaStream_t stream);
template <harken_dtype kType, bool kGeneral>
void launch_backward(size_t shape, const BackwardParams& params, cudaStream_t stream);

}  // namespace harken::hopper
