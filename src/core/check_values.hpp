// The checks that read a call's lengths, page tables and slots. They throw Failure at the first bad value.
#pragma once

#include <string>

#include "core/provider.hpp"
#include "core/validate.hpp"

namespace harken {

// For values in host memory. `work` is what validate() made of the call.
void check_values(const Call& call, const Work& work);

// Copies them from the device first, and so waits for the stream.
void check_device_values(const Call& call, const Platform& platform, void* stream);

// What a message expects of a cache's length, and why.
std::string cache_length_limit(const Problem& problem, const Call& call);

}  // namespace harken
