// Which types may go together in a call, and the descales of those that are FP8.
#pragma once

#include "core/append.hpp"
#include "core/call.hpp"

namespace harken {

// Each takes tensors that have been read.
void read_types(const Call& call, Problem& problem);
// The type of new rows for a cache.
harken_dtype read_stored_type(const Argument& rows, const Argument& cache);

void read_descales(const Call& call, Problem& problem);
void read_descales(const Call& call, Scatter& scatter);

}  // namespace harken
