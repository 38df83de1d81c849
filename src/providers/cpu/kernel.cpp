// The one source that is compiled for every instruction set.
#include "providers/cpu/kernel.hpp"

#include "providers/cpu/attention.hpp"
#include "providers/cpu/cache.hpp"
#include "providers/cpu/gradients.hpp"
#include "providers/cpu/signed_weights.hpp"

namespace harken::cpu::HARKEN_ISA {
namespace {

template <typename Body>
void with_key_type(const Problem& problem, Body body) {
  if (problem.fp8 == HARKEN_FLOAT8_E4M3) return body(Float8<HARKEN_FLOAT8_E4M3>{});
  if (problem.fp8 == HARKEN_FLOAT8_E5M2) return body(Float8<HARKEN_FLOAT8_E5M2>{});
  with_type(problem.dtype, body);
}

void attend(const Problem& problem, const Dropout& dropout, const Unit& unit, const Unit* next, Scratch& scratch) {
  const auto attend_with = [&](const Problem& own, const StagedBiases* biases) {
    with_key_type(own, [&]<typename Type>(Type) { Attention<Type>(own, dropout, unit, scratch).attend(next, biases); });
  };
  if (unit.staged_heads.empty()) return attend_with(problem, nullptr);
  const StagedBiases biases(problem, unit, scratch);
  attend_with(biases.problem(), &biases);
}

void attend_chunk(const Problem& problem, const Dropout& dropout, const Unit& unit, int32_t chunk, Scratch& scratch,
                  float* partial) {
  with_key_type(problem, [&]<typename Type>(Type) {
    Attention<Type>(problem, dropout, unit, scratch).attend_chunk(chunk, partial);
  });
}

void combine_chunks(const Problem& problem, const Dropout& dropout, const Unit& unit, Scratch& scratch,
                    float* partials) {
  with_key_type(
      problem, [&]<typename Type>(Type) { Attention<Type>(problem, dropout, unit, scratch).combine_chunks(partials); });
}

void signed_weights(const Problem& problem, const Dropout& dropout, const Unit& unit) {
  with_any_type(problem.kv_dtype(), [&]<typename Type>(Type) { write_signed_weights<Type>(problem, dropout, unit); });
}

void differentiate(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const GradientTask& task,
                   const GradientTask* next, GradientScratch& scratch, float* key_sums) {
  with_type(problem.dtype, [&]<typename Type>(Type) {
    Backward<Type>(problem, dropout, gradients, task, scratch, key_sums).run(next);
  });
}

double dsink(const Problem& problem, const Gradients& gradients, const Sequence& sequence, int32_t head) {
  return with_type(problem.dtype,
                   [&]<typename Type>(Type) { return sink_gradient<Type>(problem, gradients, sequence, head); });
}

void merge(const Merge& merge, Part part) {
  with_type(merge.dtype, [&]<typename Type>(Type) { merge_part<Type>(merge, part); });
}

}  // namespace

extern const Kernel kernel = {attend, attend_chunk, combine_chunks, signed_weights, differentiate,
                              dsink,  append_part,  scatter_part,   merge};

}  // namespace harken::cpu::HARKEN_ISA
