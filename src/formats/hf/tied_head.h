// The tie of a language model's head to its embedding, while an adapter is merged. A model's files
// leave out a tied head, or hold it as a tensor of its own.
#pragma once

#include "engine/derived.h"
#include "formats/hf/config.h"

namespace shardkeep::hf {

class TiedHead {
 public:
  // Ties the head in `base` as transformers would, if the adapter changes it or the embedding.
  TiedHead(std::vector<Entry>& base, const std::vector<Entry>& adapter, const Config& config,
           const Deriver& deriver);

  // Takes a head that it has added out again, if it is still tied. Returns the settings of the
  // config that the merge has changed.
  Sizes settle(std::vector<Entry>& merged) const;

 private:
  int64_t vocabulary_;
  std::string architecture_;
  std::string embedding_;  // Empty if no tensor has a row for each token.
  std::string head_;       // Empty unless it has been tied.
  bool is_added_ = false;
  bool is_named_ = true;  // If false, the name of the head is only a stand-in.
};

}  // namespace shardkeep::hf
