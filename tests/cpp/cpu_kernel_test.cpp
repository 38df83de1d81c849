// Every kernel that this CPU can run, against the reference.
#include <cfloat>
#include <tuple>

#include "problems.hpp"
#include "providers/cpu/passes.hpp"
#include "providers/cpu/prefixes.hpp"
#include "providers/cpu/schedule.hpp"

namespace harken::cpu {

namespace wide_vectors {
extern const Kernel kernel;
}

namespace {

using namespace test;

std::vector<InstructionSet> runnable_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  sets.push_back({"wide_vectors", &wide_vectors::kernel, true});
#endif
  std::ranges::copy_if(instruction_sets(), std::back_inserter(sets), &InstructionSet::present);
  return sets;
}

class CpuKernel : public testing::TestWithParam<std::tuple<InstructionSet, harken_dtype>>, protected Problems {
 protected:
  CpuKernel() : Problems(std::get<1>(GetParam())) {}

  const Kernel& kernel = *std::get<0>(GetParam()).kernel;

  std::pair<Values, Values> results_on(const Problem& problem, int threads) {
    return results(problem, [&](const Problem& whole) { forward(whole, {}, kernel, threads, no_interrupt); });
  }

  void expect_right_at_any_thread_count(const Problem& problem) {
    const auto got = results_on(problem, 1);
    expect_right(problem, got);
    for (const int threads : {3, 64}) EXPECT_TRUE(results_on(problem, threads) == got) << threads << " threads";
  }

  void expect_right_gradients_at_any_thread_count(Problem problem, const Dropout& dropout = {}) {
    problem.out = unwritten(1, problem.q.rows, problem.q.heads, problem.v.columns, dtype);
    problem.lse = unwritten(1, problem.q.rows, problem.q.heads, 1, HARKEN_FLOAT32);
    forward(problem, dropout, kernel, 2, no_interrupt);
    Gradients gradients;
    gradients.dout = random_rows(1, problem.q.rows, problem.q.heads, problem.v.columns, dtype);
    gradients.dlse = random_rows(1, problem.q.rows, problem.q.heads, 1, HARKEN_FLOAT32);
    const auto gradients_from = [&](const auto& run) {
      gradients.dq = like(problem.q, dtype);
      gradients.dk = like(problem.k, dtype);
      gradients.dv = like(problem.v, dtype);
      const Rows dsink = unwritten(1, 1, 1, problem.sinks.data != nullptr ? problem.q.heads : 0, HARKEN_FLOAT32);
      gradients.dsink = dsink.columns > 0 ? static_cast<float*>(dsink.data) : nullptr;
      gradients.dsink_stride = 1;
      run();
      return std::vector{values_of(gradients.dq, dtype), values_of(gradients.dk, dtype), values_of(gradients.dv, dtype),
                         values_of(dsink, HARKEN_FLOAT32)};
    };
    const auto want = gradients_from([&] { judge.backward(problem, dropout, gradients, {}); });
    const auto got = gradients_from([&] { backward(problem, dropout, gradients, kernel, 1, no_interrupt); });
    for (size_t index = 0; index < want.size(); ++index)
      expect_close(got[index], want[index], static_cast<int32_t>(want[index].size()));
    EXPECT_TRUE(gradients_from([&] { backward(problem, dropout, gradients, kernel, 7, no_interrupt); }) == got);
  }
};

TEST_P(CpuKernel, EveryHeightOfBlock) {
  Lengths lengths{{0, 4}, {3, 0}, {60, 41}, {400, 12}};
  for (int32_t rows = 1; rows <= 18; ++rows) lengths.emplace_back(rows, 7 * rows + 10);
  expect_right_at_any_thread_count(paged(lengths, 1, 1, 8, 32, kCausal));
}

TEST_P(CpuKernel, EveryHeightOfBlockOverKeysThatAreReadInPlace) {
  Lengths lengths;
  for (int32_t rows = 1; rows <= 9; ++rows) lengths.emplace_back(rows, 17 * rows + 10);
  expect_right_at_any_thread_count(paged(lengths, 2, 1, 64, 8, {100, 0}));
}

TEST_P(CpuKernel, SharedPrefixesChangeNoBit) {
  const auto expect_same_bits = [&](Problem problem) {
    const auto want = results_on(problem, 1);
    problem.share_prefixes = true;
    EXPECT_GT(SharedPrefixes(problem).rounds().size(), 2);
    for (const int threads : {1, 64}) EXPECT_TRUE(results_on(problem, threads) == want) << threads << " threads";
  };
  // The first sequence has the most keys, and the others start with some of its pages.
  Problem problem = paged({{1, 900}, {2, 640}, {9, 700}, {1, 880}, {1, 50}}, 2, 2, 32, 8, kCausal);
  auto* table = static_cast<int32_t*>(const_cast<void*>(problem.k_table.data));
  for (const auto& [sequence, keys] : Lengths{{1, 640}, {2, 300}, {3, 800}}) {
    std::copy_n(table, keys / problem.k.rows, table + int64_t{sequence} * problem.table_width);
  }
  expect_same_bits(with_mask(problem, 70, HARKEN_FLOAT32));
  problem.window = {700, 0};
  expect_same_bits(with_every_option(problem));
  // Sums that overflow are computed again.
  for (int64_t index = 0; index < size_of(problem.v); ++index) {
    reference::store(problem.v.data, dtype, index, dtype == HARKEN_FLOAT16 ? 6e4 : 3e38);
  }
  expect_same_bits(problem);
}

TEST_P(CpuKernel, HeadSizes) {
  for (const auto& [columns, v_columns] : Lengths{{1, 7}, {13, 40}, {64, 64}, {256, 255}}) {
    SCOPED_TRACE(columns);
    expect_right_at_any_thread_count(paged({{1, 35}, {7, 9}}, 2, 3, columns, v_columns));
  }
}

TEST_P(CpuKernel, EveryOption) {
  const Problem problem = with_every_option(paged({{1, 700}, {20, 560}, {30, 10}}, 2, 2, 16, 16, {150, 9}));
  expect_right_at_any_thread_count(problem);
}

TEST_P(CpuKernel, Fp8) {
  for (const Problem& wide :
       {paged({{1, 35}, {2, 70}, {20, 9}}, 2, 3, 13, 40, kCausal), paged({{1, 1100}}, 1, 2, 64, 32),
        with_every_option(packed({{1, 300}, {20, 30}}, 2, 2, 16, 16, {150, 9}))}) {
    for (const Problem& problem : in_fp8(wide)) expect_right_at_any_thread_count(problem);
  }
}

TEST_P(CpuKernel, LargestHeadsAndQv) {
  expect_right_at_any_thread_count(with_qv(paged({{1, 35}, {6, 9}}, 1, 3, 576, 512)));
  const Problem odd = with_qv(paged({{1, 35}, {6, 9}}, 2, 3, 13, 8, kCausal));
  expect_right_at_any_thread_count(odd);
  for (const Problem& problem : in_fp8(odd)) expect_right_at_any_thread_count(problem);
}

TEST_P(CpuKernel, KeyIndices) {
  for (const int32_t lists : {1, 2, 6}) {
    SCOPED_TRACE(lists);
    const Problem problem = with_every_option(paged({{1, 300}, {2, 0}, {3, 280}}, 2, 3, 9, 16, {250, 0}));
    expect_right_at_any_thread_count(with_lists(problem, lists, 400, 300));
  }
  expect_right_at_any_thread_count(with_lists(paged({{1, 90}}, 1, 30, 8, 16), 1, 1500, 90));  // Split by keys.
}

TEST_P(CpuKernel, GradientsOfLargestHeadsAndOfKeyIndices) {
  expect_right_gradients_at_any_thread_count(packed({{1, 35}, {3, 9}}, 1, 3, 512, 511));
  const Problem problem = with_lists(with_every_option(packed({{70, 290}, {3, 10}}, 1, 3, 9, 16)), 1, 400, 290);
  ASSERT_THAT(schedule_gradients(problem, 7).tasks, testing::Contains(testing::Field(&GradientTask::wants_dq, false)));
  expect_right_gradients_at_any_thread_count(problem, {.probability = 0.25, .seed = indices({3, 4}), .s_dmask = {}});
}

TEST_P(CpuKernel, RangesMasksAndBlocks) {
  const Problem plain = with_every_option(paged({{1, 300}, {2, 0}, {11, 140}}, 2, 2, 9, 16, {250, 5}));
  expect_right_at_any_thread_count(with_mask(with_ranges(plain, 300), 200, HARKEN_BOOL));
  Problem blocks = with_mask(with_lists(with_ranges(plain, 300), 2, 9, 8), 77, HARKEN_FLOAT16);
  blocks.index_block.keys = 37;
  expect_right_at_any_thread_count(blocks);
  expect_right_at_any_thread_count(with_ranges(paged({{3, 1600}}, 1, 2, 8, 16), 1600));  // Split by keys.
}

TEST_P(CpuKernel, GradientsOfRangesMasksAndBlocks) {
  Problem problem = with_mask(with_ranges(packed({{40, 290}, {3, 10}}, 1, 3, 9, 16), 290), 200, HARKEN_FLOAT32);
  expect_right_gradients_at_any_thread_count(problem);
  problem = with_lists(problem, 1, 9, 8);
  problem.index_block.keys = 37;
  expect_right_gradients_at_any_thread_count(problem);
}

TEST_P(CpuKernel, Fp8Writes) {
  expect_quantised_as_the_reference_does([&](const Problem& problem, const Append& append, const Scatter& scatter) {
    for (const int32_t part : {1, 0}) kernel.append(problem, append, {part, 2});
    for (const int32_t part : {1, 0}) kernel.scatter(scatter, {part, 2});
  });
}

TEST_P(CpuKernel, GradientsOfEveryHeightAndHeadSize) {
  Lengths lengths{{0, 4}, {3, 0}, {60, 41}};
  for (int32_t rows = 1; rows <= 9; ++rows) lengths.emplace_back(rows, 5 * rows);
  expect_right_gradients_at_any_thread_count(packed(lengths, 1, 1, 8, 32, kCausal));
  for (const auto& [columns, v_columns] : Lengths{{1, 7}, {13, 40}, {256, 255}}) {
    SCOPED_TRACE(columns);
    expect_right_gradients_at_any_thread_count(packed({{1, 35}, {7, 9}}, 2, 3, columns, v_columns));
  }
}

TEST_P(CpuKernel, GradientsOfACutHeadWithEveryOption) {
  const Problem problem = with_every_option(packed({{201, 290}, {30, 10}}, 1, 2, 16, 16, {150, 9}));
  ASSERT_THAT(schedule_gradients(problem, 7).tasks, testing::Contains(testing::Field(&GradientTask::wants_dq, false)));
  expect_right_gradients_at_any_thread_count(problem, {.probability = 0.25, .seed = indices({3, 4}), .s_dmask = {}});
}

TEST_P(CpuKernel, DropoutAndItsMask) {
  const Problem problem = paged({{1, 600}, {20, 140}, {9, 3}}, 1, 2, 8, 8, kCausal);
  Dropout dropout{.probability = 0.25, .seed = indices({3, 4}), .s_dmask = unwritten(3, 21, 2, 601, dtype)};
  const auto want = results(problem, [&](const Problem& all) { judge.forward(all, dropout, {}); });
  const Values want_mask = values_of(dropout.s_dmask, dtype);
  dropout.s_dmask = like(dropout.s_dmask, dtype);
  const auto got = results(problem, [&](const Problem& all) { forward(all, dropout, kernel, 3, no_interrupt); });
  expect_close(got.first, want.first, 8);
  expect_close(values_of(dropout.s_dmask, dtype), want_mask, 601);
}

TEST_P(CpuKernel, LongRowsSplitByKeys) { expect_right_at_any_thread_count(paged({{1, 9300}, {9, 1100}}, 1, 2, 8, 8)); }

TEST_P(CpuKernel, ADecodeStepHasTheBitsOfItsPrefill) {
  for (const int32_t columns : {16, 64}) {  // Keys of whole lines are transposed in registers.
    const Problem problem = paged({{40, 540}}, 2, 3, columns, 32, {300, 0});
    const Values prefill = results_on(problem, 2).first;
    for (const int32_t query : {0, 11, 12, 39}) {
      const Values decoded = results_on(step_of(problem, query), 2).first;
      EXPECT_TRUE(std::equal(decoded.begin(), decoded.end(), prefill.begin() + query * std::ssize(decoded)))
          << columns << " columns, query " << query;
    }
  }
}

TEST_P(CpuKernel, TheLargestValuesHaveAFiniteMean) {
  const double largest = dtype == HARKEN_FLOAT32 ? FLT_MAX : dtype == HARKEN_FLOAT16 ? 65504 : 0x1.fep127;
  const Problem problem = paged({{1, 1100}, {20, 30}}, 1, 1, 8, 8);
  for (int64_t index = 0; index < size_of(problem.v); ++index) {
    reference::store(problem.v.data, dtype, index, index % 2 == 0 ? largest : -largest);
  }
  expect_right_at_any_thread_count(problem);
}

// A key of (1, 0) turns into (cos, sin), which are float32.
TEST_P(CpuKernel, RoundsToNearestEvenAndReadsEveryNumber) {
  constexpr int32_t kPairs = 128, kTokens = 65536 / kPairs;
  const Rows table = unwritten(2, kTokens, 1, kPairs, HARKEN_FLOAT32);
  const Rows key = unwritten(1, 1, 1, 2 * kPairs, dtype), numbers = unwritten(1, kTokens, 1, kPairs, dtype);
  for (int32_t column = 0; column < key.columns; ++column)
    reference::store(key.data, dtype, column, column < kPairs ? 1 : 0);
  for (int32_t bits = 0; bits < 65536; ++bits) {
    uint16_t* halves = static_cast<uint16_t*>(numbers.data) + bits * dtype_bytes(dtype) / 2;
    std::fill_n(halves, dtype_bytes(dtype) / 2, bits);
  }
  const Values exact = values_of(numbers, dtype);
  for (int32_t bits = 0; bits < 65536; ++bits) {
    const double tie = (exact[bits] + exact[bits == 65535 ? 0 : bits + 1]) / 2;
    const float near = std::isfinite(tie) ? static_cast<float>(tie) : 65520;
    static_cast<float*>(table.data)[bits] = near;
    static_cast<float*>(table.data)[65536 + bits] = std::nextafter(near, bits % 3 == 0 ? 0 : 2 * near);
  }

  Problem problem;
  problem.dtype = dtype;
  problem.sequences = 1;
  problem.cache.given = true;
  problem.cache.appended = kTokens;
  Append append{.k = key,
                .v = key,
                .q = {},
                .rotary = {.cos = {table.data, kPairs, 1, HARKEN_FLOAT32}, .sin = {}, .pairs = kPairs},
                .dtype = dtype};
  append.k.row_stride = append.v.row_stride = 0;
  append.k.rows = append.v.rows = kTokens;
  append.rotary.sin = {static_cast<float*>(table.data) + 65536, kPairs, 1, HARKEN_FLOAT32};
  problem.k = like(append.k, dtype);
  problem.v = like(append.k, dtype);
  kernel.append(problem, append, {0, 1});
  const Values rotated = values_of(problem.k, dtype);
  judge.append(problem, append, nullptr);
  EXPECT_TRUE(rotated == values_of(problem.k, dtype));

  // Merging with a state over no keys copies.
  const Rows zeros = unwritten(1, kTokens, 1, 1, HARKEN_FLOAT32), nothing = like(zeros, HARKEN_FLOAT32);
  std::fill_n(static_cast<float*>(zeros.data), kTokens, 0.0F);
  std::fill_n(static_cast<float*>(nothing.data), kTokens, -INFINITY);
  const Merge merge{{},
                    dtype,
                    {numbers, zeros},
                    {like(numbers, dtype), nothing},
                    {like(numbers, dtype), like(zeros, HARKEN_FLOAT32)}};
  kernel.merge(merge, {0, 1});
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  EXPECT_TRUE(std::ranges::equal(values_of(merge.merged.out, dtype), exact, same));
}

TEST_P(CpuKernel, AppendsInParts) {
  for (const bool interleaved : {false, true}) {
    const Rows table = random_rows(1, 40, 2, 19, HARKEN_BFLOAT16);
    const RotaryTable cos{table.data, 38, 1, HARKEN_BFLOAT16},
        sin{static_cast<uint16_t*>(table.data) + 19, 38, 1, HARKEN_BFLOAT16};
    const Append append{random_rows(2, 20, 2, 41, dtype),
                        random_rows(2, 20, 2, 9, dtype),
                        random_rows(2, 20, 4, 41, dtype),
                        {cos, sin, 19, interleaved, true},
                        dtype};
    Problem got;
    got.dtype = dtype;
    got.sequences = 2;
    got.cache = {
        .given = true, .lengths = indices({20, 3}), .most_cached = 20, .appended = 20, .rows = {}, .left_pads = {}};
    got.q = like(append.q, dtype);
    got.k = random_rows(2, 40, 2, 41, dtype);
    got.v = random_rows(2, 40, 2, 9, dtype);
    for (const int32_t part : {2, 0, 1}) kernel.append(got, append, {part, 3});
    const Values q = values_of(got.q, dtype), k = values_of(got.k, dtype), v = values_of(got.v, dtype);
    judge.append(got, append, nullptr);
    expect_close(q, values_of(got.q, dtype), 41);
    expect_close(k, values_of(got.k, dtype), 41);
    EXPECT_EQ(v, values_of(got.v, dtype));
  }
}

TEST_P(CpuKernel, ScattersInPartsAndTheLaterRowWins) {
  const Scatter scatter{{},
                        dtype,
                        random_rows(1, 5, 2, 9, dtype),
                        random_rows(1, 5, 2, 33, dtype),
                        random_rows(3, 20, 2, 9, dtype),
                        random_rows(3, 20, 2, 33, dtype),
                        indices({59, 7, -1, 22, 7}),
                        dtype};
  for (const int32_t part : {1, 0}) kernel.scatter(scatter, {part, 2});
  const Values k = values_of(scatter.k_cache, dtype), v = values_of(scatter.v_cache, dtype);
  judge.scatter(scatter, nullptr);
  EXPECT_EQ(k, values_of(scatter.k_cache, dtype));
  EXPECT_EQ(v, values_of(scatter.v_cache, dtype));
}

std::string name_of(const testing::TestParamInfo<CpuKernel::ParamType>& info) {
  const auto& [set, dtype] = info.param;
  return set.name + ("_" + test::name_of(dtype));
}

INSTANTIATE_TEST_SUITE_P(, CpuKernel,
                         testing::Combine(testing::ValuesIn(runnable_sets()),
                                          testing::Values(HARKEN_FLOAT32, HARKEN_BFLOAT16, HARKEN_FLOAT16)),
                         name_of);

}  // namespace
}  // namespace harken::cpu
