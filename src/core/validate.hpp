// The door: every check of a call that needs no tensor's contents.
//
// Each function throws Failure, naming the argument, and allocates nothing if the call is valid.
#pragma once

#include "core/append.hpp"
#include "core/call.hpp"
#include "core/merge.hpp"
#include "core/problem.hpp"
#include "core/training.hpp"

namespace harken {

// A call as providers take it. The parts that its operation has no use for are empty, but `problem` has the device.
struct Work {
  Problem problem;  // With RoPE its q is contiguous, and has no data until there is a workspace.
  Dropout dropout;
  Gradients gradients;
  Append append;
  Scatter scatter;
  Merge merge;
};

Work validate(const Call& call);

// Its steps that have files of their own.
void read_masks(const Call& call, Problem& problem);
Rows read_mask_gradient(const Call& call);
void read_dropout(const Call& call, const Problem& problem, Dropout& dropout);
void require_gradients(const Call& call, const Problem& problem);
void read_gradients(const Call& call, const Problem& problem, Gradients& gradients);
Scatter read_scatter(const Call& call);
Merge read_merge(const Call& call);

}  // namespace harken
