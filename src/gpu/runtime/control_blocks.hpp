// The control blocks of callers who bring none.
//
// Launches that may run at once need a block each, and those on one stream may share. So a block goes with a stream, by
// the ID that the driver never gives out twice, or with one stream of a captured graph, until the graph is destroyed.
#pragma once

#include <cuda_runtime_api.h>

namespace harken::gpu {

struct ControlBlock;

// A zeroed block for the launches that are queued on a stream of the current context while this lasts.
class ControlLease {
 public:
  // Asking CUDA about a capture takes time, which a caller who has asked already can save.
  ControlLease(cudaStream_t stream, bool may_be_captured);
  ~ControlLease();
  ControlLease(const ControlLease&) = delete;
  ControlLease& operator=(const ControlLease&) = delete;

  void* memory() const { return memory_; }

 private:
  cudaStream_t stream_;
  void* memory_ = nullptr;
  ControlBlock* shared_ = nullptr;  // If other streams may have it next.
};

}  // namespace harken::gpu
