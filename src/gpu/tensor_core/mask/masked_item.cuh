// The work item of a kernel that takes key_ranges, lists of blocks or attn_mask. Its key tiles need not be neighbours,
// so the warp that writes it lists them, and `tiles` and the spans count the *steps* of that list.
//
// Without key_indices, the steps are those of a chunk's tiles that are not wholly hidden. Chunks are as in any other
// call, and so are the bits. With key_indices, the steps follow one list's entries in their order, and a step starts
// wherever its block does. A list too long for one item, or rows with several lists, make further items, which one
// block walks and combines like chunks.
#pragma once

#include <bit>

#include "core/key_list.hpp"
#include "gpu/tensor_core/mask/masks.hpp"
#include "gpu/tensor_core/mask/sight.cuh"
#include "gpu/tensor_core/schedule/item.cuh"

namespace harken::tensor_core {

struct Step {
  static constexpr uint32_t kReadsMask = 1U << 31;
  uint32_t bits = 0;

  HARKEN_DEVICE int32_t first_key() const { return static_cast<int32_t>(bits & ~kReadsMask); }
  HARKEN_DEVICE bool reads_mask() const { return (bits & kReadsMask) != 0; }
};

// Here a span's `unmasked` are keys, not tiles. It is written from a provider's Params.
template <int kSubtiles, int kTileKeys, uint32_t kMostChunkKeys, bool kMayHaveTensor, int kRowsOfWalk = kSubtileRows>
struct MaskedItem : Item<kSubtiles, kTileKeys, kSubtileRows, kRowsOfWalk> {
  using Base = Item<kSubtiles, kTileKeys, kSubtileRows, kRowsOfWalk>;
  using Written = typename Base::Written;
  static constexpr bool kListsSteps = true;
  static constexpr int kRows = kSubtiles * kSubtileRows;
  // A chunk has a power of two of tiles. An uncut sequence's windows may each have kMostChunkKeys.
  static constexpr int kMostSteps = larger<int>(std::bit_ceil(divide_up<uint32_t>(kMostChunkKeys, kTileKeys)),
                                                (kMostChunkKeys + larger(kRows, kRowsOfWalk)) / kTileKeys + 3);
  static_assert(kTileKeys <= MaskCells::kMostKeys);

  Range keys;                        // Those that may be read.
  Range queries;                     // Those that see any. The others have another list.
  alignas(8) Range row_keys[kRows];  // By the window and key_ranges. A spare row has the last query's.
  int32_t pool_head;
  Sight sights[kSubtiles];      // Of each subtile's rows.
  Range span_steps[kSubtiles];  // While they are counted.
  uint32_t steps[kMostSteps];   // With key_indices, the second half has where each step's keys end.

  HARKEN_DEVICE int32_t head_of_keys() const { return pool_head; }
  HARKEN_DEVICE Step step(int32_t number) const { return {steps[number]}; }
  HARKEN_DEVICE int32_t first_key(int32_t number) const { return step(number).first_key(); }

  // Whether all rows of a span see all keys of a step, but for attn_mask.
  HARKEN_DEVICE bool is_unmasked(const Range& unmasked, int32_t number) const {
    return unmasked.begin <= first_key(number) && first_key(number) <= unmasked.end - kTileKeys;
  }

  // Those that a row of the item sees in a step, and perhaps some in others.
  HARKEN_DEVICE Range keys_of_row(const Problem& problem, uint32_t row, int32_t step) const {
    const Range own = row_keys[row];
    return {own.begin, smaller(own.end, problem.indexed() ? listed_keys(step).end : keys.end)};
  }

  // With key_indices: the part of `keys` that a step's entry names.
  HARKEN_DEVICE Range listed_keys(int32_t step) const {
    return {larger(keys.begin, first_key(step)), static_cast<int32_t>(steps[kPartTiles + step])};
  }

  // Returns its number of steps.
  HARKEN_DEVICE int32_t write_of_even_batch(const auto& params, uint32_t number) {
    const EvenBatch& even = params.even_batch;
    const Place place = place_item(number, even.units, even.row_tiles, even.tail_units);
    const Masks::Unit unit = params.masks.template unit_at<kMayHaveTensor>(even, place.unit);
    const Sequence dense = dense_sequence(params.problem, unit.sequence);
    Base::write(dense, unit.kv_head, place.row_tile, {}, {0, 1});
    write_sights<false>(params, dense, place.row_tile);
    const Range own = queries_of(params, dense, place.row_tile, lane_index());
    Span span = {tiles_to_walk(own, 0), lanes_sight().all};
    walk_as_others_do(params, dense, place.row_tile, span);
    if (lane_index() < kSubtiles) this->spans[lane_index()] = span;
    if (lane_index() == 31) queries = own, this->tiles = span.tiles;
    return list_steps<false>(params);
  }

  // Its stages pass their results on through the item, and so hold few registers.
  HARKEN_DEVICE Written write_chunk(const auto& params, const SequencePlan& plan, const Assignment& assignment,
                                    int32_t chunks_before) {
    const bool has_lists = params.problem.indexed();
    if (has_lists && uniform(assignment.chunks_after) != 0) return {};  // Lists are never split.
    const Range own = queries_of(params, plan.sequence, assignment.row_tile, lane_index());
    if (lane_index() == 31) queries = own;
    if (has_lists) choose_part(params, own, chunks_before);
    write_sights<true>(params, plan.sequence, assignment.row_tile);
    const bool has_whole_tiles = !has_lists || params.problem.index_block.keys % kTileKeys == 0;
    Span span = {.unmasked = has_whole_tiles ? lanes_sight().all : Range{}};
    Written written;
    if (has_lists) {
      const Range parts = lane_index() < kSubtiles ? this->chunks[lane_index()] : this->split.chunks;
      span.tiles = parts.contains(chunks_before) ? this->tiles : Range{};
      __syncwarp();
      written = {Base::write(plan.sequence, assignment.kv_head, assignment.row_tile, span, parts),
                 chunks_before + 1 < Base::of_whole(parts.end)};
    } else {
      span.tiles = tiles_to_walk(queries_of(params, plan.sequence, assignment.row_tile, lane_index()),
                                 plan.sequence.keys_in_use(params.problem.window).begin);
      walk_as_others_do(params, plan.sequence, assignment.row_tile, span);
      written = Base::write_chunk(plan, assignment, chunks_before, span);
    }
    return {uniform(written.tiles > 0) ? list_steps<true>(params) : 0, written.another_follows};
  }

 private:
  static constexpr int32_t kPartTiles = kMostChunkKeys / kTileKeys / 2;
  static_assert(2 * kPartTiles <= kMostSteps);

  static HARKEN_DEVICE Range queries_of(const Launch& launch, const Sequence& sequence, uint32_t row_tile,
                                        int subtile) {
    const bool whole = subtile >= kSubtiles;
    return queries_of_rows(sequence, launch.group, row_tile * kRows + (whole ? 0 : subtile * kSubtileRows),
                           whole ? kRows : kSubtileRows);
  }

  HARKEN_DEVICE const Sight& lanes_sight() const { return sights[smaller(lane_index(), kSubtiles - 1)]; }

  // For this lane's queries. Rows that see nothing walk one tile, which must be among the sequence's chunks.
  HARKEN_DEVICE Range tiles_to_walk(Range own, int32_t first_in_use) const {
    const int32_t first = keys.empty() ? first_in_use : keys.begin;
    const Range seen = lane_index() < kSubtiles ? lanes_sight().any : keys;
    return own.empty() ? Range{} : tiles_holding(seen.empty() ? Range{first, first} : seen, kTileKeys);
  }

  // A call without masks comes to the general instance for its strides or scores, and must read what it would
  // elsewhere.
  HARKEN_DEVICE void walk_as_others_do(const Launch& launch, const Sequence& sequence, uint32_t row_tile, Span& span) {
    if (!kMayHaveTensor || launch.problem.key_ranges.given || launch.problem.attn_mask.given()) return;
    span.tiles = Base::lanes_span(launch, sequence, row_tile).tiles;
    __syncwarp();
    if (lane_index() == 31) keys = sequence.keys_in_use(launch.problem.window);
  }

  // With key_indices, a part of one list takes a chunk's place. Its tiles count along the list, where each entry has
  // those of a block. `own` are this lane's queries.
  HARKEN_DEVICE void choose_part(const auto& params, Range own, int32_t number) {
    const Divider& block = params.masks.block_queries;
    const uint32_t tiles = params.problem.key_indices.places() * params.masks.block_tiles.divisor();
    const uint32_t parts = larger(divide_up<uint32_t>(tiles, kPartTiles), 1U);
    const uint32_t first_list = block.quotient(Base::of_whole(own.begin));
    const auto parts_before = [&](int32_t query) -> int32_t { return (block.quotient(query) - first_list) * parts; };
    const Range seen =
        own.empty() ? Range{} : Range{parts_before(own.begin), parts_before(own.end - 1) + static_cast<int32_t>(parts)};
    const uint32_t first_query = (first_list + number / parts) * block.divisor();
    const int32_t first_tile = number % parts * kPartTiles;
    if (lane_index() < kSubtiles) this->chunks[lane_index()] = seen;
    if (lane_index() == 31) {
      queries = {larger<int32_t>(own.begin, first_query),
                 static_cast<int32_t>(smaller<uint32_t>(own.end, first_query + block.divisor()))};
      this->tiles = {first_tile, first_tile + clamped<int32_t>(tiles - first_tile, 1, kPartTiles)};
      this->chunk = number;
      this->split = {.chunks = seen};
    }
  }

  // Writes `row_keys`, `sights` and `keys`.
  template <bool kMayHaveLists>
  HARKEN_DEVICE void write_sights(const Launch& launch, const Sequence& sequence, uint32_t row_tile) {
    constexpr int kBatch = kSubtiles <= 2 ? kSubtiles : 1;  // Subtiles that the registers hold.
    constexpr int kLanesRows = kSubtileRows / 32;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kSubtiles; first += kBatch) {
      const uint32_t first_row = row_tile * kRows + first * kSubtileRows;
      Range visible[kBatch * kLanesRows];
      read_row_keys(launch.problem, sequence, launch.group, first_row, visible);
      if (kMayHaveLists && launch.problem.indexed()) {
#pragma unroll
        for (int i = 0; i < kBatch * kLanesRows; ++i) {
          const uint32_t query = launch.group.quotient(first_row + 32 * i + lane_index());
          if (!queries.contains(smaller<uint32_t>(query, sequence.q_len - 1))) visible[i] = {};
        }
      }
      Range seen = first == 0 ? Range{} : keys;
#pragma unroll
      for (int subtile = 0; subtile < kBatch; ++subtile) {
        SightSum sum;
#pragma unroll
        for (int i = subtile * kLanesRows; i < (subtile + 1) * kLanesRows; ++i)
          sum.add(row_keys[first * kSubtileRows + 32 * i + lane_index()] = visible[i]);
        const Sight sight = sum.total();
        if (lane_index() == 31) sights[first + subtile] = sight;
        seen = hull(seen, sight.any);
      }
      if (lane_index() == 31) keys = seen;
      __syncwarp();
    }
  }

  // From its first key to the end of those among `keys`.
  HARKEN_DEVICE Range keys_of_tile(const auto& params, bool has_lists, int32_t tile) const {
    const Problem& problem = params.problem;
    uint32_t first = tile * kTileKeys, count = kTileKeys;
    if (has_lists) {
      const uint32_t entry = params.masks.block_tiles.quotient(tile);
      const uint32_t skipped = params.masks.block_tiles.remainder(tile) * kTileKeys;
      if (entry >= static_cast<uint32_t>(problem.key_indices.places())) return {};
      const BlockList list(problem, this->sequence, queries.begin, this->kv_head * params.group.divisor());
      const uint64_t named = list.first_key(entry) + skipped;
      if (named > INT32_MAX) return {};
      first = named, count = smaller(count, problem.index_block.keys - skipped);
    }
    return {static_cast<int32_t>(first), static_cast<int32_t>(smaller<uint32_t>(keys.end, first + count))};
  }

  // Turns the tiles that have been written into steps, and returns their number.
  template <bool kMayHaveLists>
  HARKEN_DEVICE int32_t list_steps(const auto& params) {
    const Problem& problem = params.problem;
    const bool has_lists = kMayHaveLists && problem.indexed();
    __syncwarp();
    const bool may_skip = has_lists || (kMayHaveTensor && problem.attn_mask.given()) || may_have_holes(problem) ||
                          __any_sync(kAllLanes, keys.empty());
    return may_skip ? list_some_tiles(params, has_lists) : list_all_tiles();
  }

  // What list_some_tiles would do where it skips none, in far fewer instructions.
  HARKEN_DEVICE int32_t list_all_tiles() {
    const int32_t first = uniform(this->tiles.begin), count = uniform(this->tiles.end) - first;
    const int lane = lane_index();
#pragma unroll 1
    for (int32_t before = 0; before < count; before += 32) {
      if (before + lane < count) steps[before + lane] = (first + before + lane) * kTileKeys;
    }
    if (lane < kSubtiles) {
      Range& own = this->spans[lane].tiles;
      own = own.empty() ? Range{} : Range{own.begin - first, own.end - first};
    }
    if (lane == 31) this->tiles = {0, count}, pool_head = this->kv_head;
    return count;
  }

  HARKEN_DEVICE int32_t list_some_tiles(const auto& params, bool has_lists) {
    const Problem& problem = params.problem;
    int32_t count = 0;
    if (lane_index() < kSubtiles) span_steps[lane_index()] = {};
#pragma unroll 1
    for (int32_t first = uniform(this->tiles.begin); first < uniform(this->tiles.end); first += 32) {
      const Range tile =
          first + lane_index() < this->tiles.end ? keys_of_tile(params, has_lists, first + lane_index()) : Range{};
      const Range in_use = {larger(tile.begin, keys.begin), tile.end};
      uint32_t cell = in_use.empty() ? 0 : MaskCells::kShows;
      if (kMayHaveTensor && cell != 0 && problem.attn_mask.given()) {
        const auto group = static_cast<int32_t>(params.group.divisor());
        const Range heads = {this->kv_head * group, (this->kv_head + 1) * group};
        cell = params.masks.cells.under(problem, this->sequence, queries, heads, in_use);
      }
      uint32_t kept = __ballot_sync(kAllLanes, cell & MaskCells::kShows);
      if (!has_lists && may_have_holes(problem)) kept &= tiles_in_sight(first);
      if (kept >> lane_index() & 1) {
        uint32_t* step = steps + count + __popc(kept & bits_below(lane_index()));
        step[0] = tile.begin | (cell & MaskCells::kChanges ? Step::kReadsMask : 0);
        if (has_lists) step[kPartTiles] = tile.end;
      }
      if (const int lane = lane_index(); lane < kSubtiles) {
        span_steps[lane].begin += __popc(kept & bits_below(this->spans[lane].tiles.begin - first));
        span_steps[lane].end += __popc(kept & bits_below(this->spans[lane].tiles.end - first));
      }
      count += __popc(kept);
    }
    __syncwarp();

    // Rows without a step take the first, in which they see nothing.
    if (const int lane = lane_index(); lane < kSubtiles) {
      Range& own = this->spans[lane].tiles;
      own = own.empty() ? Range{} : span_steps[lane].empty() ? Range{0, 1} : span_steps[lane];
    }
    if (count == 0) write_hidden_step();
    if (lane_index() == 31) {
      this->tiles = {0, larger(count, 1)};
      pool_head = static_cast<int32_t>(params.masks.units_of_a_kv_head.quotient(this->kv_head));
    }
    return larger(count, 1);
  }

  // For an item whose tiles are all hidden. It loads no key, so whatever the buffer of K holds must be masked.
  HARKEN_DEVICE void write_hidden_step() {
    if (lane_index() < kSubtiles) this->spans[lane_index()].unmasked = {};
    if (lane_index() == 31) steps[0] = steps[kPartTiles] = 0, keys = {};
  }

  // Tiles that no row sees, among those that hold `keys`. There are none if every row's range has begun by the first
  // tile that some row's does not reach.
  HARKEN_DEVICE bool may_have_holes(const Problem& problem) const {
    if (!problem.key_ranges.given) return false;
    const Range own = lanes_sight().all;
    const uint32_t last_begin = __reduce_max_sync(kAllLanes, own.begin),
                   first_end = __reduce_min_sync(kAllLanes, own.end);
    return last_begin / kTileKeys > divide_up<uint32_t>(first_end, kTileKeys);
  }

  // Bit i says whether some row sees a key of tile first + i.
  HARKEN_DEVICE uint32_t tiles_in_sight(int32_t first) const {
    uint32_t bits = 0;
#pragma unroll 1
    for (int row = 0; row < kRows; row += 32) bits |= bits_of_tiles(row_keys[row + lane_index()], first, kTileKeys);
    return __reduce_or_sync(kAllLanes, bits);
  }
};

}  // namespace harken::tensor_core
