// Attention for one unit: its queries stay put while tiles of keys and values pass by.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "providers/cpu/decode.hpp"
#include "providers/cpu/key_walk.hpp"
#include "providers/cpu/staged_biases.hpp"
#include "providers/cpu/stretch.hpp"

namespace harken::cpu::HARKEN_ISA {

inline constexpr int kSubtileRows = 2 * kRowStep;  // Rows whose scores stay in cache together.

static_assert(kRowStep % kBlockRows == 0 && kTileKeys % kPanel == 0 && padded_columns(1) % kPanel == 0);

// `Type` is that of K and V. Unless it is FP8, q and out have it too.
template <typename Type>
class Attention {
 public:
  Attention(const Problem& problem, const Dropout& dropout, const Unit& unit, Scratch& scratch)
      : problem_(problem),
        dropout_(dropout),
        unit_(unit),
        scratch_(scratch),
        in_place_(scores_in_place<Type>(problem, unit)),
        queries_{scratch.queries, in_place_ ? kInPlaceStride
                                            : (padded_columns(problem.q.columns) + padded_columns(problem.qv.columns)) /
                                                  Type::kStepTerms},
        scores_{scratch.scores, Scratch::kScoreStride},
        value_columns_(round_up(problem.v.columns, kPanel)),
        k_steps_(divide_up(problem.q.columns, Type::kStepTerms)),
        score_steps_(k_steps_ + divide_up(problem.qv.columns, Type::kStepTerms)),
        narrow_block_rows_(divide_up(unit.head_rows, divide_up(unit.head_rows, kBlockRows))),
        k_(problem.k, problem.k_table, unit, kQuadBytes / kSize),
        v_(problem.v, problem.v_table, unit, problem.has_qv() ? larger(kPanel, kQuadBytes / kSize) : kPanel),
        walk_(problem, unit),
        prefetcher_(scratch.spans),
        stretch_(unit.stretch) {
    describe_rows(problem, dropout, unit, rows_);
    keys_ = walk_.start(rows_, stretch_ != nullptr ? stretch_->keys : kAllKeys);
  }

  // `next` is the unit that this thread takes afterwards, and `biases` the source of the problem's. Either may be null.
  void attend(const Unit* next, const StagedBiases* biases) {
    next_ = next;
    if (biases != nullptr) biases->redirect(rows_, unit_.rows());
    load_queries();
    if (stretch_ == nullptr) return finish(over_all_chunks());
    over_stretch([&](int32_t chunk) {
      const Partial partial = partial_at(scratch_.chunk);
      over_chunk(chunk, partial);
      return partial;
    });
  }

  void attend_chunk(int32_t chunk, float* partial) {
    load_queries();
    keys_.end = static_cast<int32_t>(smaller<int64_t>(keys_.end, Chunks::start(chunk + 1)));  // No prefetch past it.
    over_chunk(chunk, partial_at(partial));
  }

  void combine_chunks(float* partials) {
    const size_t size = partial_floats(unit_.rows(), problem_.v.columns);
    if (stretch_ != nullptr) {
      return over_stretch(
          [&](int32_t chunk) { return partial_at(partials + (chunk - stretch_->chunks().begin) * size); });
    }
    const Partial total = partial_at(partials);
    for (int32_t chunk = 1; chunk < Chunks::covering(keys_).size(); ++chunk)
      total.combine(partial_at(partials + chunk * size));
    finish(total);
  }

 private:
  static constexpr int kSize = sizeof(typename Type::Bits);
  static constexpr float kHeadroom = 0x1p32F;  // More than any number of keys.
  static constexpr int kRowsAhead = 6;         // Of q and out, whose rows lie too far apart for the CPU to foresee.
  static constexpr int kLeadBytes = 2048;      // Prefetched beyond the next run, which needs its last key at once.
  static constexpr int kKeysBetweenInterrupts = 8 * kTileKeys;

  static Range keys_of(Range steps) { return {steps.begin * Type::kStepTerms, steps.end * Type::kStepTerms}; }

  Partial partial_at(float* memory) const { return {memory, unit_.rows(), problem_.v.columns}; }
  const Sequence& sequence_of(const QueryRow& row) const {
    return row.member != nullptr ? row.member->sequence : unit_.sequence;
  }
  template <typename Stored>
  RowView<Stored> view(const Rows& tensor, const QueryRow& row) const {
    return row.in<Stored>(tensor, sequence_of(row));
  }

  void load_queries() {
    if constexpr (kIsFp8<Type>) {
      with_any_type(problem_.q_dtype(), [&]<typename Query>(Query) { load_queries_as<Query>(); });
    } else {
      load_queries_as<Type>();
    }
  }

  template <typename Query>
  void load_queries_as() {
    for (int32_t row = 0; row < unit_.rows(); ++row) {
      if (row + kRowsAhead < unit_.rows()) view<Query>(problem_.q, rows_[row + kRowsAhead]).prefetch();
      load_query<Query>(problem_, sequence_of(rows_[row]), rows_[row], queries_.row(row));
    }
  }

  // Combining with an empty total is exact, so the first chunk is the total.
  Partial over_all_chunks() {
    const Partial total = partial_at(scratch_.total), later = partial_at(scratch_.chunk);
    const Range chunks = Chunks::covering(keys_);
    over_chunk(chunks.begin, total);
    for (int32_t chunk = chunks.begin + 1; chunk < chunks.end; ++chunk) {
      over_chunk(chunk, later);
      total.combine(later);
    }
    return total;
  }

  // The same sums, from where the rows' earlier stretches left them.
  template <typename PartialOf>
  void over_stretch(PartialOf partial_of) {
    const Partial total = partial_at(scratch_.total);
    total.clear();
    resume(problem_, *stretch_, rows_, Chunk::kClosed, total);
    const Range chunks = stretch_->chunks();
    for (int32_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      const Partial later = partial_of(chunk);
      if (chunk + 1 < chunks.end || stretch_->is_last) {
        total.combine(later);
      } else {
        suspend(problem_, rows_, Chunk::kOpen, later);
      }
    }
    if (stretch_->is_last) return finish(total);
    suspend(problem_, rows_, Chunk::kClosed, total);
  }

  void over_chunk(int32_t chunk, const Partial& partial) {
    partial.clear();
    if (stretch_ != nullptr && chunk == stretch_->chunks().begin)
      resume(problem_, *stretch_, rows_, Chunk::kOpen, partial);
    const int64_t end = smaller<int64_t>(Chunks::start(chunk + 1), keys_.end);
    for (start_ = larger<int64_t>(Chunks::start(chunk), round_down(keys_.begin, kTileKeys)); start_ < end;
         start_ += kTileKeys) {
      if (start_ % kKeysBetweenInterrupts == 0 && scratch_.interrupt->is_requested()) return;
      tile_ = walk_.tile(start_);
      const Range keys = walk_.survey(tile_);
      if (keys.empty()) continue;
      if (unit_.narrow) {
        narrow_tile(keys, partial);
      } else {
        wide_tile(keys, partial);
      }
    }
  }

  void locate(const TileKeys& tile, Range keys) {
    k_.locate(tile, keys);
    v_.locate(tile, keys);
  }

  // The right operands of a panel's scores, in load_query's order.
  template <typename Meanwhile>
  void pack_panel(int32_t key, int32_t head, float* panel, Meanwhile meanwhile) {
    pack_keys<Type>(k_.readable({key, key + kPanel}, head, scratch_.staged), problem_.k.columns, panel, meanwhile);
    if (!problem_.has_qv()) return;
    pack_keys<Type>(v_.readable({key, key + kPanel}, head, scratch_.staged), problem_.v.columns,
                    panel + int64_t{k_steps_} * kPanel, meanwhile);
  }

  float* key_panel(int32_t key) const { return scratch_.keys + key * queries_.stride; }
  // A spare row keeps the panels in different cache sets.
  float* value_panel(int64_t column) const { return scratch_.values + column * (kTileKeys + 1); }

  template <typename Meanwhile>
  void score(int32_t rows, int32_t first, const float* panel, Matrix scores, Meanwhile meanwhile) const {
    with_rows(rows, [&]<int kRows>() {
      score_block<Type, kRows>(queries_.from(first), panel, score_steps_, rows_[first].scale * Type::kUnit, scores,
                               meanwhile);
    });
  }

  // Many rows of one KV head: the tile is converted once, and then read from cache by one subtile of rows after
  // another.
  void wide_tile(Range keys, const Partial& partial) {
    locate(tile_, keys);
    const Range panels = whole_panels(keys);
    for (int32_t key = panels.begin; key < panels.end; key += kPanel) {
      pack_panel(key, 0, key_panel(key), Idle{});
      const Range used = steps_of<Type>(intersection(keys, {key, key + kPanel}));
      const auto values = v_.readable(keys_of(used), 0, scratch_.staged);
      for (int64_t index = 0; index < used.size(); ++index) {
        for (int32_t column = 0; column < value_columns_; column += kPanel) {
          store_pair(value_panel(column) + (used.begin + index) * kPanel, value_columns<Type>(values, column)(index));
        }
      }
    }
    queue_following();
    const int64_t ahead = prefetcher_.allowed();
    for (int32_t first = 0; first < unit_.head_rows; first += kSubtileRows) {
      const int32_t count = smaller(unit_.head_rows - first, kSubtileRows);
      subtile(first, count, partial, divide_up<int64_t>(ahead * count, unit_.head_rows));
    }
  }

  // Queues what is needed after this tile, whose addresses are done with. After the last tile come the next unit and
  // `out`: a short unit would else spend a third of its time waiting for memory.
  void queue_following() {
    const auto queue_tile = [&](const Unit& unit, const TileKeys& tile) {
      prefetcher_.push_tile(k_, unit, tile);
      prefetcher_.push_tile(v_, unit, tile);
    };
    prefetcher_.clear();
    if (start_ + kTileKeys < keys_.end) return queue_tile(unit_, walk_.tile(start_ + kTileKeys));
    if (stretch_ != nullptr) return;
    if (next_ != nullptr && !next_->narrow && next_->stretch == nullptr && !problem_.indexed()) {
      queue_tile(*next_, first_tile(problem_, *next_));
      prefetcher_.push_queries(problem_.q, problem_.q_dtype(), *next_, problem_.group_size());
    }
    prefetcher_.push_queries(problem_.out, problem_.dtype, unit_, problem_.group_size());
  }

  // Each block of rows skips the keys that none of them sees. Meanwhile `ahead` bytes are prefetched.
  void subtile(int32_t first, int32_t count, const Partial& partial, int64_t ahead) {
    const Range panels = whole_panels(walk_.seen(first, count, tile_));
    if (panels.empty()) return;
    Range seen[kSubtileRows / kBlockRows], spans[kSubtileRows / kBlockRows];
    const auto for_each_block = [count](auto body) {
      for (int32_t row = 0; row < count; row += kBlockRows)
        body(row / kBlockRows, row, smaller(count - row, kBlockRows));
    };
    for_each_block([&](int block, int32_t row, int32_t rows) {
      seen[block] = walk_.seen(first + row, rows, tile_);
      spans[block] = seen[block].empty() ? Range{} : whole_panels(seen[block]);
    });

    // With few rows, there are few blocks to spread the next tile's prefetches over.
    const int64_t blocks = divide_up(count, kBlockRows);
    const int64_t k_share = divide_up(ahead / 2, blocks * (panels.size() / kPanel));
    const int64_t v_share = divide_up(ahead / 2, blocks * (value_columns_ / kPanel));
    MaskPrefetcher own_mask(problem_, unit_.sequence, rows_ + first, count, tile_);
    for (int32_t key = panels.begin; key < panels.end; key += kPanel) {
      for_each_block([&](int block, int32_t row, int32_t rows) {
        if (!spans[block].contains(key)) return;
        prefetcher_.ask_far(k_share);
        own_mask();
        score(rows, first + row, key_panel(key), scores_.from(row, key), Idle{});
      });
    }
    weigh(
        first, count, [&](int32_t row) { return spans[row / kBlockRows]; }, partial);
    for (int32_t column = 0; column < value_columns_; column += kPanel) {
      for_each_block([&](int block, int32_t row, int32_t rows) {
        if (seen[block].empty()) return;
        const Range steps = steps_of<Type>(seen[block]);
        prefetcher_.ask_far(v_share);
        with_rows(rows, [&]<int kRows>() {
          value_block<Type, kRows>(scores_.from(row, steps.begin), value_panel(column) + int64_t{steps.begin} * kPanel,
                                   steps.size(), factors_ + row, partial.out.from(first + row, column));
        });
      });
    }
  }

  // A few rows of each of several KV heads: memory is read once, a run of keys in all those heads at a time, which is
  // the order in which most caches hold it. Meanwhile the next run is prefetched. The arithmetic is wide_tile's.
  void narrow_tile(Range keys, const Partial& partial) {
    const Range panels = whole_panels(keys);
    const int32_t heads = unit_.kv_heads.size(), together = in_place_ ? kRunKeys : kPanel;
    const int64_t k_bytes = k_.row_bytes() * heads, v_bytes = v_.row_bytes() * heads;
    if (start_ != queued_tile_ || keys.begin != k_.keys().begin || keys.end != k_.keys().end) {
      prefetcher_.clear();
      queue(k_, tile_, keys);
      prefetcher_.allow(together * larger(k_bytes, v_bytes) + kLeadBytes);
      prefetcher_.catch_up();
    }
    queue(v_, tile_, keys);
    for (int32_t key = panels.begin; key < panels.end; key += together) {
      prefetcher_.allow(intersection(keys, {key, key + together}).size() * k_bytes);
      for (int32_t head = 0; head < heads; ++head) narrow_scores(key, head);
      prefetcher_.catch_up();
    }

    queued_tile_ = -1;
    if (start_ + kTileKeys < keys_.end) {
      const TileKeys following = walk_.tile(start_ + kTileKeys);
      if (!following.filled.empty()) {
        queue(k_, following, following.filled);
        queued_tile_ = start_ + kTileKeys;
      }
    }
    weigh(
        0, unit_.rows(), [&](int32_t /*row*/) { return panels; }, partial);

    const Matrix sums{scratch_.values, value_columns_};
    std::memset(sums.data, 0, unit_.rows() * sums.stride * sizeof(float));
    for (int32_t key = round_down(keys.begin, kRunKeys); key < keys.end; key += kRunKeys) {
      const Range run = intersection(keys, {key, key + kRunKeys});
      prefetcher_.allow(run.size() * v_bytes);
      for (int32_t head = 0; head < heads; ++head) narrow_values(run, head, sums);
      prefetcher_.catch_up();
    }
    for (int32_t head = 0; head < heads; ++head) {
      for_each_narrow_block(head, [&](int32_t first, int32_t rows) {
        const float* sum = sums.row(first);
        for (int32_t column = 0; column < value_columns_; column += kPanel) {
          for (int32_t row = first; row < first + rows; ++row, sum += kPanel) {
            rescale_and_add(partial.out.row(row) + column, factors_[row], sorted<Type>(load_pair(sum)));
          }
        }
      });
    }
  }

  void queue(TileRows<Type>& rows, const TileKeys& tile, Range keys) {
    rows.locate(tile, keys);
    prefetcher_.push(rows, unit_.kv_heads.size());
  }

  template <typename Body>
  void for_each_narrow_block(int32_t head, Body body) const {
    for (int32_t row = 0; row < unit_.head_rows; row += narrow_block_rows_) {
      body(head * unit_.head_rows + row, smaller(unit_.head_rows - row, narrow_block_rows_));
    }
  }

  // Of a run of keys if they are read in place, and else of a panel.
  void narrow_scores(int32_t key, int32_t head) {
    if constexpr (kScoresInPlace<Type>) {
      if (in_place_) {
        const int32_t row = head * unit_.head_rows;
        const auto keys = k_.readable({key, key + kRunKeys}, head, scratch_.staged);
        return with_rows(unit_.head_rows, [&]<int kRows>() {
          score_in_place<Type, kRows>({queries_.row(row)}, keys, k_.row_bytes(), rows_[row].scale,
                                      {scores_.row(row) + key}, prefetcher_);
        });
      }
    }
    pack_panel(key, head, scratch_.keys, Paced<2>{prefetcher_});
    for_each_narrow_block(head, [&](int32_t row, int32_t rows) {
      score(rows, row, scratch_.keys, scores_.from(row, key), Paced<2>{prefetcher_});
    });
  }

  void narrow_values(Range run, int32_t head, Matrix sums) {
    const Range used = steps_of<Type>(run);
    const auto values = v_.readable(keys_of(used), head, scratch_.staged);
    for_each_narrow_block(head, [&](int32_t row, int32_t rows) {
      with_rows(rows, [&]<int kRows>() {
        add_values<Type, kRows>({scores_.row(row) + used.begin}, values, used.size(), value_columns_, sums.row(row),
                                prefetcher_);
      });
    });
  }

  // Turns some rows' scores into weights, and leaves in factors_ what their earlier sums must be multiplied by. Each
  // pass covers all the rows, so that one row's reduction overlaps the next row's work.
  template <typename SpanOf>
  void weigh(int32_t first, int32_t count, SpanOf span_of, const Partial& partial) {
    for (int32_t index = 0; problem_.softcap > 0 && index < count; ++index)
      ScoreRow{scores_.row(index), span_of(index)}.cap(problem_.softcap);
    for (int32_t index = 0; index < count; index += kBlockRows) {
      add_biases(problem_, unit_.sequence, rows_ + first + index, smaller(count - index, kBlockRows), tile_,
                 scores_.from(index), span_of(index));
    }
    for (int32_t index = 0; index < count; ++index) {
      const ScoreRow scores{scores_.row(index), span_of(index)};
      rows_[first + index].hide(problem_, unit_.sequence, scores, tile_);
      float& largest = partial.largest[first + index];
      const float earlier = largest;
      largest = scores.largest(earlier);
      factors_[index] = earlier - largest;
    }
    for (int32_t index = 0; index < count; index += kLanes)
      store(factors_ + index, exponential(load(factors_ + index)));
    for (int32_t index = 0; index < count; ++index) {
      const ScoreRow scores{scores_.row(index), span_of(index)};
      float& sum = partial.sum[first + index];
      sum = sum * factors_[index] + scores.exponentiate(partial.largest[first + index]);
      if (dropout_.active()) scores.drop(rows_[first + index].mask, tile_);
      scores.template to_operands<Type>(weight_scale_);
    }
  }

  // Weights are not normalised, so values near the limit of float32 can overflow their sum though not their mean. Such
  // rows are computed again with smaller weights, from their first key.
  void finish(const Partial& total) {
    if (write_rows(total)) return;
    if (stretch_ != nullptr) {
      stretch_ = nullptr;
      keys_ = walk_.start(rows_);
    }
    for (const float scale : {1.0F, 1 / kHeadroom}) {
      if (scale >= weight_scale_) continue;
      weight_scale_ = scale;
      load_queries();
      if (write_rows(over_all_chunks())) return;
    }
  }

  bool write_rows(const Partial& total) {
    if constexpr (kIsFp8<Type>) {
      return with_plain_type(problem_.dtype, [&]<typename Out>(Out) { return write_rows_as<Out>(total); });
    } else {
      return write_rows_as<Type>(total);
    }
  }

  template <typename Out>
  bool write_rows_as(const Partial& total) {
    bool all_written = true;
    for (int32_t index = 0; index < unit_.rows(); ++index) {
      if (index + kRowsAhead < unit_.rows()) view<Out>(problem_.out, rows_[index + kRowsAhead]).prefetch();
      bool& written = written_[index];
      if (!written)
        written = write_row<Out>(rows_[index], total.out.row(index), total.largest[index], total.sum[index]);
      all_written &= written;
    }
    return all_written;
  }

  // Whether the row's result is final.
  template <typename Out>
  [[gnu::always_inline]] bool write_row(const QueryRow& row, const float* sums, float largest, float sum) const {
    float factor = 1;
    if (problem_.sinks.data != nullptr) {
      const float sink = head_value(problem_.sinks, unit_.sequence.index, row.head);
      const float both = larger(largest, sink);
      const Floats weights = exponential(Floats{largest - both, sink - both});
      factor = weights[0];
      sum = sum * factor + weights[1];
      largest = both;
    }
    if (problem_.lse.data != nullptr) row.number_in(problem_.lse, unit_.sequence) = largest + __builtin_logf(sum);

    const bool blind = row.visible.empty() || sum == 0;
    Floats normaliser = splat(factor / sum * dropout_.gain());
    if constexpr (kIsFp8<Type>) {
      normaliser *= problem_.v_descale.at(unit_.sequence.index, row.head / problem_.group_size()) * Type::kUnit;
    }
    const float unscale = smaller(1 / weight_scale_, 1.0F);
    const OutRow<Out> out = row.out_in<Out>(problem_, unit_.sequence);
    const int32_t columns = problem_.out.columns;
    Floats nan_unless_finite{};
    // Adding 0 gives a zero the same sign whichever hidden keys were skipped.
    const auto mean_at = [&](int32_t column) { return load(sums + column) * unscale * normaliser + 0.0F; };
    int32_t column = 0;
    for (const int32_t plain = blind || weight_scale_ < 1 ? 0 : out.plain_columns(); column < plain; column += kLanes) {
      const Floats mean = mean_at(column);
      nan_unless_finite += mean * 0.0F;
      out.write_plain(column, mean);
    }
    for (; column < columns; column += kLanes) {
      Floats mean = blind ? Floats{} : mean_at(column);
      if (weight_scale_ < 1) {
        // A mean of the type's own values can pass its largest only by rounding, but a descaled one truly can.
        const Floats limit =
            absolute(mean) < kInfinity ? splat(kIsFp8<Type> ? kInfinity : Out::kLargest) : splat(kInfinity);
        mean = maximum(-limit, -maximum(-limit, mean * -kHeadroom));
      }
      nan_unless_finite += mean * 0.0F;
      out.write(column, mean);
    }
    return sum_of_lanes(nan_unless_finite) == 0;
  }

  const Problem& problem_;
  const Dropout& dropout_;
  const Unit& unit_;
  Scratch& scratch_;
  const bool in_place_;
  const Matrix queries_;
  const Matrix scores_;
  const int32_t value_columns_;
  const int32_t k_steps_;
  const int32_t score_steps_;
  const int32_t narrow_block_rows_;
  TileRows<Type> k_;
  TileRows<Type> v_;
  KeyWalk walk_;
  Prefetcher prefetcher_;
  const Stretch* stretch_;
  const Unit* next_ = nullptr;
  Range keys_;                // Those that some row sees, as the walk numbers them.
  int64_t start_ = 0;         // The current tile's first key, likewise.
  int64_t queued_tile_ = -1;  // The first key of the tile whose K the prefetcher has.
  TileKeys tile_{};
  float weight_scale_ = Type::kWeightScale;
  float factors_[kFewRows] = {};
  bool written_[kUnitRows] = {};
  union {  // Leaves them uninitialised: clearing all would cost a short unit as much as describing its own.
    QueryRow rows_[kUnitRows];
  };
};

}  // namespace harken::cpu::HARKEN_ISA
