#include "guide/translate.h"

#include "guide/subjects.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

const std::vector<Pattern>& side_from(const Rule& rule, Direction direction) {
  return direction == Direction::kForward ? rule.left : rule.right;
}

const std::vector<Pattern>& side_to(const Rule& rule, Direction direction) {
  return direction == Direction::kForward ? rule.right : rule.left;
}

Guide::Match find_rename(const Guide& guide, Direction direction, std::string_view parameter,
                         const Subjects& subjects) {
  for (const Rule& rule : guide.rules()) {
    if (rule.verb != Verb::kRename) continue;
    const Pattern* beside = rule.beside ? &*rule.beside : nullptr;
    for (const Pattern& pattern : side_from(rule, direction)) {
      auto captures = pattern.match(parameter);
      if (!captures) continue;
      if (beside == nullptr || subjects.shape_of(beside->fill(*captures)) != nullptr)
        return {&rule, &pattern, std::move(*captures)};
    }
  }
  return {};
}

// The numbers that only `a` has. The other side is stacked over them.
std::string letters_only_in(const Pattern& a, const Pattern& b) {
  std::string letters = a.letters();
  std::erase_if(letters, [&](char c) { return b.letters().find(c) != std::string::npos; });
  return letters;
}

bool only_renames(const Rule& rule) {
  return !rule.transpose && rule.groups == 1 && !rule.interleaved && !rule.is_stack && !rule.size &&
         rule.rotary.empty() && rule.left.size() + rule.right.size() == 2 &&
         rule.left[0].letters().size() == rule.right[0].letters().size();
}

// The entries that one use of a rule takes, or else one that stays as it is.
struct Job {
  const Entry* first = nullptr;
  const Rule* rule = nullptr;
  Subject subject;
  Subjects::Relation relation = Subjects::kApart;
  Captures captures;
  // By the numbers that are stacked over, one for each name of the rule's side.
  std::map<Dims, std::vector<const Entry*>> inputs;
};

class Translator {
 public:
  Translator(const std::vector<Entry>& entries, const Guide& guide, Direction direction,
             Deriver& deriver, GuideWarnings& warnings)
      : guide_(guide),
        direction_(direction),
        deriver_(deriver),
        warnings_(warnings),
        subjects_(entries) {
    for (const Entry& entry : entries) assign(entry);
  }

  std::vector<Entry> run() && {
    if (!guide_.namings().empty()) check_complete();
    const bool moves = std::ranges::any_of(
        jobs_, [](const Job& job) { return job.rule != nullptr && !only_renames(*job.rule); });
    for (const Job& job : jobs_) {
      if (job.rule != nullptr) {
        applying(*job.rule, job.first->name, [&] { carry_out(job); });
      } else if (moves && (job.subject.is_unnamed() || job.first->name.ends_with("/@positions"))) {
        warnings_.left_out.push_back(
            {job.first->name, "the optimizer does not say which parameters its state belongs to"});
      } else {
        emit(*job.first, job.first->name);
      }
    }
    return std::move(result_);
  }

 private:
  void assign(const Entry& entry) {
    Job job{&entry, nullptr, subjects_.of(entry).value_or(Subject())};
    if (job.subject.parameter.empty() || !subjects_.is_of_model(job.subject))
      return jobs_.push_back(std::move(job));
    const Rule* layout = guide_.layout_of(job.subject.parameter);
    if (layout != nullptr && layout->verb == Verb::kRefuse)
      fail(Fault::kInvalid, "{} cannot be translated, as {}", quote(entry.name),
           refusal_by(*layout));
    const std::string parameter = guide_.canonical(job.subject.parameter);
    Guide::Match match = find_rename(guide_, direction_, parameter, subjects_);
    if (!match) {
      if (!job.subject.is_optimizer_state() && entry.spec().kind == Kind::kTensor)
        unmatched_.push_back(entry.name);
      return jobs_.push_back(std::move(job));
    }
    for (const auto& [letter, number] : match.captures.numbers) numbers_[letter].insert(number);
    const std::vector<Pattern>& from = side_from(*match.rule, direction_);
    Dims stacked_at;
    for (const char letter : letters_only_in(from[0], side_to(*match.rule, direction_)[0]))
      stacked_at.push_back(match.captures.numbers.extract(letter).mapped());
    job.rule = match.rule;
    job.relation = subjects_.relation(job.subject, entry.spec());
    job.captures = std::move(match.captures);
    const auto [number, added] = known_.try_emplace(
        {job.rule, job.subject.before, job.subject.after, job.captures}, jobs_.size());
    if (added) jobs_.push_back(std::move(job));
    std::vector<const Entry*>& inputs = jobs_[number->second].inputs[stacked_at];
    inputs.resize(from.size());
    if (const Entry* other =
            std::exchange(inputs[static_cast<size_t>(match.pattern - from.data())], &entry))
      fail(Fault::kInvalid, "{} and {} would get one name", quote(other->name), quote(entry.name));
  }

  void check_complete() const {
    const bool forward = direction_ == Direction::kForward;
    if (!unmatched_.empty()) {
      fail(
          Fault::kInvalid,
          "the guide from {} to {} has no rule for {}. Is it the guide for this model? One of your "
          "own can include it, and add rename or drop rules",
          guide_.namings()[forward ? 0 : 1], guide_.namings()[forward ? 1 : 0],
          quote_some(unmatched_));
    }
    for (const auto& [letter, numbers] : numbers_) {
      if (*numbers.rbegin() + 1 == std::ssize(numbers)) continue;
      fail(Fault::kInvalid,
           "the numbers that the guide's {{{}}} stands for have gaps: there are {}, from {} to {}. "
           "Layers are missing, or the guide counts them from another start",
           letter, numbers.size(), *numbers.begin(), *numbers.rbegin());
    }
  }

  void emit(Entry entry, const std::string& source) {
    const auto [other, added] = sources_.emplace(entry.name, source);
    if (!added) {
      fail(Fault::kInvalid, "{} and {} would both be named {}", quote(other->second), quote(source),
           quote(entry.name));
    }
    result_.push_back(std::move(entry));
  }

  std::vector<Item> items_of(const Job& job, const Dims& at) const {
    const std::vector<Pattern>& from = side_from(*job.rule, direction_);
    const std::string letters = letters_only_in(from[0], side_to(*job.rule, direction_)[0]);
    const auto inputs = job.inputs.find(at);
    std::vector<Item> items;
    for (size_t i = 0; i < from.size(); ++i) {
      if (inputs != job.inputs.end() && inputs->second[i] != nullptr) {
        items.push_back(inputs->second[i]->item);
        continue;
      }
      Captures captures = job.captures;
      for (size_t d = 0; d < letters.size(); ++d) captures.numbers[letters[d]] = at[d];
      fail(Fault::kInvalid, "it goes with {}, which is not there",
           quote(job.subject.name_for(from[i].fill(captures))));
    }
    return items;
  }

  // One for each name on the other side, stacked over the numbers that follow `at`.
  std::vector<Item> stack(const Job& job, const Dims& at) {
    if (at.size() == job.inputs.begin()->first.size()) {
      std::vector<Item> items = items_of(job, at);
      if (job.relation == Subjects::kFollows)
        return regroup(*job.rule, direction_, std::move(items));
      return {side_to(*job.rule, direction_).size(), common(job, items)};
    }
    int64_t count = 0;
    for (const auto& [numbers, inputs] : job.inputs)
      count = std::max(count, numbers[at.size()] + 1);
    std::vector<std::vector<Item>> layers(side_to(*job.rule, direction_).size());
    for (int64_t number = 0; number < count; ++number) {
      Dims deeper = at;
      deeper.push_back(number);
      const std::vector<Item> items = stack(job, deeper);
      for (size_t i = 0; i < items.size(); ++i) layers[i].push_back(items[i]);
    }
    std::vector<Item> items;
    for (const std::vector<Item>& layer : layers) {
      if (job.relation == Subjects::kFollows) require_alike(layer);
      items.push_back(job.relation == Subjects::kFollows ? stacked(layer) : common(job, layer));
    }
    return items;
  }

  static void require_alike(const std::vector<Item>& items) {
    for (const Item& item : items) {
      if (same_kind_dtype_shape(*item.spec, *items[0].spec)) continue;
      fail(Fault::kInvalid, "{} and {} cannot become one", to_string(*items[0].spec),
           to_string(*item.spec));
    }
  }

  // The step or the settings of parameters that become one.
  Item common(const Job& job, const std::vector<Item>& items) {
    require_alike(items);
    const std::string complaint = fmt::format(
        "{} differs from that of a parameter with which it becomes one", quote(job.first->name));
    if (items[0].spec->kind == Kind::kTensor) return deriver_.checked(items, complaint);
    for (const Item& item : std::span(items).subspan(1)) {
      if (item.json() != items[0].json()) throw Error(Fault::kInvalid, complaint);
    }
    return items[0];
  }

  void carry_out(const Job& job) {
    const std::vector<Pattern>& to = side_to(*job.rule, direction_);
    const std::string letters = letters_only_in(to[0], side_from(*job.rule, direction_)[0]);
    if (only_renames(*job.rule)) return add(job, *job.first, to[0].fill(job.captures));
    if (job.relation == Subjects::kMisfit)
      return warnings_.left_out.push_back({job.first->name, "it is not shaped like its parameter"});
    const Dims* shape = job.relation == Subjects::kFollows
                            ? &job.first->spec().shape
                            : subjects_.shape_of(job.subject.parameter);
    if (!letters.empty() && (shape == nullptr || shape->size() < letters.size()))
      fail(Fault::kInvalid, "it is not stacked over {}", count_of(std::ssize(letters), "number"));
    Box numbers;
    if (!letters.empty()) numbers = Box::whole(Dims(std::span(shape->begin(), letters.size())));
    constexpr int64_t kMostStacked = int64_t{1} << 20U;
    if (numbers.volume() > kMostStacked) fail(Fault::kInvalid, "it would give too many tensors");
    for (int64_t i = 0; i < numbers.volume(); ++i) {
      const Dims at = index_at(numbers, i);
      Captures captures = job.captures;
      for (size_t d = 0; d < letters.size(); ++d) captures.numbers[letters[d]] = at[d];
      const std::vector<Item> items = letters.empty() ? stack(job, {}) : unstack(job, at);
      for (size_t part = 0; part < to.size(); ++part) {
        // Each parameter counts its own steps.
        const bool counts =
            job.relation == Subjects::kApart && items[part].spec->kind == Kind::kTensor;
        add(job, {"", counts ? untied(items[part]) : items[part], "", {}, {}, job.first->history},
            to[part].fill(captures));
      }
    }
  }

  std::vector<Item> unstack(const Job& job, const Dims& at) {
    if (job.relation != Subjects::kFollows) return stack(job, {});
    std::vector<Item> items = items_of(job, {});
    for (Item& item : items) {
      const Dims& shape = item.spec->shape;
      const Dims& first = job.first->spec().shape;
      if (shape.size() < at.size() ||
          !std::equal(first.begin(), first.begin() + at.size(), shape.begin()))
        fail(Fault::kInvalid, "{} and {} are not stacked alike", to_string(first),
             to_string(shape));
      for (const int64_t index : at) item = unstacked(item, index);
    }
    return regroup(*job.rule, direction_, std::move(items));
  }

  void add(const Job& job, Entry entry, const std::string& parameter) {
    entry.name = job.subject.name_for(parameter);
    entry.attachments = job.first->attachments;
    const size_t others = (job.inputs.size() * job.inputs.begin()->second.size()) - 1;
    if (entry.name != job.first->name || !only_renames(*job.rule)) {
      entry.add_history(fmt::format(
          "from {}{}{}", job.first->name, others > 0 ? fmt::format(" and {} more", others) : "",
          job.rule->transpose && entry.spec().shape.size() > 1 ? ", transposed" : ""));
    }
    emit(std::move(entry), job.first->name);
  }

  const Guide& guide_;
  Direction direction_;
  Deriver& deriver_;
  GuideWarnings& warnings_;
  Subjects subjects_;
  std::vector<Job> jobs_;
  std::map<std::tuple<const Rule*, std::string, std::string, Captures>, size_t> known_;
  std::vector<std::string> unmatched_;
  std::map<char, std::set<int64_t>> numbers_;
  std::unordered_map<std::string, std::string> sources_;
  std::vector<Entry> result_;
};

}  // namespace

int64_t leaning_left(const std::vector<Entry>& entries, const Guide& guide) {
  int64_t leaning = 0;
  const Subjects subjects(entries);
  for (const std::string& given : subjects.parameters()) {
    const std::string parameter = guide.canonical(given);
    if (find_rename(guide, Direction::kForward, parameter, subjects)) ++leaning;
    if (find_rename(guide, Direction::kBackward, parameter, subjects)) --leaning;
  }
  return leaning;
}

IndexedName renamed(const Guide& guide, IndexedName given) {
  given.name = guide.canonical(std::move(given.name));
  Guide::Match match = find_rename(guide, Direction::kForward, given.name, {});
  if (!match || match.rule->left.size() + match.rule->right.size() != 2) return given;
  const Pattern& to = match.rule->right[0];
  const std::string gained = letters_only_in(to, *match.pattern);
  if (gained.size() > given.index.size()) return given;
  Dims index;
  for (const char letter : letters_only_in(*match.pattern, to))
    index.push_back(match.captures.numbers.at(letter));
  for (size_t d = 0; d < given.index.size(); ++d) {
    d < gained.size() ? void(match.captures.numbers[gained[d]] = given.index[d])
                      : index.push_back(given.index[d]);
  }
  return {to.fill(match.captures), index};
}

std::vector<Entry> translate(const std::vector<Entry>& entries, const Guide& guide,
                             Direction direction, Deriver& deriver, GuideWarnings& warnings) {
  return Translator(entries, guide, direction, deriver, warnings).run();
}

}  // namespace shardkeep
