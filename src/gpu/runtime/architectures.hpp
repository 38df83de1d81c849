// Whether a build has code for a chip, where a vendor's code runs only on the chips that it was compiled for.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

namespace harken::gpu {

inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// `built` has commas between architectures. AMD's names may end in features, as in gfx90a:sramecc+:xnack-, and the
// chip must have those that the code names. If either argument is empty, nothing speaks against the chip.
inline bool has_code_for(const std::string& built, const std::string& chip) {
  if (built.empty() || chip.empty()) return true;
  const auto offered = split(chip, ':');
  const auto is_offered = [&](const std::string& part) { return std::count(offered.begin(), offered.end(), part) > 0; };
  for (const std::string& architecture : split(built, ',')) {
    const auto needed = split(architecture, ':');
    if (std::all_of(needed.begin(), needed.end(), is_offered)) return true;
  }
  return false;
}

}  // namespace harken::gpu
