// Turns the live state of a model-parallel rank into parts of whole tensors under global names.
#pragma once

#include "guide/numbering.h"
#include "tensor/state.h"

namespace shardkeep {

// The result refers to the same memory. Padding stays, and so does each copy of an averaged tensor,
// so that the same layout resumes exactly. A tensor with no rule counts as replicated.
State place(const State& state, const Guide& guide, const Coordinates& place);

// Returns the parameters of the state's models, under their local names.
std::vector<std::string> parameters_in(const State& state);

}  // namespace shardkeep
