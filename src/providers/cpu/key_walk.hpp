// Which keys a unit's tiles hold, and which of them its rows see.
//
// With key_indices, the kernels walk numbers that stand for keys as they would a sequence. Single keys are numbered
// from 0 in the list's order, leaving out the hidden ones. A list of blocks may serve rows that see different keys, so
// there every key of every entry keeps its number, and the hidden ones are holes. Either way skipped entries change no
// bit.
#pragma once

#include <cstdint>

#include "core/key_list.hpp"
#include "providers/cpu/query_row.hpp"

namespace harken::cpu::HARKEN_ISA {

inline constexpr Range kAllKeys{0, INT32_MAX};

// Roughly, for prefetching. The unit has no list.
[[gnu::noinline, gnu::flatten]] inline TileKeys first_tile(const Problem& problem, const Unit& unit) {
  const Range queries = unit.queries(problem.group_size());
  const Range keys =
      hull(visible_keys(problem, unit.sequence, queries.begin), visible_keys(problem, unit.sequence, queries.end - 1));
  const int32_t start = round_down(keys.begin, kTileKeys);
  return {start, nullptr, nullptr, within_tile(keys, start)};
}

// What is out of line is flattened, so that this instruction set's object holds no copy of the core's readers for the
// linker to share.
class KeyWalk {
 public:
  KeyWalk(const Problem& problem, const Unit& unit) : problem_(problem), unit_(unit), is_band_(is_band(problem)) {}

  // Starts on the unit as it now is, and returns the numbers to walk: those that some row sees, of the keys in
  // `wanted`. With a list, the rows' `visible` become such numbers too.
  Range start(QueryRow* rows, Range wanted = kAllKeys) {
    rows_ = rows;
    wanted_ = intersection(problem_.key_ranges.given ? apply_ranges(rows) : seen_by(rows, unit_.head_rows), wanted);
    if (!problem_.indexed()) return numbers_ = wanted_;
    rewind();
    numbers_ = {0, wanted_.empty()               ? 0
                   : problem_.has_index_blocks() ? problem_.listed_keys()
                                                 : read_list(INT32_MAX, nullptr)};
    for (int32_t row = 0; row < unit_.rows(); ++row) rows[row].visible = numbers_;
    return numbers_;
  }

  // Of the tile that begins at this number. They last while the next tile's are asked for.
  TileKeys tile(int64_t first) {
    const Range filled = within_tile(numbers_, first);
    if (!problem_.indexed() || filled.empty()) return {first, nullptr, nullptr, filled};
    return listed_tile(first, filled);
  }

  // The part of a tile that the unit's rows see, perhaps with hidden keys inside. `seen` then tells it for some rows.
  Range survey(const TileKeys& tile) { return is_band_ || tile.filled.empty() ? tile.filled : survey_blocks(tile); }

  Range seen(int32_t first, int32_t count, const TileKeys& tile) const {
    return is_band_ ? within_tile(seen_by(rows_ + first, count), tile.start) : hull_of(first, count);
  }

 private:
  struct Listed {
    int64_t first = -1;
    Range filled;
    int32_t keys[kTileKeys] = {};
    int32_t named[kTileKeys];
  };

  [[gnu::noinline, gnu::flatten]] Range apply_ranges(QueryRow* rows) const {
    Range keys;
    for (int32_t row = 0; row < unit_.rows(); ++row) {
      rows[row].visible = visible_keys(problem_, unit_.sequence, rows[row].query);
      keys = hull(keys, rows[row].visible);
    }
    return keys;
  }

  // A register block works on all the keys that any of its rows sees, so a row that could add none is not looked at.
  [[gnu::noinline, gnu::flatten]] Range survey_blocks(const TileKeys& tile) {
    for (int32_t first = 0; first < unit_.rows(); first += kBlockRows) {
      Range seen;
      for (int32_t index = smaller(first + kBlockRows, unit_.rows()) - 1; index >= first; --index) {
        const QueryRow& row = rows_[index];
        const Range keys = intersection(within_tile(row.visible, tile.start), tile.filled);
        if (keys.empty() || (seen.begin <= keys.begin && keys.end <= seen.end)) continue;
        seen = hull(seen, problem_.attn_mask.given()
                              ? without_hidden_panels(problem_, unit_.sequence, row.biases, tile, keys)
                              : keys);
        if (seen.size() == tile.filled.size()) break;
      }
      blocks_[first / kBlockRows] = {static_cast<uint8_t>(seen.begin), static_cast<uint8_t>(seen.end)};
    }
    return hull_of(0, unit_.rows());
  }

  [[gnu::noinline, gnu::flatten]] Range hull_of(int32_t first, int32_t count) const {
    Range keys;
    for (int32_t block = first / kBlockRows; block * kBlockRows < first + count; ++block) {
      keys = hull(keys, {blocks_[block].begin, blocks_[block].end});
    }
    return keys;
  }

  void rewind() {
    place_ = passed_ = 0;
    tiles_[0].first = tiles_[1].first = -1;
  }

  [[gnu::noinline]] TileKeys listed_tile(int64_t first, Range filled) {
    Listed& listed = tiles_[first / kTileKeys % 2];
    const bool has_blocks = problem_.has_index_blocks();
    if (listed.first != first && has_blocks) {
      read_blocks(first, listed);
    } else if (listed.first != first) {
      if (first < passed_) rewind();
      read_list(static_cast<int32_t>(first) - passed_, nullptr);
      read_list(kTileKeys, listed.keys);
      listed.filled = filled;
    }
    listed.first = first;
    return {first, listed.keys, has_blocks ? listed.named : nullptr, listed.filled};
  }

  // Passes up to `most` more keys, stores them unless `keys` is null, and returns how many there were.
  [[gnu::noinline, gnu::flatten]] int32_t read_list(int32_t most, int32_t* keys) {
    const KeyList list(problem_, unit_.sequence, rows_->query, rows_->head);
    int32_t count = 0, place = place_;
    for (; count < most && place < list.places(); ++place) {
      const int32_t key = list.key(place);
      if (!wanted_.contains(key)) continue;
      if (keys != nullptr) keys[count] = key;
      ++count;
    }
    place_ = place;
    passed_ += count;
    return count;
  }

  // A hole repeats a key that may be read, and is hidden from every row.
  [[gnu::noinline, gnu::flatten]] void read_blocks(int64_t first, Listed& listed) const {
    const BlockList list(problem_, unit_.sequence, rows_->query, rows_->head);
    const int64_t size = problem_.index_block.keys, end = smaller<int64_t>(first + kTileKeys, numbers_.end);
    for (int32_t& key : listed.named) key = kNoKey;
    listed.filled = {};
    for (auto place = static_cast<int32_t>(first / size); place * size < end; ++place) {
      const Range keys = list.keys(place, wanted_);
      if (keys.empty()) continue;
      const auto number = static_cast<int32_t>(place * size + keys.begin % size);
      const Range part = within_tile({number, number + keys.size()}, first);
      for (int32_t index = part.begin; index < part.end; ++index) {
        listed.named[index] = keys.begin + static_cast<int32_t>(first + index - number);
      }
      listed.filled = hull(listed.filled, part);
    }
    if (listed.filled.empty()) return;
    for (int32_t index = 0; index < kTileKeys; ++index) {
      listed.keys[index] = listed.named[listed.named[index] != kNoKey ? index : listed.filled.begin];
    }
  }

  const Problem& problem_;
  const Unit& unit_;
  const bool is_band_;
  const QueryRow* rows_ = nullptr;
  Range wanted_;
  Range numbers_;
  int32_t place_ = 0;   // The next one in a list of single keys,
  int32_t passed_ = 0;  // and the number of the next key.
  Listed tiles_[2];     // Even and odd.
  struct {
    uint8_t begin, end;
  } blocks_[kUnitRows / kBlockRows];  // What each register block of rows sees of the surveyed tile.
  static_assert(kTileKeys <= UINT8_MAX && kGradientRows <= kUnitRows);
};

}  // namespace harken::cpu::HARKEN_ISA
