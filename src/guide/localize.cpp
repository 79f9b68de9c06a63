#include "guide/localize.h"

#include <unordered_set>

#include "guide/pads_and_ties.h"
#include "guide/splice.h"
#include "tensor/views.h"

namespace shardkeep {

Localizer::Localizer(const std::vector<Entry>& entries, const Guide& guide, Deriver& deriver)
    : entries_(entries),
      guide_(guide),
      deriver_(deriver),
      subjects_(entries),
      totals_(count_numbers(guide, subjects_.parameters())),
      layouts_(guide, RuleFinder::kLayout),
      paddings_(guide, RuleFinder::kPadding) {
  layouts_.meet(entries, subjects_);
  paddings_.meet(entries, subjects_);
  std::unordered_set<std::string> names;
  for (const Entry& entry : entries) names.insert(entry.name);
  for (size_t at = 0; at < entries.size(); ++at) {
    const auto subject = subjects_.of(entries[at]);
    if (!subject || subject->is_unnamed()) {
      uses_.push_back({at});
      continue;
    }
    const auto add = [&](const std::string& parameter) {
      std::vector<Numbered> numbers = Numbered::all_in(guide, parameter);
      uses_.push_back({at, subject, parameter, std::move(numbers)});
    };
    add(subject->parameter);
    for (const std::string& alias : aliases_of(guide, subject->parameter)) {
      if (names.insert(subject->name_for(alias)).second) add(alias);
    }
  }
}

std::vector<LocalEntry> Localizer::held_at(const Coordinates& place) {
  const Numbering numbering(guide_, place, totals_);
  const auto is_here = [&](const Numbered& number) { return numbering.has(number); };
  std::vector<LocalEntry> held;
  Made made;
  for (const Use& use : uses_) {
    if (!use.subject) {
      held.push_back({entries_[use.origin], use.origin});
    } else if (std::ranges::all_of(use.numbers, is_here)) {
      if (const auto local = numbering.local(use.parameter))
        held.push_back(localize(use, *local, place.tp, made));
    }
  }
  return held;
}

LocalEntry Localizer::localize(const Use& use, const std::string& local, Coordinates::Axis tp,
                               Made& made) {
  const Subject subject = use.subject.value_or(Subject());
  Entry entry = entries_[use.origin];
  const Rule* rule = layouts_.find(subject.parameter);
  const Subjects::Relation relation = subjects_.relation(subject, entry.spec());
  if (rule != nullptr && tp.size > 1) {
    if (rule->verb == Verb::kRefuse)
      fail(Fault::kInvalid, "{} cannot be cut, as {}", quote(entry.name), refusal_by(*rule));
    if (rule->verb == Verb::kSplit && relation == Subjects::kMisfit)
      fail(Fault::kInvalid, "{} cannot be cut, as it is not shaped like its parameter",
           quote(entry.name));
  }
  if (relation == Subjects::kFollows) {
    const Rule* padding = paddings_.find(subject.parameter);
    const auto [known, added] = made.try_emplace({identity_of(entry.item), rule, padding});
    if (added) known->second = shard(entry, rule, padding, tp);
    if (!known->second.same_as(entry.item)) entry.of_rank = {};
    entry.item = known->second;
  }
  entry.name = subject.name_for(local);
  return {std::move(entry), use.origin, use.parameter, rule != nullptr,
          use.parameter != subject.parameter};
}

Item Localizer::shard(const Entry& entry, const Rule* rule, const Rule* padding,
                      Coordinates::Axis tp) {
  const Item saved = entry.as_saved.value_or(entry.item);
  if (rule != nullptr && rule->verb == Verb::kAverage &&
      saved.spec->shape.size() > entry.spec().shape.size() && saved.spec->shape[0] == tp.size) {
    return unstacked(saved, tp.rank);
  }
  Item whole = entry.item;
  if (padding != nullptr)
    whole = applying(*padding, entry.name,
                     [&] { return padded(entry.item, saved, *padding, tp.size); });
  if (rule == nullptr || rule->verb != Verb::kSplit || tp.size == 1 ||
      (rule->is_default && whole.spec->shape.empty())) {
    return whole;
  }
  return applying(*rule, entry.name, [&] { return shard_of(*rule, whole, tp.rank, tp.size); });
}

// Padding is trained too, so a job that has as much as the one that saved gets its own back.
Item Localizer::padded(const Item& item, const Item& saved, const Rule& rule, int ranks) {
  Spec spec = *item.spec;
  const size_t dim = rule.dim_in(spec.shape);
  const int64_t size = spec.shape[dim];
  const int64_t unit = checked_mul(rule.multiple, ranks);
  spec.shape[dim] = checked_mul(ceil_div(std::max(size, rule.size.value_or(0)), unit), unit);
  if (rule.size && size < *rule.size) fail(Fault::kInvalid, "its size is only {}", size);
  if (spec.shape[dim] == size) return item;
  if (spec.shape == saved.spec->shape) return saved;
  const int64_t more = spec.shape[dim] -= size;
  check_shape(spec.shape);
  return joined({{item, 0, size}, {deriver_.zeros(spec), 0, more}}, dim);
}

}  // namespace shardkeep
