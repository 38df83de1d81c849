// What the host hands the kernel for large heads, qv and key_indices.
#pragma once

#include <cuda_runtime_api.h>

#include "providers/hopper/instances.hpp"

namespace harken::tensor_core::hopper::large_head {

// Some columns of a tensor. The kernel reads zeros past them.
struct Part {
  Rows rows;
  bool is_of_v = false;  // Which table finds its pages.
};

// A score is q.keys + q_tail.tail. The tail has MLA's 64 rotary columns: k's past the 512th, or with qv all of k.
struct Params {
  // For a problem with at least one row of output.
  Params(const Problem& given, const Resources& resources);

  // The problem as the tile scheduler and each consumer's epilogue see it: with that consumer's columns of `out`, and a
  // workspace of its own. With key_indices, every query is a dense sequence there, whose keys are its list's places.
  Launch halves[2];
  Problem problem;
  Divider page_size;
  Rows q, q_tail;
  Part keys, tail, values;
  bool values_are_keys;  // Then they are loaded once.
  bool aligned;          // All rows that are read.
};

inline bool takes(const Problem& problem) {
  return problem.features.has(Feature::kLargeHeads) || problem.has_qv() || problem.indexed();
}

// These are for problems that it takes.
Refusal refuses(const Problem& problem);
size_t workspace_bytes(const Problem& problem);
void forward(const Problem& problem, const Resources& resources);

void launch(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);

}  // namespace harken::tensor_core::hopper::large_head
