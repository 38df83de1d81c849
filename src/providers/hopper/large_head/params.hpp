// What the host hands the kernel for large heads, qv and key_indices.
#pragma once

#include "gpu/tensor_core/large_head/launch.hpp"
#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper::large_head {

// The items of a call with key_indices, whose queries all cost the same. Each of the last ones may be split.
struct ListPlan {
  Chunks chunks, decode_chunks;
  Range decode_queries;      // The numbers of queries with which a sequence has the latter.
  Divider row_tiles, units;  // Of a query, for one list and for all.
  Divider pieces;            // The most chunks that a list has.
  uint32_t whole_queries;
  uint32_t query_partials;
  uint32_t items;
};

struct Params : LargeHeadLaunch {
  Params(const Problem& given, const Dropout& dropout, const Resources& resources, bool in_pairs);

  Policies needs() const;

  bool in_pairs;       // See pair.cuh.
  bool plans_decodes;  // See decode_plan.cuh.
  ListPlan lists = {};
  int32_t box_rows = 0;  // Of every map. Zero if there are none.
  CUtensorMap keys_map = {}, tail_map = {}, values_map = {};
};

size_t workspace_bytes(const Problem& problem);
Tiling job_tiling(const Problem& problem);
void launch_jobs(const PrefixPlan& plan, const Resources& resources);
void forward(const Problem& problem, const Dropout& dropout, const Resources& resources);
void launch(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);

}  // namespace harken::tensor_core::hopper::large_head
