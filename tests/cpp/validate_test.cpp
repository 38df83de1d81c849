// Each bad call is refused, in words that name its cause, before anything is written.
#include "calls.hpp"

namespace harken::test {
namespace {

struct Mistake {
  Call (*make)();
  void (*spoil)(Call&);
  const char* message;
};

// In a macro so that each mistake reads as one statement about `call` or its `args`.
#define SPOIL(...)                                  \
  [](Call& call) {                                  \
    [[maybe_unused]] ForwardArgs& args = call.args; \
    __VA_ARGS__;                                    \
  }

template <typename Exception = InvalidArgument>
void expect_messages(std::initializer_list<Mistake> mistakes) {
  for (const Mistake& mistake : mistakes) {
    SCOPED_TRACE(mistake.message);
    Call call = mistake.make();
    mistake.spoil(call);
    expect_refused<Exception>(call, testing::HasSubstr(mistake.message));
  }
}

TEST(Validate, AcceptsTheCallsThatOtherTestsSpoil) {
  for (const auto make : {dense_call, packed_call, paged_call}) {
    const Call call = make();
    call.run();
    EXPECT_THAT(call.out(), testing::Each(testing::FloatEq(1)));
  }
}

TEST(Validate, TensorsThemselves) {
  expect_messages({
      {dense_call, SPOIL(args.v = {}), "v is missing"},
      {dense_call, SPOIL(args.q.dtype = HARKEN_INT32),
       "q has dtype int32; expected float16, bfloat16, float32, float8_e4m3fn or float8_e5m2"},
      {dense_call, SPOIL(args.k.dtype = 77), "k has dtype code 77"},
      {dense_call, SPOIL(args.q.dtype = HARKEN_BFLOAT16, args.k.dtype = HARKEN_FLOAT16),
       "k has dtype float16 but q has dtype bfloat16"},
      {dense_call, SPOIL(args.out.dtype = HARKEN_FLOAT16), "out has dtype float16 but q has dtype float32"},
      {dense_call, SPOIL(args.lse.dtype = HARKEN_FLOAT16), "lse has dtype float16; expected float32"},
      {paged_call, SPOIL(args.block_table.dtype = HARKEN_FLOAT32),
       "block_table has dtype float32; expected int32 or int64"},
      {dense_call, SPOIL(args.q.rank = 5), "q has 5 dimensions; expected at most 4"},
      {dense_call, SPOIL(args.q.shape[1] = -3), "q has shape [2, -3, 4, 8]; expected no negative size"},
      {dense_call, SPOIL(args.q.device_type = 0), "q is on device type 0:0, which is not a device"},
      {paged_call, SPOIL(args.seqused_k.device_type = HARKEN_CUDA), "seqused_k is on cuda:0 but q is on cpu"},
      {dense_call, SPOIL(call.move_to({HARKEN_CUDA, 0}), args.v.device_index = 1), "v is on cuda:1 but q is on cuda:0"},
      {dense_call, SPOIL(args.k.data = nullptr), "k has shape [2, 5, 2, 8] but its data is NULL"},
      {dense_call, SPOIL(args.k.data = static_cast<char*>(args.k.data) + 2), "expected a multiple of 4 for float32"},
      {dense_call, SPOIL(args.out.strides[2] = 0),
       "out has shape [2, 3, 4, 6] and strides [72, 24, 0, 1]; an output must not overlap itself"},
      {packed_call, SPOIL(args.lse.strides[1] = 0),
       "lse has shape [4, 5] and strides [5, 0]; an output must not overlap itself"},
      {dense_call, SPOIL(args.k.name = "k_cache", args.k.shape[3] = 4),
       "k_cache has head size 4 but q has head size 8"},
  });
}

TEST(Validate, Shapes) {
  expect_messages({
      {dense_call, SPOIL(args.q.rank = 3), "q has shape [2, 3, 4]; expected [batch, seqlen_q, heads, head_size]"},
      {dense_call, SPOIL(args.q.shape[2] = 3), "q has 3 heads, not a multiple of k's 2"},
      {dense_call, SPOIL(args.k.shape[2] = 0), "k has shape [2, 5, 0, 8]; expected at least one head"},
      {dense_call, SPOIL(args.v.shape[3] = 0), "v has head size 0; expected at least 1"},
      {dense_call, SPOIL(args.k.shape[0] = 1), "k has batch size 1 but q has batch size 2"},
      {dense_call, SPOIL(args.v.shape[1] = 4), "v has shape [2, 4, 2, 6]; expected [2, 5, 2, 6]"},
      {dense_call, SPOIL(args.out.shape[3] = 8), "out has shape [2, 3, 4, 8]; expected [2, 3, 4, 6]"},
      {dense_call, SPOIL(args.lse = call.filled({2, 3, 4}, 0)), "lse has shape [2, 3, 4]; expected [2, 4, 3]"},
      {packed_call, SPOIL(args.lse.rank = 0), "lse has shape []; expected [4, 5]"},
      {packed_call, SPOIL(args.cu_seqlens_q.shape[0] = 0), "cu_seqlens_q has shape [0]; expected [batch + 1]"},
      {packed_call, SPOIL(args.cu_seqlens_k.shape[0] = 2), "cu_seqlens_k has shape [2]; expected [3]"},
      {dense_call, SPOIL(args.seqused_k = call.ints({1}, {1})), "seqused_k has shape [1]; expected [2]"},
      {packed_call, SPOIL(args.seqused_q = args.cu_seqlens_q), "seqused_q has shape [3]; expected [2]"},
      {paged_call, SPOIL(args.seqused_k.shape[0] = 1), "seqused_k has shape [1]; expected [2]"},
      {paged_call, SPOIL(args.block_table.shape[0] = 1), "block_table has shape [1, 3]; expected [2, width]"},
      {paged_call, SPOIL(args.v_block_table = args.seqused_k), "v_block_table has shape [2]; expected [2, 3]"},
      {paged_call, SPOIL(args.k.shape[1] = 0), "k has shape [5, 0, 2, 8]; expected a page size of at least 1"},
      {paged_call, SPOIL(args.v.shape[0] = 4), "v has shape [4, 2, 2, 6]; expected [5, 2, 2, 6]"},
      {paged_call, SPOIL(args.k.rank = 3), "expected [pages, page_size, heads, head_size] with a block table"},
  });
}

TEST(Validate, ArgumentsThatTheFormHasNoUseFor) {
  expect_messages({
      {dense_call, SPOIL(args.block_table = call.ints({2, 1}, {0, 1})), "block_table needs cu_seqlens_q"},
      {packed_call, SPOIL(args.cu_seqlens_q = {}), "cu_seqlens_k needs cu_seqlens_q"},
      {packed_call, SPOIL(args.v_block_table = call.ints({2, 1}, {0, 1})), "v_block_table needs block_table"},
      {packed_call, SPOIL(args.cu_seqlens_k = {}), "cu_seqlens_k is missing"},
      {paged_call, SPOIL(args.seqused_k = {}), "cu_seqlens_k is missing"},
  });
}

TEST(Validate, OptionsAndContext) {
  expect_messages({
      {dense_call, SPOIL(call.options.alibi_slopes = call.filled({7}, 0)),
       "alibi_slopes has shape [7]; expected [4] or [2, 4]"},
      {dense_call, SPOIL(call.options.learnable_sink = call.filled({2}, 0)),
       "learnable_sink has shape [2]; expected [4]"},
      {dense_call, SPOIL(call.set_scale(kInfinity)), "softmax_scale is inf; expected a finite number"},
      {dense_call, SPOIL(call.options.softcap = -1), "softcap is -1; expected a finite number above 0"},
      {dense_call, SPOIL(call.options.softcap = kNan), "softcap is nan"},
      {dense_call, SPOIL(call.options.invariance = 3), "invariance is 3"},
      {dense_call, SPOIL(call.context.provider = "fast"), "provider is \"fast\"; expected one of this build's"},
      {dense_call, SPOIL(call.context.workspace_bytes = 8), "workspace_bytes is 8 but workspace is NULL"},
      {dense_call, SPOIL(call.context.control = static_cast<char*>(args.q.data) + 4), "control starts at address"},
      {dense_call, SPOIL(call.context.workspace = static_cast<char*>(args.q.data) + 8), "expected a multiple of 16"},
      {dense_call, SPOIL(call.options.size = 0), "options.size is 0; expected sizeof(harken_options)"},
  });
}

TEST(Validate, WhatIsLegalButNotSupported) {
  expect_messages<Unsupported>({
      {dense_call, SPOIL(args.q.shape[3] = args.k.shape[3] = 577), "q has head size 577; sizes up to 576"},
      {dense_call, SPOIL(args.v.shape[3] = args.out.shape[3] = 513), "v has head size 513; sizes up to 512"},
      {packed_call, SPOIL(args.k.shape[0] = int64_t{1} << 31),
       "k has shape [2147483648, 2, 8]; sizes up to 2147483647"},
      {dense_call, SPOIL(call.move_to({10, 0})), "no provider can run this call on rocm:0"},
  });
}

TEST(Validate, LargestSizesPass) {
  Call call = packed_call();
  call.args.k.shape[0] = call.args.v.shape[0] = call.args.q.shape[0] = INT32_MAX;
  call.args.out.shape[0] = call.args.lse.shape[1] = INT32_MAX;
  call.args.cu_seqlens_q.shape[0] = call.args.cu_seqlens_k.shape[0] = int64_t{INT32_MAX} + 1;
  // Results so large would reach over the real tensors. Nothing follows these addresses.
  call.args.out.data = reinterpret_cast<void*>(uintptr_t{1} << 60);  // NOLINT(*-int-to-ptr)
  call.args.lse.data = reinterpret_cast<void*>(uintptr_t{1} << 61);  // NOLINT(*-int-to-ptr)
  call.args.lse.strides[0] = INT32_MAX;
  EXPECT_NO_THROW(forward_provider(call.args));
}

TEST(CheckValues, Lengths) {
  expect_messages({
      {packed_call, SPOIL(args.cu_seqlens_q = call.ints({3}, {-1, 2, 5})),
       "cu_seqlens_q[0] is -1; expected at least 0"},
      {packed_call, SPOIL(args.cu_seqlens_q = call.ints({3}, {0, 2, 1})),
       "cu_seqlens_q[2] is 1; expected at least 2, the entry before it"},
      {packed_call, SPOIL(args.cu_seqlens_q = call.ints({3}, {0, 2, 6})),
       "cu_seqlens_q[2] is 6; expected at most 5, the number of rows of q"},
      {packed_call, SPOIL(args.cu_seqlens_k = call.longs({3}, {0, 3, (int64_t{1} << 32) + 7})),
       "cu_seqlens_k[2] is 4294967303; expected at most 7, the number of rows of k"},
      {packed_call, SPOIL(args.seqused_k = call.ints({2}, {3, 5})),
       "seqused_k[1] is 5; expected 0 to 4, the sequence's length in cu_seqlens_k"},
      {paged_call, SPOIL(args.seqused_k = call.ints({2}, {3, 7})),
       "seqused_k[1] is 7; expected 0 to 6, as block_table holds 3 pages of 2 keys"},
      {dense_call, SPOIL(args.seqused_k = call.ints({2}, {5, 6})),
       "seqused_k[1] is 6; expected 0 to 5, the length of k"},
      {dense_call, SPOIL(args.seqused_q = call.ints({2}, {-1, 3})),
       "seqused_q[0] is -1; expected 0 to 3, the sequence's rows in q"},
      {packed_call, SPOIL(args.seqused_q = call.ints({2}, {3, 3})),
       "seqused_q[0] is 3; expected 0 to 2, the sequence's rows in q"},
      {paged_call, SPOIL(args.seqused_k = call.ints({2}, {-1, 6})), "seqused_k[0] is -1"},
      {paged_call, SPOIL(args.seqused_k = {}, args.cu_seqlens_k = call.ints({3}, {0, 3, 10})),
       "cu_seqlens_k[2] is 10; expected at most 6 more than the entry before it"},
  });
}

TEST(CheckValues, Tables) {
  expect_messages({
      {paged_call, SPOIL(args.block_table = call.ints({2, 3}, {4, 0, -1, 1, 3, 5})),
       "block_table[1, 2] is 5; expected one of k's 5 pages"},
      {paged_call, SPOIL(args.seqused_k = call.ints({2}, {5, 6})), "block_table[0, 2] is -1"},
      {paged_call, SPOIL(args.v_block_table = args.block_table, args.v.shape[0] = 4),
       "v_block_table[0, 0] is 4; expected one of v's 4 pages"},
  });
}

}  // namespace
}  // namespace harken::test
