// An attention call, from the two tuples that harken/_native.pyi describes.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "call.hpp"

namespace harken::python {

// The places in the tuple of tensors: those of every call, then those of each form.
inline constexpr int kQ = 0, kK = 1, kV = 2, kOut = 3, kSlopes = 4, kSink = 5, kTable = 6, kVTable = 7;
inline constexpr int kCuQ = 8, kCuK = 9, kSequsedK = 10, kMaxQ = 11, kMaxK = 12;
inline constexpr int kNewK = 8, kNewV = 9, kCos = 10, kSin = 11, kLengths = 12, kRows = 13, kLeftPads = 14;
// And in the tuple of options.
inline constexpr int kScale = 0, kSoftcap = 1, kCausal = 2, kLeft = 3, kRight = 4, kInvariance = 5, kWantsLse = 6,
                     kForm = 7, kDropout = 8, kWantsDmask = 9;

// Dense, packed and paged calls.
struct Forward {
  static constexpr auto kRun = harken_forward;
  static constexpr auto kWorkspace = harken_forward_workspace;
  static constexpr auto kProvider = harken_forward_provider;

  // `form` is 3 if q is really qkv, and 2 if k is really kv.
  void read(TensorReader& reader, const nb::tuple& tensors, nb::handle form) {
    const int stacked = nb::cast<int>(form);
    const bool packed = !tensors[kCuQ].is_none();
    q_is_whole = stacked != 3;
    const int32_t rank = packed ? 4 : 5;
    if (stacked == 3) {
      const std::array parts{&args.q, &args.k, &args.v};
      reader.read_stack(tensors[kQ], "qkv", {parts, rank, packed ? "[total, 3, H, D]" : "[B, S, 3, H, D]"});
    } else if (stacked == 2) {
      args.q = reader.read(tensors[kQ], "q", Use::kValues);
      const std::array parts{&args.k, &args.v};
      reader.read_stack(tensors[kK], "kv", {parts, rank, packed ? "[total_k, 2, Hkv, D]" : "[B, Sk, 2, Hkv, D]"});
    } else {
      args.q = reader.read(tensors[kQ], "q", Use::kValues);
      args.k = reader.read(tensors[kK], "k", Use::kValues);
      args.v = reader.read(tensors[kV], "v", Use::kValues);
    }
    args.cu_seqlens_q =
        reader.read_optional(tensors[kCuQ], stacked == 3 ? "cu_seqlens" : "cu_seqlens_q", Use::kIndices);
    args.cu_seqlens_k =
        stacked == 3 ? args.cu_seqlens_q : reader.read_optional(tensors[kCuK], "cu_seqlens_k", Use::kIndices);
    args.seqused_k = reader.read_optional(tensors[kSequsedK], "seqused_k", Use::kIndices);
    if (!packed) return;
    args.max_seqlen_q = hint(tensors[kMaxQ]);
    args.max_seqlen_k = hint(tensors[kMaxK]);
  }

  // A tensor's value stays unread, as that would wait for its device.
  static int64_t hint(nb::handle value) {
    int overflow = 0;
    return PyLong_CheckExact(value.ptr()) ? PyLong_AsLongLongAndOverflow(value.ptr(), &overflow) : 0;
  }

  const harken_tensor& values() const { return args.v; }

  // If q has the wrong rank, the library complains of q first.
  void plan_s_dmask() {
    constexpr int64_t kMultiple = 128;
    const auto rounded = [](int64_t size) {
      return (std::clamp<int64_t>(size, 0, INT64_MAX - kMultiple) + kMultiple - 1) / kMultiple * kMultiple;
    };
    const bool packed = args.cu_seqlens_q.dtype != HARKEN_ABSENT;
    harken_tensor like = args.q;
    like.rank = 4;
    like.shape[0] = packed ? args.cu_seqlens_q.shape[0] - 1 : args.q.shape[0];
    like.shape[1] = args.q.shape[packed ? 1 : 2];
    like.shape[2] = rounded(packed ? args.max_seqlen_q : args.q.shape[1]);
    like.shape[3] = rounded(packed ? args.max_seqlen_k : args.k.shape[1]);
    args.s_dmask = planned(like, "s_dmask", Slot::kDmask);
  }

  ForwardArgs args;
  bool q_is_whole = true;
};

struct Kvcache {
  static constexpr auto kRun = harken_kvcache;
  static constexpr auto kWorkspace = harken_kvcache_workspace;
  static constexpr auto kProvider = harken_kvcache_provider;

  // `form` is rotary_interleaved.
  void read(TensorReader& reader, const nb::tuple& tensors, nb::handle form) {
    const Use cache_use = tensors[kNewK].is_none() ? Use::kValues : Use::kResult;
    args.q = reader.read(tensors[kQ], "q", Use::kValues);
    args.k_cache = reader.read(tensors[kK], "k_cache", cache_use);
    args.v_cache = reader.read(tensors[kV], "v_cache", cache_use);
    args.k = reader.read_optional(tensors[kNewK], "k", Use::kValues);
    args.v = reader.read_optional(tensors[kNewV], "v", Use::kValues);
    args.rotary_cos = reader.read_optional(tensors[kCos], "rotary_cos", Use::kValues);
    args.rotary_sin = reader.read_optional(tensors[kSin], "rotary_sin", Use::kValues);
    args.rotary_interleaved = nb::cast<bool>(form) ? 1 : 0;
    if (PyLong_CheckExact(tensors[kLengths].ptr())) {
      args.has_cache_seqlen = 1;
      args.cache_seqlen = nb::cast<int64_t>(tensors[kLengths]);
    } else {
      args.cache_seqlens = reader.read_optional(tensors[kLengths], "cache_seqlens", Use::kIndices);
      if (harken_tensor& lengths = args.cache_seqlens; lengths.dtype != HARKEN_ABSENT && lengths.rank == 0) {
        lengths.rank = 1;  // One length for all, with a stride of 0.
        lengths.shape[0] = args.q.shape[0];
      }
    }
    args.cache_batch_idx = reader.read_optional(tensors[kRows], "cache_batch_idx", Use::kIndices);
    args.cache_leftpad = reader.read_optional(tensors[kLeftPads], "cache_leftpad", Use::kIndices);
  }

  const harken_tensor& values() const { return args.v_cache; }

  KvcacheArgs args;
  bool q_is_whole = true;
};

template <typename Form>
class Attention {
 public:
  Attention(nb::handle framework_of, const nb::tuple& tensors, const nb::tuple& options, nb::handle provider,
            Use out_use = Use::kResult)
      : call_(framework_of, tensors[kQ], provider), out_(tensors[kOut]) {
    TensorReader& reader = call_.reader;
    form_.read(reader, tensors, options[kForm]);
    form_.args.block_table = reader.read_optional(tensors[kTable], "block_table", Use::kIndices);
    form_.args.v_block_table = reader.read_optional(tensors[kVTable], "v_block_table", Use::kIndices);
    options_.alibi_slopes = reader.read_optional(tensors[kSlopes], "alibi_slopes", Use::kValues);
    options_.learnable_sink = reader.read_optional(tensors[kSink], "learnable_sink", Use::kValues);
    read_options(options);
    form_.args.out = out_.is_none() ? planned_out() : reader.read(out_, "out", out_use);
    if (nb::cast<bool>(options[kWantsLse])) form_.args.lse = planned_lse(form_.args.q);
    if constexpr (kHasDropout) {
      if (options_.dropout_p > 0) options_.dropout_seed = planned_seed(form_.args.q);
      if (options_.dropout_p > 0 && nb::cast<bool>(options[kWantsDmask])) form_.plan_s_dmask();
    }
  }

  void read_remainder(nb::handle remainder) {
    form_.args.out_remainder = call_.reader.read_optional(remainder, "out_remainder", Use::kRemainder);
  }

  const char* provider() const {
    const char* name = nullptr;
    check(Form::kProvider(&form_.args, &options_, &call_.context, &name));
    return name;
  }

  nb::tuple run() {
    auto& args = form_.args;
    size_t workspace_bytes = 0;
    check(Form::kWorkspace(&args, &options_, &call_.context, &workspace_bytes));
    if (const char* warning = harken_take_warning(); warning != nullptr) {
      if (PyErr_WarnEx(PyExc_RuntimeWarning, warning, 3) != 0) throw nb::python_error();
    }
    if (out_.is_none()) out_ = form_.q_is_whole ? call_.allocate_like(args.out, args.q) : call_.allocate(args.out);
    const nb::object lse = args.lse.dtype == HARKEN_ABSENT ? nb::none() : call_.allocate_float32(args.lse);
    call_.prepare(args.q, workspace_bytes);
    nb::object s_dmask = nb::none(), seed = nb::none();
    if constexpr (kHasDropout) {
      if (options_.dropout_p > 0) seed = call_.draw_seed(options_.dropout_seed);
      if (args.s_dmask.dtype != HARKEN_ABSENT) s_dmask = call_.allocate(args.s_dmask);
    }
    call_.run(Form::kRun, args, options_);
    return nb::make_tuple(out_, lse, s_dmask, seed);
  }

 protected:
  static constexpr bool kHasDropout = std::is_same_v<Form, Forward>;

  void read_options(const nb::tuple& options) {
    if (!options[kScale].is_none()) {
      options_.has_softmax_scale = 1;
      options_.softmax_scale = static_cast<float>(nb::cast<double>(options[kScale]));
    }
    options_.softcap = static_cast<float>(nb::cast<double>(options[kSoftcap]));
    options_.causal = nb::cast<bool>(options[kCausal]) ? 1 : 0;
    options_.has_window = 1;
    options_.window_size[0] = nb::cast<int64_t>(options[kLeft]);
    options_.window_size[1] = nb::cast<int64_t>(options[kRight]);
    options_.invariance = nb::cast<int32_t>(options[kInvariance]);
    options_.dropout_p = static_cast<float>(nb::cast<double>(options[kDropout]));
  }

  // If q or v has the wrong rank, this shape means nothing, and the library complains of q or v first.
  harken_tensor planned_out() const {
    harken_tensor out = form_.args.q;
    const harken_tensor& v = form_.values();
    if (out.rank > 0 && v.rank > 0) out.shape[out.rank - 1] = v.shape[v.rank - 1];
    return planned(out, "out", Slot::kOut);
  }

  Call call_;
  nb::object out_;
  Form form_;
  Options options_;
};

}  // namespace harken::python
