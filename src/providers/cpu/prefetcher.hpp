// Asks for the next rows of K or V from inside the work on the present ones, as a CPU cannot guess the next page.
//
// An even pace matters: a core stalls once a few dozen lines are on their way, and memory idles in every pause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "providers/cpu/tiles.hpp"

namespace harken::cpu::HARKEN_ISA {

inline constexpr int kBurstLines = 4;
inline constexpr int64_t kBurstBytes = kBurstLines * kLineBytes;
inline constexpr int kToSecondLevel = 2;  // Of cache, as __builtin_prefetch names it.

// So many keys of all a unit's heads, and the next as many, about fill the first level of cache.
inline constexpr int kRunKeys = smaller(kPanel, 16);

// A queue of the memory that is about to be read. It holds up to two tiles of K or V.
class Prefetcher {
 public:
  explicit Prefetcher(Span* spans) : spans_(spans) {}

  void clear() {
    touched_ = next_ = newest_ = end_ = spans_;
    at_ = span_end_ = nullptr;
    allowed_ = 0;
  }

  // Queues the keys that `tile` has located, a run of keys in all the heads at a time.
  template <typename Type>
  [[gnu::noinline]] void push(const TileRows<Type>& tile, int32_t heads) {
    keep_newest();
    if (!tile.contiguous()) return;
    const Range keys = tile.keys();
    const int64_t step = tile.head_bytes();
    const int32_t passes = step == tile.row_bytes() ? 1 : heads;
    const int64_t bytes = tile.row_bytes() * heads / passes;
    const bool joins = tile.key_bytes() == bytes || bytes > Span::kMostBytes;
    const int32_t together = passes == 1 ? kTileKeys : kRunKeys;
    for (int32_t first = round_down(keys.begin, together); first < keys.end; first += together) {
      const Range run = intersection(keys, {first, first + together});
      for (int32_t pass = 0; pass < passes; ++pass) {
        const std::byte* const* rows = tile.rows() + run.begin;
        joins ? append_joined(rows, run.size(), pass * step, bytes) : append(rows, run.size(), pass * step, bytes);
      }
    }
  }

  // These three are for one KV head, and allow all that they queue. The first takes a tile of any unit.
  template <typename Type>
  void push_tile(TileRows<Type>& rows, const Unit& unit, const TileKeys& tile) {
    if (tile.filled.empty()) return;
    rows.locate(unit, tile, tile.filled);
    push(rows, 1);
    allow(tile.filled.size() * rows.row_bytes());
  }

  // A unit's first rows in a tensor like q. They join the last tile.
  [[gnu::noinline, gnu::flatten]] void push_queries(const Rows& tensor, harken_dtype dtype, const Unit& unit,
                                                    int32_t group) {
    const Sequence& sequence = unit.sequence;
    const int64_t first =
        tensor.offset(sequence.q_page, sequence.q_begin + unit.first_row / group, int64_t{unit.kv_heads.begin} * group);
    append_rows(tensor, dtype, first, unit.head_rows, unit.first_row % group, group);
  }

  // Likewise, the first of some keys in a tensor like k that has no pages.
  [[gnu::noinline, gnu::flatten]] void push_keys(const Rows& tensor, harken_dtype dtype, const Unit& unit, Range keys) {
    const Sequence& sequence = unit.sequence;
    append_rows(tensor, dtype, tensor.offset(sequence.k_page, sequence.k_begin + keys.begin, unit.kv_heads.begin),
                keys.size(), 0, 1);
  }

  // Lets so many more bytes of the queue be asked for.
  void allow(int64_t bytes) { allowed_ += bytes; }
  int64_t allowed() const { return allowed_; }

  // Whether anything was left to ask for. `bytes` is a constant.
  template <int kLocality = kDecodeLocality>
  [[gnu::always_inline]] bool ask(int64_t bytes) {
    if (!has_more()) return false;
#pragma GCC unroll 8
    for (int64_t byte = 0; byte < bytes; byte += kLineBytes) __builtin_prefetch(at_ + byte, 0, kLocality);
    at_ += bytes;
    return true;
  }

  // For rows that are a whole tile's work away.
  void ask_far(int64_t bytes) {
    constexpr int64_t kStep = 2 * kLineBytes;  // A whole burst would overshoot a short row.
    while (bytes > 0 && ask<kToSecondLevel>(kStep)) bytes -= kStep;
  }

  // A burst for the caller to ask for. If none is left it is memory that is in cache, which spares the caller a branch.
  [[gnu::always_inline]] const std::byte* take_burst() {
    if (!has_more()) return reinterpret_cast<const std::byte*>(spans_);
    at_ += kBurstBytes;
    return at_ - kBurstBytes;
  }

  // Asks for all that is allowed, and looks further ahead for jumps.
  void catch_up() {
    for (bool more = true; more;) more = ask(kBurstBytes);
    if (touched_ - next_ < kTouchedSpans) touch_jumps();
  }

 private:
  static constexpr int kTouchedSpans = 16;

  // The address that follows a jump takes longest to translate, and the core waits for it. Several share one wait.
  void touch_jumps() {
    const Span* span = larger(touched_, next_) + 1;
    for (touched_ = next_ + smaller<int64_t>(end_ - next_, int64_t{3} * kTouchedSpans); span < touched_; ++span) {
      const uintptr_t distance = reinterpret_cast<uintptr_t>(span->start) - reinterpret_cast<uintptr_t>(span[-1].start);
      if (distance > Span::kMostBytes) __builtin_prefetch(span->start, 0, kToSecondLevel);
    }
  }

  // Makes room for a tile, by dropping whatever is left of all but the last.
  void keep_newest() {
    const Span* kept = larger(next_, newest_);
    std::memmove(spans_, kept, (end_ - kept) * sizeof(Span));
    touched_ = spans_ + larger<int64_t>(touched_ - kept, 0);
    newest_ = end_ = spans_ + (end_ - kept);
    next_ = spans_;
  }

  // `bytes` from `offset` on, of each of some rows.
  void append(const std::byte* const* rows, int32_t count, int64_t offset, int64_t bytes) {
    for (int32_t row = 0; row < count; ++row) end_[row] = {rows[row] + offset, static_cast<int32_t>(bytes)};
    end_ += count;
  }

  // The same, with rows that touch joined, and then cut into spans.
  void append_joined(const std::byte* const* rows, int32_t count, int64_t offset, int64_t bytes) {
    for (int32_t first = 0, end = 1; first < count; first = end++) {
      while (end < count && rows[end] == rows[end - 1] + bytes) ++end;
      const int64_t joined = (end - first) * bytes;
      for (int64_t byte = 0; byte < joined; byte += Span::kMostBytes) {
        *end_++ = {rows[first] + offset + byte,
                   static_cast<int32_t>(smaller<int64_t>(joined - byte, Span::kMostBytes))};
      }
    }
  }

  // `group` heads of one token after another. More rows than a tile has keys would crowd the cache.
  void append_rows(const Rows& tensor, harken_dtype dtype, int64_t token, int32_t count, int64_t head, int32_t group) {
    if (tensor.column_stride != 1) return;
    const auto* data = static_cast<const std::byte*>(tensor.data);
    const int64_t size = dtype_bytes(dtype), bytes = tensor.columns * size;
    count = smaller(count, kTileKeys);
    for (int32_t row = 0; row < count; ++row) {
      end_[row] = {data + (token + head * tensor.head_stride) * size, static_cast<int32_t>(bytes)};
      if (++head == group) head = 0, token += tensor.row_stride;
    }
    end_ += count;
    allow(count * bytes);
  }

  [[gnu::always_inline]] bool has_more() {
    if (__builtin_expect(at_ < span_end_, 1)) return true;
    if (allowed_ <= 0 || next_ == end_) return false;
    advance();
    return true;
  }

  [[gnu::always_inline]] void advance() {
    const Span span = *next_++;
    if (span.start != span_end_) at_ = span.start;  // Else the last burst may have run on into this span.
    span_end_ = span.start + span.bytes;
    allowed_ -= span.bytes;
    // This starts the CPU's own prefetcher on the next page of memory before its turn comes.
    if (span.bytes < Span::kMostBytes || next_ == end_) return;
#pragma GCC unroll 4
    for (int line = 0; line < kBurstLines; ++line)
      __builtin_prefetch(next_->start + line * kLineBytes, 0, kToSecondLevel);
  }

  Span* const spans_;
  const Span* next_ = spans_;
  const Span* newest_ = spans_;   // Where the last tile begins.
  const Span* touched_ = spans_;  // Where touch_jumps has come to.
  Span* end_ = spans_;
  const std::byte* at_ = nullptr;
  const std::byte* span_end_ = nullptr;
  int64_t allowed_ = 0;
};

// The `meanwhile` of a piece of work, which asks for one byte for every kShare that it consumes.
template <int kShare>
struct Paced {
  Prefetcher& prefetcher;

  [[gnu::always_inline]] void operator()(int64_t consumed) const {
    prefetcher.ask(larger(consumed / kShare, kLineBytes));
  }
};

// A finer pace, for work that reads whole bursts' worth of lines: it asks for one with each that it reads.
template <typename Type>
class LinePaced {
 public:
  explicit LinePaced(Prefetcher& prefetcher) : prefetcher_(prefetcher) {}

  // `index` counts the lines that are read.
  [[gnu::always_inline]] void operator()(int index, const std::byte* line) {
    if (index % kBurstLines == 0) burst_ = prefetcher_.take_burst();
    __builtin_prefetch(burst_ + index % kBurstLines * kLineBytes, 0, kDecodeLocality);
    // Much of a run has left the first level of cache again by its turn. float16 is too busy converting to gain.
    if constexpr (!std::is_same_v<Type, Float16>) __builtin_prefetch(line + 2 * kLineBytes);
    asm volatile("");  // GCC would else bunch the prefetches together.
  }

 private:
  Prefetcher& prefetcher_;
  const std::byte* burst_ = nullptr;
};

}  // namespace harken::cpu::HARKEN_ISA
