// Two results for the same queries over different keys, to be made into the result over all those keys.
#pragma once

#include "core/problem.hpp"

namespace harken {

struct AttentionState {
  Rows out;
  Rows lse;                      // float32, one column. Where it is -inf, the row of `out` may hold anything.
  uint8_t* remainder = nullptr;  // As Problem::out_remainder. All three states of a merge have one, or none has.
};

// All three states have one shape, and `merged` overlaps neither of the others.
struct Merge {
  Device device;
  harken_dtype dtype = HARKEN_ABSENT;
  AttentionState a, b, merged;
};

}  // namespace harken
