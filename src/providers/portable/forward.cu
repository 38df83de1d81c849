#include "providers/portable/forward.hpp"

#include "providers/portable/short.cuh"
#include "providers/portable/tall.cuh"

namespace harken::portable {
namespace {

// Far more blocks than run at once, so that the hardware balances them.
constexpr int kBlocksOfAMultiprocessor = 32;

// Its kResidentBlocks are as many as the registers of a multiprocessor hold without spills.
template <typename Type, int kGroups, Kind kKind>
using BlockOf = std::conditional_t<kKind == kTall, TallItem<Type, kGroups>, ShortItem<Type, kGroups>>;

// By `teams` teams, of which this thread's is number `team`.
template <typename Type>
__device__ void fill_rows(const Problem& problem, int32_t page, Range rows, float out_value, float lse, int64_t team,
                          int64_t teams) {
  const Rows& out = problem.out;
#pragma unroll 1
  for (int64_t index = team; index < int64_t{rows.size()} * out.heads; index += teams) {
    const int64_t row = rows.begin + index / out.heads, head = index % out.heads;
    auto* to = static_cast<typename Type::Bits*>(out.data) + out.offset(page, row, head);
#pragma unroll 1
    for (int column = team_lane(); column < out.columns; column += kTeamThreads) {
      to[column * out.column_stride] = Type::encode(out_value);
    }
    if (problem.lse.data != nullptr && team_lane() == 0) {
      static_cast<float*>(problem.lse.data)[problem.lse.offset(page, row, head)] = lse;
    }
  }
}

template <typename Type, int kGroups, Kind kKind>
__global__ void HARKEN_KERNEL_BOUNDS(kThreads, (BlockOf<Type, kGroups, kKind>::kResidentBlocks))
    attend(const Params params) {
  using Block = BlockOf<Type, kGroups, kKind>;
  static_assert(sizeof(typename Block::Shared) <= kMaxSharedBytes);
  __shared__ gpu::Pack<gpu::Float32> memory[sizeof(typename Block::Shared) / kWideBytes];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(memory);
  const Problem& problem = params.problem;
  if (kKind == kShort && problem.packed()) {
    const Range used = rows_in_sequences(problem);
    const int64_t team = blockIdx.x * kTeams + threadIdx.x / kTeamThreads;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range padding = side == 0 ? Range{0, used.begin} : Range{used.end, problem.q.rows};
      fill_rows<Type>(problem, 0, padding, 0, -INFINITY, team, gridDim.x * kTeams);
    }
  }
  for_each_item<kKind>(params, Block::kRows, [&](const Item& item) { Block(params, shared, item).run(); });
}

// Folds the chunks of split sequences, and overwrites the rows of bad ones.
template <typename Type, int kGroups>
__global__ void HARKEN_KERNEL_BOUNDS(kThreads, 4) finish(const Params params) {
  const Problem& problem = params.problem;
  const int team = threadIdx.x / kTeamThreads;
  for (int64_t fold = blockIdx.x * kTeams + team; fold < total_of(params, kFold); fold += gridDim.x * kTeams) {
    const Plan& plan = find_plan(params, kFold, fold);
    if (plan.is_bad) continue;
    const auto row = static_cast<int32_t>(fold - plan.before[kFold]);
    const Query query = {row / problem.q.heads, row % problem.q.heads};
    const Slot<kGroups>* slots = Slot<kGroups>::first_of(params, plan, query);
    Result<kGroups> total;
    constexpr int kBatch = 16 / kGroups;  // Read together. Mere unrolling leaves the reads one after another.
#pragma unroll 1
    for (int32_t left = plan.chunks.size(); left > 0; left -= kBatch, slots += kBatch) {
      Result<kGroups> batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < left) batch[i] = slots[i].load();
      }
#pragma unroll
      for (const Result<kGroups>& result : batch) total.fold(result);
    }
    total.template write<Type>(params, plan.sequence, query);
  }
  for (int64_t index = blockIdx.x; index < problem.sequences; index += gridDim.x) {
    const Plan& plan = params.plans[index];
    if (!plan.is_bad) continue;
    fill_rows<Type>(problem, plan.sequence.q_page, rows_to_poison(problem, plan.sequence), NAN, NAN, team, kTeams);
  }
}

size_t plan_bytes(const Problem& problem) { return (problem.sequences + size_t{1}) * sizeof(Plan); }

int64_t most_unit_rows(const Problem& problem) { return int64_t{problem.q.rows} * problem.group_size(); }
bool may_be_short(const Problem& problem) { return problem.packed() || most_unit_rows(problem) <= kMostShortRows; }

template <typename Type, int kGroups>
void launch_all(const Params& params, void* stream) {
  const Problem& problem = params.problem;
  const int64_t blocks = int64_t{kBlocksOfAMultiprocessor} * params.multiprocessors;
  gpu::launch(plan_items, 1, kThreads, stream, params);
  if (const int64_t unit = most_unit_rows(problem); unit > kMostShortRows) {
    const int64_t most_tiles = divide_up<int64_t>(unit, kMostShortRows / 2) * problem.q.pages * problem.k.heads;
    gpu::launch(attend<Type, kGroups, kTall>, smaller(most_tiles, 4 * blocks), kThreads, stream, params);
  }
  // Thousands of blocks without an item would cost a small call microseconds.
  const int64_t rows = most_unit_rows(problem) * problem.q.pages;
  const int64_t tiles = smaller((rows / kTeams + problem.sequences + 1) * problem.k.heads, blocks);
  if (may_be_short(problem)) {
    const int64_t most_items = tiles * (Chunks::of(static_cast<int32_t>(problem.capacity())) + 1);
    gpu::launch(attend<Type, kGroups, kShort>, smaller(most_items, blocks), kThreads, stream, params);
  }
  if (may_be_short(problem) || problem.ragged()) {
    gpu::launch(finish<Type, kGroups>, smaller(tiles, blocks / 4), kThreads, stream, params);
  }
}

}  // namespace

size_t workspace_bytes(const Problem& problem) {
  const bool may_split = may_be_short(problem) && problem.capacity() > Chunks::start(1);
  const int groups = groups_for(problem.v.columns);
  const size_t slot_bytes = groups == 1 ? sizeof(Slot<1>) : groups == 2 ? sizeof(Slot<2>) : sizeof(Slot<4>);
  return plan_bytes(problem) + (may_split ? kSlots * slot_bytes : 0);
}

void forward(const Problem& problem, const Resources& resources) {
  const gpu::DeviceGuard guard(problem.device.index);
  const int groups = groups_for(problem.v.columns);
  const Params params{.problem = problem,
                      .plans = static_cast<Plan*>(resources.workspace),
                      .slots = static_cast<char*>(resources.workspace) + plan_bytes(problem),
                      .tall_rows = kTeams * rows_of_a_thread(groups),
                      .multiprocessors = gpu::gpus()[problem.device.index].multiprocessors,
                      .q_wide = problem.q.is_wide(problem.dtype),
                      .k_wide = problem.k.is_wide(problem.dtype),
                      .v_wide = problem.v.is_wide(problem.dtype),
                      .out_wide = problem.out.is_wide(problem.dtype)};
  gpu::with_type(problem.dtype, [&](auto type) {
    using Type = decltype(type);
    (groups == 1   ? launch_all<Type, 1>
     : groups == 2 ? launch_all<Type, 2>
                   : launch_all<Type, 4>)(params, resources.stream);
  });
}

}  // namespace harken::portable
