#include "tensor/catalog.h"

#include <map>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {

Catalog::Catalog(std::vector<Entry> entries)
    : entries_(std::move(entries)), by_name_(entries_.size()) {
  for (uint32_t id = 0; id < entries_.size(); ++id) {
    const std::string& name = entries_[id].name;
    const auto same = [&](uint32_t other) { return entries_[other].name == name; };
    if (by_name_.insert(hash_of(name), id, same) != id) {
      fail(Fault::kDamaged, "the name {} is there twice", quote(name));
    }
  }
}

const Entry* Catalog::find(std::string_view name) const {
  const auto id =
      by_name_.find(hash_of(name), [&](uint32_t other) { return entries_[other].name == name; });
  return id ? &entries_[*id] : nullptr;
}

std::vector<Listed> list_items(const Catalog& catalog, int world_size) {
  std::vector<Listed> items;
  items.reserve(catalog.entries().size());
  for (const Entry& entry : catalog.entries()) {
    if (entry.spec().scope != Scope::kPerRank) {
      if (entry.spec().kind != Kind::kContainer) items.push_back({entry.name, entry.item, &entry});
      continue;
    }
    for (int rank = 0; rank < world_size; ++rank) {
      std::optional<Item> item = entry.of_rank(rank);
      if (item && item->spec->kind != Kind::kContainer) {
        items.push_back({name_on_rank(entry.name, rank), std::move(*item), &entry});
      }
    }
  }
  return items;
}

void find_ties(std::vector<Entry>& entries) {
  std::map<Identity, const Entry*> owners;
  for (Entry& entry : entries) {
    const auto [owner, added] = owners.try_emplace(identity_of(entry.item), &entry);
    entry.tied_to = added ? "" : owner->second->name;
  }
}

}  // namespace shardkeep
