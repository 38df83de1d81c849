// Refuses a call that would write over one of its own arguments.
#pragma once

#include "core/call.hpp"

namespace harken {

// Takes what validate() has accepted.
void check_overlap(const Call& call);

}  // namespace harken
