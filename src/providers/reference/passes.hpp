#pragma once

#include "core/interrupt.hpp"
#include "core/training.hpp"

namespace harken::reference {

void forward(const Problem& problem, const Dropout& dropout, Interrupt& interrupt);
void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, Interrupt& interrupt);

}  // namespace harken::reference
