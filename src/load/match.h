// Matches what a rank asks for with what a checkpoint has, before anything is read.
#pragma once

#include "load/load.h"

namespace shardkeep {

// After a name in a state that is to be filled, it asks for that tensor a second time, and for
// rounding with no notice: a 16-bit weight is so made from its master, however that is sharded.
constexpr std::string_view kRoundedSuffix = "/@rounded";

struct Match {
  struct Tensor {
    const LiveEntry* entry;
    Item item;
  };
  std::vector<Tensor> tensors;  // Of a tie, only one.
  std::vector<std::pair<std::string_view, Item>> values;
  // Tensors that are one in the state but two in the checkpoint, and so have to be equal there.
  struct Twin {
    const LiveEntry* alias;
    const LiveEntry* owner;
    Item alias_item;
    Item owner_item;
  };
  std::vector<Twin> twins;
  // What is asked of entries whose copies differ.
  std::vector<std::pair<const LiveEntry*, const Entry*>> copies;
  std::vector<std::string> missing;
  std::vector<std::string> narrowed;  // "'w' (float32 to bfloat16)".
  std::vector<std::string> grown;
  // One character for each entry of the catalog.
  enum Use : char { kIgnored = '0', kUnderKey = '1', kAsked = '2' };
  std::string uses;
};

// Whether `wanted` is longer in one dimension and otherwise the same, as a grown vocabulary is.
bool extends(const Dims& wanted, const Dims& stored);

// The `uses` of a match in which nothing has been asked for yet.
std::string uses_under(const Catalog& catalog, const std::vector<std::string>& keys);

// Fails on a wrong kind, shape or dtype, and if strict on a missing name. Refers to `request`.
Match match(const Checkpoint& checkpoint, const Request& request, int world_size,
            const LoadOptions& options);

// The names that are under some rank's keys, and that no rank asks for.
std::vector<std::string> unused_names(const Catalog& catalog, const std::vector<Collapsed>& uses);

}  // namespace shardkeep
