// A whole call, on several threads. Their number changes no bit.
#pragma once

#include "providers/cpu/kernel.hpp"

namespace harken::cpu {

void forward(const Problem& problem, const Dropout& dropout, const Kernel& kernel, int available_threads,
             Interrupt& interrupt);

void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const Kernel& kernel,
              int available_threads, Interrupt& interrupt);

}  // namespace harken::cpu
