// Asks for the next rows of K or V from inside the work on the present ones, as a CPU cannot guess the next page.
//
// An even pace matters: a core stalls once a few dozen lines are on their way, and memory idles in every pause.
#pragma once

#include <cstddef>
#include <cstdint>

#include "providers/cpu/tiles.hpp"

namespace harken::cpu::HARKEN_ISA {

inline constexpr int64_t kBurstBytes = 4 * kLineBytes;
inline constexpr int kToSecondLevel = 2;  // Of cache, as __builtin_prefetch names it.

class Prefetcher {
 public:
  Prefetcher() = default;

  // `later` is null, or has as many rows as `keys`. Of those, only the start of each page of memory is asked for. That
  // has its address translated, and the CPU's own prefetcher started, before its turn comes.
  template <typename Type>
  Prefetcher(const TileRows<Type>& tile, Range keys, int32_t heads, const std::byte* const* later = nullptr) {
    if (keys.empty() || !tile.contiguous()) return;
    const bool adjacent = tile.head_bytes() == tile.row_bytes();
    rows_ = tile.rows() + keys.begin;
    later_ = later;
    count_ = keys.size();
    bytes_ = tile.row_bytes() * (adjacent ? heads : 1);
    step_ = tile.head_bytes();
    passes_ = adjacent ? 1 : heads;
  }

  // Whether anything was left to ask for. `bytes` is a constant.
  template <int kLocality = kDecodeLocality>
  [[gnu::always_inline]] bool ask(int64_t bytes) {
    while (__builtin_expect(left_ <= 0, 0)) {
      if (!advance()) return false;
    }
#pragma GCC unroll 8
    for (int64_t byte = 0; byte < bytes; byte += kLineBytes) __builtin_prefetch(at_ + byte, 0, kLocality);
    at_ += bytes;
    left_ -= bytes;
    return true;
  }

  // For rows that are a whole tile's work away.
  void ask_far(int64_t bytes) {
    while (bytes > 0 && ask<kToSecondLevel>(kBurstBytes)) bytes -= kBurstBytes;
  }

  void finish() {
    for (bool more = true; more;) more = ask(kBurstBytes);
  }

 private:
  [[gnu::always_inline]] bool advance() {
    if (next_ == count_) {
      if (passes_ <= 1) return false;
      --passes_;
      next_ = 0;
      offset_ += step_;
    }
    if (later_ != nullptr) start_page(later_[next_] + offset_);
    const std::byte* row = rows_[next_++] + offset_;
    // The last burst may have run on into this row.
    if (row != at_ + left_) at_ = row, left_ = 0;
    left_ += bytes_;
    return true;
  }

  [[gnu::always_inline]] void start_page(const std::byte* row) {
    constexpr uintptr_t kPageBytes = 4096;
    const uintptr_t page = reinterpret_cast<uintptr_t>(row) / kPageBytes;
    if (page == started_page_) return;
    started_page_ = page;
#pragma GCC unroll 8
    for (int64_t byte = 0; byte < kBurstBytes; byte += kLineBytes) __builtin_prefetch(row + byte, 0, kToSecondLevel);
  }

  const std::byte* at_ = nullptr;
  int64_t left_ = 0;
  const std::byte* const* rows_ = nullptr;
  const std::byte* const* later_ = nullptr;
  uintptr_t started_page_ = 0;
  int32_t next_ = 0;
  int32_t count_ = 0;
  int32_t passes_ = 0;
  int64_t bytes_ = 0;
  int64_t offset_ = 0;
  int64_t step_ = 0;
};

// The `meanwhile` of a piece of work, which asks for one byte for every kShare that it consumes.
template <int kShare>
struct Paced {
  Prefetcher& prefetcher;

  [[gnu::always_inline]] void operator()(int64_t consumed) const {
    prefetcher.ask(larger(consumed / kShare, kLineBytes));
  }
};

}  // namespace harken::cpu::HARKEN_ISA
