// The backward pass of an attention call, from that call's tuples and one more that harken/_native.pyi describes.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

#include "attention.hpp"

namespace harken::python {

inline constexpr int kLse = 0, kSeed = 1, kDout = 2, kDlse = 3, kDq = 4, kDk = 5, kDv = 6, kDsink = 7,
                     kDeterministic = 8, kRemainder = 9;

class Backward : private Attention<Forward> {
 public:
  Backward(nb::handle framework_of, const nb::tuple& tensors, const nb::tuple& options, nb::handle provider)
      : Attention(framework_of, tensors, options, provider, Use::kValues) {
    const ForwardArgs& forward = form_.args;
    args_.q = forward.q;
    args_.k = forward.k;
    args_.v = forward.v;
    args_.out = forward.out;
    args_.cu_seqlens_q = forward.cu_seqlens_q;
    args_.cu_seqlens_k = forward.cu_seqlens_k;
    args_.seqused_k = forward.seqused_k;
    args_.max_seqlen_q = forward.max_seqlen_q;
    args_.max_seqlen_k = forward.max_seqlen_k;
  }

  // Can be asked before the forward pass has run.
  const char* provider() {
    args_.lse = planned_lse(args_.q);
    args_.dout = planned(args_.out, "dout", Slot::kDout);
    args_.dq = planned(args_.q, "dq", Slot::kDq);
    args_.dk = planned(args_.k, "dk", Slot::kDk);
    args_.dv = planned(args_.v, "dv", Slot::kDv);
    const char* name = nullptr;
    check(harken_backward_provider(&args_, &options_, &call_.context, &name));
    return name;
  }

  void run(const nb::tuple& gradients) {
    TensorReader& reader = call_.reader;
    options_.dropout_seed = reader.read_optional(gradients[kSeed], "dropout_seed", Use::kIndices);
    args_.lse = reader.read(gradients[kLse], "lse", Use::kValues);
    args_.out_remainder = reader.read_optional(gradients[kRemainder], "out_remainder", Use::kRemainder);
    args_.dout = reader.read(gradients[kDout], "dout", Use::kValues);
    args_.dlse = reader.read_optional(gradients[kDlse], "dlse", Use::kValues);
    args_.dq = reader.read(gradients[kDq], "dq", Use::kResult);
    args_.dk = reader.read(gradients[kDk], "dk", Use::kResult);
    args_.dv = reader.read(gradients[kDv], "dv", Use::kResult);
    args_.dsink = reader.read_optional(gradients[kDsink], "dsink", Use::kResult);
    args_.deterministic = nb::cast<bool>(gradients[kDeterministic]) ? 1 : 0;
    size_t workspace_bytes = 0;
    check(harken_backward_workspace(&args_, &options_, &call_.context, &workspace_bytes));
    call_.prepare(args_.q, workspace_bytes);
    call_.run(harken_backward, args_, options_);
  }

 private:
  BackwardArgs args_;
};

}  // namespace harken::python
