// Device memory for tests, with unmapped addresses on both sides, so that a stray access faults.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace harken::test {

inline void must(int status) {
  if (status != 0) throw std::runtime_error("CUDA status " + std::to_string(status));
}

// The tests link no driver, so that they also start on a machine without one.
template <typename Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  must(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(function);
}
#define DRIVER(name) driver_function<decltype(name)>(#name)

// The end of the data that touches unmapped addresses.
enum class Fence { kBefore, kAfter };

class GpuMemory {
 public:
  template <typename T>
  GpuMemory(const std::vector<T>& values, Fence fence) : bytes_(values.size() * sizeof(T)) {
    must(cudaSetDevice(0));
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    must(DRIVER(cuMemAddressReserve)(&reserved_, mapped_bytes() + 2 * kGranule, 0, 0, 0));
    must(DRIVER(cuMemCreate)(&handle, mapped_bytes(), &properties, 0));
    must(DRIVER(cuMemMap)(reserved_ + kGranule, mapped_bytes(), 0, handle, 0));
    must(DRIVER(cuMemRelease)(handle));
    must(DRIVER(cuMemSetAccess)(reserved_ + kGranule, mapped_bytes(), &access, 1));
    data_ = reinterpret_cast<void*>(reserved_ + kGranule + (fence == Fence::kAfter ? mapped_bytes() - bytes_ : 0));
    must(cudaMemcpy(data_, values.data(), bytes_, cudaMemcpyHostToDevice));
    must(cudaDeviceSynchronize());
  }

  ~GpuMemory() {
    DRIVER(cuMemUnmap)(reserved_ + kGranule, mapped_bytes());
    DRIVER(cuMemAddressFree)(reserved_, mapped_bytes() + 2 * kGranule);
  }

  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;

  void* data() const { return data_; }

  template <typename T>
  std::vector<T> read(cudaStream_t stream) const {
    std::vector<T> values(bytes_ / sizeof(T));
    must(cudaMemcpyAsync(values.data(), data_, bytes_, cudaMemcpyDeviceToHost, stream));
    must(cudaStreamSynchronize(stream));
    return values;
  }

 private:
  static constexpr size_t kGranule = 2 << 20;

  size_t mapped_bytes() const { return (bytes_ / kGranule + 1) * kGranule; }

  size_t bytes_;
  CUdeviceptr reserved_ = 0;
  void* data_ = nullptr;
};

}  // namespace harken::test
