// What the warps of a block share: the kernel's configuration, its items and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/softmax/online_softmax.cuh"
#include "gpu/tensor_core/tile.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/small_decode/params.hpp"

namespace harken::tensor_core::hopper::small_decode {

// Each job has a team, which is a warpgroup.
inline constexpr int kTeamWarps = 4;
enum Team { kSchedulers, kKeyLoaders, kValueLoaders, kScorers, kWeighers, kConsumers, kTeams };
inline constexpr int kThreads = kTeams * kWarpgroupThreads;

inline constexpr int kScorerRegisters = 96, kConsumerRegisters = 160, kOtherRegisters = 56;
static_assert(kScorerRegisters + kConsumerRegisters + (kTeams - 2) * kOtherRegisters <=
                  65536 / kThreads / 8 * 8 * kTeams,
              "Asking for more than the block was launched with would wait for ever.");

// The schedulers learn at kSurveyBarrier that the mbarriers are ready, and the others at kReadyBarrier.
inline constexpr int kReadyBarrier = 0, kSurveyBarrier = 1, kSchedulersBarrier = 2, kConsumersBarrier = 3;
inline constexpr int kSurveyThreads = kWarpgroupThreads + 32;

inline constexpr int kItemStages = 4, kQueryStages = 2, kScoreStages = 2;

// Up to 16 rows of a unit, with all their chunks or, for a split unit, with one.
struct alignas(16) Item {
  Sequence sequence;
  Range tiles;  // Empty when no work is left.
  Chunks chunks;
  int32_t kv_head;
  uint32_t first_row;
  Range warps;  // The consumers whose columns this block computes.

  uint32_t partials;  // Of these rows and columns. The rest matters only for two or more.
  uint32_t partial, first_partial, stride;
  uint32_t counter;

  bool is_bad;  // The scheduler sets it for a length, and a loader for a page.
  bool is_read_once;
  bool draws_next;           // The schedulers wait at item_loaded.
  bool waits_for_each_tile;  // Whether a loader has only one under way.
};

HARKEN_DEVICE uint32_t live_rows(const Params& params, const Item& item) {
  return smaller<uint32_t>(item.sequence.q_len * params.group.divisor() - item.first_row, kWarpRows);
}

template <typename ElementType, SmallDecodeShape kShape>
struct Config : PolicyConfig<kSmallDecodePolicies> {
  using Element = ElementType;
  using Item = small_decode::Item;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages;
  static constexpr int kWarpKeys = kKeys / kTeamWarps;
  static constexpr int kWarpColumns = kHeadDim / kTeamWarps;
  static_assert(kWarpKeys % 16 == 0 && kWarpKeys <= 32 && kWarpColumns % 16 == 0);

  using WarpScores = float[kWarpKeys / 2];
  using KeyTile = Tile<kKeys, kHeadDim>;
  using QueryTile = Tile<kWarpRows, kHeadDim>;
};

// A tile's scores, and later its weights, in the order of the fragments.
template <typename Config>
struct TileScores {
  static constexpr int kWarpGroups = Config::kWarpKeys / 16;

  HARKEN_DEVICE void write(int warp, int lane, bool has_second_rows, const typename Config::WarpScores& scores) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpGroups; ++i) {
      const float* own = scores + i / 2 * 8 + i % 2 * 2;
      if (i % 2 == 0 || has_second_rows)
        rows[i % 2][warp * kWarpGroups + i / 2][lane] = {own[0], own[1], own[4], own[5]};
    }
  }

  // As many as fit, from those of `warp` on.
  template <int kCount>
  HARKEN_DEVICE void read(int warp, int lane, bool has_second_rows, float (&scores)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const auto [x, y, z, w] =
          i % 2 == 0 || has_second_rows ? rows[i % 2][warp * kWarpGroups + i / 2][lane] : float4{};
      float* own = scores + i / 2 * 8 + i % 2 * 2;
      own[0] = x, own[1] = y, own[4] = z, own[5] = w;
    }
  }

  float4 rows[2][Config::kKeys / 16][32];  // A lane has four for each of its rows and each 16 keys.
  float2 tops[kTeamWarps][32];             // The largest of each scorer's lanes.
  float4 factors_and_references[32];       // What the weights have done to the softmax of a lane's rows.
};

// Over some sequences. A unit counts once for each 16 rows.
struct alignas(16) Totals {
  static constexpr uint32_t kOdd = UINT32_MAX;  // As `most_tiles`: some sequence is faulty or too long to split.
  uint32_t units, chunks;
  uint32_t tiles, most_tiles;
};

template <typename Config>
struct Shared {
  typename Config::KeyTile kv[2][Config::kStages];
  typename Config::QueryTile q[kQueryStages];
  TileScores<Config> scores[kScoreStages];
  Item items[kItemStages];
  Totals totals[kTeamWarps];  // Of each scheduler warp's sequences.
  uint32_t drawn[2];
  // Some sequence may overlap others, or has rows that do not walk all its pages. Then an item cannot tell which rows
  // must be NaN.
  bool has_odd_sequence;

  Ring<kItemStages> item_ring;
  Ring<kQueryStages> q_ring;
  Ring<Config::kStages> kv_rings[2];
  Ring<kScoreStages> score_ring;  // A stage is full once it has the weights.
  Barrier scored[kScoreStages];
  Barrier item_loaded;  // Holds the schedulers back, so that a block does not claim work long before it is free.

  // By one thread.
  HARKEN_DEVICE void init_barriers() {
    constexpr int kLoadArrivals = kTeamWarps * (1 + Barrier::kCopyArrivals);
    item_ring.init((kTeams - 1) * kTeamWarps);
    q_ring.init(kTeamWarps, kLoadArrivals);
    for (auto& ring : kv_rings) ring.init(kTeamWarps, kLoadArrivals);
    score_ring.init(kTeamWarps, kTeamWarps);
    for (Barrier& barrier : scored) barrier.init(kTeamWarps);
    item_loaded.init(1);
  }
};

// What every team does with the ring of items.
template <typename Config, typename Body>
HARKEN_DEVICE void for_each_item(Shared<Config>& shared, Body body) {
#pragma unroll 1
  for (Cursor<kItemStages> at;; release(shared.item_ring, at)) {
    shared.item_ring.wait_full(at);
    Item& item = shared.items[at.stage()];
    if (uniform(item.tiles.empty())) return;
    body(item);
  }
}

// Calls `body` with whether the item has more than 8 rows, as a constant. With few blocks at work, a tile takes as long
// as the instructions of all teams do, and a lane's second row adds many.
template <typename Body>
HARKEN_DEVICE void with_second_rows(const Params& params, const Item& item, Body body) {
  uniform(live_rows(params, item)) > kPartialRows ? body(std::true_type{}) : body(std::false_type{});
}

// Calls `body` with the number of tiles of each.
template <typename Body>
HARKEN_DEVICE void for_each_chunk(const Item& item, Body body) {
  const int32_t end = uniform(item.tiles.end);
  int32_t tile = uniform(item.tiles.begin), chunk = item.chunks.of_tile(tile);
#pragma unroll 1
  do {
    const int32_t next = uniform(smaller(item.chunks.first_tile(++chunk), end));
    body(next - tile);
    tile = next;
  } while (tile < end);
}

}  // namespace harken::tensor_core::hopper::small_decode
