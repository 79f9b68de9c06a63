#include "formats/hf/fit.h"

#include "catalog/refusals.h"
#include "formats/hf/lora.h"

namespace shardkeep::hf {
namespace {

using NameParts = std::vector<std::string_view>;

std::string joined_parts(std::span<const std::string_view> parts) {
  std::string text;
  for (const std::string_view part : parts) text.append(part).push_back('.');
  return text;
}

// How two names differ: in the parts between their common start and their common end.
struct Difference {
  size_t common = 0;
  std::string rename;  // The argument of --rename.
};

Difference difference_of(std::string_view from, std::string_view to) {
  const NameParts a = split_text(from.substr(kModel.size()), ".");
  const NameParts b = split_text(to.substr(kModel.size()), ".");
  const size_t most = std::min(a.size(), b.size());
  size_t end = 0;
  while (end < most && a[a.size() - 1 - end] == b[b.size() - 1 - end]) ++end;
  size_t start = 0;
  while (start + end < most && a[start] == b[start]) ++start;
  const auto middle = [&](const NameParts& parts, size_t first) {
    return joined_parts(std::span(parts).subspan(first, parts.size() - end - first));
  };
  const std::string head =
      end > 0 ? fmt::format("{}{}*={}{}*", kModel, middle(a, 0), kModel, middle(b, 0))
              : fmt::format("{}={}", from, to);
  const bool is_inner = start > 0 && end > 0 && !middle(a, start).empty();
  return {start + end, is_inner ? middle(a, start) + "=" + middle(b, start) : head};
}

// The rule that gives the most missing names, judging by a few of them.
std::string likely_rename(const Catalog& weights, const Record& record, const Misfit& misfit) {
  constexpr size_t kSamples = 16;
  std::map<std::string, int> votes;
  for (size_t i = 0; i < std::min(kSamples, misfit.missing.size()); ++i) {
    const std::string& name =
        misfit.missing[i * misfit.missing.size() / std::min(kSamples, misfit.missing.size())];
    Difference best;
    for (const std::string& other : misfit.unknown) {
      if (weights.find(other)->spec().shape != record.shapes.at(name)) continue;
      if (Difference found = difference_of(other, name); found.common > best.common) best = found;
    }
    if (best.common > 0) votes[best.rename] += static_cast<int>(best.common);
  }
  if (votes.empty()) return "";
  return std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
}

// Such as a mask for pre-training, which a published model may lack.
bool are_negligible(std::span<const std::string> names, const Record& record) {
  double all = 0;
  double these = 0;
  for (const auto& [name, shape] : record.shapes) all += static_cast<double>(volume(shape));
  for (const std::string& name : names)
    these += static_cast<double>(volume(record.shapes.at(name)));
  return these < all / 10'000;
}

}  // namespace

Misfit misfit_of(const Catalog& weights, const Record& record) {
  Misfit misfit;
  if (record.shapes.empty()) return misfit;
  const auto owner_of = [&](const std::string& name) {
    const auto tie = record.ties.find(name);
    return tie == record.ties.end() ? name : tie->second;
  };
  std::set<std::string> present;
  for (const Entry& weight : weights.entries()) {
    const auto expected = record.shapes.find(weight.name);
    if (expected == record.shapes.end()) {
      if (!record.ignored.contains(weight.name)) misfit.unknown.push_back(weight.name);
      continue;
    }
    present.insert(owner_of(weight.name));
    if (expected->second != weight.spec().shape) misfit.misshapen.push_back(weight.name);
  }
  for (const auto& [name, shape] : record.shapes) {
    if (!present.contains(owner_of(name)) && !record.optional.contains(name))
      misfit.missing.push_back(name);
  }
  return misfit;
}

void refuse_misfit(const Conversion& conversion, const Catalog& weights, const Record& record,
                   bool is_folder) {
  Misfit misfit = misfit_of(weights, record);
  const std::string model = fmt::format("the config's {}", printable(record.class_name));
  if (!misfit.misshapen.empty()) {
    const std::string& name = misfit.misshapen[0];
    const size_t more = misfit.misshapen.size() - 1;
    conversion.require_allowed(
        Risk::kOtherClass,
        fmt::format(
            "{} has the shape {}, but {} takes {}{}. Pass this model's config with --config",
            quote(name), to_string(weights.find(name)->spec().shape), model,
            to_string(record.shapes.at(name)),
            more > 0 ? fmt::format(", and {} more differ", more) : ""));
  }
  const std::string lacks = fmt::format("from_pretrained would give {} random values for {}", model,
                                        quote_some(misfit.missing, 4));
  if (is_folder && !misfit.missing.empty() && are_negligible(misfit.missing, record)) {
    conversion.log(Level::kWarning, "as with the source, " + lacks);
    misfit.missing.clear();
  }
  if (conversion.source->format == "hf")
    std::erase_if(misfit.unknown, [&](const auto& name) {
      // A head that a merged adapter has brought is what the model is for.
      return record.other_parts.contains(name) && !is_from_adapter(*weights.find(name));
    });
  const std::string unknown = quote_some(misfit.unknown, 4);
  if (!misfit.missing.empty() && !misfit.unknown.empty()) {
    const std::string rename = likely_rename(weights, record, misfit);
    const std::string advice =
        rename.empty()
            ? "Pass this model's config with --config, or a guide with --guide"
            : fmt::format("Did you mean --rename {}? Or pass a guide with --guide", quote(rename));
    conversion.require_allowed(
        Risk::kOtherClass, fmt::format("{}, and would not take {}. {}", lacks, unknown, advice));
  } else if (!misfit.missing.empty()) {
    conversion.require_allowed(Risk::kPartialModel, lacks);
  } else if (!misfit.unknown.empty()) {
    conversion.require_allowed(
        Risk::kOtherClass,
        fmt::format("{} would not take {}. Pass this model's config with --config, or leave that "
                    "out with {}",
                    model, unknown, how_to_leave_out(misfit.unknown, Caller::kProgram)));
  }
}

}  // namespace shardkeep::hf
