// Checks that a model's class would take the weights of an export.
#pragma once

#include "formats/hf/record.h"

namespace shardkeep::hf {

struct Misfit {
  std::vector<std::string> missing;
  std::vector<std::string> unknown;
  std::vector<std::string> misshapen;

  bool is_none() const { return missing.empty() && unknown.empty() && misshapen.empty(); }
};

// `weights` have the names of a state_dict. With no shapes in the record, anything fits.
Misfit misfit_of(const Catalog& weights, const Record& record);

// Fails, with the likely remedy, unless the conversion allows the misfit. `is_folder` says that the
// source is a Hugging Face folder with this config, which the export can only be as good as.
void refuse_misfit(const Conversion& conversion, const Catalog& weights, const Record& record,
                   bool is_folder);

}  // namespace shardkeep::hf
