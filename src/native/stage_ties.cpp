#include "native/stage_ties.h"

#include "engine/copies.h"
#include "guide/pads_and_ties.h"
#include "guide/subjects.h"

namespace shardkeep::native {

void join_stage_ties(std::vector<Entry>& entries, const Guide& guide, const Sources& sources) {
  if (!guide.has(Verb::kTie)) return;
  const Subjects subjects(entries);
  std::unordered_map<std::string_view, Entry*> by_name;
  for (Entry& entry : entries) {
    if (!entry.of_rank && !entry.as_saved) by_name[entry.name] = &entry;
  }
  std::shared_ptr<const Sources> lasting;
  for (const Entry& owner : entries) {
    const auto subject = subjects.of(owner);
    if (!subject || subjects.relation(*subject, owner.spec()) != Subjects::kFollows ||
        !by_name.contains(owner.name))
      continue;
    std::vector<std::string> names = {owner.name};
    std::vector<Item> items = {owner.item};
    for (const std::string& alias : aliases_of(guide, subject->parameter)) {
      const auto found = by_name.find(subject->name_for(alias));
      if (found == by_name.end() || !same_kind_dtype_shape(found->second->spec(), owner.spec()))
        continue;
      names.push_back(found->second->name);
      items.push_back(found->second->item);
    }
    if (std::ranges::all_of(items, [&](const Item& item) { return item.same_as(items[0]); }))
      continue;
    if (!lasting) lasting = std::make_shared<Sources>(sources);
    const auto copies = std::make_shared<Copies>(names, items, lasting);
    const Item agreed = agreed_copy(copies);
    for (const std::string& name : names) {
      by_name[name]->copies = copies;
      by_name[name]->item = agreed;
    }
  }
}

}  // namespace shardkeep::native
