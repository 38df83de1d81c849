// What kernel.cpp offers, once for each instruction set.
#pragma once

#include <span>

#include "core/append.hpp"
#include "core/merge.hpp"
#include "core/problem.hpp"
#include "providers/cpu/work.hpp"

namespace harken::cpu {

// Plain pointers: a base class's inline code could be compiled with instructions that the CPU lacks.
struct Kernel {
  // Writes a unit's out and lse.
  // `next` is null, or the unit that the same thread takes afterwards.
  void (*attend)(const Problem& problem, const Dropout& dropout, const Unit& unit, const Unit* next, Scratch& scratch);
  // The same in two steps. Each chunk of the keys in use fills partial_floats() floats, and these lie end to end.
  void (*attend_chunk)(const Problem& problem, const Dropout& dropout, const Unit& unit, int32_t chunk,
                       Scratch& scratch, float* partial);
  void (*combine_chunks)(const Problem& problem, const Dropout& dropout, const Unit& unit, Scratch& scratch,
                         float* partials);
  // One row of s_dmask, which is zero beforehand.
  void (*write_signed_weights)(const Problem& problem, const Dropout& dropout, const Unit& unit);

  // Writes a task's share of the gradients. `key_sums` has key_sum_floats() floats for the keys whose gradients it
  // wants. `next` is as for attend.
  void (*differentiate)(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                        const GradientTask& task, const GradientTask* next, GradientScratch& scratch, float* key_sums);
  double (*sink_gradient)(const Problem& problem, const Gradients& gradients, const Sequence& sequence, int32_t head);

  // Provider's operations of these names.
  void (*append)(const Problem& problem, const Append& append, Part part);
  void (*scatter)(const Scatter& scatter, Part part);
  void (*merge)(const Merge& merge, Part part);
};

struct InstructionSet {
  const char* name;
  const Kernel* kernel;
  bool present;  // On this CPU.
};

// Those of this build, best first. The last is always present.
std::span<const InstructionSet> instruction_sets();

namespace baseline {
extern const Kernel kernel;
}

}  // namespace harken::cpu
