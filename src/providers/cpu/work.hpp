// The pieces that a call is cut into. Keys are cut at fixed positions and each row is computed by itself, so no way of
// sharing out the pieces changes a bit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/chunking.hpp"
#include "core/interrupt.hpp"
#include "core/key_list.hpp"
#include "core/training.hpp"
#include "core/visibility.hpp"

namespace harken::cpu {

inline constexpr int kTileKeys = 128;  // Keys between two updates of a row's softmax.
inline constexpr int kRowStep =
    24;  // A multiple of every kBlockRows, so that a register block always has the same rows.
inline constexpr int kUnitRows = 384;   // The most rows that share one reading of the keys.
inline constexpr int kNarrowRows = 16;  // With no more rows than this for each KV head, memory limits the speed.
inline constexpr int kFewRows = 128;    // The most rows of a unit that has several KV heads, or is split by keys.

// A chunk of keys starts from an empty softmax, and chunks are combined in ascending order. They are 512 keys wide up
// to key 8,192 and then double with each doubling of the position, up to 65,536 keys.
using Chunks = Chunking<9, 3>;

// Whether the keys that a unit's rows see move right from row to row, with no hidden key between a row's first and
// last.
[[gnu::always_inline]] inline bool is_band(const Problem& problem) {
  return !problem.key_ranges.given && !problem.attn_mask.given() && !problem.has_index_blocks();
}

// As rows_of_a_run, where a list may serve several queries. The sequence's last run may then be shorter.
[[gnu::always_inline]] inline int64_t run_rows(const Problem& problem, const Sequence& sequence) {
  const int64_t rows = rows_of_a_run(problem, sequence);
  const bool joins_queries = problem.indexed() && rows == problem.group_size();
  return joins_queries ? rows * clamped(sequence.q_len, 1, problem.index_block.queries) : rows;
}

// A sequence whose keys are taken in stretches, because it shares some with others (see prefixes.hpp).
struct Member {
  Sequence sequence;
  int32_t first_key = 0;    // That it sees.
  float* states = nullptr;  // state_floats() for each query and head.
};

// Some keys that these sequences have in the same pages. It begins and ends between tiles, or where a sequence does.
struct Stretch {
  const Member* members = nullptr;
  int32_t count = 0;
  Range keys;
  bool resumes = false;  // Whether a member has keys before these.
  bool is_last = false;  // Then it has one member, whose results it writes.

  // A stretch leaves its last chunk open, so that is the next one's first, if only to be closed.
  [[gnu::always_inline]] Range chunks() const { return Chunks::covering({keys.begin - (resumes ? 1 : 0), keys.end}); }
};

// The same rows of some KV heads of one sequence. Row r is head r % group_size of the group, at query r / group_size.
// They lie within one run (see run_rows), so with key_indices they have one list. In a stretch, the members' rows
// lie end to end, and `sequence` is the first member's.
struct Unit {
  Sequence sequence;
  Range kv_heads;
  int64_t first_row = 0;  // A multiple of kRowStep from its run's first.
  int32_t head_rows = 0;
  bool narrow = false;               // The run has at most kNarrowRows rows.
  const Stretch* stretch = nullptr;  // Null if it takes all the sequence's keys.
  Range staged_heads{};  // The KV heads whose units share a copy of their biases (see staged_biases.hpp), if any.

  int32_t rows() const { return kv_heads.size() * head_rows; }
  [[gnu::always_inline]] Range queries(int32_t group) const {
    return {static_cast<int32_t>(first_row / group), static_cast<int32_t>((first_row + head_rows - 1) / group + 1)};
  }
};

// One thread's share of the rows that an operation writes. It goes by destination, so a slot that is named twice ends
// with the later row, whole.
struct Part {
  int32_t index;
  int32_t count;

  bool owns(int64_t page, int32_t row) const { return (page + row / 16) % count == index; }
};

// Rows of floats are whole numbers of the widest register block.
inline constexpr int32_t padded_columns(int32_t columns) { return (columns + 31) / 32 * 32; }

// The softmax of some rows over some keys: weighted sums of V, then the largest scores, then the sums of the weights.
inline constexpr size_t partial_floats(int32_t rows, int32_t columns) {
  return static_cast<size_t>(padded_columns(rows)) * 2 + static_cast<size_t>(rows) * padded_columns(columns);
}

// What a row keeps between stretches: the partial of its closed chunks, and that of the open one.
[[gnu::always_inline]] inline size_t state_floats(const Problem& problem) {
  return 2 * (static_cast<size_t>(padded_columns(problem.v.columns)) + 2);
}

inline constexpr int kQuadBytes = 16;
inline constexpr int kStagedBiases = 1 << 20;

// The floats of a row of staged biases: whole register blocks, and not a power of two.
[[gnu::always_inline]] inline int64_t staged_bias_stride(const Sequence& sequence) {
  return (int64_t{sequence.k_len} + 31) / 32 * 32 + 16;
}

inline constexpr int kMostScoreTerms = kMaxKeyDim + kMaxValueDim;  // Those of q·k, and of qv·v.

// Some memory that waits to be prefetched.
struct Span {
  static constexpr int32_t kMostBytes = 4096;  // A page of memory.

  const std::byte* start;
  int32_t bytes;
};
static_assert(kMaxKeyDim * sizeof(float) <= Span::kMostBytes, "A tile has at most one span for each key and head.");

// One thread's memory. Its contents mean nothing between tasks, and a call touches only what its head size needs.
struct alignas(64) Scratch {
  static constexpr int kScoreStride = kTileKeys + 16;  // Not a power of two, which would crowd a few cache sets.

  float queries[kUnitRows * kMostScoreTerms];
  float total[partial_floats(kUnitRows, kMaxValueDim)];
  float chunk[partial_floats(kUnitRows, kMaxValueDim)];
  float keys[kTileKeys * kMostScoreTerms];
  float values[(kTileKeys + 1) * kMaxValueDim];
  float scores[kFewRows * kScoreStride];
  std::byte staged[sizeof(float) * padded_columns(1) * kMaxKeyDim];
  Interrupt* interrupt;  // The call's. After one, a task skips its remaining tiles.
  Span spans[2 * kTileKeys * kFewRows];
  alignas(64) float biases[kStagedBiases];
};

inline constexpr int kGradientSubtileRows =
    4 * kRowStep;  // Rows summed in registers before a key's gradient is updated.
inline constexpr int kGradientRows = 2 * kGradientSubtileRows;  // Rows that share one conversion of the keys.

// Some rows of one KV head against some keys. A task for dq has all the keys, and one for dk and dv all the rows.
// They begin at multiples of kGradientRows and kTileKeys, so every sum has the same terms however a head is cut.
struct GradientTask {
  Sequence sequence;
  int32_t kv_head = 0;
  int64_t first_row = 0;
  int64_t end_row = 0;
  Range keys;
  bool wants_dq = true;
  bool wants_dkv = true;
};

// Of dk and dv in float32.
inline size_t key_sum_floats(const Problem& problem, int32_t keys) {
  return static_cast<size_t>(keys) * (padded_columns(problem.k.columns) + padded_columns(problem.v.columns));
}

// As Scratch, for the backward pass.
struct alignas(64) GradientScratch {
  float q[kGradientRows * kMaxGradientDim];
  float dout[kGradientRows * kMaxGradientDim];
  float q_panels[(kGradientRows + 1) * kMaxGradientDim];
  float dout_panels[(kGradientRows + 1) * kMaxGradientDim];
  float dq[kGradientRows * kMaxGradientDim];
  float k_by_key[kTileKeys * kMaxGradientDim];
  float v_by_key[kTileKeys * kMaxGradientDim];
  float k_by_column[(kTileKeys + 1) * kMaxGradientDim];
  float weights[kGradientSubtileRows * Scratch::kScoreStride];
  float dscores[kGradientSubtileRows * Scratch::kScoreStride];
  float by_key[kGradientSubtileRows * padded_columns(1)];
  float listed_sums[padded_columns(1) * kMaxGradientDim];
  std::byte staged[sizeof(float) * padded_columns(1) * kMaxGradientDim];
  Interrupt* interrupt;
  Span spans[8 * kTileKeys];  // For k, v, q, out, dout and the three gradients.
};

}  // namespace harken::cpu
