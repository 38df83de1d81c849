#include "core/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace harken {
namespace {

using Wide = __int128;

// In bytes. No memory is so large that the limit matters, and it keeps sums from overflowing.
int64_t step_of(const Argument& tensor, int axis) {
  constexpr int64_t kMostStride = int64_t{1} << 57;
  return std::abs(clamped(tensor.stride(axis), -kMostStride, kMostStride)) * tensor.element_bytes();
}

// The sums of some steps, each taken from zero to `most` times.
class Sums {
 public:
  void add(int64_t step, Wide most) {
    if (step == 0 || most == 0) return;
    int place = 0;
    while (place < count_ && terms_[place].step > step) ++place;
    if (terms_[place].step != step) {
      std::copy_backward(terms_.begin() + place, terms_.begin() + count_, terms_.begin() + count_ + 1);
      terms_[place] = {step};
      ++count_;
    }
    terms_[place].most += most;
  }

  bool include(Wide sum) {
    for (int place = count_ - 1; place >= 0; --place) {
      Term& term = terms_[place];
      term.reach = terms_[place + 1].reach + term.step * term.most;
      term.divisor = std::gcd(terms_[place + 1].divisor, term.step);
    }
    // The larger steps move by multiples of their common divisor, and the smaller ones must make up the rest.
    int64_t divisor = 0;
    for (int place = 0; place < count_; ++place) {
      divisor = std::gcd(divisor, terms_[place].step);
      if (sum % divisor > terms_[place + 1].reach) return false;
    }
    return search(0, sum);
  }

 private:
  struct Term {
    int64_t step = 0;
    Wide most = 0;
    Wide reach = 0;  // The greatest sum of this term and the later ones, and what divides them all.
    int64_t divisor = 0;
  };

  // Large steps first. In the usual nested layouts each then has one or two counts that the rest could complete.
  bool search(int place, Wide sum) {  // NOLINT(misc-no-recursion): as deep as the tensors have axes.
    if (place == count_) return sum == 0;
    const Term& term = terms_[place];
    if (sum < 0 || sum > term.reach || sum % term.divisor != 0) return false;
    for (Wide count = smaller(sum / term.step, term.most); count >= 0; --count) {
      const Wide rest = sum - count * term.step;
      if (rest > terms_[place + 1].reach) break;
      if (--tries_left_ < 0 || search(place + 1, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * HARKEN_MAX_RANK + 2> terms_;  // The steps descend, and a term of zeros follows the last.
  int count_ = 0;
  int tries_left_ = 1 << 20;
};

// The quick proof that elements are apart: each step passes all that the smaller ones reach.
bool is_nested(const Argument& tensor) {
  std::array<std::pair<int64_t, int64_t>, HARKEN_MAX_RANK> axes{};  // Steps, and how often each is taken.
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    axes[HARKEN_MAX_RANK - 1 - axis] = {step_of(tensor, axis), tensor.size(axis) - 1};
  }
  if (!std::ranges::is_sorted(axes)) std::ranges::sort(axes);
  Wide reach = 0;
  for (const auto& [step, most] : axes) {
    if (most > 0 && step <= reach) return false;
    reach += Wide{step} * most;
  }
  return true;
}

}  // namespace

ByteSpan::ByteSpan(const Argument& tensor) {
  if (!tensor.given() || tensor.empty()) return;
  begin = reinterpret_cast<uintptr_t>(tensor.data());
  end = begin + tensor.element_bytes();
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const Wide reach = Wide{step_of(tensor, axis)} * (tensor.size(axis) - 1);
    tensor.stride(axis) < 0 ? begin -= reach : end += reach;
  }
}

// A byte of both lies some steps above a's lowest, and some below b's highest.
bool overlap(const Argument& a, const Argument& b) {
  const ByteSpan span_a(a), span_b(b);
  if (!span_a.meets(span_b)) return false;
  Sums sums;
  for (const Argument* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank(); ++axis) sums.add(step_of(*tensor, axis), tensor->size(axis) - 1);
    sums.add(1, tensor->element_bytes() - 1);
  }
  return sums.include(span_b.end - 1 - span_a.begin);
}

// Two elements first differ along some axis. Steps forward along it are then undone by steps either way along later
// ones.
bool overlaps_itself(const Argument& tensor) {
  if (!tensor.given() || tensor.empty() || is_nested(tensor)) return false;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) == 1) continue;
    Sums sums;
    Wide sum = -step_of(tensor, axis);
    sums.add(step_of(tensor, axis), tensor.size(axis) - 2);
    for (int later = axis + 1; later < tensor.rank(); ++later) {
      sums.add(step_of(tensor, later), 2 * Wide{tensor.size(later) - 1});
      sum += Wide{step_of(tensor, later)} * (tensor.size(later) - 1);
    }
    if (sums.include(sum)) return true;
  }
  return false;
}

}  // namespace harken
