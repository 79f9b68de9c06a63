#include "tools/prune.h"

#include "base/text.h"
#include "run/aside.h"
#include "run/events.h"

namespace shardkeep {
namespace {

// A mistyped name would delete the very steps that were meant to stay.
void check_metric(Store& store, const std::string& run, const std::vector<Ruling>& rulings,
                  const std::string& metric) {
  std::vector<std::string> known;
  for (const Ruling& ruling : rulings) {
    holds([&] {
      for (const auto& [name, value] : native::read_manifest(store, ruling.step.path).metrics) {
        if (std::ranges::find(known, name) == known.end()) known.push_back(name);
      }
    });
  }
  if (std::ranges::find(known, metric) != known.end()) return;
  fail(Fault::kInvalid, "no step of {} has the metric {}; {}", quote(run), quote(metric),
       known.empty() ? "they have no metrics" : "they have " + quote_some(known));
}

bool is_sound(Store& store, const Ruling& ruling) {
  const std::string& path = ruling.step.path;
  return ruling.stays && ruling.step.counts() &&
         quietly([&] { native::check_sizes(store, path, native::read_manifest(store, path)); });
}

}  // namespace

std::vector<Ruling> prune_run(Store& store, const std::string& run, const PruneOptions& options) {
  options.retention.check();
  if (!store.status(run)) fail(Fault::kNotFound, "{} does not exist", quote(run));
  const Pruner pruner(store, run);
  std::vector<Ruling> rulings = rule(store, run, options.retention);
  const std::vector<AsideFolder> aside = list_aside(store, run);
  if (rulings.empty() && aside.empty()) {
    fail(Fault::kInvalid, "{} is not the folder of a run: it has no step-* folders", quote(run));
  }
  if (options.retention.best) check_metric(store, run, rulings, options.retention.best->metric);

  const bool aside_goes = options.set_aside && std::ranges::any_of(rulings, [&](const Ruling& r) {
                            return is_sound(store, r);
                          });
  for (const AsideFolder& folder : aside) {
    const bool is_link = store.status(folder.path).value_or(FileStatus()).is_link;
    rulings.push_back(
        {{folder.step, folder.path, true, is_link, true},
         true,
         folder.why == Aside::kDamaged ? "set aside as damaged" : "superseded by a rollback"});
  }
  std::ranges::sort(rulings, {},
                    [](const Ruling& r) { return std::pair(r.step.step, r.step.path); });
  for (Ruling& ruling : rulings) {
    const native::StepFolder& step = ruling.step;
    if (step.superseded && !step.is_link && options.set_aside) {
      ruling.stays = !aside_goes;
      if (!aside_goes) ruling.reason += ", but the run has no other sound step";
    }
    if (options.dry_run) continue;
    if (!ruling.stays && !pruner.remove(step, std::nullopt)) ruling = {step, true, "in use"};
    if (!ruling.stays) {
      append_event(store, run,
                   {EventKind::kDelete, step.step,
                    fmt::format("deleted by `shardkeep prune`: {} ({})", ruling.reason,
                                options.retention.text())});
    }
    if (ruling.stays && step.counts() && !step.is_link) quietly([&] { pruner.tidy(step.path); });
  }
  return rulings;
}

}  // namespace shardkeep
