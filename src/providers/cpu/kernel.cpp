// The one source that is compiled for every instruction set.
#include "providers/cpu/kernel.hpp"

#include "providers/cpu/attention.hpp"
#include "providers/cpu/cache.hpp"
#include "providers/cpu/gradients.hpp"
#include "providers/cpu/signed_weights.hpp"

namespace harken::cpu::HARKEN_ISA {
namespace {

void attend(const Problem& problem, const Dropout& dropout, const Unit& unit, Scratch& scratch) {
  with_type(problem.dtype, [&]<typename Type>(Type) { Attention<Type>(problem, dropout, unit, scratch).attend(); });
}

void attend_chunk(const Problem& problem, const Dropout& dropout, const Unit& unit, int32_t chunk, Scratch& scratch,
                  float* partial) {
  with_type(problem.dtype, [&]<typename Type>(Type) {
    Attention<Type>(problem, dropout, unit, scratch).attend_chunk(chunk, partial);
  });
}

void combine_chunks(const Problem& problem, const Dropout& dropout, const Unit& unit, Scratch& scratch,
                    float* partials) {
  with_type(problem.dtype,
            [&]<typename Type>(Type) { Attention<Type>(problem, dropout, unit, scratch).combine_chunks(partials); });
}

void signed_weights(const Problem& problem, const Dropout& dropout, const Unit& unit) {
  with_type(problem.dtype, [&]<typename Type>(Type) { write_signed_weights<Type>(problem, dropout, unit); });
}

void differentiate(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const GradientTask& task,
                   GradientScratch& scratch, float* key_sums) {
  with_type(problem.dtype,
            [&]<typename Type>(Type) { Backward<Type>(problem, dropout, gradients, task, scratch, key_sums).run(); });
}

double dsink(const Problem& problem, const Gradients& gradients, const Sequence& sequence, int32_t head) {
  return with_type(problem.dtype,
                   [&]<typename Type>(Type) { return sink_gradient<Type>(problem, gradients, sequence, head); });
}

void append(const Problem& problem, const Append& append, Part part) {
  with_type(problem.dtype, [&]<typename Type>(Type) { append_part<Type>(problem, append, part); });
}

void scatter(const Scatter& scatter, Part part) {
  with_type(scatter.dtype, [&]<typename Type>(Type) { scatter_part<Type>(scatter, part); });
}

void merge(const Merge& merge, Part part) {
  with_type(merge.dtype, [&]<typename Type>(Type) { merge_part<Type>(merge, part); });
}

}  // namespace

extern const Kernel kernel = {attend, attend_chunk, combine_chunks, signed_weights, differentiate,
                              dsink,  append,       scatter,        merge};

}  // namespace harken::cpu::HARKEN_ISA
