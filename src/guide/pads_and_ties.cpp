#include "guide/pads_and_ties.h"

#include "guide/finder.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

void trim_padding(std::vector<Entry>& entries, const Guide& guide, GuideWarnings& warnings,
                  Padding padding) {
  const Subjects subjects(entries);
  RuleFinder paddings(guide, RuleFinder::kPadding);
  paddings.meet(entries, subjects);
  std::map<Identity, Item> trimmed;
  std::map<const Rule*, std::vector<std::string>> kept;
  for (Entry& entry : entries) {
    const auto subject = subjects.of(entry);
    if (!subject || subjects.relation(*subject, entry.spec()) != Subjects::kFollows) continue;
    const Rule* rule = paddings.find(subject->parameter);
    if (rule == nullptr || entry.of_rank) continue;
    const Dims& shape = entry.spec().shape;
    const size_t dim = applying(*rule, entry.name, [&] { return rule->dim_in(shape); });
    if (!rule->size && !subject->is_optimizer_state()) kept[rule].push_back(entry.name);
    if (!rule->size || shape[dim] <= *rule->size) continue;
    if (padding == Padding::kUnexpected && !subject->is_optimizer_state()) {
      warnings.doubts.emplace_back(
          Risk::kExtraRows,
          fmt::format("{} is cut from {} to {} by {}, though its source should have no padding. If "
                      "tokens were added, the config is out of date: correct it",
                      quote(entry.name), shape[dim], *rule->size, rule->where));
    }
    entry.add_history(fmt::format("{} of padding dropped", shape[dim] - *rule->size));
    const auto [known, added] = trimmed.try_emplace(identity_of(entry.item));
    if (added) known->second = joined({{entry.item, 0, *rule->size}}, dim);
    entry.as_saved = std::exchange(entry.item, known->second);
  }
  for (const auto& [rule, names] : kept) {
    const size_t option = rule->text.find(" size=");
    const std::string_view size =
        option == std::string::npos
            ? "size="
            : split_text(std::string_view(rule->text).substr(option + 6), " ")[0];
    warnings.doubts.emplace_back(
        Risk::kPadding,
        fmt::format("any padding in {} stays, as nothing gives the {} of {}. Pass the model's "
                    "config, or set the value",
                    quote_some(names), size, rule->where));
  }
}

void make_ties(std::vector<Entry>& entries, const Guide& guide, Deriver& deriver) {
  const Subjects subjects(entries);
  std::unordered_map<std::string, size_t> positions;
  for (const Entry& entry : entries) positions.emplace(entry.name, positions.size());
  const size_t count = entries.size();
  for (size_t at = 0; at < count; ++at) {
    const auto subject = subjects.of(entries[at]);
    if (!subject || subjects.relation(*subject, entries[at].spec()) != Subjects::kFollows) continue;
    for (const std::string& alias : aliases_of(guide, subject->parameter)) {
      Entry twin = entries[at];
      twin.name = subject->name_for(alias);
      const auto found = positions.find(twin.name);
      if (found == positions.end()) {
        if (subject->is_optimizer_state()) continue;
        positions.emplace(twin.name, entries.size());
        entries.push_back(std::move(twin));
        continue;
      }
      const Item other = entries[found->second].item;
      const std::string complaint = fmt::format(
          "{} and {} differ, but the guide ties them. Is the config that of this model?",
          quote(twin.name), quote(entries[at].name));
      if (!same_kind_dtype_shape(*other.spec, twin.spec())) throw Error(Fault::kInvalid, complaint);
      // One rank's copy must not take the place of the comparison.
      if (!other.same_as(twin.item)) entries[at].copies = twin.copies = nullptr;
      entries[at].item = twin.item = deriver.checked({twin.item, other}, complaint);
      entries[found->second] = std::move(twin);
    }
  }
}

void keep_fp32(std::vector<Entry>& entries, const Guide& guide) {
  const Subjects subjects(entries);
  for (Entry& entry : entries) {
    if (entry.spec().kind != Kind::kTensor || entry.spec().dtype != DType::kFloat32) continue;
    const auto subject = subjects.of(entry);
    if (!subject || subject->is_optimizer_state() || !guide.find({Verb::kFp32}, subject->parameter))
      continue;
    entry.item = keeping_dtype(entry.item);
  }
}

}  // namespace

void average_saved_copies(std::vector<Entry>& entries, Deriver& deriver) {
  std::map<Identity, Item> averages;
  for (Entry& entry : entries) {
    if (!entry.name.ends_with(kByRankSuffix)) continue;
    const Spec& spec = entry.spec();
    if (!is_float(spec.dtype) || spec.shape.empty() || spec.shape[0] < 1 ||
        spec.shape[0] > int64_t{1} << 16U) {
      fail(Fault::kDamaged, "{} cannot be averaged", quote(entry.name));
    }
    entry.name.resize(entry.name.size() - kByRankSuffix.size());
    const auto [known, added] = averages.try_emplace(identity_of(entry.item));
    std::vector<Item> copies;
    for (int64_t rank = 0; added && rank < spec.shape[0]; ++rank)
      copies.push_back(unstacked(entry.item, rank));
    if (added) known->second = deriver.average(entry.name, copies);
    entry.add_history(fmt::format("the average of {} copies", spec.shape[0]));
    entry.as_saved = std::exchange(entry.item, known->second);
  }
}

void drop(std::vector<Entry>& entries, const Guide& guide, GuideWarnings& warnings) {
  if (!guide.has(Verb::kDrop)) return;
  const Subjects subjects(entries);
  std::erase_if(entries, [&](const Entry& entry) {
    const auto subject = subjects.of(entry);
    if (!subject || !subjects.is_of_model(*subject)) return false;
    const Rule* rule = guide.find({Verb::kDrop}, subject->parameter).rule;
    if (rule != nullptr && entry.spec().bytes() > 0) {
      std::string why = rule->comment.empty() ? "" : ": " + printable(rule->comment);
      if (rule->needs_zeros) why = ": it is all zeros";
      warnings.left_out.push_back({entry.name, rule->where + " drops it" + why, false});
    }
    return rule != nullptr;
  });
}

void require_dropped_zeros(const std::vector<Entry>& entries, const Guide& guide,
                           Deriver& deriver) {
  if (std::ranges::none_of(guide.rules(), &Rule::needs_zeros)) return;
  const Subjects subjects(entries);
  for (const Entry& entry : entries) {
    const auto subject = subjects.of(entry);
    if (!subject || subject->is_optimizer_state() || !subjects.is_of_model(*subject)) continue;
    const Rule* rule = guide.find({Verb::kDrop}, subject->parameter).rule;
    if (rule == nullptr || !rule->needs_zeros || entry.spec().bytes() == 0 ||
        deriver.are_equal({entry.item, deriver.zeros(entry.spec())}))
      continue;
    fail(Fault::kInvalid, "{} is not all zeros, so {}", quote(entry.name), refusal_by(*rule));
  }
}

void apply_pads_and_ties(std::vector<Entry>& entries, const Guide& guide, Deriver& deriver,
                         GuideWarnings& warnings, Padding padding) {
  if (guide.has(Verb::kPad)) trim_padding(entries, guide, warnings, padding);
  if (guide.has(Verb::kTie)) make_ties(entries, guide, deriver);
  if (guide.has(Verb::kFp32)) keep_fp32(entries, guide);
}

std::vector<std::string> aliases_of(const Guide& guide, std::string_view owner) {
  std::vector<std::string> aliases;
  for (const Rule& rule : guide.rules()) {
    if (rule.verb != Verb::kTie || rule.right.empty() || !rule.lacking.empty()) continue;
    const auto captures = rule.right[0].match(owner);
    if (!captures) continue;
    std::string alias = rule.left[0].fill(*captures);
    if (alias != owner && std::ranges::count(aliases, alias) == 0)
      aliases.push_back(std::move(alias));
  }
  return aliases;
}

void add_aliases(const Guide& guide, std::vector<std::string>& names) {
  for (size_t i = 0, count = names.size(); i < count; ++i)
    std::ranges::move(aliases_of(guide, names[i]), std::back_inserter(names));
}

}  // namespace shardkeep
