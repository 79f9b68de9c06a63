#include "guide/finder.h"

namespace shardkeep {

const Rule* RuleFinder::own(const std::string& parameter) {
  const auto [found, added] = own_.try_emplace(parameter);
  if (added) {
    found->second = question_ == kLayout ? guide_.layout_of(parameter)
                                         : guide_.find({Verb::kPad}, parameter).rule;
  }
  return found->second;
}

void RuleFinder::meet(const std::string& parameter, Identity identity) {
  identities_.emplace(parameter, identity);
  const Rule* rule = own(parameter);
  if (rule != nullptr && !rule->is_default) shared_.emplace(identity, rule);
}

void RuleFinder::meet(const std::vector<Entry>& entries, const Subjects& subjects) {
  for (const Entry& entry : entries) {
    const auto subject = entry.spec().kind == Kind::kTensor ? subjects.of(entry) : std::nullopt;
    if (!subject || subject->is_optimizer_state()) continue;
    // The names of a tie share their rules, also where each stands for a copy of its own.
    meet(subject->parameter,
         entry.copies ? Identity{entry.copies.get(), 0} : identity_of(entry.item));
  }
}

const Rule* RuleFinder::find(const std::string& parameter) {
  const Rule* rule = own(parameter);
  const auto identity = identities_.find(parameter);
  if ((rule != nullptr && !rule->is_default) || identity == identities_.end()) return rule;
  const auto shared = shared_.find(identity->second);
  return shared == shared_.end() ? rule : shared->second;
}

}  // namespace shardkeep
