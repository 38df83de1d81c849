// What the host hands the kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "gpu/tensor_core/backward/params.hpp"
#include "providers/hopper/instances.hpp"

namespace harken::tensor_core::hopper {

// False for strides that a map cannot hold, such as negative ones. `streams` is for rows that may be read only once.
bool encode_map(CUtensorMap& map, const Rows& rows, uint32_t box_rows, uint32_t box_heads, bool streams);

// A box lies within one page and one tile, and starts where the swizzle does. Zero where none can.
int32_t key_box_rows(const Problem& problem, int tile_keys);

// How Q, K or V reaches shared memory.
struct Source {
  CUtensorMap map;
  Rows rows;
  Indices table;
  int32_t box_rows;  // Of the map. Zero if there is none, and rows are gathered one by one.
  int32_t slabs;     // That hold some column.
  bool compact;      // See is_compact.
  bool aligned;      // Rows are contiguous and start at multiples of 16 bytes.
  bool bytewise;     // See Launch.
};

// See staged_mask.cuh.
struct MaskSource {
  CUtensorMap map;
  int32_t box_rows;  // Queries. Zero if there is no map.
  int32_t own_rows;  // Of a warp: all, or one if they are the same.
};

// See read_ahead.cuh. A lane takes one piece of a page of K, and the same of V.
struct ReadAhead {
  static constexpr uint32_t kPieceBytes = 16 * 1024;

  uint16_t lanes = 0;
  bool has_starts = false;  // Whether `lengths` is cu_seqlens_k.
  uint32_t columns = 0;     // Of the table.
  uint32_t page_bytes[2] = {};
  uint32_t key_bytes = 0;  // Of all heads of K.
  Indices lengths;         // Not given: all keys are in use.
  Divider sequences, page_pieces;
};

// Each block asks for up to `block_bytes` of K.
ReadAhead plan_read_ahead(const Problem& problem, uint32_t block_bytes);

// By the hint, and the guess that no sequence is empty. So it may only choose between kernels that give the same bits.
int64_t most_unit_rows(const Problem& problem);

struct Params : Launch {
  // For a problem with at least one row of output.
  Params(const Problem& given, const Dropout& dropout, const MaskCells& cells, const Tiling& tiling,
         const Resources& resources);

  // For the plan's jobs.
  Params(const PrefixPlan& plan, const Resources& resources);

  // Narrows what the call needs to what these parameters allow.
  Policies narrowed(Policies needs) const;

  // Whether an engine's batch may hold narrow decodes among its longer sequences.
  bool may_mix_in_narrow_decodes() const;

  Source q;
  Source kv[2];
  bool may_gather;  // Keys, for lack of a map or at a window's left edge.
  ReadAhead read_ahead;
  LaunchShare share;  // Only the kernels of Storage::kFp8 heed it.
  Masks masks;
  MaskSource mask;
  JobQueue jobs;
  PageProbe probe{problem};
};

struct BackwardParams : Backward {
  // For a problem with queries and keys.
  explicit BackwardParams(const Backward& backward);

  Source q, dout;
  Source kv[2];
};

// The device is the current one.
template <harken_dtype kType, size_t kInstance>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);
void launch_prefix_planner(const PrefixPlan& plan, const Resources& resources);
void launch_prefix_combine(const PrefixPlan& plan, const Resources& resources);
template <harken_dtype kType>
void launch_short(size_t shape, Mask mask, const Params& params, cudaStream_t stream);
template <harken_dtype kType, bool kIsGeneral>
void launch_backward(size_t shape, const BackwardParams& params, cudaStream_t stream);

}  // namespace harken::tensor_core::hopper
