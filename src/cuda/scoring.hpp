// How a kernel turns q.k into a logit.
#pragma once

#include <cfloat>
#include <numbers>

#include "core/problem.hpp"

namespace harken::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;

struct Scoring {
  // A kernel with modifiers first multiplies q.k by `inner`, and then caps and biases it.
  float inner = 1;
  float softcap = 0;
  // The logit is `scale` times the score that results. It is positive, so the largest score has the largest logit.
  float scale = 1;
  float scale_log2 = kLog2E;
};

// The plain kernel folds the scale into its exponent, which needs a positive one far from the ends of fp32.
inline bool needs_modifiers(const Problem& problem) {
  return problem.softcap > 0 || problem.alibi_slopes.data != nullptr || problem.scale < 0x1p-60F ||
         problem.scale > 0x1p60F;
}

// ALiBi's slopes are divided by `scale`, so with them only a moderate scale goes there.
inline Scoring make_scoring(const Problem& problem) {
  const bool is_moderate = problem.softcap == 0 && problem.scale >= 0x1p-16F && problem.scale <= 0x1p16F;
  if (is_moderate || !needs_modifiers(problem)) return {.scale = problem.scale, .scale_log2 = problem.scale * kLog2E};
  const float inner = problem.softcap > 0 ? problem.scale / problem.softcap : problem.scale;
  return {.inner = clamped(inner, -FLT_MAX, FLT_MAX), .softcap = problem.softcap};
}

}  // namespace harken::cuda
