// Writes two prompts into a head-major paged cache, prefills them, and decodes under a CUDA graph. The last row of each
// step is compared with the CPU's.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <harken/harken.hpp>
#include <random>
#include <vector>

namespace {

using Values = std::vector<__nv_bfloat16>;

constexpr int kHeads = 8, kKvHeads = 2, kHeadDim = 128, kQueryRow = kHeads * kHeadDim, kKeyRow = kKvHeads * kHeadDim;
constexpr int kRequests = 2, kPageSize = 16, kTableWidth = 8, kPages = kRequests * kTableWidth, kSteps = 20;
constexpr int kPrompts[kRequests] = {100, 37};

void must(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

Values random_values(int count) {
  static std::mt19937 generator;
  Values values(count);
  for (auto& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

template <typename T>
void upload(const harken_tensor& to, const std::vector<T>& values) {
  must(cudaMemcpy(to.data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
}

void* zeroed_bytes(size_t count) {
  void* data = nullptr;
  must(cudaMalloc(&data, count));
  must(cudaMemset(data, 0, count));
  return data;
}

harken::Tensor zeros(harken_dtype dtype, std::initializer_list<int64_t> shape) {
  size_t bytes = dtype == HARKEN_INT32 ? 4 : 2;
  for (const int64_t size : shape) bytes *= size;
  return harken::Tensor(zeroed_bytes(bytes), dtype, shape).on(HARKEN_CUDA);
}

harken::Tensor indices(const std::vector<int32_t>& values, std::initializer_list<int64_t> shape) {
  const harken::Tensor tensor = zeros(HARKEN_INT32, shape);
  upload(tensor, values);
  return tensor;
}

// Stored as [pages, heads, page size, head size], and described in harken's order of axes.
harken::Tensor head_major_cache() {
  return zeros(HARKEN_BFLOAT16, {kPages, kPageSize, kKvHeads, kHeadDim})
      .with_strides({kPageSize * kKeyRow, kHeadDim, kPageSize * kHeadDim, 1});
}

// Stands in for a model's projections, with a row for every token that the request will have.
struct Request {
  Values q = random_values(kTableWidth * kPageSize * kQueryRow);
  Values k = random_values(kTableWidth * kPageSize * kKeyRow);
  Values v = random_values(kTableWidth * kPageSize * kKeyRow);

  // Throws unless a row of `out` is the result for `token`.
  void check(int token, const harken_tensor& out, int row) const {
    Values want(kQueryRow), got(kQueryRow);
    harken::ForwardArgs args;
    args.q = harken::Tensor(&q[token * kQueryRow], HARKEN_BFLOAT16, {1, 1, kHeads, kHeadDim});
    args.k = harken::Tensor(k.data(), HARKEN_BFLOAT16, {1, token + 1, kKvHeads, kHeadDim});
    args.v = harken::Tensor(v.data(), HARKEN_BFLOAT16, {1, token + 1, kKvHeads, kHeadDim});
    args.out = harken::Tensor(want.data(), HARKEN_BFLOAT16, {1, 1, kHeads, kHeadDim});
    harken::forward(args);
    must(cudaMemcpy(got.data(), static_cast<__nv_bfloat16*>(out.data) + row * kQueryRow, 2 * kQueryRow,
                    cudaMemcpyDeviceToHost));
    for (int i = 0; i < kQueryRow; ++i) {
      if (!(std::abs(float{got[i]} - float{want[i]}) <= 0.02F)) throw std::runtime_error("the GPU and the CPU differ");
    }
  }
};

// The rows of a step, one request after another.
struct Batch {
  Values q, k, v;

  void add(const Request& request, int begin, int end) {
    q.insert(q.end(), request.q.begin() + begin * kQueryRow, request.q.begin() + end * kQueryRow);
    k.insert(k.end(), request.k.begin() + begin * kKeyRow, request.k.begin() + end * kKeyRow);
    v.insert(v.end(), request.v.begin() + begin * kKeyRow, request.v.begin() + end * kKeyRow);
  }

  void upload_to(const harken_tensor& to_q, const harken_tensor& to_k, const harken_tensor& to_v) const {
    upload(to_q, q);
    upload(to_k, k);
    upload(to_v, v);
  }
};

class Server {
 public:
  Server() {
    for (int entry = 0; entry < kPages; ++entry) pages_.push_back(entry * 5 % kPages);  // Any order will do.
    table_ = indices(pages_, {kRequests, kTableWidth});
    options_.causal = 1;
    must(cudaStreamCreate(&stream_));  // It waits for cudaMemcpy, and cudaMemcpy for it.
    context_.stream = stream_;
  }

  void prefill() {
    Batch batch;
    std::vector<int32_t> starts = {0}, slots;
    for (int index = 0; index < kRequests; ++index) {
      batch.add(requests_[index], 0, kPrompts[index]);
      starts.push_back(starts.back() + kPrompts[index]);
      for (int token = 0; token < kPrompts[index]; ++token) {
        slots.push_back(pages_[index * kTableWidth + token / kPageSize] * kPageSize + token % kPageSize);
      }
    }
    const int tokens = starts.back();

    harken::ScatterArgs write;
    write.key = zeros(HARKEN_BFLOAT16, {tokens, kKvHeads, kHeadDim});
    write.value = zeros(HARKEN_BFLOAT16, {tokens, kKvHeads, kHeadDim});
    write.key_cache = k_cache_;
    write.value_cache = v_cache_;
    write.slot_mapping = indices(slots, {tokens});

    harken::ForwardArgs args;
    args.q = zeros(HARKEN_BFLOAT16, {tokens, kHeads, kHeadDim});
    args.out = zeros(HARKEN_BFLOAT16, {tokens, kHeads, kHeadDim});
    args.k = k_cache_;
    args.v = v_cache_;
    args.block_table = table_;
    args.cu_seqlens_q = args.cu_seqlens_k = indices(starts, {kRequests + 1});

    batch.upload_to(args.q, write.key, write.value);
    harken::scatter(write, context_);
    harken::forward(args, options_, context_);  // Without a workspace, it borrows one from the stream's pool.
    for (int index = 0; index < kRequests; ++index) {
      requests_[index].check(kPrompts[index] - 1, args.out, starts[index + 1] - 1);
    }
    std::printf("prefilled %d tokens on %s\n", tokens, harken::forward_provider(args, options_).c_str());
  }

  // The graph is captured once. Each step changes only what its tensors hold.
  void decode() {
    harken::KvcacheArgs args;
    args.q = zeros(HARKEN_BFLOAT16, {kRequests, 1, kHeads, kHeadDim});
    args.out = zeros(HARKEN_BFLOAT16, {kRequests, 1, kHeads, kHeadDim});
    args.k = zeros(HARKEN_BFLOAT16, {kRequests, 1, kKvHeads, kHeadDim});
    args.v = zeros(HARKEN_BFLOAT16, {kRequests, 1, kKvHeads, kHeadDim});
    args.k_cache = k_cache_;
    args.v_cache = v_cache_;
    args.block_table = table_;
    args.cache_seqlens = zeros(HARKEN_INT32, {kRequests});
    context_.workspace_bytes = harken::kvcache_workspace(args, options_);
    context_.workspace = zeroed_bytes(context_.workspace_bytes);

    cudaGraph_t captured = nullptr;
    cudaGraphExec_t graph = nullptr;
    must(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    harken::kvcache(args, options_, context_);
    must(cudaStreamEndCapture(stream_, &captured));
    must(cudaGraphInstantiate(&graph, captured));

    for (int step = 0; step < kSteps; ++step) {
      Batch batch;
      std::vector<int32_t> lengths;
      for (int index = 0; index < kRequests; ++index) {
        lengths.push_back(kPrompts[index] + step);
        batch.add(requests_[index], lengths[index], lengths[index] + 1);
      }
      batch.upload_to(args.q, args.k, args.v);
      upload(args.cache_seqlens, lengths);
      must(cudaGraphLaunch(graph, stream_));
      for (int index = 0; index < kRequests; ++index) requests_[index].check(lengths[index], args.out, index);
    }
    std::printf("decoded %d steps under one graph; all match the CPU\n", kSteps);
  }

 private:
  Request requests_[kRequests];
  std::vector<int32_t> pages_;
  harken_tensor k_cache_ = head_major_cache(), v_cache_ = head_major_cache(), table_{};
  harken::Options options_;
  harken::Context context_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

int main() try {
  Server server;
  server.prefill();
  server.decode();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
