#include "gpu/runtime/control_blocks.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "gpu/runtime/driver.hpp"

namespace harken::gpu {

using Id = unsigned long long;

// One that changes hands.
struct ControlBlock {
  explicit ControlBlock(void* memory) : memory(memory) {}

  void* memory;
  std::atomic<bool> taken = false;  // By a lease or a graph. Giving it back needs no lock.
  std::pair<Id, const void*> user;  // The last one: a stream's ID, or a capture's and one of its streams.
  cudaEvent_t last_use = nullptr;   // On a stream.
};

namespace {

// Allows this thread the calls that CUDA otherwise forbids while a graph is being captured, by any thread.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void clear(void* memory, cudaStream_t stream) {
  check(cudaMemsetAsync(memory, 0, HARKEN_CONTROL_BYTES, stream), "clearing a control block");
}

// On a stream of its own, or the clearing would become part of the graph.
void clear_now(void* memory) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(stream, cudaStreamDestroy);
  clear(memory, stream);
  check(cudaStreamSynchronize(stream), "clearing a control block");
}

// CUDA calls this once the graph and its copies are destroyed and have ended. It may not call CUDA.
void CUDART_CB give_back(void* block) { static_cast<ControlBlock*>(block)->taken = false; }

void give_back_with(cudaGraph_t graph, ControlBlock& block) {
  cudaUserObject_t token = nullptr;
  check(cudaUserObjectCreate(&token, &block, give_back, 1, cudaUserObjectNoDestructorSync), "creating a user object");
  const cudaError_t status = cudaGraphRetainUserObject(graph, token, 1, cudaGraphUserObjectMove);
  if (status != cudaSuccess) cudaUserObjectRelease(token);
  check(status, "giving a control block to a graph");
}

// The blocks of one context. Their memory goes with it.
class Pool {
 public:
  // Nothing tells us when a stream is destroyed, so only the first few keep a block. Null for the others.
  void* own_block(Id stream_id, cudaStream_t stream) {
    if (const auto found = owned_.find(stream_id); found != owned_.end()) return found->second;
    if (owned_.size() == kMostOwners) return nullptr;
    const RelaxedCapture relaxed;
    void* memory = allocate();
    clear(memory, stream);
    return owned_[stream_id] = memory;
  }

  // The others take turns, which costs each call an event.
  ControlBlock& shared_block(Id stream_id, cudaStream_t stream) {
    auto block =
        std::ranges::find_if(shared_, [&](const auto& one) { return !one.taken && one.user.first == stream_id; });
    if (block == shared_.end()) {
      const RelaxedCapture relaxed;
      block = std::ranges::find_if(
          shared_, [](const auto& one) { return !one.taken && cudaEventQuery(one.last_use) == cudaSuccess; });
      if (block == shared_.end()) block = add_shared_block(stream);
    }
    block->user.first = stream_id;
    block->taken = true;
    return *block;
  }

  void* graph_block(Id capture_id, cudaGraph_t graph, cudaStream_t stream) {
    thread_local const char this_thread = 0;
    const std::pair<Id, const void*> user(
        capture_id, stream == cudaStreamPerThread ? &this_thread : static_cast<const void*>(stream));
    auto block = std::ranges::find(graphs_, user, &ControlBlock::user);
    if (block != graphs_.end()) return block->memory;

    const RelaxedCapture relaxed;
    block = std::ranges::find_if(graphs_, [](const auto& one) { return !one.taken; });
    ControlBlock& own = block != graphs_.end() ? *block : graphs_.emplace_back(allocate());
    clear_now(own.memory);
    own.taken = true;
    if (++captures_ > kMostOwningGraphs) give_back_with(graph, own);
    own.user = user;
    return own.memory;
  }

 private:
  static constexpr size_t kMostOwners = 64;
  // Learning of a graph's end adds 1.3 us to each of its replays on an H100, so this many keep their blocks for good.
  static constexpr size_t kMostOwningGraphs = 256;
  static constexpr size_t kSlabBlocks = (2 << 20) / HARKEN_CONTROL_BYTES;  // cudaMalloc reserves no less.

  std::deque<ControlBlock>::iterator add_shared_block(cudaStream_t stream) {
    void* memory = allocate();
    clear(memory, stream);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    shared_.emplace_back(memory).last_use = event;
    return shared_.end() - 1;
  }

  void* allocate() {
    if (blocks_left_ == 0) {
      check(cudaMalloc(&slab_, kSlabBlocks * HARKEN_CONTROL_BYTES), "allocating control blocks");
      blocks_left_ = kSlabBlocks;
    }
    return static_cast<std::byte*>(slab_) + --blocks_left_ * HARKEN_CONTROL_BYTES;
  }

  std::unordered_map<Id, void*> owned_;
  std::deque<ControlBlock> shared_, graphs_;
  void* slab_ = nullptr;
  size_t blocks_left_ = 0;
  size_t captures_ = 0;
};

struct Pools {
  std::mutex mutex;
  std::unordered_map<Id, Pool> by_context;
};

// Never destroyed: threads may call, and graphs be destroyed, while the process exits.
Pools& pools() {
  static auto* const kPools = new Pools;
  return *kPools;
}

}  // namespace

ControlLease::ControlLease(cudaStream_t stream, bool may_be_captured) : stream_(stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  Id id = 0, context_id = 0;
  cudaGraph_t graph = nullptr;
  if (may_be_captured && stream != nullptr && stream != cudaStreamLegacy) {
    check(cudaStreamGetCaptureInfo(stream, &status, &id, &graph), "asking about a graph capture");
  }
  if (status == cudaStreamCaptureStatusInvalidated) check(cudaErrorStreamCaptureInvalidated, "capturing a graph");
  const bool is_captured = status == cudaStreamCaptureStatusActive;
  if (!is_captured) check(cudaStreamGetId(stream, &id), "identifying the stream");
  if (HARKEN_DRIVER(cuCtxGetId, 12000)(nullptr, &context_id) != CUDA_SUCCESS) {
    check(cudaErrorDeviceUninitialized, "identifying the context");
  }

  const std::lock_guard lock(pools().mutex);
  Pool& pool = pools().by_context[context_id];
  memory_ = is_captured ? pool.graph_block(id, graph, stream) : pool.own_block(id, stream);
  if (memory_ != nullptr) return;
  shared_ = &pool.shared_block(id, stream);
  memory_ = shared_->memory;
}

// Without its event a block might be in use at any time, so it then stays taken.
ControlLease::~ControlLease() {
  if (shared_ != nullptr && cudaEventRecord(shared_->last_use, stream_) == cudaSuccess) shared_->taken = false;
}

}  // namespace harken::gpu
