#include "tools/prune.h"

#include "base/text.h"
#include "run/events.h"
#include "run/quarantine.h"

namespace shardkeep {
namespace {

// A mistyped name would delete the very steps that were meant to stay.
void check_metric(Store& store, const std::string& run,
                  const std::vector<RetentionDecision>& decisions, const std::string& metric) {
  std::vector<std::string> known;
  for (const RetentionDecision& decision : decisions) {
    passes([&] {
      for (const auto& [name, value] : native::read_manifest(store, decision.step.path).metrics) {
        if (std::ranges::find(known, name) == known.end()) known.push_back(name);
      }
    });
  }
  if (std::ranges::find(known, metric) != known.end()) return;
  fail(Fault::kInvalid, "no step of {} has the metric {}; {}", quote(run), quote(metric),
       known.empty() ? "they have no metrics" : "they have " + quote_some(known));
}

bool keeps_valid_step(Store& store, const std::vector<RetentionDecision>& decisions) {
  return std::ranges::any_of(decisions, [&](const RetentionDecision& decision) {
    const std::string& path = decision.step.path;
    const auto check = [&] {
      native::check_sizes(store, path, native::read_manifest(store, path));
    };
    return decision.stays && decision.step.counts() && ignore_errors(check);
  });
}

}  // namespace

std::vector<RetentionDecision> prune_run(Store& store, const std::string& run,
                                         const PruneOptions& options) {
  options.retention.check();
  if (!store.status(run)) fail(Fault::kNotFound, "{} does not exist", quote(run));
  const Pruner pruner(store, run);
  std::vector<RetentionDecision> decisions = rule(store, run, options.retention);
  const std::vector<QuarantinedStep> quarantined = list_quarantined(store, run);
  if (decisions.empty() && quarantined.empty()) {
    fail(Fault::kInvalid, "{} is not the folder of a run: it has no step-* folders", quote(run));
  }
  if (options.retention.best) check_metric(store, run, decisions, options.retention.best->metric);

  const bool deletes_quarantined = options.delete_quarantined && keeps_valid_step(store, decisions);
  for (const QuarantinedStep& folder : quarantined) {
    const bool is_link = store.status(folder.path).value_or(FileStatus()).is_link;
    decisions.push_back({{folder.step, folder.path, true, is_link, true},
                         true,
                         folder.why == QuarantineReason::kDamaged ? "quarantined as damaged"
                                                                  : "superseded by a rollback"});
  }
  std::ranges::sort(decisions, {},
                    [](const RetentionDecision& r) { return std::pair(r.step.step, r.step.path); });
  for (RetentionDecision& decision : decisions) {
    const native::StepFolder& step = decision.step;
    if (step.superseded && !step.is_link && options.delete_quarantined) {
      decision.stays = !deletes_quarantined;
      if (!deletes_quarantined) decision.reason += ", but the run has no other valid step";
    }
    if (options.dry_run) continue;
    if (!decision.stays && !pruner.remove(step, std::nullopt)) decision = {step, true, "in use"};
    if (!decision.stays) {
      append_event(store, run,
                   {EventKind::kDelete, step.step,
                    fmt::format("deleted by `shardkeep prune`: {} ({})", decision.reason,
                                options.retention.text())});
    }
    if (decision.stays && step.counts() && !step.is_link)
      ignore_errors([&] { pruner.tidy(step.path); });
  }
  return decisions;
}

}  // namespace shardkeep
