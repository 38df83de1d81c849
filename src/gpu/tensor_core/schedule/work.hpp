// How a problem is cut into work items, and their order. Integers only, so it is tested on the CPU.
//
// The queries of one sequence that share a KV head (a GQA group) are packed into a unit, with row = token * group size
// + head in the group. An item is a tile of a unit's rows against the key tiles that they see. Key tiles sit at
// multiples of their width from the sequence's first key, whatever the storage, which is what keeps a row's bits
// independent of the batch.
#pragma once

#include <bit>
#include <cstdint>

#include "core/sequence.hpp"

namespace harken::tensor_core {

// Rows and items are counted in 32 bits, with room to round up.
inline constexpr int64_t kMaxQueryRows = (int64_t{1} << 32) - (1 << 16);

// Work bound by arithmetic and work bound by memory wait apart, so that they can run side by side.
inline constexpr int kQueues = 2;
inline constexpr int kPrefillQueue = 0;
inline constexpr int kDecodeQueue = 1;

// A unit of at most this many rows is bound by memory.
inline constexpr uint32_t kMostDecodeRows = 64;

// A block keeps the lengths of this many. Reading them again takes microseconds while decoding keeps the memory busy.
inline constexpr int32_t kKeptSequences = 256;

// Room for the partial results of split units. Units that find none left are walked whole.
inline constexpr uint32_t kPartialsPerQueue = 2048;
inline constexpr uint32_t kMostSplitRows = kQueues * kPartialsPerQueue / 2;  // Runs of 8. Each has two chunks or more.

inline constexpr uint32_t kJobClasses = 32;  // See prefixes/plan.hpp.

// A control block. Every call leaves it zeroed.
struct Control {
  uint32_t items_drawn[kQueues];
  uint32_t blocks_done;
  uint32_t has_reporter;
  uint32_t chunks_done[kMostSplitRows];
  // What a kernel leaves for a launch that combines after it.
  uint32_t split_rows;
  uint32_t saw_bad_sequence;
  // With shared prefixes.
  uint32_t job_items_drawn;
  uint32_t jobs[kJobClasses];
};
static_assert(sizeof(Control) <= HARKEN_CONTROL_BYTES);

// Division by a constant as a multiplication, exact for every 32-bit dividend.
class Divider {
 public:
  Divider() = default;
  explicit Divider(uint32_t divisor)
      : divisor_(divisor),
        shift_(static_cast<uint32_t>(std::bit_width(divisor - 1))),
        magic_(static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

  HARKEN_HOST_DEVICE uint32_t divisor() const { return divisor_; }
  HARKEN_HOST_DEVICE uint32_t quotient(uint32_t n) const {
    return static_cast<uint32_t>(((uint64_t{n} * magic_ >> 32) + n) >> shift_);
  }
  HARKEN_HOST_DEVICE uint32_t remainder(uint32_t n) const { return n - quotient(n) * divisor_; }

  // In half the instructions, for a dividend and a divisor below 2^31.
  HARKEN_HOST_DEVICE uint32_t short_quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * magic_ >> 32) + n) >> shift_;
  }

 private:
  uint32_t divisor_ = 1;
  uint32_t shift_ = 0;
  uint32_t magic_ = 1;
};

// For a divisor that only the device knows.
struct DeviceDivider {
  uint32_t value;

  HARKEN_HOST_DEVICE uint32_t divisor() const { return value; }
  HARKEN_HOST_DEVICE uint32_t quotient(uint32_t n) const { return n / value; }
};

// The key tiles that some rows walk, and those among them that every row sees whole.
struct alignas(16) Span {
  Range tiles;
  Range unmasked;
};

// Rows that see no key still walk one masked tile, so that their result needs no code of its own.
HARKEN_HOST_DEVICE Range tiles_holding(Range keys, uint32_t tile_keys) {
  return {static_cast<int32_t>(keys.begin / tile_keys),
          static_cast<int32_t>(larger(keys.end - 1, keys.begin) / tile_keys + 1)};
}

HARKEN_HOST_DEVICE Span span_of_rows(const Sequence& sequence, const Window& window, const Divider& group,
                                     uint32_t first_row, uint32_t rows, uint32_t tile_keys) {
  const uint32_t first_token = group.quotient(first_row);
  if (first_token >= static_cast<uint32_t>(sequence.q_len)) return {};
  const uint32_t last_token = smaller<uint32_t>(group.quotient(first_row + rows - 1), sequence.q_len - 1);
  const Range first = window.visible(sequence.position(static_cast<int32_t>(first_token)), sequence.k_len);
  const Range last = window.visible(sequence.position(static_cast<int32_t>(last_token)), sequence.k_len);
  return {
      tiles_holding({first.begin, last.end}, tile_keys),
      {static_cast<int32_t>((last.begin + tile_keys - 1) / tile_keys), static_cast<int32_t>(first.end / tile_keys)}};
}

HARKEN_HOST_DEVICE uint32_t count_row_tiles(uint32_t tokens, uint32_t group_size, uint32_t tile_rows) {
  return (tokens * group_size + tile_rows - 1) / tile_rows;
}

struct Place {
  uint32_t unit;
  uint32_t row_tile;
};

// Item `index` of `units` units of equal shape. Units go one after another, so that the blocks running together read
// the same keys. Only the last `tail_units` are interleaved, long tiles first, so that the blocks finish together.
template <typename AnyDivider>
HARKEN_HOST_DEVICE Place place_item(uint32_t index, uint32_t units, AnyDivider row_tiles, AnyDivider tail_units) {
  const uint32_t head_units = units - tail_units.divisor();
  const uint32_t head_items = head_units * row_tiles.divisor();
  const bool in_tail = index >= head_items;
  const uint32_t dividend = in_tail ? index - head_items : index;
  const AnyDivider divider = in_tail ? tail_units : row_tiles;
  const uint32_t slow = divider.quotient(dividend);
  const uint32_t fast = dividend - slow * divider.divisor();
  return {in_tail ? head_units + fast : slow, row_tiles.divisor() - 1 - (in_tail ? slow : fast)};
}

// One where the tiles are about equal. Causal tiles average half the longest, so three items a block even that out.
HARKEN_HOST_DEVICE uint32_t count_tail_units(const Sequence& sequence, const Window& window, uint32_t units,
                                             uint32_t row_tiles, uint32_t blocks) {
  const bool level = window.right == Window::kUnbounded || row_tiles <= 1 || sequence.q_len < sequence.k_len / 4;
  return level ? 1 : smaller(units, 3 * blocks / row_tiles + 1);
}

// The tail's units take turns, so their K and V must stay in L2 together. At head size 256 and 1,024 tokens, a tail
// that outgrows it costs a sixth of the call. The blocks still get over an item each, or they would not finish
// together.
inline uint32_t fit_tail_in_cache(uint32_t tail_units, uint64_t unit_bytes, uint32_t row_tiles, uint32_t blocks) {
  constexpr uint64_t kMostTailBytes = 12 << 20;
  const auto fitting = static_cast<uint32_t>(kMostTailBytes / larger<uint64_t>(unit_bytes, 1));
  return smaller(tail_units, larger(fitting, blocks / larger(row_tiles, 1U) + 4));
}

// The plan for a batch of equal sequences of one chunk each, which the host can make.
struct EvenBatch {
  uint32_t items = 0;  // Zero for any other batch.
  uint32_t units = 0;
  Divider heads, row_tiles, tail_units;
};

// About the key tiles of a sequence's average item.
HARKEN_HOST_DEVICE uint32_t item_cost(const Sequence& sequence, const Window& window, uint32_t tile_keys) {
  const uint32_t reach = static_cast<uint32_t>(window.left) + static_cast<uint32_t>(window.right);
  const int32_t unseen = window.right == 0 ? smaller(sequence.q_len, sequence.k_len) / 2 : 0;
  return smaller<uint32_t>(sequence.k_len - unseen, reach) / tile_keys + 1;
}

// The sequences that a launch takes, by the rows of their units. To it the others have no queries.
struct LaunchShare {
  uint32_t least_rows = 0;
  uint32_t most_rows = UINT32_MAX;

  HARKEN_HOST_DEVICE Sequence of(Sequence sequence, uint32_t group_size) const {
    const uint32_t rows = sequence.q_len * group_size;
    if (rows < least_rows || rows > most_rows) sequence.q_len = 0;
    return sequence;
  }
};

// What the schedule needs to know of a sequence. Costs only steer it, so a sum of them may wrap.
struct Load {
  int queue;
  uint32_t units;  // Over all KV heads, a long one counting once for each tile of rows.
  uint32_t cost;   // Of one of them.
};

HARKEN_HOST_DEVICE Load load_of(const Problem& problem, const Sequence& sequence, uint32_t group_size,
                                uint32_t tile_rows, uint32_t tile_keys) {
  return {sequence.q_len * group_size <= kMostDecodeRows ? kDecodeQueue : kPrefillQueue,
          problem.k.heads * count_row_tiles(sequence.q_len, group_size, tile_rows),
          item_cost(sequence, problem.window, tile_keys)};
}

// Sequences are handed out by class, the highest first. Items of up to four tiles are not worth a class of their own.
HARKEN_HOST_DEVICE int cost_class(uint32_t cost) { return floor_log2((cost - 1) / 2 | 1); }

// The blocks of a mixed batch that start on decoding, so that the memory is busy throughout. Prefill gets a little more
// than its share: its items are long, and should not be the last to end.
HARKEN_HOST_DEVICE uint32_t count_decoders(uint32_t decode_cost, uint32_t prefill_cost, uint32_t blocks) {
  const uint32_t scale = (decode_cost / 2 + prefill_cost / 2) / 4096 + 1;  // Keeps the product in 32 bits.
  const uint32_t decoding = 3 * (decode_cost / scale);
  return blocks * decoding / (decoding + 4 * (prefill_cost / scale) + 1);
}

// Whether a unit would outlast the others by more than `slack`, starting with `cost_left` to do in its queue.
HARKEN_HOST_DEVICE bool ends_later_than(uint32_t slack, uint32_t cost, uint32_t cost_left, uint32_t blocks) {
  return cost > larger(slack, 4U) && (cost - slack) * blocks > cost_left;
}

// A split costs microseconds, and a block speeds up as the others finish, so some lateness is better left alone. Less
// is, behind split units, since their items are short and end together.
HARKEN_HOST_DEVICE bool would_end_late(uint32_t cost, uint32_t cost_left, bool starts_at_once, bool follows_split,
                                       uint32_t blocks) {
  return ends_later_than(starts_at_once ? cost / 4 : follows_split ? 4 : 16, cost, cost_left, blocks);
}

// With large heads a tile takes longer, and what a split costs is the traffic of its partials, which grows with the
// rows.
HARKEN_HOST_DEVICE uint32_t large_head_slack(int queue, uint32_t tile_keys) {
  return (queue == kDecodeQueue ? 512 : 1536) / tile_keys;
}

// Whether a unit would outlast the others even if it went first.
HARKEN_HOST_DEVICE bool is_too_long(uint32_t cost, uint32_t queue_cost, uint32_t blocks) {
  return would_end_late(cost, queue_cost, true, false, blocks);
}

// Sorts a decoding batch, the largest key first: by the cost of a sequence's items, so that the small ones level the
// end, and then by the cost of a whole unit, so that the longest combines are not the last. No two sequences are equal.
HARKEN_HOST_DEVICE uint32_t order_key(uint32_t item_cost, uint32_t unit_cost, uint32_t sequence) {
  constexpr uint32_t kMostCost = 4095;
  return (smaller(item_cost, kMostCost) * (kMostCost + 1) + smaller(unit_cost, kMostCost)) * kKeptSequences +
         (kKeptSequences - 1 - sequence);
}

// One bit for each of a lane's scores in a row that lies left of `column`. Lane `quad_lane` of the row's four holds
// columns 8j + 2 * quad_lane and the next, as bits 2j and 2j + 1.
template <typename Bits>
HARKEN_HOST_DEVICE Bits scores_left_of(int32_t column, int32_t quad_lane, int32_t tile_keys) {
  const int32_t shifted = larger(clamped(column, 0, tile_keys) - 2 * quad_lane, 0);
  const int32_t count = shifted / 8 * 2 + smaller(shifted % 8, 2);
  return count >= static_cast<int32_t>(8 * sizeof(Bits)) ? ~Bits{0} : (Bits{1} << count) - 1;
}

}  // namespace harken::tensor_core
