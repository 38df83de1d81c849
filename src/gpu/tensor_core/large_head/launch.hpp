// What the host works out for a forward kernel with heads over 256, qv or key_indices. Such a kernel has two warpgroups
// on the same 64 rows, each with half the columns of the output.
#pragma once

#include "gpu/tensor_core/prefixes/plan.hpp"

namespace harken::tensor_core {

inline constexpr size_t kSplitRowsBytes = 144;  // See combine.cuh.

// Some columns of a tensor. A kernel reads zeros past them.
struct KeyPart {
  Rows rows;
  bool is_of_v = false;  // Which table finds its pages.
  int32_t slabs = divide_up(rows.columns, kSlabColumns);
};

// A score is q.keys + q_tail.tail. The tail has MLA's 64 rotary columns: k's past the 512th, or with qv all of k.
struct LargeHeadLaunch {
  // For a problem with at least one row of output. The tiling's columns are those of a half. `has_chunks` is for a
  // kernel that cuts keys where chunks_of would not.
  LargeHeadLaunch(const Problem& given, const Dropout& dropout, const Tiling& tiling, const Resources& resources,
                  bool has_chunks = false);

  void use_for_jobs(const PrefixPlan& plan);

  bool needs_combine() const { return split_rows != nullptr || problem.ragged() || problem.paged(); }

  // The problem as the tile scheduler and each half's epilogue see it: with that half's columns of `out`, and a
  // workspace of its own. With key_indices, every query is a dense sequence there, whose keys are its list's places.
  Launch halves[2];
  Problem problem;
  Divider page_size;
  Rows q, q_tail;
  KeyPart keys, tail, values;
  bool values_are_keys;        // Then they are loaded once.
  bool aligned;                // All rows that are read.
  void* split_rows = nullptr;  // In the workspace, for the combine. Null if no unit can be split.
  JobQueue jobs;

 private:
  LargeHeadLaunch(const Problem& given, const Problem& scheduled, const Dropout& dropout, const Tiling& tiling,
                  const Resources& resources, bool has_chunks);
};

inline bool needs_large_head_kernel(const Problem& problem) {
  return problem.features.has(Feature::kLargeHeads) || problem.has_qv() ||
         (problem.indexed() && !has_large_blocks(problem));
}

// These are for problems that need it.
Refusal large_head_refusal(const Problem& problem);
size_t large_head_workspace_bytes(const Problem& problem, const Tiling& tiling, bool has_chunks = false);

}  // namespace harken::tensor_core
