// How the backward pass is cut into items, and their order. Integers only, so it is tested on the CPU.
//
// An item is a tile of one KV head's keys, whose dk and dv stay in registers. It takes a step for each tile of queries
// that sees them and each head of the group, and every step adds to dq in the workspace. Key tiles start at the first
// key in use, so no key that is hidden from all queries is ever loaded.
#pragma once

#include <cstdint>

#include "gpu/tensor_core/schedule/work.hpp"

namespace harken::tensor_core {

// How the sums of dq lie in a slab of 64 columns: in the order that a kernel adds to them fastest.
enum class SumOrder : int32_t { kRows, kFragments };

// These give the place of a row's piece of eight columns. Here rows are whole, for bulk additions, and their pieces are
// permuted so that four rows meet every bank of shared memory.
template <typename Row>
HARKEN_HOST_DEVICE constexpr Row row_order(Row row, uint32_t piece) {
  return row * 64 + (piece ^ row % 4) * 8;
}

// Here every second row of eight lies together, so that a fragment's additions go to one line.
template <typename Row>
HARKEN_HOST_DEVICE constexpr Row fragment_order(Row row, uint32_t piece) {
  return row / 8 * 512 + piece * 64 + row % 2 * 32 + row % 8 / 2 * 8;
}

struct BackwardTiling {
  int rows;  // Queries in a step.
  int keys;
  int blocks;  // That the device runs at once.
  SumOrder order = SumOrder::kRows;
  int longest_chain = 0;  // In key tiles, or zero if the kernel has none. See Backward::chains_dq.
};

struct KeyTile {
  int32_t sequence;
  int32_t kv_head;
  int32_t index;
};

// A sequence with its queries and keys swapped: `visible` then gives the queries that see a key.
HARKEN_HOST_DEVICE Range queries_seeing(const Sequence& sequence, const Window& window, int32_t key) {
  return Window{window.right, window.left}.visible(key - (sequence.k_len - sequence.q_len), sequence.q_len);
}

HARKEN_HOST_DEVICE uint32_t count_key_tiles(const Sequence& sequence, const Window& window, int32_t tile_keys) {
  return divide_up(sequence.keys_in_use(window).size(), tile_keys);
}

// Step s is for row tile s / group size and head s % group size. Steps are taken from the last to the first, so that
// under a causal mask all tiles of a head start on the same queries, and find them in L2.
struct alignas(16) BackwardItem {
  BackwardItem() = default;
  HARKEN_HOST_DEVICE BackwardItem(const Sequence& sequence, Range keys, int32_t kv_head)
      : sequence(sequence), keys(keys), kv_head(kv_head), part(0), first_step(0), continues(false), first_entry(0) {}

  Sequence sequence;
  Range keys;  // Empty when no work is left.
  Range steps;
  Range unmasked;  // The steps in which every query sees every key of a whole tile.
  int32_t kv_head;
  int32_t part;         // Which share of the tile's steps these are.
  int32_t first_step;   // Of that share. If it is before `steps`, the block's next item goes on with it.
  bool continues;       // From the block's last item, to whose dk and dv it adds its own.
  int64_t first_entry;  // Of its list, if it has one: see step_lists.hpp.

  // It takes at most `most_steps` of its share of the tile's steps, and its continuations the rest.
  HARKEN_HOST_DEVICE void take_share(Range all, uint32_t own_part, uint32_t parts, int32_t most_steps) {
    const auto share = static_cast<int32_t>(divide_up<uint32_t>(all.size(), parts));
    part = static_cast<int32_t>(own_part);
    steps.end = larger(all.end - part * share, all.begin);
    first_step = larger(steps.end - share, all.begin);
    steps.begin = larger(steps.end - most_steps, first_step);
  }

  HARKEN_HOST_DEVICE bool has_continuation() const { return first_step < steps.begin; }

  HARKEN_HOST_DEVICE void become_continuation(int32_t most_steps) {
    steps = {larger(steps.begin - most_steps, first_step), steps.begin};
    continues = true;
  }
};

HARKEN_HOST_DEVICE BackwardItem backward_item(const Problem& problem, KeyTile tile, const BackwardTiling& tiling,
                                              uint32_t part, uint32_t parts, int32_t most_steps) {
  const Sequence sequence = resolve_sequence(problem, tile.sequence);
  const int32_t first_key = sequence.keys_in_use(problem.window).begin + tile.index * tiling.keys;
  const int32_t keys = smaller(sequence.k_len - first_key, tiling.keys);
  const Range first = queries_seeing(sequence, problem.window, first_key);
  const Range last = queries_seeing(sequence, problem.window, first_key + keys - 1);

  const int32_t group = problem.group_size();
  const int32_t begin = first.begin / tiling.rows * group, end = divide_up(last.end, tiling.rows) * group;
  // Rows past the last query are zeros, which need no mask.
  const Range unmasked = {divide_up(last.begin, tiling.rows) * group,
                          first.end == sequence.q_len ? end : first.end / tiling.rows * group};
  BackwardItem item = {sequence, {first_key, first_key + keys}, tile.kv_head};
  item.unmasked = keys == tiling.keys ? unmasked : Range{};
  item.take_share({begin, end}, part, parts, most_steps);
  return item;
}

// The steps in which some query sees one of `keys`, which count from the item's first key.
HARKEN_HOST_DEVICE Range steps_seeing(const BackwardItem& item, const Window& window, int32_t group_size, Range keys,
                                      int32_t tile_rows) {
  const int32_t end = smaller(keys.end, item.keys.size());
  if (end <= keys.begin) return {};
  return {queries_seeing(item.sequence, window, item.keys.begin + keys.begin).begin / tile_rows * group_size,
          divide_up(queries_seeing(item.sequence, window, item.keys.begin + end - 1).end, tile_rows) * group_size};
}

// How many key tiles add to a row tile's dq before this item's, if they go in ascending order.
HARKEN_HOST_DEVICE uint32_t tiles_adding_before(const BackwardItem& item, const Window& window, int32_t first_query,
                                                uint32_t tile_keys) {
  const Sequence& sequence = item.sequence;
  const int32_t first_seen = window.visible(sequence.position(first_query), sequence.k_len).begin;
  return divide_up<uint32_t>(larger(item.keys.begin - first_seen, 0), tile_keys);
}

// The steps that an item has in common with the key tiles before it, and with those after it.
struct SharedSteps {
  int32_t earlier_end;
  int32_t later_begin;

  HARKEN_HOST_DEVICE bool is_first_in(int32_t step) const { return step >= earlier_end; }
  HARKEN_HOST_DEVICE bool is_last_in(int32_t step) const { return step < later_begin; }
};

HARKEN_HOST_DEVICE SharedSteps shared_steps(const BackwardItem& item, const Window& window, int32_t group_size,
                                            int32_t tile_rows) {
  const Sequence& sequence = item.sequence;
  SharedSteps steps = {0, INT32_MAX};
  if (item.keys.begin > sequence.keys_in_use(window).begin)
    steps.earlier_end = divide_up(queries_seeing(sequence, window, item.keys.begin - 1).end, tile_rows) * group_size;
  if (item.keys.end < sequence.k_len)
    steps.later_begin = queries_seeing(sequence, window, item.keys.end).begin / tile_rows * group_size;
  return steps;
}

// The queries that see an item's key `own` are these plus `own`, but for some that the sequence does not have.
HARKEN_HOST_DEVICE Range band_of(const BackwardItem& item, const Window& window, const BackwardTiling& tiling) {
  const int64_t diagonal = item.keys.begin - (item.sequence.k_len - item.sequence.q_len);
  const int64_t past_all = int64_t{item.sequence.q_len} + tiling.rows;
  return {static_cast<int32_t>(larger<int64_t>(diagonal - window.right, -tiling.keys)),
          static_cast<int32_t>(smaller<int64_t>(diagonal + window.left + 1, past_all))};
}

// The steps in which every query sees all of `keys`, which count from the item's first key.
HARKEN_HOST_DEVICE Range steps_seeing_all(const BackwardItem& item, Range band, int32_t group_size, Range keys,
                                          int32_t tile_rows) {
  if (keys.end > item.keys.size()) return {};
  return {divide_up(larger(band.begin + keys.end - 1, 0), tile_rows) * group_size,
          larger(band.end + keys.begin, 0) / tile_rows * group_size};
}

// How many items after a head's key tile the next one should be drawn if dq is chained, so that it runs a step behind.
// If it is closer, it waits for that tile's additions. If it is further, their sums and queries have left L2, which has
// room for two steps of a small head.
HARKEN_HOST_DEVICE uint32_t chain_spacing(const Sequence& sequence, const Window& window, int32_t group_size,
                                          const BackwardTiling& tiling, bool is_small_head) {
  const Range keys = sequence.keys_in_use(window);
  if (keys.empty()) return 1;
  const Range queries = queries_seeing(sequence, window, keys.begin + keys.size() / 2);
  const uint32_t steps = (queries.size() / tiling.rows + 1) * group_size;
  return larger((is_small_head ? 2 : 1) * tiling.blocks / steps, 1U);
}

// The order of the key tiles of some equal heads. A head's tiles always ascend, so an item that waits at a semaphore
// waits for one that has started. Heads go one after another, to share queries in L2, but for some reasons to
// interleave.
class TileOrder {
 public:
  // `tiles_after` are those of the sequences that follow. `spacing` is the least between two tiles of a head.
  HARKEN_HOST_DEVICE TileOrder(uint32_t heads, uint32_t tiles, uint32_t tiles_after, uint32_t blocks, uint32_t spacing,
                               bool is_deterministic)
      // In a deterministic pass each tile waits for the one before, and should start a few steps after it.
      : heads_(heads),
        tiles_(tiles),
        spacing_(spacing),
        width_(is_deterministic ? larger(divide_up(3 * blocks, tiles), spacing) : spacing) {
    // The last two tiles of each block go long ones first, so that the blocks finish together.
    const uint32_t last_heads = divide_up(2 * blocks - smaller(tiles_after, 2 * blocks), tiles);
    full_groups_ = (heads - smaller(last_heads, heads)) / width_;
  }

  // A unit is a head, and a row tile here a key tile.
  HARKEN_HOST_DEVICE Place operator[](uint32_t index) const {
    const uint32_t group = smaller(index / (width_ * tiles_), full_groups_);
    const uint32_t first_head = group * width_, within = index - first_head * tiles_;
    const uint32_t width = group < full_groups_ ? width_ : heads_ - first_head;
    const uint32_t longest_run = spacing_ < kRun ? smaller(divide_up(width, spacing_), kRun) : 1;
    const uint32_t first_tile = within / (width * longest_run) * longest_run, rest = within - first_tile * width;
    const uint32_t run = smaller(tiles_ - first_tile, longest_run);
    return {first_head + rest / run, first_tile + rest % run};
  }

 private:
  // Heads with long items that are interleaved more than their spacing asks for still go up to this many tiles at a
  // time, or each would read its queries from memory again.
  static constexpr uint32_t kRun = 4;

  uint32_t heads_, tiles_, spacing_, width_, full_groups_;
};

// Into how many items each key tile's steps are cut. More than one only where the tiles are too few to fill the device,
// as each part then costs a float32 copy of dk and dv.
inline uint32_t count_parts(const Problem& problem, const BackwardTiling& tiling) {
  constexpr int64_t kLeastSteps = 8;
  const int64_t tiles = int64_t{problem.k.pages} * divide_up(problem.k.rows, tiling.keys) * problem.k.heads;
  if (tiles == 0 || problem.sequences == 0) return 1;
  // Parts cannot be chained either, which is worth a last wave that is not quite full.
  if (tiling.longest_chain > 0 && 4 * tiles >= 7 * int64_t{tiling.blocks}) return 1;
  const int64_t queries = problem.packed() ? problem.q.rows / problem.sequences : problem.q.rows;
  const int64_t steps = divide_up<int64_t>(queries, tiling.rows) * problem.group_size();
  return larger<int64_t>(smaller(divide_up<int64_t>(2 * int64_t{tiling.blocks}, tiles), steps / kLeastSteps), 1);
}

// A chain saves each query two passes over its sums, and costs it a semaphore's latency for each key tile that it sees.
inline bool is_worth_chaining(const Problem& problem, const BackwardTiling& tiling) {
  const auto average = [&](const Rows& rows) {
    return problem.packed() ? rows.rows / larger(problem.sequences, 1) : rows.rows;
  };
  const int32_t keys = average(problem.k), middle = larger(keys - average(problem.q) / 2 - 1, 0);
  return tiling.longest_chain > 0 && problem.window.visible(middle, keys).size() <= tiling.longest_chain * tiling.keys;
}

}  // namespace harken::tensor_core
