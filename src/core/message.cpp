#include "core/message.hpp"

#include <array>
#include <utility>

namespace harken {

std::ostream& operator<<(std::ostream& stream, DtypeName name) {
  static constexpr std::array kNames{"none",  "float16", "bfloat16",      "float32",     "int32",
                                     "int64", "uint8",   "float8_e4m3fn", "float8_e5m2", "bool"};
  if (name.dtype < 0 || name.dtype >= std::ssize(kNames)) return stream << "code " << name.dtype;
  return stream << kNames[name.dtype];
}

std::ostream& operator<<(std::ostream& stream, DeviceTypeName name) {
  // DLPack's codes.
  static constexpr auto kNames = std::to_array<std::pair<int32_t, const char*>>({{1, "cpu"},
                                                                                 {2, "cuda"},
                                                                                 {3, "cuda_host"},
                                                                                 {4, "opencl"},
                                                                                 {7, "vulkan"},
                                                                                 {8, "metal"},
                                                                                 {9, "vpi"},
                                                                                 {10, "rocm"},
                                                                                 {11, "rocm_host"},
                                                                                 {12, "ext_dev"},
                                                                                 {13, "cuda_managed"},
                                                                                 {14, "oneapi"},
                                                                                 {15, "webgpu"},
                                                                                 {16, "hexagon"},
                                                                                 {17, "maia"},
                                                                                 {18, "trainium"}});
  for (const auto& [type, text] : kNames) {
    if (type == name.type) return stream << text;
  }
  return stream << "device type " << name.type;
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  stream << DeviceTypeName{device.type};
  return device.type == HARKEN_CPU ? stream : stream << ':' << device.index;
}

std::ostream& operator<<(std::ostream& stream, ShapeText shape) {
  stream << '[';
  const char* separator = "";
  for (const int64_t size : shape.sizes) stream << std::exchange(separator, ", ") << size;
  return stream << ']';
}

}  // namespace harken
