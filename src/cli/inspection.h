// What `inspect` has found, in the words that the terminal and the page share.
#pragma once

#include "base/error.h"
#include "tools/survey.h"

namespace shardkeep::cli {

struct Inspection {
  std::string path;
  std::vector<StepSurvey> steps;
  // A run whose newest step cannot be opened still has a list of steps worth showing.
  std::optional<Checkpoint> checkpoint;
  std::optional<Error> failure;
};

// Pairs such as "format" and "shardkeep".
std::vector<std::pair<std::string, std::string>> facts_of(const Checkpoint& checkpoint,
                                                          std::span<const Listed> items);

// The step's problem or that it was rescued, any weight with NaN or Inf, and its metrics.
std::string notes_on(const StepSurvey& step);

// The start of a value, as a Python literal.
std::string glimpse_of(const Item& value);

// Prints one HTML page that needs no other file and runs no script.
void print_page(const Inspection& inspection);

}  // namespace shardkeep::cli
