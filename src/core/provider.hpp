// What the core asks of a provider, and of the platform whose devices it runs on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "core/append.hpp"
#include "core/error.hpp"
#include "core/fields.hpp"
#include "core/interrupt.hpp"
#include "core/merge.hpp"
#include "core/problem.hpp"
#include "core/training.hpp"

namespace harken {

// Why not, or nothing if the answer is yes.
using Refusal = std::optional<std::string>;

// The caller's stream and scratch memory, as harken_context describes them.
struct Resources {
  void* stream = nullptr;
  void* control = nullptr;
  void* workspace = nullptr;
  Interrupt* interrupt = &no_interrupt;
  std::optional<uint64_t> capture_id = std::nullopt;  // Platform's answer for the stream, if it has been asked already.
};

// A vendor's runtime. Failures are thrown as Failure.
class Platform {
 public:
  virtual ~Platform() = default;

  // Nothing if there is no such device.
  virtual std::optional<std::string> device_name(int32_t device) const = 0;
  // 90 for sm_90.
  virtual int capability(int32_t /*device*/) const { return 0; }
  virtual uint64_t capture_id(int32_t device, void* stream) const = 0;
  // Waits for the stream, so only HARKEN_CHECK uses it.
  virtual void copy_to_host(int32_t device, void* stream, void* to, const void* from, size_t bytes) const = 0;
  // Memory in stream order, for a caller who brought none.
  virtual void* borrow(int32_t device, void* stream, size_t bytes) const = 0;
  virtual void give_back(int32_t device, void* stream, void* memory) const noexcept = 0;
};

class Provider {
 public:
  virtual ~Provider() = default;

  virtual const char* name() const = 0;
  // The highest rank that supports a problem runs it.
  virtual int rank() const = 0;
  virtual int32_t device_type() const = 0;
  // Null on the CPU, and for a borrowed provider in a build without its vendor.
  virtual const Platform* platform() const { return nullptr; }
  // A borrowed provider promises no invariance, so automatic choice takes it only where that is waived.
  virtual bool is_borrowed() const { return false; }
  // Whether automatic choice should warn of taking it.
  virtual bool is_slow_fallback() const { return false; }
  // Whatever its speed and bits depend on beside the CPU's model, for the description of the device.
  virtual std::string device_details() const { return {}; }

  virtual Refusal unavailable() const { return std::nullopt; }
  // Each one listed by name, so that a new option is refused until the provider has it.
  virtual Features features() const = 0;
  // For limits of size, layout, device and combinations. Asked only about problems on its device type that need no
  // other features than its own.
  virtual Refusal refuses(const Problem& /*problem*/) const { return std::nullopt; }

  virtual size_t workspace_bytes(const Problem& /*problem*/) const { return 0; }
  // Called only if `out` or s_dmask has elements. On the CPU the core has checked the lengths and tables.
  virtual void forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const = 0;

  // These two come with Feature::kBackward.

  virtual size_t backward_workspace_bytes(const Problem& /*problem*/, const Dropout& /*dropout*/,
                                          const Gradients& /*gradients*/) const {
    return 0;
  }
  // Writes every element of the gradients, even if there are no queries or no keys.
  virtual void backward(const Problem& /*problem*/, const Dropout& /*dropout*/, const Gradients& /*gradients*/,
                        const Resources& /*resources*/) const {
    fail_missing();
  }

  // These three come with Feature::kCache. They are called only if there is something to write, and take every float
  // type. The first two also write FP8, to which they quantise wider rows.

  // Comes before forward. Stores the new keys, after RoPE, and values in the problem's k and v, and writes the rotated
  // queries to its q. A sequence without a first_new_position stores nothing, and its queries are copied as they are.
  virtual void append(const Problem& /*problem*/, const Append& /*append*/, void* /*stream*/) const { fail_missing(); }
  // On the CPU the core has checked that no slot is past the pool.
  virtual void scatter(const Scatter& /*scatter*/, void* /*stream*/) const { fail_missing(); }
  virtual void merge(const Merge& /*merge*/, void* /*stream*/) const { fail_missing(); }

 private:
  [[noreturn]] void fail_missing() const {
    throw Failure(HARKEN_RUNTIME_ERROR, std::string(name()) + " declares a feature whose operation it lacks");
  }
};

}  // namespace harken
