#include "run/policy.h"

#include <ranges>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "native/keys.h"

namespace shardkeep {
namespace {

using native::Manifest;
using native::StepFolder;

// Counts valid steps from the newest down. A rescued step is among the newest as any other is, but
// takes no other's place.
class Newest {
 public:
  explicit Newest(int64_t keep) : keep_(keep) {}
  bool has_room() const { return regular_ < keep_; }
  bool has_room_for(const Manifest& manifest) const {
    return manifest.rescued ? all_ < keep_ : has_room();
  }
  void count(const Manifest& manifest) {
    ++all_;
    regular_ += manifest.rescued ? 0 : 1;
  }

 private:
  int64_t keep_;
  int64_t all_ = 0;
  int64_t regular_ = 0;
};

// Lower is better.
double badness_of(const Best& best, const native::Metrics& metrics) {
  return best.highest ? -metrics.at(best.metric) : metrics.at(best.metric);
}

// Applies the rules in turn. Each can only make a step stay, and a step that cannot be read stays
// and takes no other's place. So an error leaves more steps, and never fewer.
class RetentionRules {
 public:
  RetentionRules(Store& store, const Retention& retention)
      : store_(store),
        retention_(retention),
        finite_(retention.has_rule() ? retention.keep.value_or(1) : INT64_MAX),
        all_(finite_) {}

  std::vector<RetentionDecision> run(const std::vector<StepFolder>& steps) && {
    for (const StepFolder& step : std::views::reverse(steps)) {
      RetentionDecision& decision = decisions_.emplace_back(step);
      unless_unknown(decision, [&] { decision = keep_newest(step); });
    }
    if (retention_.best) {
      keep_best(*retention_.best);
      keep_other_metrics(*retention_.best);
    }
    keep_last_with_each_key();
    return std::move(decisions_);
  }

 private:
  // A step that counts, and whose manifest has been read.
  struct Known {
    size_t decision = 0;
    bool is_finite = true;
    native::Metrics metrics;
    uint64_t index_digest = 0;
    std::optional<bool> is_valid;
  };

  // Runs `decide`. If storage gives no answer, the step stays.
  static void unless_unknown(RetentionDecision& decision, const std::function<void()>& decide) {
    try {
      decide();
    } catch (const Error& error) {
      if (error.fault() == Fault::kCancelled) throw;
      decision = {decision.step, true, error.what(), true};
    }
  }

  const std::string& folder_of(const Known& known) const {
    return decisions_[known.decision].step.path;
  }

  void keep(const Known& known, std::string reason, bool is_in_doubt = false) {
    RetentionDecision& decision = decisions_[known.decision];
    if (!decision.stays) decision = {decision.step, true, std::move(reason), is_in_doubt};
  }

  bool is_valid(Known& known) const {
    const std::string& folder = folder_of(known);
    if (!known.is_valid) {
      known.is_valid = passes(
          [&] { native::check_sizes(store_, folder, native::read_manifest(store_, folder)); });
    }
    return *known.is_valid;
  }

  RetentionDecision keep_newest(const StepFolder& step) {
    if (step.is_link) return {step, true, "a symbolic link"};
    if (step.superseded) return {step, true, "superseded by a rollback"};
    if (!step.committed) {
      if (!is_overtaken_) return {step, true, "may still be being saved"};
      const bool lost =
          finite_.has_room() && native::seems_to_have_lost_manifest(store_, step.path);
      return {step, lost, lost ? "has all but its manifest" : "an abandoned attempt"};
    }
    if (!retention_.has_rule() && is_overtaken_) return {step, true, "there is no rule"};
    const auto manifest = native::find_manifest(store_, step.path);
    if (!manifest) return {step, true, "its manifest cannot be read"};
    Known known{decisions_.size() - 1, manifest->non_finite.empty(), manifest->metrics,
                manifest->ranks[0].index.digest};
    const bool is_new = (known.is_finite ? finite_ : all_).has_room_for(*manifest);
    if (is_new) {
      known.is_valid = !retention_.has_rule() ||
                       passes([&] { native::check_sizes(store_, step.path, *manifest); });
    }
    known_.push_back(known);
    if (known.is_valid == false) return {step, true, "damaged, and so not counted"};
    if (is_new) {
      all_.count(*manifest);
      if (known.is_finite) finite_.count(*manifest);
      // The snapshot before a non-finite step is persisted after it.
      is_overtaken_ = is_overtaken_ || known.is_finite || known_.size() > 1;
      return {step, true, reason_among_newest(*manifest)};
    }
    if (retention_.keep_every && step.step % *retention_.keep_every == 0) {
      return {step, true, fmt::format("a multiple of {}", *retention_.keep_every)};
    }
    return {step, false, "no rule keeps it"};
  }

  const char* reason_among_newest(const Manifest& manifest) const {
    if (!retention_.has_rule()) return "there is no rule";
    if (!manifest.non_finite.empty()) return "not finite, and so kept beside the newest";
    return manifest.rescued ? "rescued, and so kept beside the newest" : "among the newest";
  }

  void keep_best(const Best& best) {
    std::vector<Known*> scored;
    for (Known& known : known_) {
      if (known.metrics.contains(best.metric)) scored.push_back(&known);
    }
    std::ranges::sort(scored, {}, [&](const Known* known) {
      return std::tuple(!known->is_finite, badness_of(best, known->metrics), known->decision);
    });
    int64_t kept = 0;
    for (Known* known : scored) {
      if (kept == best.count) return;
      keep(*known, "among the best by " + best.metric);
      unless_unknown(decisions_[known->decision], [&] { kept += is_valid(*known) ? 1 : 0; });
    }
  }

  // The metric may be misspelt, or have had another name when the best steps were saved.
  void keep_other_metrics(const Best& best) {
    const auto has_it = [&](const Known& known) { return known.metrics.contains(best.metric); };
    const auto since = std::ranges::find_if(std::views::reverse(known_), has_it).base();
    std::set<std::string> names;
    for (const Known& known :
         std::span(known_.begin(), since == known_.begin() ? known_.end() : since)) {
      for (const auto& [name, value] : known.metrics) names.insert(name);
    }
    if (since == known_.begin()) {
      const std::string reason = fmt::format(
          "no step has the metric {} of keep_best; {}", quote(best.metric),
          names.empty() ? "they have no metrics"
                        : "they have " + quote_some(std::vector(names.begin(), names.end())));
      for (const Known& known : known_) keep(known, reason, true);
      return;
    }
    for (const Known& known : std::span(since, known_.end())) {
      for (const auto& [name, value] : known.metrics) {
        if (!names.contains(name))
          keep(known, "has the metric " + name + ", which later steps lack");
      }
    }
  }

  const native::Keys& keys_of(const Known& known) {
    const auto found = keys_.find(known.index_digest);
    if (found != keys_.end()) return found->second;
    const std::string& folder = folder_of(known);
    native::Keys keys = native::read_keys(store_, folder, native::read_manifest(store_, folder));
    return keys_[known.index_digest] = std::move(keys);
  }

  // A top-level key that would be lost with `known`: no `later` step that stays has it, or none has
  // tensors under it where `known` has.
  std::optional<std::string> key_only_in(Known& known, std::span<Known> later) {
    const auto stands_in = [&](Known& other) {
      return decisions_[other.decision].stays && (other.is_finite || !known.is_finite) &&
             is_valid(other);
    };
    const auto is_alike = [&](Known& other) {
      return other.index_digest == known.index_digest && stands_in(other);
    };
    if (std::ranges::any_of(later, is_alike) || !is_valid(known)) return std::nullopt;
    native::Keys left = keys_of(known);
    for (Known& other : later) {
      if (left.empty()) break;
      passes([&] {
        if (!stands_in(other)) return;
        for (const auto& [key, has_tensor] : keys_of(other)) {
          const auto found = left.find(key);
          if (found != left.end() && (has_tensor || !found->second)) left.erase(found);
        }
      });
    }
    return left.empty() ? std::nullopt : std::optional(left.begin()->first);
  }

  void keep_last_with_each_key() {
    for (size_t i = 0; i < known_.size(); ++i) {
      RetentionDecision& decision = decisions_[known_[i].decision];
      if (decision.stays) continue;
      unless_unknown(decision, [&] {
        if (const auto key = key_only_in(known_[i], std::span(known_).first(i)))
          keep(known_[i], fmt::format("the newest that has {}", quote(*key)));
      });
    }
  }

  Store& store_;
  const Retention& retention_;
  Newest finite_;
  Newest all_;
  bool is_overtaken_ = false;  // By a later commit, so that nothing is still being saved here.
  std::vector<RetentionDecision> decisions_;
  std::vector<Known> known_;               // Newest first.
  std::map<uint64_t, native::Keys> keys_;  // By the digest of the index.
};

}  // namespace

void Retention::check() const {
  const auto positive = [](const char* name, int64_t count) {
    if (count < 1) fail(Fault::kInvalid, "{} must be at least 1, not {}", name, count);
  };
  positive("keep", keep.value_or(1));
  positive("keep_every", keep_every.value_or(1));
  if (best) positive("the number of best steps", best->count);
}

std::string Retention::text() const {
  std::string text = keep ? fmt::format("keep={}", *keep) : "keep=None";
  if (keep_every) text += fmt::format(", keep_every={}", *keep_every);
  if (best) {
    text += fmt::format(", the {} with the {} {}", best->count,
                        best->highest ? "highest" : "lowest", quote(best->metric));
  }
  return text;
}

std::vector<RetentionDecision> rule(Store& store, const std::string& run,
                                    const Retention& retention) {
  return RetentionRules(store, retention).run(native::list_steps(store, run));
}

const StepFolder* surest_to_stay(Store& store, std::span<const StepFolder> earlier,
                                 const Retention& retention, bool new_is_rescued) {
  if (earlier.empty()) return nullptr;
  if (!retention.has_rule() || retention.keep.value_or(1) > 1 || new_is_rescued)
    return &earlier.back();
  for (const StepFolder& step : std::views::reverse(earlier)) {
    if (retention.keep_every && step.step % *retention.keep_every == 0) return &step;
  }
  if (!retention.best) return nullptr;
  const StepFolder* best = &earlier.back();  // All stay while none has the metric.
  double least = std::numeric_limits<double>::infinity();
  for (const StepFolder& step : earlier) {
    const auto manifest = native::find_manifest(store, step.path);
    if (!manifest || !manifest->metrics.contains(retention.best->metric)) continue;
    const double badness = badness_of(*retention.best, manifest->metrics);
    if (badness <= least) std::tie(best, least) = std::pair(&step, badness);
  }
  return best;
}

}  // namespace shardkeep
