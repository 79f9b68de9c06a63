#include "recovery/other_steps.h"

#include "base/text.h"
#include "run/quarantine.h"

namespace shardkeep {

void quarantine_damaged(const JobContext& job, const std::set<int64_t>& damaged, int64_t restored,
                        const Phase& phase) {
  job.in_each_folder(phase, [&] {
    for (const int64_t step : damaged) {
      const auto problem = capture_error([&] {
        const std::string folder = job.folder_of(step);
        if (!job.store->status(folder)) return;  // A node-local folder need have no part of it.
        const std::string path = quarantine(*job.store, folder, QuarantineReason::kDamaged);
        job.warn_of_fallback(
            fmt::format("the damaged step {} is quarantined as {}; step {} is restored", step,
                        quote(path), restored));
      });
      if (!problem) continue;
      job.options.log(Level::kWarning,
                      fmt::format("step {} cannot be quarantined: {}", step, problem->what()));
    }
  });
}

void quarantine_incomplete_best(const JobContext& job,
                                const std::map<int64_t, std::string>& missing_files,
                                int64_t restored) {
  const Retention& retention = job.options.policy.retention;
  if (!retention.best || missing_files.empty() || !job.domain.leads) return;
  ignore_errors([&] {
    for (const RetentionDecision& decision : rule(*job.store, job.options.folder, retention)) {
      const int64_t step = decision.step.step;
      if (!decision.stays || !decision.step.counts() || step >= restored ||
          !missing_files.contains(step))
        continue;
      const std::string path =
          quarantine(*job.store, decision.step.path, QuarantineReason::kDamaged);
      job.warn_of_fallback(fmt::format("step {} is quarantined as {}: {}", step, quote(path),
                                       missing_files.at(step)));
    }
  });
}

void supersede_later(const JobContext& job, int64_t restored, bool warns, const Phase& phase) {
  job.in_each_folder(phase, [&] {
    const std::vector<int64_t> later = make_newest(*job.store, job.options.folder, restored);
    if (later.empty()) return;
    const std::string message = fmt::format(
        "rolled back to step {}; {} superseded, and kept", restored,
        later.size() == 1
            ? fmt::format("step {} is", later[0])
            : fmt::format("{} steps from {} to {} are", later.size(), later[0], later.back()));
    warns ? job.warn_of_fallback(message) : job.record({EventKind::kFallback, {}, message});
  });
}

void warn_of_partial_snapshots(const JobContext& job, const std::vector<HeldAttempt>& memory,
                               const Generation& generation, int64_t restored) {
  for (const HeldAttempt& held : memory) {
    const SaveAttempt& target = held.target;
    if (target.step <= restored || !generation.admits(target.attempt)) continue;
    std::vector<int> lacking;
    for (int rank = 0; rank < target.world_size; ++rank) {
      if (!held.ranks[static_cast<size_t>(rank)]) lacking.push_back(rank);
    }
    if (lacking.empty()) continue;
    job.warn_of_fallback(
        fmt::format("step {} is skipped: memory has no complete snapshot of it from {}",
                    target.step, format_ranks(lacking)));
  }
}

void warn_of_unusable_folders(const JobContext& job, int64_t restored) {
  const std::vector<native::StepFolder> steps = native::list_steps(*job.store, job.options.folder);
  for (const native::StepFolder& step : steps) {
    if (!step.is_dangling || step.step <= restored) continue;
    job.warn_of_fallback(
        fmt::format("{} is a link to nothing, so step {} is restored", quote(step.path), restored));
    quarantine(*job.store, step.path, QuarantineReason::kDamaged);
  }
  if (steps.empty() || steps.back().is_dangling || steps.back().committed ||
      steps.back().step <= restored)
    return;
  job.warn_of_fallback(fmt::format(
      "{} is skipped: it has no {}, so its save did not finish or it was copied in part",
      quote(steps.back().path), native::kManifestName));
}

}  // namespace shardkeep
