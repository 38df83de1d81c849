// Small valid calls on the CPU, for tests to run or to spoil.
#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <list>
#include <numeric>
#include <vector>

#include "core/c_structs.hpp"
#include "core/validate.hpp"
#include "harken/harken.hpp"

namespace harken::test {

inline constexpr float kNan = NAN;
inline constexpr float kInfinity = INFINITY;

// Owns the memory behind its tensors. Outputs start as NaN.
class Call {
 public:
  ForwardArgs args;
  Options options;
  Context context;

  Tensor floats(std::initializer_list<int64_t> shape, std::vector<float> values) {
    return keep(floats_, HARKEN_FLOAT32, shape, std::move(values));
  }
  Tensor filled(std::initializer_list<int64_t> shape, float value) {
    return floats(shape, std::vector<float>(elements(shape), value));
  }
  Tensor ints(std::initializer_list<int64_t> shape, std::vector<int32_t> values) {
    return keep(ints_, HARKEN_INT32, shape, std::move(values));
  }
  Tensor longs(std::initializer_list<int64_t> shape, std::vector<int64_t> values) {
    return keep(longs_, HARKEN_INT64, shape, std::move(values));
  }

  // Makes out and lse to suit q and v.
  void add_outputs() {
    const int64_t* q = args.q.shape;
    const int64_t columns = args.v.shape[args.v.rank - 1];
    const bool dense = args.q.rank == 4;
    args.out = dense ? filled({q[0], q[1], q[2], columns}, kNan) : filled({q[0], q[1], columns}, kNan);
    out_ = &floats_.back();
    args.lse = dense ? filled({q[0], q[2], q[1]}, kNan) : filled({q[1], q[0]}, kNan);
    lse_ = &floats_.back();
  }

  void set_scale(float scale) {
    options.has_softmax_scale = 1;
    options.softmax_scale = scale;
  }
  void set_window(int64_t left, int64_t right) {
    options.has_window = 1;
    options.window_size[0] = left;
    options.window_size[1] = right;
  }

  // Only relabels the tensors.
  void move_to(Device device) {
    for (harken_tensor* tensor :
         {&args.q, &args.k, &args.v, &args.out, &args.lse, &args.cu_seqlens_q, &args.cu_seqlens_k, &args.seqused_q,
          &args.seqused_k, &args.block_table, &args.v_block_table}) {
      tensor->device_type = device.type;
      tensor->device_index = device.index;
    }
  }

  Problem problem() const { return validate(call_of(op::kForward, args, options, context)).problem; }
  void run() const { forward(args, options, context); }
  const std::vector<float>& out() const { return *out_; }
  const std::vector<float>& lse() const { return *lse_; }

 private:
  static size_t elements(std::initializer_list<int64_t> shape) {
    return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
  }

  template <typename T>
  static Tensor keep(std::list<std::vector<T>>& store, harken_dtype dtype, std::initializer_list<int64_t> shape,
                     std::vector<T> values) {
    EXPECT_EQ(values.size(), elements(shape));
    return {store.emplace_back(std::move(values)).data(), dtype, shape};
  }

  std::list<std::vector<float>> floats_;
  std::list<std::vector<int32_t>> ints_;
  std::list<std::vector<int64_t>> longs_;
  const std::vector<float>* out_ = nullptr;
  const std::vector<float>* lse_ = nullptr;
};

// The three below have 4 query heads, 2 KV heads, head sizes 8 and 6, and two sequences.

inline Call dense_call() {
  Call call;
  call.args.q = call.filled({2, 3, 4, 8}, 1);
  call.args.k = call.filled({2, 5, 2, 8}, 1);
  call.args.v = call.filled({2, 5, 2, 6}, 1);
  call.add_outputs();
  return call;
}

// 2 and 3 queries over 3 and 4 keys.
inline Call packed_call() {
  Call call;
  call.args.q = call.filled({5, 4, 8}, 1);
  call.args.k = call.filled({7, 2, 8}, 1);
  call.args.v = call.filled({7, 2, 6}, 1);
  call.args.cu_seqlens_q = call.ints({3}, {0, 2, 5});
  call.args.cu_seqlens_k = call.ints({3}, {0, 3, 7});
  call.add_outputs();
  return call;
}

// 2 and 3 queries over 3 and 6 keys, in a pool of 5 pages of 2.
inline Call paged_call() {
  Call call = packed_call();
  call.args.k = call.filled({5, 2, 2, 8}, 1);
  call.args.v = call.filled({5, 2, 2, 6}, 1);
  call.args.cu_seqlens_k = {};
  call.args.seqused_k = call.ints({2}, {3, 6});
  call.args.block_table = call.ints({2, 3}, {4, 0, -1, 1, 3, 2});
  return call;
}

// The call throws, and has written nothing.
template <typename Exception = InvalidArgument>
void expect_refused(const Call& call, const testing::Matcher<std::string>& message) {
  EXPECT_THAT([&] { call.run(); }, testing::ThrowsMessage<Exception>(message));
  EXPECT_THAT(call.out(), testing::Each(testing::IsNan()));
  EXPECT_THAT(call.lse(), testing::Each(testing::IsNan()));
}

}  // namespace harken::test
