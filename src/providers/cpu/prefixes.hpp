// share_prefixes: finds the tiles of keys that several sequences have in the same pages.
//
// Those sequences' keys are cut into stretches, over each of which the same sequences share every tile. A stretch takes
// up its rows' softmax where the one before left it, so each row's sums are those of a call that shares nothing.
#pragma once

#include <memory>
#include <vector>

#include "providers/cpu/work.hpp"

namespace harken::cpu {

class SharedPrefixes {
 public:
  explicit SharedPrefixes(const Problem& problem);

  // A round's stretches have no sequence in common, and need the earlier rounds' to be done. The last round has the
  // rest of every sequence. There are no rounds if nothing is shared.
  const std::vector<std::vector<Stretch>>& rounds() const { return rounds_; }

 private:
  std::vector<std::vector<Stretch>> rounds_;
  std::vector<Member> members_;
  std::unique_ptr<float[]> states_;
};

// For the stretches that several sequences share, of which no mask hides a key.
Problem without_masks(Problem problem);

}  // namespace harken::cpu
