#include "load/local_view.h"

#include "base/text.h"
#include "catalog/quantization.h"
#include "guide/localize.h"
#include "load/match.h"

namespace shardkeep {
namespace {

// Whether a rank's part of a weight, of shape `part`, ends inside a block that has its own scale.
bool cuts_a_block(const QuantizedWeight& weight, const Dims& part) {
  const Dims& shape = weight.codes->spec().shape;
  if (weight.scheme != QuantizedWeight::kBlocks || part.size() != weight.block.size()) return false;
  for (size_t d = 0; d < part.size(); ++d) {
    const int64_t block = weight.block[d];
    const int64_t per_element =
        d + 1 == part.size() && !is_float(weight.codes->spec().dtype) ? 2 : 1;
    if (part[d] != shape[d] && block < shape[d] && part[d] * per_element % block != 0) return true;
  }
  return false;
}

}  // namespace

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
  std::map<size_t, QuantizedWeight> quantized;
  for (QuantizedWeight& weight : quantized_weights(whole))
    quantized.emplace(whole.catalog.position(*weight.codes), std::move(weight));
  for (LocalEntry& local : localizer.held_at(options.coordinates.value_or(Coordinates()))) {
    if (!local.is_lent && guide.owner_of(local.parameter)) aliases_.push_back(local.origin);
    origins_.push_back(local.origin);
    if (const auto weight = quantized.find(local.origin);
        weight != quantized.end() && cuts_a_block(weight->second, local.entry.spec().shape)) {
      checkpoint_.notes.push_back(
          {std::string(top_level_key(local.entry.name)),
           fmt::format("{} is quantized in blocks, which this layout cuts, so its scales cannot "
                       "follow it. Load it into floats",
                       quote(local.entry.name)),
           true});
    }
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
