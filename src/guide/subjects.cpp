#include "guide/subjects.h"

namespace shardkeep {

Subjects::Subjects(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) add(entry.name, entry.spec());
  for (const Entry& entry : entries) add_shape(entry.name, entry.spec());
}

void Subjects::add(std::string_view name, const Spec& spec) {
  const std::string_view key = top_level_key(name);
  if (!keys_.contains(key)) keys_.emplace(key);
  if (spec.kind == Kind::kContainer && spec.type.starts_with("optimizer:"))
    optimizers_.push_back(std::string(name) + "/");
}

void Subjects::add_shape(std::string_view name, const Spec& spec) {
  const auto subject = of(name, spec);
  if (!subject || subject->is_unnamed()) return;
  const bool in_model = subject->before == "model/";
  if (in_model) in_model_.insert(subject->parameter);
  if (spec.kind != Kind::kTensor) return;
  if (!in_model) elsewhere_.insert(subject->parameter);
  if (!subject->is_optimizer_state() && (in_model || !shapes_.contains(subject->parameter)))
    shapes_[subject->parameter] = spec.shape;
}

std::optional<Subject> Subjects::of(std::string_view name, const Spec& spec) const {
  if (spec.scope == Scope::kPerRank) return std::nullopt;
  const auto optimizer = std::ranges::find_if(
      optimizers_, [&](const std::string& prefix) { return name.starts_with(prefix); });
  size_t begin = optimizer != optimizers_.end() ? optimizer->size() : name.find('/') + 1;
  if (optimizer == optimizers_.end() && !name.starts_with("optimizer/")) {
    if (begin == 0 && spec.kind != Kind::kTensor) return std::nullopt;
    return Subject{std::string(name.substr(0, begin)), std::string(name.substr(begin)), ""};
  }
  const size_t end = name.rfind('/');
  const std::string_view rest = name.substr(begin);
  if (end < begin || (rest.starts_with('@') && !rest.starts_with("@param"))) return std::nullopt;
  // An optimizer that spans several models has their keys before its parameters.
  if (const size_t slash = name.find('/', begin);
      slash < end && keys_.contains(top_level_key(rest)))
    begin = slash + 1;
  return Subject{std::string(name.substr(0, begin)), std::string(name.substr(begin, end - begin)),
                 std::string(name.substr(end))};
}

Subjects::Relation Subjects::relation(const Subject& subject, const Spec& spec) const {
  if (spec.kind != Kind::kTensor || subject.after == "/step") return kApart;
  if (!subject.is_optimizer_state()) return kFollows;
  const Dims* shape = shape_of(subject.parameter);
  if (shape != nullptr && *shape == spec.shape) return kFollows;
  if (spec.shape.empty()) return kApart;
  return shape == nullptr ? kFollows : kMisfit;
}

const Dims* Subjects::shape_of(const std::string& parameter) const {
  const auto found = shapes_.find(parameter);
  return found == shapes_.end() ? nullptr : &found->second;
}

bool Subjects::is_of_model(const Subject& subject) const {
  return (in_model_.empty() ? elsewhere_ : in_model_).contains(subject.parameter);
}

std::vector<std::string> Subjects::parameters() const {
  const std::set<std::string>& all = in_model_.empty() ? elsewhere_ : in_model_;
  return {all.begin(), all.end()};
}

}  // namespace shardkeep
