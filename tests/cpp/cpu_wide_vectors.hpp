// AVX-512's shapes with portable operations, so that they are tested on any x86 CPU.
#pragma once

namespace harken::cpu::wide_vectors {

inline constexpr int kLanes = 16;
inline constexpr int kBlockRows = 8;

}  // namespace harken::cpu::wide_vectors

#include "providers/cpu/isa/portable.hpp"
