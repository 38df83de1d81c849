// Rows of attn_mask against one tile of keys. These functions serve every type of K, so they stay out of line, and
// are flattened so that this instruction set's object holds no copy of the core's readers for the linker to share.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/visibility.hpp"
#include "providers/cpu/softmax.hpp"

namespace harken::cpu::HARKEN_ISA {

struct Boolean {
  using Bits = uint8_t;
};

// What kPanel neighbouring elements add to their scores.
template <typename Type>
inline Pair biases_at(const typename Type::Bits* elements) {
  if constexpr (std::is_same_v<Type, Boolean>) {
    const TwoHalves both = widen_bytes(elements);
    Halves halves[2];
    std::memcpy(halves, &both, sizeof(both));
    const auto bias = [](Halves visible) { return widen(visible) == 0 ? splat(-kInfinity) : Floats{}; };
    return {bias(halves[0]), bias(halves[1])};
  } else {
    return {load_as<Type>(elements), load_as<Type>(elements + kLanes)};
  }
}

// Eight bytes of elements that hide their keys: false, or -inf.
template <typename Type>
inline constexpr uint64_t kHiding = std::is_same_v<Type, Float32>    ? 0xff800000'ff800000
                                    : std::is_same_v<Type, BFloat16> ? 0xff80'ff80'ff80'ff80
                                    : std::is_same_v<Type, Float16>  ? 0xfc00'fc00'fc00'fc00
                                                                     : 0;

// A row is named by the offset that its key 0 would have in the mask, in elements.
template <typename Type>
class TileBiases {
 public:
  using Bits = typename Type::Bits;

  TileBiases(const Problem& problem, Range keys, const TileKeys& tile)
      : data_(static_cast<const Bits*>(problem.attn_mask.values.data)),
        stride_(problem.attn_mask.values.column_stride),
        keys_(keys),
        tile_(tile) {
    if (tile.listed == nullptr) covered_ = within_tile(keys, tile.start);
  }

  void add_to(int64_t row, ScoreRow scores) const {
    const Range keys = intersection(covered_, scores.span);
    if (keys.size() < kPanel) {
      return add(scores.scores, scores.span, [&](int32_t key, Bits* to) { return elements(row, key, to); });
    }
    const Bits* from = address(row, tile_.start + keys.begin);
    if (stride_ == 1) {
      return add(scores.scores, keys, [&](int32_t key, Bits* /*to*/) { return from + (key - keys.begin); });
    }
    add(scores.scores, keys, [&](int32_t key, Bits* to) { return gather(from + (key - keys.begin) * stride_, to); });
  }

  // Of the panel that begins at this place in the tile.
  bool hides_panel(int64_t row, int32_t first) const {
    Bits gathered[kPanel];
    const Bits* from = elements(row, first, gathered);
    uint64_t differences = 0;
#pragma GCC unroll 16
    for (int lane = 0; lane < kPanel; lane += kPerWord) {
      differences |= load<uint64_t>(from + lane) ^ kHiding<Type>;
    }
    return differences == 0;
  }

  bool hides(int64_t row, int32_t index) const {
    return element(row, tile_[index]) == static_cast<Bits>(kHiding<Type>);
  }

 private:
  static constexpr int kPerWord = sizeof(uint64_t) / sizeof(Bits);
  static constexpr Bits kNeutral = std::is_same_v<Type, Boolean> ? 1 : 0;

  // The last panel ends where `keys` do. It may overlap the one before, so it is read before that one is written.
  template <typename ElementsAt>
  static void add(float* scores, Range keys, ElementsAt elements_at) {
    const auto biased = [&](int32_t key) {
      Bits gathered[kPanel];
      const Pair own = load_pair(scores + key), added = biases_at<Type>(elements_at(key, gathered));
      return Pair{own.low + added.low, own.high + added.high};
    };
    const Pair last = biased(keys.end - kPanel);
    for (int32_t key = keys.begin; key < keys.end - kPanel; key += kPanel) store_pair(scores + key, biased(key));
    store_pair(scores + keys.end - kPanel, last);
  }

  const Bits* address(int64_t row, int64_t key) const { return data_ + (row + key * stride_); }
  Bits element(int64_t row, int64_t key) const {
    return keys_.begin <= key && key < keys_.end ? *address(row, key) : kNeutral;
  }

  const Bits* gather(const Bits* from, Bits* gathered) const {
#pragma GCC unroll 32
    for (int64_t lane = 0, at = 0; lane < kPanel; ++lane, at += stride_) {
      asm("" : "+r"(at));  // Else GCC works out every lane's offset beforehand, and spills them.
      gathered[lane] = from[at];
    }
    return gathered;
  }

  const Bits* elements(int64_t row, int32_t first, Bits* gathered) const {
    if (covered_.begin <= first && first + kPanel <= covered_.end) {
      const Bits* from = address(row, tile_.start + first);
      return stride_ == 1 ? from : gather(from, gathered);
    }
    if (tile_.listed != nullptr) {
      for (int lane = 0; lane < kPanel; ++lane) gathered[lane] = element(row, tile_.listed[first + lane]);
      return gathered;
    }
    for (int lane = 0; lane < kPanel; ++lane) gathered[lane] = kNeutral;
    const Range part = intersection(covered_, {first, first + kPanel});
    for (int32_t index = part.begin; index < part.end; ++index) {
      gathered[index - first] = *address(row, tile_.start + index);
    }
    return gathered;
  }

  const Bits* data_;
  const int64_t stride_;
  const Range keys_;  // Those that the mask covers,
  const TileKeys tile_;
  Range covered_;  // and their part of a tile that is not a list's.
};

// Calls body(TileBiases), unless the whole tile lies before the mask's first column.
template <typename Body>
inline void with_biases(const Problem& problem, const Sequence& sequence, const TileKeys& tile, Body body) {
  const Range keys = AttnMaskRow::keys_of(problem, sequence);
  if (tile.listed == nullptr && tile.start + kTileKeys <= keys.begin) return;
  if (problem.attn_mask.dtype == HARKEN_BOOL) return body(TileBiases<Boolean>(problem, keys, tile));
  with_plain_type(problem.attn_mask.dtype, [&]<typename Type>(Type) { body(TileBiases<Type>(problem, keys, tile)); });
}

// `keys` of the tile, less the wholly hidden panels at either end.
[[gnu::noinline, gnu::flatten]] inline Range without_hidden_panels(const Problem& problem, const Sequence& sequence,
                                                                   int64_t row, const TileKeys& tile, Range keys) {
  Range panels = whole_panels(keys);
  with_biases(problem, sequence, tile, [&](const auto& biases) {
    if (!biases.hides(row, keys.begin) && !biases.hides(row, keys.end - 1)) return;
    while (!panels.empty() && biases.hides_panel(row, panels.begin)) panels.begin += kPanel;
    while (panels.size() > kPanel && biases.hides_panel(row, panels.end - kPanel)) panels.end -= kPanel;
  });
  return panels.empty() ? Range{} : intersection(keys, panels);
}

// Adds weights * dweights to a row of the mask's gradient.
[[gnu::noinline, gnu::flatten]] inline void add_to_mask_gradient(const Problem& problem, const Rows& gradient,
                                                                 const Sequence& sequence, int32_t query, int32_t head,
                                                                 const TileKeys& tile, ScoreRow weights,
                                                                 const float* dweights) {
  const AttnMaskRow row(problem, gradient, sequence, query, head);
  auto* data = static_cast<float*>(gradient.data);
  for (int32_t first = weights.span.begin; first < weights.span.end; first += kLanes) {
    const Floats weight = load(weights.scores + first),
                 terms = weight == 0 ? Floats{} : weight * load(dweights + first);
    const int64_t key = tile.start + first;
    if (tile.listed == nullptr && row.stride() == 1 && row.covers(key) && row.covers(key + kLanes - 1)) {
      store(data + row.offset(key), load(data + row.offset(key)) + terms);
      continue;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (row.covers(tile[first + lane])) data[row.offset(tile[first + lane])] += terms[lane];
    }
  }
}

}  // namespace harken::cpu::HARKEN_ISA
