// Cuts whole tensors into what one model-parallel rank holds: its names, shards and padding.
#pragma once

#include "engine/derived.h"
#include "guide/finder.h"
#include "guide/numbering.h"

namespace shardkeep {

struct LocalEntry {
  Entry entry;
  size_t origin = 0;      // The position of the entry that it was made from.
  std::string parameter;  // With its global numbers. Empty if it is about none.
  bool has_rule = false;  // A rule says how tensor-parallel ranks hold it.
  bool is_lent = false;   // It is the entry at `origin`, under the other name of a tie.
};

// Its arguments must outlive it.
class Localizer {
 public:
  Localizer(const std::vector<Entry>& entries, const Guide& guide, Deriver& deriver);

  // Leaves out the layers and experts of other ranks. A tensor with no rule stays whole, and the
  // other name of a tie gets the owner's optimizer state.
  std::vector<LocalEntry> held_at(const Coordinates& place);

 private:
  // An entry under one of its names.
  struct Use {
    size_t origin;
    std::optional<Subject> subject;
    std::string parameter;
    std::vector<Numbered> numbers;
  };
  using Made = std::map<std::tuple<Identity, const Rule*, const Rule*>, Item>;

  LocalEntry localize(const Use& use, const std::string& local, Coordinates::Axis tp, Made& made);
  Item shard(const Entry& entry, const Rule* rule, const Rule* padding, Coordinates::Axis tp);
  Item padded(const Item& item, const Item& saved, const Rule& rule, int ranks);

  const std::vector<Entry>& entries_;
  const Guide& guide_;
  Deriver& deriver_;
  Subjects subjects_;
  Counts totals_;
  RuleFinder layouts_;
  RuleFinder paddings_;
  std::vector<Use> uses_;
};

}  // namespace shardkeep
