#include "formats/tree/shards.h"

#include "formats/tree/naming.h"
#include "formats/tree/optimizer.h"

namespace shardkeep::tree {

void ShardCollector::add(int tp, int stage, int ep, Node root, std::string sameness) {
  reading(builder_.checkpoint().path, [&] { add_state(builder_, std::move(root)); });
  shards_.ranks.push_back({tp, stage, ep, builder_.take_entries(), std::move(sameness)});
}

// Makes one group of the ranks' copies of each optimizer group. A stage's groups may be empty.
void ShardCollector::merge_groups() {
  const std::string suffix = fmt::format("/{}", kSettingsPart);
  const std::string empty = fmt::format("optimizer/{}", kEmptyGroupPrefix);
  std::map<std::string, std::vector<Item>> groups;  // By their settings.
  for (Shards::Rank& rank : shards_.ranks) {
    std::map<const Content*, Item> own;
    std::map<std::string, size_t> counts;
    for (Entry& entry : rank.entries) {
      if (!entry.name.starts_with("optimizer/") || !entry.name.ends_with(suffix)) continue;
      const auto [known, added] = own.try_emplace(entry.item.content.get(), entry.item);
      if (added) {
        std::vector<Item>& alike = groups[entry.item.json()];
        const size_t number = counts[entry.item.json()]++;
        if (number == alike.size()) alike.push_back(entry.item);
        known->second = alike[number];
      }
      entry.item = known->second;
    }
  }
  for (Shards::Rank& rank : shards_.ranks) {
    std::erase_if(rank.entries, [&](const Entry& entry) {
      return entry.name.starts_with(empty) && groups.contains(entry.item.json());
    });
  }
}

Checkpoint ShardCollector::finish() && {
  std::ranges::sort(shards_.ranks, {},
                    [](const Shards::Rank& r) { return std::tuple(r.stage, r.ep, r.tp); });
  merge_groups();
  builder_.checkpoint().shards = std::make_shared<Shards>(std::move(shards_));
  return std::move(builder_).finish();
}

}  // namespace shardkeep::tree
