// Split-KV: a long sequence's keys are cut into chunks, which different blocks may compute.
//
// Each chunk is a softmax of its own, and their partial results are combined in ascending order. The cut depends on the
// sequence and the options alone, and the arithmetic is the same whether one block walks all the chunks or each goes to
// another. So the schedule, which depends on the batch, changes no bit.
#pragma once

#include <cstdint>

#include "gpu/tensor_core/schedule/work.hpp"

namespace harken::tensor_core {

// Chunks are 2^shift tiles wide, counted from the first key. After the first 16 they double in width every 8,
// up to `most_doublings` times.
class Chunks {
 public:
  Chunks() = default;
  HARKEN_HOST_DEVICE Chunks(int shift, int most_doublings) : shift_(shift), most_doublings_(most_doublings) {}

  HARKEN_HOST_DEVICE int32_t of_tile(int32_t tile) const {
    const int32_t step = tile >> shift_;
    const int doublings = smaller(floor_log2(step | 8) - 3, most_doublings_);
    return 8 * doublings + (step >> doublings);
  }

  HARKEN_HOST_DEVICE int32_t first_tile(int32_t chunk) const {
    const int doublings = clamped(chunk / 8 - 1, 0, most_doublings_);
    return (chunk - 8 * doublings) << doublings << shift_;
  }

  // For tiles that are not empty.
  HARKEN_HOST_DEVICE Range covering(Range tiles) const { return {of_tile(tiles.begin), of_tile(tiles.end - 1) + 1}; }

  HARKEN_HOST_DEVICE Range cut(Range tiles, int32_t chunk) const {
    return {larger(tiles.begin, first_tile(chunk)), smaller(tiles.end, first_tile(chunk + 1))};
  }

 private:
  int shift_ = 30;  // One chunk.
  int most_doublings_ = 0;
};

// The narrowest chunk: the combine after it must stay small beside its work. At 256 keys, decoding is 3 % slower.
inline constexpr uint32_t kLeastChunkKeys = 512;

// A sequence has enough chunks that it alone makes about this many items, but no more than half as many to combine,
// unless they would be too wide.
inline constexpr uint32_t kWantedItems = 128;

// Fewer keys than these are never cut. A decode is cut early, as a whole one would outlast the chunks of the others.
HARKEN_HOST_DEVICE constexpr uint32_t least_keys_to_cut(uint32_t chunk_keys, bool decodes) {
  return chunk_keys + (decodes ? chunk_keys / 4 : chunk_keys);
}

// Under token invariance prefill is cut too, and a combine of 128 rows takes as long as 256 keys do.
inline constexpr uint32_t kLeastTokenChunkKeys = 2048;

// Tensor cores truncate as they accumulate, so where a column's values share a sign their sum is too small, by this
// share for each key. A Hopper chip adds 16 products at a time. It cuts each to a quarter of the sum's last place and
// the new sum to a whole one, which loses 16/8 + 3/8 places. A place averages 0.36 * 2^-23 of a steadily growing sum's
// end. Combines round to nearest, so a limit on a chunk's width keeps the loss under the type's bound in any row.
inline constexpr float kLossPerKey = (16.0F / 8 + 3.0F / 8) / 16 * 0.36F * 0x1p-23F;

// About how many of a row's keys share a chunk with one of them, on average, if the sequence's keys end in the last of
// `chunks` equal chunks.
HARKEN_HOST_DEVICE float typical_chunk_keys(Range keys, uint32_t k_len, uint32_t chunks, uint32_t tile_keys) {
  const int shift = ceil_log2(divide_up(k_len, tile_keys)) - ceil_log2(chunks);
  const auto all = static_cast<float>(keys.size()), width = static_cast<float>(tile_keys << shift);
  if (all <= width) return all;
  const auto last = static_cast<float>(keys.end - (keys.end / tile_keys >> shift << shift) * tile_keys);
  return width - quick_quotient(last * (width - last), all);
}

HARKEN_HOST_DEVICE Range tiles_in_use(const Sequence& sequence, const Window& window, uint32_t tile_keys) {
  return tiles_holding(sequence.keys_in_use(window), tile_keys);
}

// For a sequence with queries. The constants are part of the arithmetic, so none comes from the device.
HARKEN_HOST_DEVICE Chunks chunks_of(const Problem& problem, const Sequence& sequence, uint32_t group_size,
                                    uint32_t tile_keys, uint32_t most_keys) {
  const auto shift_for = [=](uint32_t keys) { return ceil_log2(divide_up(keys, tile_keys)); };
  if (problem.invariance == HARKEN_INVARIANCE_TOKEN) {
    // Positions and options only. Growing chunks would outgrow a window, and leave it in one piece.
    const bool windowed = problem.window.left < (1 << 16);
    return {shift_for(larger<uint32_t>(kLeastTokenChunkKeys, windowed ? problem.window.left / 8 : 0)),
            windowed ? 0 : floor_log2(most_keys / kLeastTokenChunkKeys)};
  }

  constexpr uint32_t kItems = kWantedItems;
  const uint32_t rows = sequence.q_len * group_size;
  const uint32_t units = smaller<uint32_t>(problem.k.heads, kItems) * smaller(divide_up(rows, 128U), kItems);
  const auto keys = static_cast<uint32_t>(sequence.k_len - sequence.keys_in_use(problem.window).begin);
  // A combine's cost grows with the rows. Few KV heads make few items, so they are worth more combines.
  const uint32_t cheap_rows = units <= 4 ? 16 : 8;
  const uint32_t least_keys = kLeastChunkKeys * (rows <= cheap_rows ? 1 : rows <= kMostDecodeRows ? 2 : 4);
  const bool fills_device = units > kItems / 2;
  const uint32_t reach = static_cast<uint32_t>(problem.window.left) + static_cast<uint32_t>(problem.window.right);
  if (fills_device ? smaller(keys, reach) <= most_keys
                   : keys < least_keys_to_cut(least_keys, rows <= kMostDecodeRows)) {
    return {};
  }
  const uint32_t wanted_keys = fills_device ? most_keys : divide_up(keys, kItems) * larger(units, 2U);
  return {shift_for(clamped(wanted_keys, least_keys, most_keys)), 0};
}

// A partial holds 8 rows' results over some chunks: their unnormalised output in fp32, then a line for their softmax
// state. The workspace has the partials of split units, then a tile's worth for each block that walks chunks.
inline constexpr uint32_t kPartialRows = 8;
inline constexpr uint32_t kSplitPartials = kQueues * kPartialsPerQueue;

HARKEN_HOST_DEVICE constexpr uint32_t partial_bytes(uint32_t columns) {
  return sizeof(float) * kPartialRows * columns + 128;
}

// To split a sequence.
HARKEN_HOST_DEVICE uint64_t partials_needed(const Problem& problem, const Sequence& sequence, uint32_t group_size,
                                            uint32_t chunks) {
  const uint32_t of_a_chunk = problem.k.heads * divide_up(sequence.q_len * group_size, kPartialRows);
  return uint64_t{chunks} * of_a_chunk;
}

// Where the chunks of a sequence go if each is an item of its own.
struct Split {
  static constexpr uint32_t kWalkedWhole = UINT32_MAX;

  uint32_t first_partial = kWalkedWhole;
  Range chunks;  // Those in use.

  HARKEN_HOST_DEVICE bool is_split() const { return first_partial != kWalkedWhole; }

  // The first of a chunk's. `unit_partials` hold the rows of one KV head.
  HARKEN_HOST_DEVICE uint32_t partial(uint32_t unit_partials, uint32_t kv_head, int32_t chunk) const {
    return first_partial + (kv_head * chunks.size() + (chunk - chunks.begin)) * unit_partials;
  }

  // There is one for each partial of a unit's rows. With two chunks or more, no two share one.
  HARKEN_HOST_DEVICE uint32_t counter(uint32_t unit_partials, uint32_t kv_head, uint32_t row) const {
    return partial(unit_partials, kv_head, chunks.begin) / 2 + row / kPartialRows;
  }
};

}  // namespace harken::tensor_core
