// The backward pass for one task. Its rows go by in units, and each unit meets the tiles of keys that it sees:
//   P = exp(S - lse)    dS = P * (dO·Vᵀ - delta)    dV += Pᵀ·dO    dK += dSᵀ·Q    dQ += dS·K
#pragma once

#include <cstdint>
#include <cstring>

#include "providers/cpu/key_walk.hpp"
#include "providers/cpu/prefetcher.hpp"

namespace harken::cpu::HARKEN_ISA {

// The term that the softmax's denominator takes from each dP of a row, and the row's lse.
struct RowTerms {
  float delta;
  float lse;
};

// A row that has seen nothing gets an lse under which every weight is zero. Its `out` may hold anything.
template <typename Type>
RowTerms terms_of(const Problem& problem, const Gradients& gradients, const Sequence& sequence, const QueryRow& row) {
  const float lse = row.number_in(problem.lse, sequence);
  if (lse == -kInfinity) return {0, kInfinity};
  const OutRow<Type> out = row.out_in<Type>(problem, sequence);
  const RowView<Type> dout = row.in<Type>(gradients.dout, sequence);
  Floats sum{};
  for (int32_t column = 0; column < problem.out.columns; column += kLanes) {
    sum = multiply_add(out.read(column), dout.read(column), sum);
  }
  return {sum_of_lanes(sum) - (gradients.dlse.data != nullptr ? row.number_in(gradients.dlse, sequence) : 0), lse};
}

// The lse has been rounded, perhaps to below a very large score.
inline Floats weights_of(Floats scores, float lse) { return exponential(-maximum(Floats{}, lse - scores)); }

template <typename Type>
double sink_gradient(const Problem& problem, const Gradients& gradients, const Sequence& sequence, int32_t head) {
  const Floats sink = splat(head_value(problem.sinks, 0, head));
  double sum = 0;
  QueryRow row{};
  row.head = head;
  for (row.query = 0; row.query < sequence.q_len; ++row.query) {
    const RowTerms terms = terms_of<Type>(problem, gradients, sequence, row);
    sum -= weights_of(sink, terms.lse)[0] * terms.delta;
  }
  return sum;
}

template <typename Type>
class Backward {
 public:
  Backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const GradientTask& task,
           GradientScratch& scratch, float* key_sums)
      : problem_(problem),
        dropout_(dropout),
        gradients_(gradients),
        task_(task),
        scratch_(scratch),
        unit_{task.sequence, {task.kv_head, task.kv_head + 1}},
        q_{scratch.q, scratch.q_panels, problem.q.columns},
        dout_{scratch.dout, scratch.dout_panels, problem.v.columns},
        weights_{scratch.weights, Scratch::kScoreStride},
        dscores_{scratch.dscores, Scratch::kScoreStride},
        dq_{scratch.dq, padded_columns(problem.q.columns)},
        dk_{key_sums, dq_.stride},
        dv_{dk_.row(task.wants_dkv ? task.keys.size() : 0), padded_columns(problem.v.columns)},
        k_(problem.k, problem.k_table, unit_, kPanel),
        v_(problem.v, problem.v_table, unit_, kQuadBytes / sizeof(typename Type::Bits)),
        walk_(problem, unit_),
        prefetcher_(scratch.spans) {}

  // `next` is null, or the task that this thread takes afterwards.
  void run(const GradientTask* next) {
    if (task_.wants_dkv) std::memset(dk_.data, 0, key_sum_floats(problem_, task_.keys.size()) * sizeof(float));
    const int64_t run = run_rows(problem_, task_.sequence);
    for (unit_.first_row = task_.first_row; unit_.first_row < task_.end_row; unit_.first_row += unit_.head_rows) {
      const int64_t rows_left = smaller(task_.end_row - unit_.first_row, run - unit_.first_row % run);
      unit_.head_rows = static_cast<int32_t>(smaller<int64_t>(rows_left, kGradientRows));
      run_unit(next);
      if (scratch_.interrupt->is_requested()) return;
    }
    if (!task_.wants_dkv) return;
    for (int32_t index = 0; index < task_.keys.size(); ++index) {
      const int64_t page = task_.sequence.k_page, row = task_.sequence.k_begin + task_.keys.begin + index;
      write(dk_.row(index), problem_.scale, {gradients_.dk, page, row, task_.kv_head}, problem_.k.columns);
      write(dv_.row(index), dropout_.gain(), {gradients_.dv, page, row, task_.kv_head}, problem_.v.columns);
    }
  }

 private:
  static constexpr int kTerms = Type::kStepTerms;
  static constexpr int kBlocks = kGradientSubtileRows / kBlockRows;
  static constexpr int kRowsAhead = 4;
  static_assert(kBlockRows % kTerms == 0);

  // A unit's q or dout: as the left side of a sum over columns, and as the right side of a sum over rows.
  struct Operands {
    Operands(float* rows, float* panels, int32_t columns)
        : rows{rows, padded_columns(columns) / kTerms}, panels(panels), columns(columns) {}

    // A spare row keeps the panels in different cache sets.
    float* panel(int64_t column, int64_t step) const { return panels + column * (kGradientRows + 1) + step * kPanel; }

    Matrix rows;
    float* panels;
    int32_t columns;
  };

  // kPanel columns of a step's rows, from operands that were made for a sum over columns.
  static Pair down_rows(Matrix operands, int64_t step, int32_t column) {
    if constexpr (kTerms == 2) {
      const Matrix pair = operands.from(2 * step, column / 2);
      const auto even = load<Words>(pair.row(0)), odd = load<Words>(pair.row(1));
      return {Type::template pair_rows<0>(even, odd), Type::template pair_rows<1>(even, odd)};
    } else {
      return load_pair(operands.row(step) + column);
    }
  }

  // Adding 0 gives a zero one sign, whatever the factor's.
  static void write(const float* sums, float factor, RowView<Type> to, int32_t columns) {
    const auto scaled = [=](int32_t column) { return load(sums + column) * factor + 0.0F; };
    int32_t column = 0;
    for (; column < to.plain_columns(); column += kLanes) to.write_plain(column, scaled(column));
    for (; column < columns; column += kLanes) to.write(column, scaled(column));
  }

  void run_unit(const GradientTask* next) {
    describe_rows(problem_, dropout_, unit_, rows_);
    const Range keys = walk_.start(rows_, task_.keys);
    if (task_.wants_dq) std::memset(dq_.data, 0, unit_.head_rows * dq_.stride * sizeof(float));
    if (!keys.empty()) {
      load_rows();
      for (start_ = round_down(keys.begin, kTileKeys); start_ < keys.end; start_ += kTileKeys) {
        if (scratch_.interrupt->is_requested()) return;
        tile_ = walk_.tile(start_);
        const Range seen = walk_.survey(tile_);
        if (seen.empty()) continue;
        load_tile(seen);
        if (start_ + kTileKeys >= keys.end && unit_.first_row + unit_.head_rows == task_.end_row)
          queue_following(seen, next);
        for (int32_t first = 0; first < unit_.head_rows; first += kGradientSubtileRows) {
          subtile(first, smaller(unit_.head_rows - first, kGradientSubtileRows));
        }
      }
    }
    if (!task_.wants_dq) return;
    for (int32_t row = 0; row < unit_.head_rows; ++row) {
      write(dq_.row(row), problem_.scale, rows_[row].template in<Type>(gradients_.dq, task_.sequence),
            problem_.q.columns);
    }
  }

  // During a task's last tile, asks for what the next task begins with, and for the places of this one's results.
  void queue_following(Range keys, const GradientTask* next) {
    const int32_t group = problem_.group_size();
    if (next != nullptr && next->end_row > next->first_row && !problem_.indexed()) {
      const auto rows = static_cast<int32_t>(smaller<int64_t>(next->end_row - next->first_row, kGradientRows));
      const Unit unit{next->sequence, {next->kv_head, next->kv_head + 1}, next->first_row, rows};
      const TileKeys tile = first_tile(problem_, unit);
      prefetcher_.push_tile(k_, unit, tile);
      prefetcher_.push_tile(v_, unit, tile);
      for (const Rows* tensor : {&problem_.q, &problem_.out, &gradients_.dout})
        prefetcher_.push_queries(*tensor, problem_.dtype, unit, group);
    }
    if (task_.wants_dq) prefetcher_.push_queries(gradients_.dq, problem_.dtype, unit_, group);
    if (task_.wants_dkv) {
      for (const Rows* tensor : {&gradients_.dk, &gradients_.dv})
        prefetcher_.push_keys(*tensor, problem_.dtype, unit_, task_.keys);
    }
    // Four of the five products ask, and each has about so many register blocks.
    const int64_t blocks = int64_t{divide_up(unit_.head_rows, kBlockRows)} * divide_up(keys.size(), kPanel);
    bytes_of_a_block_ = divide_up(prefetcher_.allowed(), larger<int64_t>(4 * blocks, 1));
  }

  void load_rows() {
    const Sequence& sequence = task_.sequence;
    for (int32_t index = 0; index < unit_.head_rows; ++index) {
      if (index + kRowsAhead < unit_.head_rows) {
        for (const Rows* tensor : {&problem_.q, &problem_.out, &gradients_.dout}) {
          rows_[index + kRowsAhead].template in<Type>(*tensor, sequence).prefetch();
        }
      }
      const QueryRow& row = rows_[index];
      terms_[index] = terms_of<Type>(problem_, gradients_, sequence, row);
      load_operands(row.in<Type>(problem_.q, sequence), round_up(q_.columns, kPanel), q_.rows.row(index));
      load_operands(row.in<Type>(gradients_.dout, sequence), round_up(dout_.columns, kPanel), dout_.rows.row(index));
    }
    if (!task_.wants_dkv) return;
    for (const Operands& operands : {q_, dout_}) {
      if (unit_.head_rows % kTerms != 0)
        std::memset(operands.rows.row(unit_.head_rows), 0, operands.rows.stride * sizeof(float));
      for (int32_t step = 0; step < divide_up(unit_.head_rows, kTerms); ++step) {
        for (int32_t column = 0; column < operands.columns; column += kPanel) {
          store_pair(operands.panel(column, step), down_rows(operands.rows, step, column));
        }
      }
    }
  }

  float* k_by_key(int32_t key) const { return scratch_.k_by_key + key * q_.rows.stride; }
  float* v_by_key(int32_t key) const { return scratch_.v_by_key + key * dout_.rows.stride; }
  float* k_by_column(int64_t column, int64_t step) const {
    return scratch_.k_by_column + column * (kTileKeys + 1) + step * kPanel;
  }

  void load_tile(Range keys) {
    k_.locate(tile_, keys);
    v_.locate(tile_, keys);
    const Range panels = whole_panels(keys);
    for (int32_t key = panels.begin; key < panels.end; key += kPanel) {
      pack_keys<Type>(v_.readable({key, key + kPanel}, 0, scratch_.staged), problem_.v.columns, v_by_key(key));
      const auto rows = k_.readable({key, key + kPanel}, 0, scratch_.staged);
      pack_keys<Type>(rows, problem_.k.columns, k_by_key(key));
      for (int32_t step = 0; task_.wants_dq && step < kPanel / kTerms; ++step) {
        for (int32_t column = 0; column < problem_.k.columns; column += kPanel) {
          store_pair(k_by_column(column, key / kTerms + step), value_columns<Type>(rows, column)(step));
        }
      }
    }
  }

  // Some rows of a unit, in register blocks. Each block skips the keys that none of its rows sees.
  struct Subtile {
    int32_t first;
    int32_t count;
    Range seen[kBlocks];
    Range spans[kBlocks];  // The same in whole panels.

    template <typename Body>
    void for_each_block(Body body) const {
      for (int32_t row = 0; row < count; row += kBlockRows)
        body(row / kBlockRows, row, smaller(count - row, kBlockRows));
    }
  };

  void subtile(int32_t first, int32_t count) {
    const Range keys = walk_.seen(first, count, tile_);
    if (keys.empty()) return;
    Subtile subtile{first, count, {}, {}};
    subtile.for_each_block([&](int block, int32_t row, int32_t rows) {
      subtile.seen[block] = walk_.seen(first + row, rows, tile_);
      subtile.spans[block] = subtile.seen[block].empty() ? Range{} : whole_panels(subtile.seen[block]);
    });
    const Range panels = whole_panels(keys);
    MaskPrefetcher own_mask(problem_, task_.sequence, rows_ + first, count, tile_);
    for (int32_t key = panels.begin; key < panels.end; key += kPanel) {
      score(subtile, key, q_, k_by_key(key), problem_.scale, weights_, own_mask);
      score(subtile, key, dout_, v_by_key(key), dropout_.gain(), dscores_, own_mask);
    }
    for (int32_t row = 0; row < count; ++row) differentiate_softmax(first + row, row, subtile.spans[row / kBlockRows]);
    if (task_.wants_dq) add_to_dq(subtile);
    if (!task_.wants_dkv) return;
    for (int32_t key = panels.begin; key < panels.end; key += kPanel) {
      add_to_keys(subtile, intersection(keys, {key, key + kPanel}), weights_, dout_, dv_);
      add_to_keys(subtile, intersection(keys, {key, key + kPanel}), dscores_, q_, dk_);
    }
  }

  void score(const Subtile& subtile, int32_t key, const Operands& left, const float* panel, float scale, Matrix to,
             MaskPrefetcher& own_mask) {
    subtile.for_each_block([&](int block, int32_t row, int32_t rows) {
      if (!subtile.spans[block].contains(key)) return;
      own_mask();
      prefetcher_.ask_far(bytes_of_a_block_);
      with_rows(rows, [&]<int kRows>() {
        score_block<Type, kRows>(left.rows.from(subtile.first + row), panel, divide_up(left.columns, kTerms), scale,
                                 to.from(row, key), Idle{});
      });
    });
  }

  // Turns a row's S and dP into the operands P and dS. The scale and dropout's gain are left to the final sums.
  void differentiate_softmax(int32_t index, int32_t band_row, Range span) const {
    const QueryRow& row = rows_[index];
    const ScoreRow scores{weights_.row(band_row), span}, dscores{dscores_.row(band_row), span};
    auto [delta, lse] = terms_[index];
    if (dropout_.active()) dscores.drop(row.mask, tile_);
    // The mask is added after the softcap, so its gradient lacks the softcap's derivative.
    const bool wants_dmask = gradients_.dattn_mask.data != nullptr;
    float dweights[kTileKeys];
    for (int32_t key = span.begin; wants_dmask && key < span.end; key += kLanes)
      store(dweights + key, load(dscores.scores + key) - delta);
    if (problem_.softcap > 0) {
      scores.cap(problem_.softcap);
      for (int32_t key = span.begin; key < span.end; key += kLanes) {
        const Floats squeezed = load(scores.scores + key) / problem_.softcap;
        store(dscores.scores + key, (load(dscores.scores + key) - delta) * multiply_add(-squeezed, squeezed, splat(1)));
      }
      delta = 0;
    }
    add_biases(problem_, task_.sequence, &row, 1, tile_, weights_.from(band_row), span);
    row.hide(problem_, task_.sequence, scores, tile_);
    for (int32_t key = span.begin; key < span.end; key += kLanes) {
      const Floats weights = weights_of(load(scores.scores + key), lse);
      store(scores.scores + key, weights);
      store(dscores.scores + key, weights * (load(dscores.scores + key) - delta));
    }
    if (wants_dmask)
      add_to_mask_gradient(problem_, gradients_.dattn_mask, task_.sequence, row.query, row.head, tile_, scores,
                           dweights);
    if (dropout_.active()) scores.drop(row.mask, tile_);
    scores.to_operands<Type>(1);
    dscores.to_operands<Type>(1);
  }

  void add_to_dq(const Subtile& subtile) const {
    for (int32_t column = 0; column < problem_.k.columns; column += kPanel) {
      subtile.for_each_block([&](int block, int32_t row, int32_t rows) {
        if (subtile.seen[block].empty()) return;
        const Range steps = steps_of<Type>(subtile.seen[block]);
        with_rows(rows, [&]<int kRows>() {
          add_block<Type, kRows>(dscores_.from(row, steps.begin), k_by_column(column, steps.begin), steps.size(),
                                 dq_.from(subtile.first + row, column));
        });
      });
    }
  }

  // sums += leftᵀ · right, for some keys of one panel.
  void add_to_keys(const Subtile& subtile, Range keys, Matrix left, const Operands& right, Matrix sums) {
    Range rows{subtile.count, 0};
    subtile.for_each_block([&](int block, int32_t row, int32_t count) {
      if (subtile.spans[block].contains(keys.begin)) rows = {smaller(rows.begin, row), row + count};
    });
    if (rows.empty()) return;
    const Range steps = steps_of<Type>(rows);
    const int32_t panel = round_down(keys.begin, kPanel);
    // Outside a band, a block that skipped this panel may lie between two that did not.
    for (int32_t row = rows.begin; row < rows.end; row += kBlockRows) {
      if (subtile.spans[row / kBlockRows].contains(keys.begin)) continue;
      for (int32_t next = 0; next < kBlockRows; ++next)
        std::memset(left.row(row + next) + panel / kTerms, 0, kPanel / kTerms * sizeof(float));
    }
    if (rows.end % kTerms != 0) store(left.row(rows.end) + panel / kTerms, Floats{});
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      store_pair(scratch_.by_key + step * kPanel, down_rows(left, step, panel));
    }
    const Transposed by_key{scratch_.by_key, kPanel};
    const auto sums_of = [&](int32_t key) { return sums.from(tile_[key] - task_.keys.begin); };
    // Listed keys are not neighbours, and may repeat, so their terms gather in a buffer first.
    const bool listed = tile_.listed != nullptr;
    const Matrix to = listed ? Matrix{scratch_.listed_sums, sums.stride} : sums_of(keys.begin);
    if (listed) std::memset(to.data, 0, keys.size() * to.stride * sizeof(float));
    for (int32_t column = 0; column < right.columns; column += kPanel) {
      for (int32_t key = keys.begin; key < keys.end; key += kBlockRows) {
        prefetcher_.ask_far(bytes_of_a_block_);
        with_rows(keys.end - key, [&]<int kRows>() {
          add_block<Type, kRows>(by_key.from(key - panel, steps.begin),
                                 right.panel(column, subtile.first / kTerms + steps.begin), steps.size(),
                                 to.from(key - keys.begin, column));
        });
      }
    }
    for (int32_t key = keys.begin; listed && key < keys.end; ++key) {
      float* own = sums_of(key).data;
      const float* terms = to.row(key - keys.begin);
      for (int32_t column = 0; column < right.columns; column += kLanes)
        store(own + column, load(own + column) + load(terms + column));
    }
  }

  const Problem& problem_;
  const Dropout& dropout_;
  const Gradients& gradients_;
  const GradientTask& task_;
  GradientScratch& scratch_;
  Unit unit_;
  const Operands q_, dout_;
  const Matrix weights_, dscores_;  // A subtile's S and then P, and its dP and then dS.
  const Matrix dq_, dk_, dv_;
  TileRows<Type> k_, v_;
  KeyWalk walk_;
  Prefetcher prefetcher_;
  int64_t bytes_of_a_block_ = 0;  // That each register block prefetches.
  int64_t start_ = 0;             // The current tile's first key, as the walk numbers them.
  TileKeys tile_{};
  QueryRow rows_[kGradientRows];
  RowTerms terms_[kGradientRows] = {};
};

}  // namespace harken::cpu::HARKEN_ISA
