#include "load/local_view.h"

#include "guide/localize.h"
#include "load/match.h"

namespace shardkeep {

LocalView::LocalView(const Checkpoint& whole, const LoadOptions& options) : checkpoint_(whole) {
  const GuideOptions& guide_options = options.guide_options;
  if (guide_options.guide)
    checkpoint_.guide =
        std::make_shared<Guide>(*guide_options.guide, whole.sizes, guide_options.settings);
  if (!checkpoint_.guide) {
    fail(Fault::kInvalid, "{} has no guide that says what the coordinates stand for; pass guide=",
         quote(whole.path));
  }
  const Guide& guide = *checkpoint_.guide;
  Deriver deriver(checkpoint_.sources);
  Localizer localizer(whole.catalog.entries(), guide, deriver);
  std::vector<Entry> entries;
  for (LocalEntry& local : localizer.held_at(options.coordinates.value_or(Coordinates()))) {
    if (!local.is_lent && guide.owner_of(local.parameter)) aliases_.push_back(local.origin);
    origins_.push_back(local.origin);
    entries.push_back(std::move(local.entry));
  }
  find_ties(entries);
  checkpoint_.catalog = Catalog(std::move(entries));
}

std::string LocalView::whole_uses(const Catalog& whole, const std::vector<std::string>& keys,
                                  const std::string& uses) const {
  std::string all = uses_under(whole, keys);
  for (const size_t alias : aliases_) all[alias] = Match::kIgnored;
  for (size_t at = 0; at < origins_.size(); ++at) {
    if (uses[at] == Match::kAsked) all[origins_[at]] = Match::kAsked;
  }
  return all;
}

}  // namespace shardkeep
