#include "guide/join.h"

#include <re2/re2.h>

#include "guide/finder.h"
#include "guide/numbering.h"
#include "guide/splice.h"

namespace shardkeep {
namespace {

// A global name, and what each rank has under it.
struct RankItems {
  std::string name;
  std::optional<Subject> subject;  // Unset for what only the first rank supplies.
  Subjects::Relation relation = Subjects::kApart;
  std::vector<std::pair<const Shards::Rank*, const Entry*>> holders;
};

// "{n}" and so on in place of its numbers.
std::string generalized(const std::string& parameter) {
  std::string pattern = literal_pattern(parameter);
  if (pattern != parameter) return pattern;
  for (const char* letter : {R"(\1{n}\2)", R"(\1{m}\2)", R"(\1{k}\2)"})
    RE2::Replace(&pattern, R"((^|[./])(?:0|[1-9][0-9]{0,8})($|[./]))", letter);
  return pattern;
}

class Joiner {
 public:
  Joiner(const Shards& shards, const Guide& guide, Deriver& deriver, GuideWarnings& warnings,
         std::vector<SecondCopy>& copies)
      : shards_(shards),
        guide_(guide),
        deriver_(deriver),
        warnings_(warnings),
        copies_(copies),
        layouts_(guide, RuleFinder::kLayout) {}

  std::vector<Entry> run() && {
    collect();
    check_counts();
    find_unnumbered();
    for (const RankItems& held : held_) {
      if (held.subject && !held.subject->is_optimizer_state() &&
          held.relation == Subjects::kFollows)
        decide(held);
    }
    std::vector<Entry> entries;
    for (const RankItems& held : held_) {
      if (auto entry = entry_of(held)) entries.push_back(std::move(*entry));
    }
    add_whole(entries);

    // Later stages add to the keys of the first.
    std::unordered_map<std::string, size_t> order;
    for (const Entry& entry : entries) order.emplace(top_level_key(entry.name), order.size());
    std::ranges::stable_sort(entries, {}, [&](const Entry& entry) {
      return order.at(std::string(top_level_key(entry.name)));
    });
    return entries;
  }

 private:
  void collect() {
    Counts before;  // The layers of earlier stages.
    Counts in_stage;
    int stage = 0;
    for (const Shards::Rank& rank : shards_.ranks) {
      if (std::exchange(stage, rank.stage) != rank.stage) {
        for (const auto& [rule, count] : std::exchange(in_stage, {})) before[rule] += count;
      }
      const Subjects subjects(rank.entries);
      Counts shifts = count_numbers(guide_, subjects.parameters());
      for (auto& [rule, shift] : shifts) {
        if (rule->verb == Verb::kLayers) in_stage[rule] = std::max(in_stage[rule], shift);
        shift = rule->verb == Verb::kLayers ? before[rule] : shift * rank.ep;
      }
      for (const Entry& entry : rank.entries) add(rank, entry, subjects, shifts);
    }
  }

  void add(const Shards::Rank& rank, const Entry& entry, const Subjects& subjects, Counts& shifts) {
    RankItems held{entry.name, subjects.of(entry)};
    if (held.subject && !held.subject->is_unnamed() && !subjects.is_of_model(*held.subject))
      held.subject.reset();
    if (held.subject) {
      held.relation = subjects.relation(*held.subject, entry.spec());
      std::string& parameter = held.subject->parameter;
      for (const Verb verb : {Verb::kLayers, Verb::kExperts}) {
        if (const auto found = Numbered::find(guide_, verb, parameter))
          parameter = found->with(found->number() + shifts[&found->rule()]);
      }
      held.name = held.subject->name_for(parameter);
      if (!held.subject->is_optimizer_state() && held.relation == Subjects::kFollows &&
          rank.tp == 0)
        layouts_.meet(parameter, identity_of(entry.item));
    }
    const auto [number, added] = numbers_.try_emplace(held.name, held_.size());
    if (added) held_.push_back(std::move(held));
    held_[number->second].holders.emplace_back(&rank, &entry);
  }

  void add_whole(std::vector<Entry>& entries) {
    for (const Entry& whole : shards_.whole) {
      std::erase_if(warnings_.left_out, [&](const LeftOut& out) { return out.name == whole.name; });
      const auto joined = std::ranges::find(entries, whole.name, &Entry::name);
      if (joined != entries.end() && joined->spec().shape != whole.spec().shape) {
        fail(Fault::kInvalid,
             "{} has the shape {}, but by the guide its optimizer state adds up to {}",
             quote(whole.name), to_string(whole.spec().shape), to_string(joined->spec().shape));
      }
      (joined != entries.end() ? *joined : entries.emplace_back()) = whole;
    }
  }

  // A rank's numbers start where those of the ranks before it end, so a missing layer moves others.
  void check_counts() const {
    std::vector<std::string> parameters;
    for (const RankItems& held : held_) {
      if (held.subject && !held.subject->is_optimizer_state())
        parameters.push_back(held.subject->parameter);
    }
    const Shards::Rank& last = shards_.ranks.back();
    for (const Miscount& miscount : find_miscounts(guide_, parameters)) {
      if (!miscount.is_gap && (miscount.verb == Verb::kLayers ? last.stage : last.ep) > 0) {
        fail(Fault::kInvalid,
             "{}. Ranks are missing, or the count is another model's, or the names have global "
             "numbers already",
             miscount.text);
      }
      warnings_.doubts.emplace_back(Risk::kPartialModel, miscount.text);
    }
  }

  // Stages that have different tensors under one numbered name count their layers from 0.
  void find_unnumbered() {
    std::vector<Pattern> patterns;
    const auto pattern_of = [&](const std::string& parameter) {
      return std::ranges::find_if(patterns, [&](const Pattern& p) { return !!p.match(parameter); });
    };
    for (const RankItems& held : held_) {
      const auto& [first, last] = std::pair(held.holders[0], held.holders.back());
      if (first.first->stage == last.first->stage || held.relation != Subjects::kFollows) continue;
      const std::string parameter = held.subject.value_or(Subject()).parameter;
      const std::string general = generalized(parameter);
      const size_t end = general.find("{n}");
      if (end == std::string::npos || pattern_of(parameter) != patterns.end() ||
          guide_.find({Verb::kTie, Verb::kDrop}, parameter) ||
          deriver_.are_equal({first.second->item, sets_of(held).back()[0]})) {
        continue;
      }
      patterns.emplace_back(general.substr(0, end + 3) + (end + 3 < general.size() ? ".*" : ""),
                            SizeLookup());
    }
    for (const RankItems& held : held_) {
      const auto pattern = held.subject ? pattern_of(held.subject->parameter) : patterns.end();
      if (!held.subject || pattern == patterns.end()) continue;
      unnumbered_.try_emplace(held.subject->parameter,
                              "layers " + pattern->text() + "  # differing between stages");
    }
  }

  // For each stage and expert-parallel rank that has it, what its tensor-parallel ranks have. Where
  // the same processes serve both axes, not every pair of ranks exists, and a set draws on several.
  static std::vector<std::vector<Item>> sets_of(const RankItems& held) {
    std::map<int, std::map<int, std::vector<const Item*>>> stages;  // Then by tensor-parallel rank.
    for (const auto& [rank, entry] : held.holders)
      stages[rank->stage][rank->tp].push_back(&entry->item);
    std::vector<std::vector<Item>> sets;
    for (const auto& [stage, ranks] : stages) {
      size_t count = 0;
      for (const auto& [tp, copies] : ranks) count = std::max(count, copies.size());
      for (size_t at = 0; at < count; ++at) {
        std::vector<Item>& set = sets.emplace_back();
        for (const auto& [tp, copies] : ranks) set.push_back(*copies[at % copies.size()]);
      }
    }
    return sets;
  }

  bool is_guessed_split_of_copies(const Rule* rule, const std::vector<Item>& shards) const {
    const Spec& spec = *shards[0].spec;
    return rule != nullptr && rule->is_default && shards.size() > 1 && !spec.shape.empty() &&
           spec.bytes() > 0 && deriver_.are_equal(shards);
  }

  void refuse_copied_ranks(const RankItems& held) const {
    for (const auto& [rank, entry] : held.holders) {
      if (rank->sameness.empty()) continue;
      fail(Fault::kDamaged, "{}, though {} is split among them, so it is a copy", rank->sameness,
           quote(held.name));
    }
  }

  // Notes why a parameter cannot be joined, if it cannot.
  void decide(const RankItems& held) {
    const std::string parameter = held.subject.value_or(Subject()).parameter;
    const Rule* rule = layouts_.find(parameter);
    const std::vector<Item> shards = sets_of(held)[0];
    if (guide_.find({Verb::kDrop}, parameter)) return;
    if (rule != nullptr && rule->verb == Verb::kRefuse && shards_.ranks.size() > 1) {
      withheld_.try_emplace(parameter, LeftOut{"", refusal_by(*rule)});
    } else if (rule == nullptr && shards_.tp > 1 && !shards[0].spec->shape.empty()) {
      withheld_.try_emplace(
          parameter,
          LeftOut{"",
                  fmt::format("no split, replicate or average rule says how the shards of the {} "
                              "tensor-parallel ranks fit together. `shardkeep guide` suggests a "
                              "guide, to be passed as --guide or guide=",
                              shards_.tp),
                  true,
                  {suggest(parameter, shards)}});
    } else if (held.name.starts_with("model/") && is_guessed_split_of_copies(rule, shards)) {
      withheld_.try_emplace(
          parameter,
          LeftOut{"",
                  "it is identical on the tensor-parallel ranks, though no rule calls it "
                  "replicated. Pass a guide that has a replicate rule if the ranks hold "
                  "copies, or a split rule if they hold parts; `shardkeep guide` suggests one",
                  true,
                  {suggest(parameter, shards)}});
    }
    if (rule != nullptr && rule->verb == Verb::kSplit) refuse_copied_ranks(held);
    if (const auto found = unnumbered_.find(parameter); found != unnumbered_.end()) {
      const LeftOut out{"",
                        "it differs between the pipeline stages. If they number their layers from "
                        "0, the guide needs a layers rule; if only the first copy counts, a tie"};
      withheld_.try_emplace(parameter, out).first->second.suggestions.push_back(found->second);
    }
  }

  std::string suggest(const std::string& parameter, const std::vector<Item>& shards) const {
    const std::string pattern = generalized(parameter);
    if (deriver_.are_equal(shards)) return fmt::format("replicate {}  # identical shards", pattern);
    const Dims& shape = shards[0].spec->shape;
    for (const Item& shard : shards) {
      const Dims& other = shard.spec->shape;
      if (other == shape || other.size() != shape.size()) continue;
      return fmt::format("split {} dim={}  # shards of {} and {}", pattern,
                         std::ranges::mismatch(shape, other).in1 - shape.begin(), to_string(shape),
                         to_string(other));
    }
    return fmt::format("# split {} dim=?  # differing shards of {}", pattern, to_string(shape));
  }

  // Returns nothing if it is left out.
  std::optional<Entry> entry_of(const RankItems& held) {
    Entry entry{held.name, held.holders[0].second->item};
    if (!held.subject) return entry;
    const std::string& parameter = held.subject->parameter;
    if (guide_.find({Verb::kDrop}, parameter))
      return entry;  // A later step drops it, and reports that.
    if (const auto found = withheld_.find(parameter); found != withheld_.end()) {
      warnings_.left_out.push_back(found->second);
      warnings_.left_out.back().name = held.name;
      return std::nullopt;
    }
    const Rule* rule = layouts_.find(parameter);
    const bool is_split = shards_.tp > 1 && rule != nullptr && rule->verb == Verb::kSplit;
    if (held.relation == Subjects::kMisfit && is_split) {
      warnings_.left_out.push_back(
          {held.name, "it is not shaped like its parameter, which is split"});
      return std::nullopt;
    }
    if (held.relation == Subjects::kApart) return entry;
    const auto [known, added] = joined_.try_emplace({identity_of(entry.item), rule});
    if (added) known->second = whole_of(held, parameter, rule);
    entry.item = known->second.item;
    entry.history = known->second.history;
    return entry;
  }

  Entry whole_of(const RankItems& held, const std::string& parameter, const Rule* rule) {
    Entry whole{held.name};
    std::vector<std::vector<Item>> sets = sets_of(held);
    const int first_stage = held.holders[0].first->stage;
    const bool staged = held.holders.back().first->stage != first_stage;
    const Guide::Match tie = guide_.find({Verb::kTie}, parameter);
    if (staged && tie && tie.rule->right.empty()) sets.resize(1);
    std::vector<Item> wholes;
    for (const std::vector<Item>& shards : sets) {
      whole.history.clear();
      wholes.push_back(join_set(whole, rule, shards));
    }
    // Two expert-parallel ranks are enough to show that a rule is missing.
    for (; !staged && wholes.size() > 2; wholes.pop_back())
      copies_.push_back({parameter, wholes[0], wholes.back()});
    whole.item =
        one_of(held.name, wholes,
               staged ? "pipeline stages that have it. If they number their layers from 0, "
                        "the guide needs a layers rule; if only the first copy counts, a tie"
                      : "expert-parallel ranks. If they number their experts from 0, the "
                        "guide needs an experts rule");
    if (wholes.size() > 1)
      whole.add_history(staged ? "equal on its stages" : "equal across experts' ranks");
    return whole;
  }

  Item one_of(const std::string& name, const std::vector<Item>& copies, std::string_view among) {
    const std::string complaint = fmt::format("{} differs between the {}", quote(name), among);
    for (const Item& copy : copies) {
      if (same_kind_dtype_shape(*copy.spec, *copies[0].spec)) continue;
      fail(Fault::kInvalid, "{}. It is {} and {}", complaint, to_string(*copies[0].spec),
           to_string(*copy.spec));
    }
    return deriver_.checked(copies, complaint);
  }

  Item join_set(Entry& whole, const Rule* rule, const std::vector<Item>& shards) {
    if (shards_.tp == 1) return shards[0];
    const auto check = [&](const std::vector<Item>& copies) {
      return one_of(whole.name, copies,
                    "tensor-parallel ranks, which should have copies" +
                        (rule != nullptr ? " by " + rule->describe() : ""));
    };
    const Spec& spec = *shards[0].spec;
    if (rule == nullptr || rule->verb == Verb::kReplicate ||
        (rule->is_default && spec.shape.empty())) {
      whole.add_history(fmt::format("{} equal copies", shards.size()));
      return check(shards);
    }
    if (std::ssize(shards) != shards_.tp) {
      fail(Fault::kDamaged, "only {} of the {} tensor-parallel ranks have {}", shards.size(),
           shards_.tp, quote(whole.name));
    }
    return applying(*rule, whole.name, [&] {
      for (const Item& shard : shards) {
        if (rule->verb == Verb::kSplit
                ? shard.spec->dtype == spec.dtype
                : same_kind_dtype_shape(*shard.spec, spec) && is_float(spec.dtype)) {
          continue;
        }
        fail(Fault::kInvalid, "ranks have {} and {}", to_string(spec), to_string(*shard.spec));
      }
      if (rule->verb == Verb::kAverage) {
        whole.add_history(fmt::format("the average of {} copies", shards.size()));
        return deriver_.average(whole.name, shards);
      }

      whole.add_history(fmt::format("{} shards of {}, by {}", shards.size(), to_string(spec.shape),
                                    rule->is_default ? "default" : rule->where));
      return splice(*rule, shards, check);
    });
  }

  const Shards& shards_;
  const Guide& guide_;
  Deriver& deriver_;
  GuideWarnings& warnings_;
  std::vector<SecondCopy>& copies_;
  RuleFinder layouts_;
  std::vector<RankItems> held_;
  std::unordered_map<std::string, size_t> numbers_;
  std::unordered_map<std::string, LeftOut> withheld_;        // By parameter.
  std::unordered_map<std::string, std::string> unnumbered_;  // The rule that each lacks.
  std::map<std::pair<Identity, const Rule*>, Entry> joined_;
};

}  // namespace

std::vector<std::string> Shards::parameters() const {
  std::set<std::string> all;
  for (const Rank& rank : ranks) {
    const std::vector<std::string> own = Subjects(rank.entries).parameters();
    all.insert(own.begin(), own.end());
  }
  return {all.begin(), all.end()};
}

std::vector<Entry> join(const Shards& shards, const Guide& guide, Deriver& deriver,
                        GuideWarnings& warnings, std::vector<SecondCopy>& copies) {
  return Joiner(shards, guide, deriver, warnings, copies).run();
}

}  // namespace shardkeep
