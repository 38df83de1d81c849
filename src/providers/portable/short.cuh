// An item of few rows, bound by memory. K and V keep their type, so that more is loaded at a time, and each slice of
// them travels to registers while the one before it is multiplied.
#pragma once

#include "providers/portable/attention.cuh"

namespace harken::portable {

template <int kGroups>
__device__ Result<kGroups>& slot_of(const Params& params, int32_t slot, int row) {
  return static_cast<Result<kGroups>*>(params.slots)[(slot * kTeams + row) * kTeamThreads + team_lane()];
}

template <typename Type, int kGroups>
class ShortItem : public Attention<Type, kGroups, kShort> {
  using Base = Attention<Type, kGroups, kShort>;
  using Base::params_;
  using Base::problem_;
  using typename Base::Quads;

  static constexpr int kSliceGroups = smaller<int>(256 / sizeof(typename Type::Bits) / kGroupColumns, kGroups);
  static constexpr int kSlice = kSliceGroups * kGroupColumns;
  using Queries = Tile<gpu::Float32, Base::kRows, kSlice>;
  using KeysOrValues = Tile<Type, kTileKeys, kSlice>;
  using Loads = Staging<Type, KeysOrValues>;

 public:
  static constexpr int kResidentBlocks = kGroups > 2 ? 3 : sizeof(Loads) > 4 * kWideBytes ? 4 : 5;

  struct Shared {
    Queries q;
    typename Base::Weights weights;
    KeysOrValues slice;
    KeyOffsets offsets[2];  // Of even and odd tiles.
    typename Base::Header header;
  };

  __device__ __forceinline__ ShortItem(const Params& params, Shared& shared, const Item& item)
      : Base(params, shared.header, item), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const Item& item = shared_.header.item;
    Result<kGroups> total;
    int32_t chunk = item.chunks.begin;
    do {
      const Range seen = this->seen();
      const int64_t end = item.chunks.empty() ? seen.end : smaller<int64_t>(Chunks::start(chunk + 1), seen.end);
      walk(Base::tiles_of({larger(static_cast<int32_t>(Chunks::start(chunk)), seen.begin), static_cast<int32_t>(end)}));
      total.fold(this->results_[0]);
    } while (++chunk < item.chunks.end);
    if (item.slot == kNoSlot) return this->write(0, total);
    if (this->is_live(0)) slot_of<kGroups>(params_, item.slot, Base::team()) = total;
  }

 private:
  __device__ __forceinline__ void walk(Range tiles) {
    Result<kGroups>& result = this->results_[0] = {};
    if (tiles.empty()) return;
    this->locate(tiles.begin, shared_.offsets[tiles.begin % 2]);
    __syncthreads();
    Loads loads = load_keys(shared_.offsets[tiles.begin % 2], 0);
#pragma unroll 1
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const bool is_last = tile + 1 == tiles.end;
      const KeyOffsets& own = shared_.offsets[tile % 2];
      KeyOffsets& next = shared_.offsets[1 - tile % 2];
      if (!is_last) this->locate(tile + 1, next);

      Quads scores = {};
#pragma unroll 1
      for (int column = 0; column < problem_.q.columns; column += kSlice) {
        __syncthreads();
        if (tile == tiles.begin || problem_.q.columns > kSlice) {
          Staging<Type, Queries>(problem_.q, params_.q_wide, shared_.header.q_offsets, column).store(shared_.q);
        }
        loads.store(shared_.slice);
        loads = column + kSlice < problem_.q.columns ? load_keys(own, column + kSlice) : load_values(own, 0);
        __syncthreads();
        this->add_scores(shared_.q, shared_.slice, column, scores);
      }
      const float factors[] = {this->weigh(0, tile * kTileKeys, scores[0], shared_.weights)};

#pragma unroll
      for (int group = 0; group < kGroups; group += kSliceGroups) {
        if (group > 0 && group * kGroupColumns >= problem_.v.columns) break;
        __syncthreads();
        loads.store(shared_.slice);
        if (const int later = group + kSliceGroups; later < kGroups && later * kGroupColumns < problem_.v.columns) {
          loads = load_values(own, later * kGroupColumns);
        } else if (!is_last) {
          loads = load_keys(next, 0);
        }
        __syncthreads();
        Quads sums[kSliceGroups] = {};
        this->add_values(shared_.weights, shared_.slice, 0, sums);
        this->accumulate(group, factors, sums);
      }
    }
    result.weight = sum_over_team(result.weight);
  }

  __device__ __forceinline__ Loads load_keys(const KeyOffsets& offsets, int first_column) const {
    return {problem_.k, params_.k_wide, offsets.k, first_column};
  }
  __device__ __forceinline__ Loads load_values(const KeyOffsets& offsets, int first_column) const {
    return {problem_.v, params_.v_wide, offsets.v, first_column};
  }

  Shared& shared_;
};

}  // namespace harken::portable
