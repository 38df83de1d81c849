// A caller's tensor under the name that messages give it, with the checks that any operation makes of one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "core/message.hpp"

namespace harken {

class Argument {
 public:
  // One that the call's form does not have.
  Argument() : Argument(kAbsent, "") {}
  Argument(const harken_tensor& tensor, const char* field)
      : tensor_(tensor), name_(tensor.name != nullptr ? tensor.name : field) {}

  const char* name() const { return name_; }
  bool given() const { return tensor_.dtype != HARKEN_ABSENT; }
  void* data() const { return tensor_.data; }
  harken_dtype dtype() const { return static_cast<harken_dtype>(tensor_.dtype); }
  Device device() const { return {tensor_.device_type, tensor_.device_type == HARKEN_CPU ? 0 : tensor_.device_index}; }
  int rank() const { return tensor_.rank; }
  int64_t size(int axis) const { return tensor_.shape[axis]; }
  int64_t stride(int axis) const { return tensor_.strides[axis]; }
  std::span<const int64_t> shape() const { return {tensor_.shape, static_cast<size_t>(rank())}; }
  std::span<const int64_t> strides() const { return {tensor_.strides, static_cast<size_t>(rank())}; }
  bool empty() const { return std::ranges::count(shape(), 0) > 0; }
  int element_bytes() const {
    return dtype() == HARKEN_UINT8 ? 1 : dtype() == HARKEN_INT64 ? 8 : dtype() >= HARKEN_FLOAT32 ? 4 : 2;
  }
  bool has_shape(std::initializer_list<int64_t> sizes) const { return std::ranges::equal(shape(), sizes); }

  // One of these three comes first: the accessors trust the dtype and the rank.
  void require_floats(const Argument& beside) const {
    require_tensor(beside, HARKEN_FLOAT16, HARKEN_FLOAT32, "float16, bfloat16 or float32");
  }
  void require_integers(const Argument& beside) const {
    require_tensor(beside, HARKEN_INT32, HARKEN_INT64, "int32 or int64");
  }
  void require_bytes(const Argument& beside) const { require_tensor(beside, HARKEN_UINT8, HARKEN_UINT8, "uint8"); }

  void require_same_dtype(const Argument& other) const {
    if (dtype() != other.dtype()) {
      fail_invalid(name_, " has dtype ", DtypeName{dtype()}, " but ", other.name_, " has dtype ",
                   DtypeName{other.dtype()});
    }
  }

  void require_shape(std::initializer_list<int64_t> sizes) const {
    if (!has_shape(sizes)) fail_shape(ShapeText{sizes});
  }

  void require_writable() const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (stride(axis) == 0 && size(axis) > 1 && !empty()) {
        fail_invalid(name_, " has stride 0 along axis ", axis, " of size ", size(axis),
                     "; an output must not overlap itself");
      }
    }
  }

  // A size that a Problem holds in 32 bits.
  int32_t count(int axis, int64_t spare = 0) const {
    if (size(axis) - spare > INT32_MAX) {
      fail_unsupported(name_, " has shape ", ShapeText{shape()}, "; sizes up to ", INT32_MAX, " are supported");
    }
    return static_cast<int32_t>(size(axis) - spare);
  }

  template <typename... Parts>
  [[noreturn]] void fail_shape(Parts... expected) const {
    fail_invalid(name_, " has shape ", ShapeText{shape()}, "; expected ", expected...);
  }

 private:
  void require_tensor(const Argument& beside, int32_t first_dtype, int32_t last_dtype, const char* dtypes) const {
    if (!given()) fail_invalid(name_, " is missing");
    if (tensor_.dtype < first_dtype || tensor_.dtype > last_dtype) {
      fail_invalid(name_, " has dtype ", DtypeName{tensor_.dtype}, "; expected ", dtypes);
    }
    if (rank() < 0 || rank() > HARKEN_MAX_RANK) {
      fail_invalid(name_, " has ", rank(), " dimensions; expected at most ", HARKEN_MAX_RANK);
    }
    if (std::ranges::any_of(shape(), [](int64_t size) { return size < 0; })) fail_shape("no negative size");
    if (device().type <= 0 || device().index < 0) fail_invalid(name_, " is on ", device(), ", which is not a device");
    if (device() != beside.device()) {
      fail_invalid(name_, " is on ", device(), " but ", beside.name_, " is on ", beside.device());
    }
    if (data() == nullptr && !empty()) fail_invalid(name_, " has shape ", ShapeText{shape()}, " but its data is NULL");
    if ((reinterpret_cast<uintptr_t>(data()) & (element_bytes() - 1)) != 0 && !empty()) {
      fail_invalid(name_, " starts at address ", data(), "; expected a multiple of ", element_bytes(), " for ",
                   DtypeName{dtype()});
    }
  }

  static constexpr harken_tensor kAbsent{};

  const harken_tensor& tensor_;
  const char* name_;
};

// The tensors of an attention call. In one on a KV cache, k and v are the cache.
struct ForwardArguments {
  explicit ForwardArguments(const harken_forward_args& args)
      : q(args.q, "q"),
        k(args.k, "k"),
        v(args.v, "v"),
        out(args.out, "out"),
        lse(args.lse, "lse"),
        block_table(args.block_table, "block_table"),
        v_block_table(args.v_block_table, "v_block_table"),
        cu_seqlens_q(args.cu_seqlens_q, "cu_seqlens_q"),
        cu_seqlens_k(args.cu_seqlens_k, "cu_seqlens_k"),
        seqused_k(args.seqused_k, "seqused_k"),
        s_dmask(args.s_dmask, "s_dmask"),
        out_remainder(args.out_remainder, "out_remainder") {}

  explicit ForwardArguments(const harken_backward_args& args)
      : q(args.q, "q"),
        k(args.k, "k"),
        v(args.v, "v"),
        out(args.out, "out"),
        lse(args.lse, "lse"),
        cu_seqlens_q(args.cu_seqlens_q, "cu_seqlens_q"),
        cu_seqlens_k(args.cu_seqlens_k, "cu_seqlens_k"),
        seqused_k(args.seqused_k, "seqused_k"),
        out_remainder(args.out_remainder, "out_remainder"),
        reads_results(true) {}

  explicit ForwardArguments(const harken_kvcache_args& args)
      : q(args.q, "q"),
        k(args.k_cache, "k_cache"),
        v(args.v_cache, "v_cache"),
        out(args.out, "out"),
        lse(args.lse, "lse"),
        block_table(args.block_table, "block_table"),
        v_block_table(args.v_block_table, "v_block_table"),
        cached(true),
        new_k(args.k, "k"),
        new_v(args.v, "v"),
        rotary_cos(args.rotary_cos, "rotary_cos"),
        rotary_sin(args.rotary_sin, "rotary_sin"),
        cache_seqlens(args.cache_seqlens, "cache_seqlens"),
        cache_batch_idx(args.cache_batch_idx, "cache_batch_idx"),
        cache_leftpad(args.cache_leftpad, "cache_leftpad") {}

  Argument q, k, v, out, lse, block_table, v_block_table;
  Argument cu_seqlens_q, cu_seqlens_k, seqused_k, s_dmask, out_remainder;
  bool reads_results = false;  // As the backward pass does.
  bool cached = false;
  Argument new_k, new_v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad;
};

}  // namespace harken
