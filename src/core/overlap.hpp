// Whether strided tensors share a byte. Interleaved slices of one buffer do not, although their spans do.
#pragma once

#include "core/argument.hpp"

namespace harken {

// From a tensor's lowest byte to past its highest. Wide, as strides are the caller's word.
struct ByteSpan {
  ByteSpan() = default;
  explicit ByteSpan(const Argument& tensor);

  bool meets(const ByteSpan& other) const { return begin < other.end && other.begin < end; }

  __int128 begin = 0;
  __int128 end = 0;  // Both zero if it is absent or empty.
};

// The question is NP-hard, so for contrived strides these give up after some milliseconds, and say yes.
bool overlap(const Argument& a, const Argument& b);
bool overlaps_itself(const Argument& tensor);

}  // namespace harken
