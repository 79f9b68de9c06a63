#include "load/translated_view.h"

#include <unordered_set>

#include "guide/traced.h"
#include "load/match.h"

namespace shardkeep {

TranslatedView::TranslatedView(const Checkpoint& stored, std::span<const Translation> translations)
    : checkpoint_(stored), stored_count_(stored.catalog.entries().size()) {
  for (size_t at = 0; at < stored_count_; ++at) origins_.push_back({at});
  Deriver deriver(checkpoint_.sources);
  for (const auto& [prefix, views, ignored] : translations) {
    std::unordered_set<std::string> left_out;
    for (const std::string& name : ignored) left_out.insert(prefix + escape_key(name));
    auto traced = translate_by_views(checkpoint_.catalog, prefix, views, deriver);
    std::erase_if(traced, [&](const TracedEntry& one) {
      return left_out.contains(checkpoint_.catalog.entries()[one.inputs[0]].name);
    });
    std::vector<std::vector<size_t>> origins;
    for (const TracedEntry& one : traced) {
      std::vector<size_t>& own = origins.emplace_back();
      for (const size_t input : one.inputs)
        own.insert(own.end(), origins_[input].begin(), origins_[input].end());
    }
    origins_ = std::move(origins);
    checkpoint_.catalog = Catalog(entries_of(std::move(traced)));
  }
}

std::string TranslatedView::stored_uses(const std::string& uses) const {
  std::string all(stored_count_, Match::kIgnored);
  for (size_t at = 0; at < origins_.size(); ++at) {
    for (const size_t origin : origins_[at]) all[origin] = std::max(all[origin], uses[at]);
  }
  return all;
}

}  // namespace shardkeep
