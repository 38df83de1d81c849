// Refuses a call that would write over one of its own arguments.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call.hpp"

namespace harken {

// If two paged caches are ranges of one pool's pages: the page of K's at which V's starts.
std::optional<int64_t> pages_apart(const Argument& k_cache, const Argument& v_cache);

// Whether equal new keys and values give equal bytes. Those that are quantised must be divided alike.
bool are_stored_alike(const Call& call, const Argument& rows, const Argument& cache);

// Takes what validate() has accepted.
void check_overlap(const Call& call);

}  // namespace harken
