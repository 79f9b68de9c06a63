// shardkeep verify: whether a checkpoint, or each step of a run, is valid.
#include "tools/verify.h"

#include "base/wire.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "cli/split.h"
#include "formats/common/search.h"
#include "native/run.h"
#include "open/formats.h"

namespace shardkeep::cli {
namespace {

// Runs `work`, and returns the damage that stops it, if any.
std::string damage_in(const std::function<void()>& work) {
  try {
    work();
    return "";
  } catch (const Error& error) {
    if (error.fault() != Fault::kDamaged) throw;
    return error.what();
  }
}

struct Verified {
  std::string path;
  std::optional<int64_t> step;
  int64_t bytes = 0;
  int64_t files = 0;
  Verdict verdict;

  bool is_valid() const { return verdict.damage.empty(); }
};

// Fails if storage gives no answer.
Verified verify_one(const std::string& path, bool finite, const Common& common,
                    const std::shared_ptr<FileRendezvous>& rendezvous) {
  Checkpoint checkpoint;
  checkpoint.path = path;
  Verdict verdict;
  const std::string unopened = damage_in(
      [&] { checkpoint = open_checkpoint(common.store, path, guide_options_of(common.guide)); });
  for (const std::string& message : rendezvous->exchange(unopened)) {
    if (!message.empty() && verdict.damage.empty()) verdict.damage.push_back({message, {}});
  }
  if (verdict.damage.empty()) {
    if (rendezvous->leads()) print_notes(checkpoint, false);
    ProgressBar bar("verifying", rendezvous->leads());
    const std::string message = damage_in([&] {
      verdict = shardkeep::verify(checkpoint, bar.attach(common.io),
                                  {finite, [&](int64_t bytes) { bar.start(bytes); }, rendezvous});
    });
    // The others may not have stopped at the same place.
    if (!message.empty() && rendezvous->size() > 1) throw Error(Fault::kDamaged, message);
    if (!message.empty()) verdict.damage.push_back({message, {}});
  }
  return {checkpoint.path, checkpoint.step, stored_bytes(checkpoint), stored_files(checkpoint),
          std::move(verdict)};
}

OrderedJson verified_json(const Verified& found) {
  OrderedJson damage = OrderedJson::array();
  for (const auto& [message, tensors] : found.verdict.damage)
    damage.push_back({{"message", message}, {"tensors", tensors}});
  return {{"path", found.path},
          {"step", or_null(found.step)},
          {"whole", found.is_valid()},
          {"damage", std::move(damage)},
          {"unchecked", found.verdict.unchecked}};
}

void print_verified(const Verified& found) {
  constexpr size_t kMostNames = 24;
  if (found.is_valid()) {
    fmt::print("{} is valid: {} in {} read\n", printable(found.path), format_bytes(found.bytes),
               count_of(found.files, "data file"));
  } else {
    fmt::print("{} is damaged:\n", printable(found.path));
  }
  for (const auto& [message, tensors] : found.verdict.damage) {
    fmt::print("- {}\n", message);
    if (!tensors.empty()) fmt::print("  affects {}\n", quote_some(tensors, kMostNames));
  }
  for (const std::string& what : found.verdict.unchecked) fmt::print("not checked: {}\n", what);
}

class RunVerifier {
 public:
  RunVerifier(std::string run, bool finite, const Common& common,
              std::shared_ptr<FileRendezvous> rendezvous)
      : run_(std::move(run)),
        finite_(finite),
        common_(common),
        store_(*common.store),
        rendezvous_(std::move(rendezvous)) {}

  Status run() {
    for (const NamedStep& step : agreed_steps()) check(step);
    if (counts_[kValid] + counts_[kDamaged] + counts_[kUnreadable] == 0) {
      if (rendezvous_->leads() && common_.json) print_summary();
      fail(Fault::kInvalid, "{} has no committed step", quote(run_));
    }
    if (rendezvous_->leads()) print_summary();
    if (counts_[kDamaged] > 0) return kFinding;
    return counts_[kUnreadable] > 0 ? kTrouble : kSuccess;
  }

 private:
  enum State : uint8_t { kValid, kDamaged, kUnreadable, kSkipped };
  static constexpr std::array kStates = {"valid", "damaged", "unreadable", "skipped"};

  // A live job adds and deletes steps, so rank 0 says which there are.
  std::vector<NamedStep> agreed_steps() const {
    WireWriter out;
    if (rendezvous_->leads()) {
      if (!store_.status(run_)) fail(Fault::kNotFound, "{} does not exist", quote(run_));
      for (const NamedStep& step : steps_in(store_, run_)) {
        out.put(step.step);
        out.put_text(step.name);
      }
    }
    std::vector<NamedStep> steps;
    const std::string text = rendezvous_->announce(out.take());
    for (WireReader in(text); !in.done();) steps.push_back({in.get(), std::string(in.get_text())});
    if (!steps.empty()) return steps;
    fail(Fault::kInvalid, "{} has no folders of steps; for one checkpoint, leave out --all",
         quote(run_));
  }

  // The result is empty unless there is no checkpoint to check.
  std::string reason_to_skip(const std::string& path) const {
    const std::string name = file_name_of(path);
    const auto status = store_.status(path);
    if (!status) return "it has just been deleted";
    if (status->is_dangling) fail(Fault::kNotFound, "{} is a link to nothing", quote(path));
    if (!status->is_folder) return "it is a file";
    if (!native::parse_step_folder_name(name)) {
      return name.find("-step-") != std::string::npos && !native::list_files(store_, path).empty()
                 ? "it is quarantined"
                 : "";
    }
    if (native::has_manifest(store_, path)) return "";
    // A step that a job is writing or deleting looks the same for a moment.
    const bool is_open = store_.status(join_path(run_, native::kGenerationName)).has_value();
    if (!is_open && native::seems_to_have_lost_manifest(store_, path)) return "";
    return "it has no manifest, so it is not committed";
  }

  void check(const NamedStep& step) {
    Verified found{join_path(run_, step.name), step.step};
    const std::string path = found.path;
    try {
      std::string reason = rendezvous_->announce(rendezvous_->leads() ? reason_to_skip(path) : "");
      if (!reason.empty()) return report(kSkipped, found, reason);
      found = verify_one(path, finite_, common_, rendezvous_);
      if (const auto problem = native::wrong_folder_name(path, found.step))
        found.verdict.damage.push_back({*problem, {}});
      found.step = step.step;
      if (found.is_valid()) return report(kValid, found, "");
      // Retention may have taken it before it was opened.
      reason = rendezvous_->announce(rendezvous_->leads() ? reason_to_skip(path) : "");
      reason.empty() ? report(kDamaged, found, "") : report(kSkipped, {path, step.step}, reason);
    } catch (const Error& error) {
      // Ranks cannot go on together after an error that only one of them has met.
      if (rendezvous_->size() > 1 || error.fault() == Fault::kCancelled) throw;
      report(kUnreadable, {path, step.step}, error.what());
    }
  }

  void report(State state, const Verified& found, const std::string& reason) {
    ++counts_.at(state);
    if (!rendezvous_->leads()) return;
    if (common_.json) {
      OrderedJson json = verified_json(found);
      if (!reason.empty()) json["whole"] = nullptr;
      // In JSON, a valid step is called "whole".
      json.update(
          {{"state", state == kValid ? "whole" : kStates.at(state)}, {"reason", or_null(reason)}});
      steps_.push_back(std::move(json));
    } else if (reason.empty()) {
      print_verified(found);
    } else {
      fmt::print("{} {}: {}\n", printable(found.path),
                 state == kSkipped ? "is skipped" : "could not be checked", reason);
    }
  }

  void print_summary() const {
    if (common_.json) {
      const bool is_valid = counts_[kValid] > 0 && counts_[kDamaged] + counts_[kUnreadable] == 0;
      return print_json({{"run", run_}, {"whole", is_valid}, {"steps", steps_}});
    }
    std::string text;
    for (size_t state = 0; state < counts_.size(); ++state) {
      if (counts_.at(state) == 0) continue;
      text +=
          fmt::format("{}{} {}", text.empty() ? "" : ", ", counts_.at(state), kStates.at(state));
    }
    fmt::print("steps of {}: {}\n", printable(run_), text);
  }

  std::string run_;
  bool finite_;
  const Common& common_;
  Store& store_;
  std::shared_ptr<FileRendezvous> rendezvous_;
  std::array<int64_t, kStates.size()> counts_{};
  OrderedJson steps_ = OrderedJson::array();
};

}  // namespace

Status verify(const std::string& path, bool finite, const Common& common) {
  return with_rendezvous("verify", path, common, [&](const Common& own, const auto& rendezvous) {
    const Verified found = verify_one(path, finite, own, rendezvous);
    if (rendezvous->leads()) own.json ? print_json(verified_json(found)) : print_verified(found);
    return found.is_valid() ? kSuccess : kFinding;
  });
}

Status verify_run(const std::string& run, bool finite, const Common& common) {
  return with_rendezvous("verify", run, common, [&](const Common& own, const auto& rendezvous) {
    return RunVerifier(run, finite, own, rendezvous).run();
  });
}

}  // namespace shardkeep::cli
