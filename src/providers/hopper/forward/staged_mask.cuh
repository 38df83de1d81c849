// How a warp reads attn_mask at speed, if its rows are contiguous: see Mask::kTensorRows and Mask::kFloatRows.
//
// The warp copies its 16 rows of a step's tile into a buffer of its own, as soon as it has read those of the step
// before. So only the arrival of the copy needs a barrier. TMA fills swizzled slabs. For a mask without a map, cp.async
// copies the aligned pieces that hold each row, which may then start anywhere in the first.
#pragma once

#include "gpu/tensor_core/mask/masked_item.cuh"
#include "gpu/tensor_core/softmax/score_step.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper {

inline constexpr int kStagedKeys = 2 * kSlabColumns;

// Of a warp. The piece more in each row also puts eight rows in different banks.
constexpr int staged_mask_bytes(Mask mask) {
  const int element_bytes = mask == Mask::kFloatRows ? 4 : 2;
  return mask == Mask::kTensorRows || mask == Mask::kFloatRows ? kWarpRows * (kStagedKeys * element_bytes + kWideBytes)
                                                               : 0;
}

// It must follow the tiles, so that its slabs start where the swizzle does.
template <typename Config>
struct StagedMasks {};

template <typename Config>
requires Config::kStagesMask struct StagedMasks<Config> {
  static_assert(Config::kKeys == kStagedKeys);
  char buffers[Config::kConsumerWarps][Config::kStagedMaskBytes];
  uint4 origins[Config::kConsumerWarps][kWarpRows / 2];
  Barrier full[Config::kConsumerWarps];
};

template <typename Config>
class StagedMask {
 public:
  HARKEN_DEVICE StagedMask(const Params& params, StagedMasks<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // Before an item's first step.
  HARKEN_DEVICE void begin(const Subtile<Config>& rows, Step first_step) {
    const Sequence& sequence = rows.item.sequence;
    uint4 origin;
    if (has_map()) {
      const uint32_t query = params_.group.quotient(rows.item.first_row + warp_ * kWarpRows);
      origin = {static_cast<uint32_t>(sequence.q_page), query,
                static_cast<uint32_t>(smaller<int32_t>(sequence.q_len - query, params_.mask.box_rows)),
                rows.item.kv_head * params_.group.divisor()};
    } else {
      const auto address = [&](int row) -> uint64_t {
        if (rows.is_spare(row)) return 0;
        const int64_t offset = mask().values.offset(sequence.q_page, rows.query(row), rows.head(row));
        return reinterpret_cast<uint64_t>(mask().values.data) + (offset << size_shift());
      };
      const uint64_t first = address(0), second = address(1);
      origin = {uint32_t(first), uint32_t(first >> 32), uint32_t(second), uint32_t(second >> 32)};
    }
    if (lane_index() % 4 == 0) own_origin() = origin;
    __syncwarp();
    load(origin, first_step);
  }

  // An add_mask for score_step, for each step in turn. After the last, `next` is Step{}.
  HARKEN_DEVICE bool add_to(Scores<Config>& scores, Step next) {
    const auto add_floats = [&](int i, float first, float second) {
      scores[i] = __fmaf_rn(scores[i], params_.scoring.outer, first);
      scores[i + 1] = __fmaf_rn(scores[i + 1], params_.scoring.outer, second);
    };
    const auto add = [&](int i, uint32_t pair) {
      const auto [low, high] = unpack<typename Config::Element>(pair);
      add_floats(i, low, high);
    };
    const auto hide = [&](int i, uint32_t first, uint32_t second) {
      scores[i] = first != 0 ? scores[i] : -kInfinity;
      scores[i + 1] = second != 0 ? scores[i + 1] : -kInfinity;
    };
    const bool reads = (state_ & kIsLoading) != 0;
    const uint4 origin = own_origin();  // Shared memory is slow while products run, so this is read ahead of its use.
    if (reads && has_map()) {
      shared_.full[warp_].wait(state_ & kParity);
      state_ ^= kParity;
      mask().is_bias() ? read_slabs(add) : read_boolean_slab(hide);
    } else if (reads) {
      wait_for_copies();
      __syncwarp();
      if (has_floats()) {
        read_rows<float>(origin, add_floats);
      } else if (mask().is_bias()) {
        read_rows<uint16_t>(origin, [&](int i, uint32_t low, uint32_t high) { add(i, low | high << 16); });
      } else {
        read_rows<uint8_t>(origin, hide);
      }
    }
    __syncwarp();
    load(origin, next);
    return reads;
  }

 private:
  static constexpr uint32_t kParity = 1, kIsLoading = 2;
  static constexpr int kSlabBytes = kWarpRows * kSlabRowBytes;
  static constexpr int kRowBytes = Config::kStagedMaskBytes / kWarpRows;  // Without a map.

  HARKEN_DEVICE void load(uint4 origin, Step step) {
    const bool has_rows = has_map() ? static_cast<int32_t>(origin.z) > 0 : (origin.x | origin.y) != 0;
    state_ &= kParity;
    if (!__any_sync(kAllLanes, step.reads_mask() && has_rows)) return;
    state_ |= kIsLoading;
    const uint32_t first_byte = static_cast<uint32_t>(step.first_key()) << size_shift();
    const int32_t bytes = smaller(mask().values.columns - step.first_key(), Config::kKeys) << size_shift();
    if (has_map()) {
      Barrier& full = shared_.full[warp_];
      const bool has_second = bytes > kSlabRowBytes;
      full.arrive_expecting(has_second ? 2 * kSlabBytes : kSlabBytes);
      if (!is_elected()) return;
      const Box box(params_.mask.map, params_.mask.box_rows, origin.x, origin.y, origin.z, origin.w);
      box.load(first_byte / 2, slabs(), full);
      if (has_second) box.load(first_byte / 2 + kSlabColumns, slabs() + kSlabBytes, full);
      return;
    }
    const int32_t lanes_byte = lane_index() % 4 * kWideBytes;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint64_t address = row == 0 ? uint64_t{origin.y} << 32 | origin.x : uint64_t{origin.w} << 32 | origin.z;
      if (address == 0 || lane_index() / 4 + 8 * row >= params_.mask.own_rows) continue;
      const uint64_t from = address / kWideBytes * kWideBytes + first_byte + lanes_byte;
      const int32_t left = bytes + static_cast<int32_t>(address % kWideBytes) - lanes_byte;
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 4 * kWideBytes)
        copy_cached_16_if(left - byte >= kWideBytes, own_row(row) + lanes_byte + byte, from + byte);
      // The piece that the row ends in, of which the rest may lie outside the tensor.
      const int32_t last = left / (4 * kWideBytes) * (4 * kWideBytes);
      if (left > last && left - last < kWideBytes)
        copy_cached_part_of_16(own_row(row) + lanes_byte + last, from + last, left - last);
    }
  }

  template <typename Add>
  HARKEN_DEVICE void read_slabs(Add add) const {
    const int lane = lane_index();
    const uint32_t first = slabs() + lane % 16 * kSlabRowBytes + (lane / 16 ^ lane % 8) * kWideBytes;
#pragma unroll
    for (int step = 0; step < Config::kKeys / 16; ++step) {
      const auto [x, y, z, w] = load_matrices((first ^ step % 4 * 2 * kWideBytes) + step / 4 * kSlabBytes);
      add(8 * step, x), add(8 * step + 2, y), add(8 * step + 4, z), add(8 * step + 6, w);
    }
  }

  template <typename Hide>
  HARKEN_DEVICE void read_boolean_slab(Hide hide) const {
    const int lane = lane_index();
    const uint32_t first = slabs() + lane / 4 * (kSlabRowBytes + kWideBytes) + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < Config::kKeys / 2; i += 2) {
      const uint32_t pair = *at<uint16_t>((first ^ i / 8 * kWideBytes) + row_of(i) * 8 * kSlabRowBytes + i / 4 % 2 * 8);
      hide(i, pair & 0xff, pair & 0xff00);
    }
  }

  template <typename Stored, typename Use>
  HARKEN_DEVICE void read_rows(uint4 origin, Use use) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Stored* first =
          at<Stored>(own_row(row) + (row == 0 ? origin.x : origin.z) % kWideBytes) + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < Config::kKeys / 8; ++i) use(4 * i + 2 * row, first[8 * i], first[8 * i + 1]);
    }
  }

  template <typename Stored>
  static HARKEN_DEVICE const Stored* at(uint32_t address) {
    return static_cast<const Stored*>(__cvta_shared_to_generic(address));
  }

  // With a map, the coordinates of the warp's box. Without one, the addresses of this lane's rows, or zero for a
  // spare row, which then reads whatever the buffer holds.
  HARKEN_DEVICE uint4& own_origin() const { return shared_.origins[warp_][lane_index() / 4]; }
  HARKEN_DEVICE uint32_t slabs() const { return shared_address(shared_.buffers) + warp_ * 2 * kSlabBytes; }
  HARKEN_DEVICE uint32_t own_row(int row) const {
    return shared_address(shared_.buffers[warp_]) +
           ((lane_index() / 4 + 8 * row) & (params_.mask.own_rows - 1)) * kRowBytes;
  }

  HARKEN_DEVICE bool has_map() const { return params_.mask.box_rows > 0; }
  HARKEN_DEVICE const AttnMask& mask() const { return params_.problem.attn_mask; }
  HARKEN_DEVICE bool has_floats() const { return Config::kStagesFloats && mask().dtype == HARKEN_FLOAT32; }
  HARKEN_DEVICE int size_shift() const { return has_floats() ? 2 : mask().is_bias() ? 1 : 0; }

  const Params& params_;
  StagedMasks<Config>& shared_;
  const int warp_;      // Among the consumers' warps.
  uint32_t state_ = 0;  // Two flags, for want of a register.
};

}  // namespace harken::tensor_core::hopper
