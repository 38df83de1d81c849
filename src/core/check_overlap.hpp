// Refuses a call that would write over one of its own arguments. Each function takes what validate() has accepted.
#pragma once

#include "harken/harken.h"

namespace harken {

void check_overlap(const harken_forward_args& args, const harken_options& options);
void check_overlap(const harken_backward_args& args, const harken_options& options);
void check_overlap(const harken_kvcache_args& args, const harken_options& options);
void check_overlap(const harken_scatter_args& args);
void check_overlap(const harken_merge_args& args);

}  // namespace harken
