// Random problems for a provider's own entry points. Tensors have no spare bytes, for the sanitizers' sake.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "core/dispatch.hpp"
#include "providers/reference/floats.hpp"

namespace harken::test {

using Lengths = std::vector<std::pair<int32_t, int32_t>>;  // Queries and keys.
using Values = std::vector<double>;

inline constexpr Window kCausal{.right = 0};

inline int64_t size_of(const Rows& tensor) { return tensor.pages * tensor.page_stride; }

inline std::string name_of(harken_dtype dtype) {
  return dtype == HARKEN_FLOAT32 ? "float32" : dtype == HARKEN_FLOAT16 ? "float16" : "bfloat16";
}

class Problems {
 protected:
  explicit Problems(harken_dtype dtype) : dtype(dtype) {}

  const harken_dtype dtype;
  const Provider& judge = find_provider(built_providers(), "reference");

  // All bits set, which is NaN in every type.
  Rows unwritten(int32_t pages, int32_t rows, int32_t heads, int32_t columns, harken_dtype type) {
    const int64_t row_stride = int64_t{heads} * columns;
    void* data = memory_.emplace_back(row_stride * rows * pages * dtype_bytes(type), 0xff).data();
    return {data, row_stride * rows, row_stride, columns, 1, pages, rows, heads, columns};
  }
  Rows like(const Rows& other, harken_dtype type) {
    return unwritten(other.pages, other.rows, other.heads, other.columns, type);
  }
  void randomise(const Rows& tensor, int64_t first, int64_t count, harken_dtype type) {
    std::uniform_real_distribution<double> uniform(-2, 2);
    for (int64_t index = first; index < first + count; ++index)
      reference::store(tensor.data, type, index, uniform(random_));
  }
  Rows random_rows(int32_t pages, int32_t rows, int32_t heads, int32_t columns, harken_dtype type) {
    const Rows tensor = unwritten(pages, rows, heads, columns, type);
    randomise(tensor, 0, size_of(tensor), type);
    return tensor;
  }
  Indices indices(std::vector<int32_t> values, int64_t width = 1) {
    return {integers_.emplace_back(std::move(values)).data(), width, 1, true};
  }
  static Values values_of(const Rows& tensor, harken_dtype type) {
    Values values(size_of(tensor));
    for (int64_t index = 0; index < size_of(tensor); ++index) values[index] = reference::load(tensor.data, type, index);
    return values;
  }

  // Shuffled pages. Slots and table entries that no query sees hold NaN and -1.
  Problem paged(const Lengths& lengths, int32_t kv_heads, int32_t group, int32_t columns, int32_t v_columns,
                Window window = {}) {
    constexpr int32_t kPage = 5;
    Problem problem;
    problem.dtype = dtype;
    problem.window = window;
    problem.scale = 1 / std::sqrt(static_cast<float>(columns));
    problem.sequences = static_cast<int32_t>(lengths.size());
    std::vector<int32_t> starts{0}, used, pages;
    for (const auto& [q_len, k_len] : lengths) {
      starts.push_back(starts.back() + q_len);
      used.push_back(k_len);
      pages.resize(pages.size() + divide_up(k_len, kPage));
    }
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random_);
    problem.q = random_rows(1, starts.back(), kv_heads * group, columns, dtype);
    problem.k = unwritten(static_cast<int32_t>(pages.size()), kPage, kv_heads, columns, dtype);
    problem.v = unwritten(problem.k.pages, kPage, kv_heads, v_columns, dtype);
    problem.cu_seqlens_q = indices(starts);
    problem.seqused_k = indices(used);
    problem.table_width = divide_up(std::ranges::max(used), kPage);
    std::vector<int32_t> table(lengths.size() * problem.table_width, -1);
    for (int32_t index = 0; index < problem.sequences; ++index) {
      const Range keys = Sequence{.q_len = lengths[index].first, .k_len = used[index]}.keys_in_use(window);
      for (int32_t key = keys.begin; key < keys.end; ++key) {
        int32_t& page = table[index * problem.table_width + key / kPage];
        if (page < 0) page = pages.back(), pages.pop_back();
        for (const Rows& pool : {problem.k, problem.v})
          randomise(pool, pool.offset(page, key % kPage, 0), pool.row_stride, dtype);
      }
    }
    problem.k_table = problem.v_table = indices(table, problem.table_width);
    return problem;
  }

  // A gap follows each sequence's keys, and padding the last query. Both hold NaN.
  Problem packed(const Lengths& lengths, int32_t kv_heads, int32_t group, int32_t columns, int32_t v_columns,
                 Window window = {}) {
    Problem problem = paged(lengths, kv_heads, group, columns, v_columns, window);
    std::vector<int32_t> starts{0};
    for (const auto& [q_len, k_len] : lengths) starts.push_back(starts.back() + k_len + 2);
    problem.k_table = problem.v_table = {};
    problem.table_width = 0;
    problem.cu_seqlens_k = indices(starts);
    problem.k = unwritten(1, starts.back(), kv_heads, columns, dtype);
    problem.v = unwritten(1, starts.back(), kv_heads, v_columns, dtype);
    for (size_t index = 0; index < lengths.size(); ++index) {
      for (const Rows& keys : {problem.k, problem.v})
        randomise(keys, keys.offset(0, starts[index], 0), lengths[index].second * keys.row_stride, dtype);
    }
    const int64_t used = size_of(problem.q);
    problem.q = unwritten(1, problem.q.rows + 2, problem.q.heads, columns, dtype);
    randomise(problem.q, 0, used, dtype);
    return problem;
  }

  Problem with_every_option(Problem problem) {
    const int32_t heads = problem.q.heads;
    problem.softcap = 2;
    problem.scale = -0.5;
    problem.alibi_slopes = {random_rows(1, problem.sequences, heads, 1, HARKEN_FLOAT16).data, heads, 1, HARKEN_FLOAT16};
    problem.sinks = {random_rows(1, 1, heads, 1, HARKEN_BFLOAT16).data, 0, 1, HARKEN_BFLOAT16};
    return problem;
  }

  Problem with_qv(Problem problem) {
    problem.qv = random_rows(1, problem.q.rows, problem.q.heads, problem.v.columns, dtype);
    problem.scale = 1 / std::sqrt(static_cast<float>(problem.q.columns + problem.v.columns));
    return problem;
  }

  // Entries from -`keys` / 4 to `keys`, so that some are skipped and some repeat. Places 64 to 191 are all skipped.
  Problem with_lists(Problem problem, int32_t lists, int32_t places, int32_t keys) {
    const Rows rows = unwritten(1, problem.q.rows, lists, places, HARKEN_INT32);
    std::uniform_int_distribution<int32_t> uniform(-keys / 4, keys);
    for (int64_t index = 0; index < size_of(rows); ++index) {
      if (!Range{64, 192}.contains(index % places)) static_cast<int32_t*>(rows.data)[index] = uniform(random_);
    }
    problem.key_indices = {rows, problem.q.heads / lists, true};
    return problem;
  }

  // Anywhere from -`keys` / 4 to `keys`, so that some are clipped and some are empty.
  Problem with_ranges(Problem problem, int32_t keys) {
    const Rows rows = unwritten(1, problem.q.rows, 1, 2, HARKEN_INT32);
    std::uniform_int_distribution<int32_t> uniform(-keys / 4, keys);
    std::generate_n(static_cast<int32_t*>(rows.data), size_of(rows), [&] { return uniform(random_); });
    problem.key_ranges = {.data = rows.data, .row_stride = 2, .side_stride = 1, .given = true};
    return problem;
  }

  // For each sequence's last `width` keys.
  Problem with_mask(Problem problem, int32_t width, harken_dtype type) {
    const bool is_boolean = type == HARKEN_BOOL;
    const Rows rows = is_boolean ? unwritten(1, problem.q.rows, problem.q.heads, width, type)
                                 : random_rows(1, problem.q.rows, problem.q.heads, width, type);
    if (is_boolean) std::generate_n(static_cast<uint8_t*>(rows.data), size_of(rows), [&] { return random_() % 3; });
    problem.attn_mask = {rows, type, true};
    return problem;
  }

  // Another for each sequence and KV head.
  Descale descales(int32_t sequences, int32_t heads, float least) {
    const Rows table = unwritten(1, sequences, heads, 1, HARKEN_FLOAT32);
    auto* data = static_cast<float*>(table.data);
    std::generate_n(data, size_of(table), [&] { return least * std::uniform_real_distribution<float>(1, 3)(random_); });
    return {data, heads, 1};
  }

  // With K and V in either type, and with q in e4m3 too.
  std::vector<Problem> in_fp8(const Problem& wide) {
    const auto rounded = [&](const Rows& tensor, harken_dtype type) {
      const Rows result = like(tensor, type);
      int64_t index = 0;
      for (const double value : values_of(tensor, dtype)) reference::store(result.data, type, index++, value);
      return result;
    };
    std::vector<Problem> problems;
    for (const harken_dtype fp8 : {HARKEN_FLOAT8_E5M2, HARKEN_FLOAT8_E4M3}) {
      Problem& problem = problems.emplace_back(wide);
      problem.fp8 = fp8;
      problem.k = rounded(wide.k, fp8);
      problem.v = rounded(wide.v, fp8);
      problem.k_descale = descales(wide.sequences, wide.k.heads, 0.5);
      problem.v_descale = descales(wide.sequences, wide.k.heads, 7);
    }
    Problem& all = problems.emplace_back(Problem(problems.back()));
    all.q_is_fp8 = true;
    all.q = rounded(wide.q, all.fp8);
    if (wide.has_qv()) all.qv = rounded(wide.qv, all.fp8);
    all.q_descale = descales(wide.sequences, wide.k.heads, 0.3F);
    return problems;
  }

  // Some keys saturate, and most values become subnormal or zero.
  template <typename Write>
  void expect_quantised_as_the_reference_does(Write write) {
    for (const auto& [fp8, small, large] :
         {std::tuple{HARKEN_FLOAT8_E4M3, 2e-3F, 50.0F}, {HARKEN_FLOAT8_E5M2, 1e-5F, 2e4F}}) {
      const Append append{random_rows(2, 3, 2, 41, dtype), random_rows(2, 3, 2, 9, dtype), {}, {}, dtype};
      Problem problem;
      problem.dtype = dtype;
      problem.fp8 = fp8;
      problem.sequences = 2;
      problem.cache = {
          .given = true, .lengths = indices({9, 3}), .most_cached = 9, .appended = 3, .rows = {}, .left_pads = {}};
      problem.k = random_rows(2, 12, 2, 41, fp8);
      problem.v = random_rows(2, 12, 2, 9, fp8);
      problem.k_descale = descales(2, 2, small);
      problem.v_descale = descales(2, 2, large);
      const Scatter scatter{{},
                            dtype,
                            random_rows(1, 3, 2, 41, dtype),
                            random_rows(1, 3, 2, 9, dtype),
                            problem.k,
                            problem.v,
                            indices({23, -1, 0}),
                            fp8,
                            descales(1, 2, small),
                            descales(1, 2, large)};
      write(problem, append, scatter);
      const Values k = values_of(problem.k, fp8), v = values_of(problem.v, fp8);
      judge.append(problem, append, nullptr);
      judge.scatter(scatter, nullptr);
      EXPECT_EQ(k, values_of(problem.k, fp8));
      EXPECT_EQ(v, values_of(problem.v, fp8));
    }
  }

  // The output, then the lse.
  template <typename Run>
  std::pair<Values, Values> results(Problem problem, Run run) {
    problem.out = unwritten(1, problem.q.rows, problem.q.heads, problem.v.columns, dtype);
    problem.lse = unwritten(1, problem.q.rows, problem.q.heads, 1, HARKEN_FLOAT32);
    run(problem);
    return {values_of(problem.out, dtype), values_of(problem.lse, HARKEN_FLOAT32)};
  }

  // Stricter than the contract, which also allows for cancelling values.
  void expect_close(const Values& got, const Values& want, int32_t columns) const {
    const double epsilon = dtype == HARKEN_FLOAT32 ? 5e-5 : dtype == HARKEN_FLOAT16 ? 1.5e-3 : 1e-2;
    for (size_t row = 0; row < want.size(); row += columns) {
      double error = 0, norm = 0;
      for (size_t index = row; index < row + columns; ++index) {
        error = std::hypot(error, got[index] - want[index]);
        norm = std::hypot(norm, want[index]);
      }
      ASSERT_LE(error, epsilon * norm) << "row " << row / columns;
    }
  }

  void expect_right(const Problem& problem, const std::pair<Values, Values>& got) {
    const auto [want_out, want_lse] = results(problem, [&](const Problem& whole) { judge.forward(whole, {}, {}); });
    expect_close(got.first, want_out, problem.v.columns);
    EXPECT_THAT(got.second, testing::Pointwise(testing::DoubleNear(1e-4), want_lse));
  }

  // Query `query` of a problem's one sequence, as a decode step.
  Problem step_of(Problem problem, int32_t query) {
    const auto keys = static_cast<int32_t>(problem.seqused_k.at(0)) - problem.q.rows + query + 1;
    problem.q.data = static_cast<std::byte*>(problem.q.data) + problem.q.offset(0, query, 0) * dtype_bytes(dtype);
    problem.q.rows = 1;
    problem.cu_seqlens_q = indices({0, 1});
    problem.seqused_k = indices({keys});
    return problem;
  }

 private:
  std::mt19937 random_{0};
  std::list<std::vector<unsigned char>> memory_;
  std::list<std::vector<int32_t>> integers_;
};

}  // namespace harken::test
