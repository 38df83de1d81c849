// How a problem is cut into work items. Integers only, for the host and the device.
//
// The queries of one sequence that share a KV head form a unit, with row = token * group size + head in the group. An
// item is a tile of a unit's rows. A row's arithmetic is the same in a tile of any height.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/chunking.hpp"
#include "core/key_list.hpp"

namespace harken::portable {

// A team shares some rows, and never spans two warps of any width that is a multiple of its own.
inline constexpr int kTeamThreads = 16;
inline constexpr int kTeams = 8;
inline constexpr int kThreads = kTeams * kTeamThreads;

// Each thread of a team has four of a tile's keys, and four of each group of output columns.
inline constexpr int kQuad = 4;
inline constexpr int kTileKeys = kTeamThreads * kQuad;
inline constexpr int kGroupColumns = kTeamThreads * kQuad;

inline constexpr int kMaxSharedBytes = 28672;  // Moore Threads' S5000 allows no more.

// A unit of at most this many rows is bound by memory. Its tiles are short: a row for each team.
inline constexpr int kMostShortRows = 32;

// A slot holds the result of one row over one chunk. Sequences that find too few left are walked whole.
inline constexpr int kSlots = 32768;

// The short kernel of the most groups is the general one. Only it knows qv and key_indices, which the others would pay
// for in registers. Tall tiles have at most kMostTallGroups, so they take wider values in two launches.
inline constexpr int kGeneralGroups = kMaxValueDim / kGroupColumns;
inline constexpr int kMostTallGroups = 4;

HARKEN_HOST_DEVICE bool has_only_short_tiles(const Problem& problem) { return problem.has_qv() || problem.indexed(); }

inline int groups_for(const Problem& problem) {
  return has_only_short_tiles(problem) ? kGeneralGroups : 1 << ceil_log2(divide_up(problem.v.columns, kGroupColumns));
}

// Of a tall tile, as the registers allow.
HARKEN_HOST_DEVICE constexpr int rows_of_a_thread(int groups) { return groups > 2 ? 4 : 8; }

HARKEN_HOST_DEVICE int64_t unit_rows(const Problem& problem, const Sequence& sequence) {
  return int64_t{sequence.q_len} * problem.group_size();
}

HARKEN_HOST_DEVICE bool are_short(const Problem& problem, int64_t unit_rows) {
  return unit_rows <= kMostShortRows || has_only_short_tiles(problem);
}

// Of a unit. With key_indices, a tile's rows have one list, so each run of rows starts a tile.
HARKEN_HOST_DEVICE int64_t short_tiles(const Problem& problem, const Sequence& sequence) {
  if (!problem.indexed()) return divide_up<int64_t>(unit_rows(problem, sequence), kTeams);
  const auto run = static_cast<int32_t>(rows_of_a_run(problem, sequence));
  return int64_t{sequence.q_len} * (problem.group_size() / run) * divide_up(run, kTeams);
}

// A chunk of keys is a softmax of its own, and chunks are combined in ascending order whoever walks them.
using Chunks = Chunking<9, 5>;

// A tall tile has no registers for a combine, so its chunks are as wide as accuracy allows. Under token invariance,
// where both must agree, so are a short tile's.
using WideChunks = Chunking<kWidestChunkBits, 0>;

// These two are for a sequence of short tiles. With key_indices, chunks and tiles of keys are cut from a list's places.
HARKEN_HOST_DEVICE Range chunks_of(const Problem& problem, const Sequence& sequence) {
  const Range keys = places_in_use(problem, sequence);
  return problem.invariance == HARKEN_INVARIANCE_TOKEN ? WideChunks::covering(keys) : Chunks::covering(keys);
}

HARKEN_HOST_DEVICE int64_t chunk_start(const Problem& problem, int32_t chunk) {
  return problem.invariance == HARKEN_INVARIANCE_TOKEN ? WideChunks::start(chunk) : Chunks::start(chunk);
}

// What is numbered through the batch. In a split sequence, a piece is a short tile over one chunk, and a combine joins
// the chunks of one row.
enum Job : int { kTall, kShort, kPiece, kCombine, kSlot, kCounts };

// There is one for each sequence, and a last one with the totals.
struct alignas(16) SequencePlan {
  Sequence sequence;
  Range chunks;
  int32_t is_bad;  // By its lengths, or by a page that an item met.
  int32_t is_split = 0;
  int64_t before[kCounts] = {};
};

struct Params {
  Problem problem;
  SequencePlan* plans;
  void* slots;
  int32_t tall_rows;
  int32_t multiprocessors;
  bool q_wide, k_wide, v_wide, out_wide, qv_wide;  // Whether rows move 16 bytes at a time.
};

}  // namespace harken::portable
