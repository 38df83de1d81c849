// harken._native: the C interface for Python. harken/_native.pyi describes its functions.
#include <nanobind/nanobind.h>

#include <cstdint>

#include "attention.hpp"
#include "backward.hpp"
#include "call.hpp"

namespace harken::python {
namespace {

nb::object text_or_none(const char* text) { return text == nullptr ? nb::none() : nb::object(nb::str(text)); }

nb::object attend_to_cache(nb::handle framework_of, const nb::tuple& tensors, const nb::tuple& options,
                           nb::handle provider, bool dry_run) {
  Attention<Kvcache> attention(framework_of, tensors, options, provider);
  return dry_run ? text_or_none(attention.provider()) : attention.run();
}

nb::object attend(nb::handle framework_of, const nb::tuple& tensors, const nb::tuple& options, nb::handle provider,
                  bool dry_run, nb::handle remainder) {
  Attention<Forward> attention(framework_of, tensors, options, provider);
  attention.read_remainder(remainder);
  return dry_run ? text_or_none(attention.provider()) : attention.run();
}

nb::object differentiate(nb::handle framework_of, const nb::tuple& tensors, const nb::tuple& options,
                         nb::handle provider, nb::handle gradients) {
  Backward backward(framework_of, tensors, options, provider);
  if (gradients.is_none()) return text_or_none(backward.provider());
  backward.run(nb::cast<nb::tuple>(gradients));
  return nb::none();
}

void scatter_rows(nb::handle framework_of, const nb::tuple& tensors, nb::handle provider) {
  Call call(framework_of, tensors[0], provider);
  ScatterArgs args;
  args.key = call.reader.read(tensors[0], "key", Use::kValues);
  args.value = call.reader.read(tensors[1], "value", Use::kValues);
  args.key_cache = call.reader.read(tensors[2], "key_cache", Use::kResult);
  args.value_cache = call.reader.read(tensors[3], "value_cache", Use::kResult);
  args.slot_mapping = call.reader.read(tensors[4], "slot_mapping", Use::kIndices);
  call.run(harken_scatter, args);
}

nb::tuple merge_states(nb::handle framework_of, const nb::tuple& tensors, nb::handle provider) {
  Call call(framework_of, tensors[0], provider);
  MergeArgs args;
  args.out_a = call.reader.read(tensors[0], "out_a", Use::kValues);
  args.lse_a = call.reader.read(tensors[1], "lse_a", Use::kValues);
  args.out_b = call.reader.read(tensors[2], "out_b", Use::kValues);
  args.lse_b = call.reader.read(tensors[3], "lse_b", Use::kValues);
  if (tensors.size() > 4) {
    args.out_a_remainder = call.reader.read(tensors[4], "out_a_remainder", Use::kRemainder);
    args.out_b_remainder = call.reader.read(tensors[5], "out_b_remainder", Use::kRemainder);
    args.out_remainder = call.reader.read(tensors[6], "out_remainder", Use::kRemainder);
  }
  args.out = planned(args.out_a, "out", Slot::kOut);
  args.lse = planned_lse(args.out_a);
  const char* chosen = nullptr;
  check(harken_merge_provider(&args, &call.context, &chosen));
  // lse first, so that a framework without allocation is not told to pass `out`, which this function lacks.
  const nb::object lse = call.allocate_float32(args.lse);
  const nb::object out = call.allocate(args.out);
  call.run(harken_merge, args);
  return nb::make_tuple(out, lse);
}

void define(nb::module_& module) {
  module.def("forward", &attend, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg().none() = nb::none());
  module.def("kvcache", &attend_to_cache, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("backward", &differentiate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("scatter", &scatter_rows, nb::arg(), nb::arg(), nb::arg().none());
  module.def("merge", &merge_states, nb::arg(), nb::arg(), nb::arg().none());
  module.def("load_plugin", [](const nb::bytes& path) { check(harken_load_plugin(path.c_str())); });
  module.def("version", &harken_version);
  module.def("provider_name", [](int32_t index) { return text_or_none(harken_provider_name(index)); });
  module.def("why_unavailable", [](const char* provider) {
    return text_or_none(harken_provider_available(provider) == HARKEN_OK ? nullptr : harken_last_error());
  });
  module.def("device_name", [](int32_t type, int32_t index) { return text_or_none(harken_device_name(type, index)); });
  module.attr("CPU") = static_cast<int>(HARKEN_CPU);
  module.attr("CUDA") = static_cast<int>(HARKEN_CUDA);
  module.attr("GPU_TYPE") = HARKEN_GPU_TYPE;
  module.attr("GPU_NAME") = HARKEN_GPU_NAME;
}

}  // namespace
}  // namespace harken::python

NB_MODULE(_native, module) { harken::python::define(module); }
