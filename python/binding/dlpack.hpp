// The part of DLPack's binary interface (major version 1) that the module reads.
#pragma once

#include <cstdint>

namespace harken::dlpack {

inline constexpr uint32_t kMajorVersion = 1;

enum Kind : uint8_t { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

struct Type {
  uint8_t kind;
  uint8_t bits;
  uint16_t lanes;
};

// What a capsule named "dltensor" points at begins with this.
struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  Type type;
  const int64_t* shape;
  const int64_t* strides;  // In elements. Null means row-major.
  uint64_t byte_offset;
};

inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;

// What a capsule named "dltensor_versioned" points at.
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* owner;
  void* deleter;
  uint64_t flags;
  Tensor tensor;
};

// What a type's __dlpack_c_exchange_api__ points at. Its functions return 0, or else set a Python exception.
struct Exchange {
  uint32_t major;
  uint32_t minor;
  void* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*view)(void* object, Tensor* tensor);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

}  // namespace harken::dlpack
