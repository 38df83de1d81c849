// Which keys a unit's tiles hold. With key_indices, the visible keys of the unit's list are numbered from 0 in the
// list's order, and the kernels walk those numbers as they would a sequence. So skipped entries change no bit.
#pragma once

#include <cstdint>

#include "core/key_list.hpp"
#include "providers/cpu/query_row.hpp"

namespace harken::cpu::HARKEN_ISA {

class KeyWalk {
 public:
  KeyWalk(const Problem& problem, const Unit& unit) : problem_(problem), unit_(unit) {}

  // Starts on the unit as it now is, and returns the numbers to walk: those that some row sees, of the keys in
  // `wanted`. With a list, the rows' `visible` become such numbers too.
  Range start(QueryRow* rows, Range wanted = {0, INT32_MAX}) {
    if (!problem_.indexed()) return overlap(seen_by(rows, unit_.head_rows), wanted);
    first_row_ = rows;
    wanted_ = wanted;
    rewind();
    const Range numbers{0, read_list(INT32_MAX, nullptr)};
    for (int32_t row = 0; row < unit_.rows(); ++row) rows[row].visible = numbers;
    return numbers;
  }

  // Of the tile that begins at this number. They last while the next tile's are asked for.
  TileKeys tile(int64_t first) {
    if (!problem_.indexed()) return {first, nullptr};
    Listed& listed = tiles_[first / kTileKeys % 2];
    if (listed.first != first) {
      if (first < passed_) rewind();
      read_list(static_cast<int32_t>(first) - passed_, nullptr);
      read_list(kTileKeys, listed.keys);
      listed.first = first;
    }
    return {first, listed.keys};
  }

 private:
  struct Listed {
    int64_t first = -1;
    int32_t keys[kTileKeys] = {};
  };

  void rewind() {
    place_ = passed_ = 0;
    tiles_[0].first = tiles_[1].first = -1;
  }

  // Passes up to `most` more keys, stores them unless `keys` is null, and returns how many there were. Flattened, so
  // that this instruction set's object holds no copy of the core's resolver for the linker to share.
  [[gnu::noinline, gnu::flatten]] int32_t read_list(int32_t most, int32_t* keys) {
    const KeyList list(problem_, unit_.sequence, first_row_->query, first_row_->head);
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

  const Problem& problem_;
  const Unit& unit_;
  const QueryRow* first_row_ = nullptr;
  Range wanted_;
  int32_t place_ = 0;   // The next one in the list,
  int32_t passed_ = 0;  // and the number of the next key.
  Listed tiles_[2];     // Even and odd.
};

}  // namespace harken::cpu::HARKEN_ISA
