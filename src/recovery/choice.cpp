#include "recovery/choice.h"

#include <ranges>

#include "base/text.h"
#include "base/wire.h"
#include "engine/finite.h"
#include "native/commit.h"
#include "native/reader.h"
#include "run/quarantine.h"

namespace shardkeep {
namespace {

using native::StepFolder;

enum class Eligible : uint8_t { kAny, kFinite };

// What storage has at the step of an attempt that is in memory.
struct Counterpart {
  bool committed = false;
  bool superseded = false;
  std::optional<native::Attempt> attempt;
  std::string damage;
  std::string non_finite;
};

Counterpart counterpart_of(Store& store, const std::vector<StepFolder>& steps, int64_t step) {
  const auto folder = std::ranges::find(steps, step, &StepFolder::step);
  if (folder == steps.end() || !folder->committed) return {};
  Counterpart found{true, folder->superseded};
  try {
    const native::Manifest manifest = native::read_manifest(store, folder->path);
    found.attempt = manifest.attempt;
    found.non_finite = manifest.non_finite;
    native::check_sizes(store, folder->path, manifest);
  } catch (const Error& error) {
    if (error.fault() == Fault::kNotFound) return {};
    if (error.fault() != Fault::kDamaged) throw;
    found.damage = error.what();
  }
  return found;
}

std::optional<Candidate> choose_in_memory(Store& store, const std::vector<StepFolder>& steps,
                                          const RestoreTarget& wanted,
                                          const std::vector<HeldAttempt>& memory,
                                          const Generation& generation, Eligible eligible) {
  for (const HeldAttempt& held : memory) {
    const SaveAttempt& target = held.target;
    if (target.step != wanted.step.value_or(target.step)) continue;
    if (!held.is_readable && !held.committed) continue;
    Counterpart stored = counterpart_of(store, steps, target.step);
    if (wanted.missing_files.contains(target.step))
      stored.damage = wanted.missing_files.at(target.step);
    // Whoever deletes a run's newest step does not want to go on from it, nor from just before it.
    if (held.committed && !stored.committed && generation.admits(target.attempt)) break;
    if (!held.is_readable) continue;
    const bool same = stored.attempt == target.attempt;
    if (same && stored.superseded && !wanted.step) continue;
    if (!same && !generation.admits(target.attempt)) continue;
    if (!same && stored.attempt && !wanted.damaged.contains(target.step) &&
        !wanted.missing_files.contains(target.step)) {
      const bool replaces = target.replace == Replace::kYes && !held.committed &&
                            !native::is_later({.attempt = *stored.attempt}, target.attempt);
      if (!replaces) continue;
    }
    // The files of an attempt that this one replaces may be going right now.
    Candidate candidate{
        target.step, target.attempt, true, same,
        same || !stored.attempt || wanted.missing_files.contains(target.step) ? stored.damage : ""};
    if (held.is_non_finite) candidate.non_finite = held.non_finite;
    if (same && !stored.non_finite.empty()) candidate.non_finite = stored.non_finite;
    if (!candidate.non_finite || eligible == Eligible::kAny) return candidate;
  }
  return std::nullopt;
}

std::optional<Candidate> choose_among(Store& store, const std::vector<StepFolder>& steps,
                                      const RestoreTarget& wanted,
                                      const std::vector<HeldAttempt>& memory,
                                      const Generation& generation, Eligible eligible) {
  auto in_memory = choose_in_memory(store, steps, wanted, memory, generation, eligible);
  for (const StepFolder& folder : std::views::reverse(steps)) {
    if (in_memory && in_memory->step >= folder.step) break;
    const bool is_wanted =
        wanted.step ? folder.committed && folder.step == wanted.step : folder.counts();
    if (!is_wanted || wanted.damaged.contains(folder.step)) continue;
    Candidate stored{folder.step, {}, false, true};
    if (const auto manifest = native::find_manifest(store, folder.path)) {
      stored.attempt = manifest->attempt;
      if (!manifest->non_finite.empty()) stored.non_finite = manifest->non_finite;
    }
    if (!stored.non_finite || eligible == Eligible::kAny) return stored;
  }
  return in_memory;
}

// A step of the first release was never checked, and has no mark although its model may always
// have had Inf in this weight.
bool is_non_finite_in(const std::shared_ptr<Store>& store, const std::string& folder,
                      const std::string& weight) {
  bool found = false;
  passes([&] {
    const Checkpoint checkpoint = native::open_step(store, folder);
    const Entry* const entry = checkpoint.catalog.find(weight);
    if (entry == nullptr || !may_be_non_finite(entry->spec().dtype)) return;
    const std::array tensors = {Listed{weight, entry->item, entry}};
    const NonFinite count = find_non_finite(checkpoint.sources, tensors, {})[0];
    found = count.nans + count.infinities > 0;
  });
  return found;
}

}  // namespace

std::string Candidate::encode() const {
  WireWriter out;
  out.put(step);
  put_attempt(out, attempt);
  out.put(in_memory ? 1 : 0);
  out.put(stored ? 1 : 0);
  out.put_text(damaged_copy);
  out.put_text(skipped);
  if (non_finite) out.put_text(*non_finite);
  return out.take();
}

Candidate Candidate::decode(std::string_view bytes) {
  WireReader in(bytes);
  Candidate candidate{in.get(), get_attempt(in), in.get<bool>(), in.get<bool>(),
                      std::string(in.get_text())};
  candidate.skipped = in.get_text();
  if (!in.done()) candidate.non_finite = in.get_text();
  return candidate;
}

std::optional<Candidate> choose_step(const std::shared_ptr<Store>& store, const std::string& run,
                                     const RestoreTarget& wanted,
                                     const std::vector<HeldAttempt>& memory,
                                     const Generation& generation) {
  const std::vector<StepFolder> steps = native::list_steps(*store, run);
  auto newest = choose_among(*store, steps, wanted, memory, generation, Eligible::kAny);
  if (!newest || !newest->non_finite || wanted.step) return newest;
  const std::string weight = *newest->non_finite;
  auto finite = choose_among(*store, steps, wanted, memory, generation, Eligible::kFinite);
  if (!finite ||
      (!finite->in_memory &&
       is_non_finite_in(store, join_path(run, native::step_folder_name(finite->step)), weight)))
    return newest;
  finite->skipped = fmt::format("step {} has NaN or Inf in {}", newest->step,
                                weight.empty() ? "its weights" : quote(weight));
  return finite;
}

void check_is_new(Store& store, const std::string& run) {
  const std::vector<StepFolder> steps = native::list_steps(store, run);
  const auto has_lost_manifest = [&](const StepFolder& step) {
    return !step.committed && native::seems_to_have_lost_manifest(store, step.path);
  };
  // A crash in a run's first save can leave one such folder, but not two.
  if (std::ranges::count_if(steps, has_lost_manifest) > 1) {
    fail(Fault::kDamaged,
         "the steps of {} have lost their {} files. If the run was copied, copy those too; to "
         "start anew, use another folder",
         quote(run), native::kManifestName);
  }
  if (const auto link = std::ranges::find_if(steps, &StepFolder::is_dangling);
      link != steps.end()) {
    fail(Fault::kNotFound,
         "{} is a link to nothing, and the run has no other step. Bring back what it points to; to "
         "start anew, use another folder",
         quote(link->path));
  }
  if (const auto left = std::ranges::find_if(steps, &StepFolder::superseded); left != steps.end()) {
    fail(Fault::kInvalid,
         "{} has only steps that a rollback left behind. Ask for one, as with restore(state, "
         "step={}); to start anew, use another folder",
         quote(run), left->step);
  }
  if (const auto quarantined = list_quarantined(store, run); !quarantined.empty()) {
    fail(Fault::kDamaged,
         "{} has only steps that were quarantined, such as {}. To start anew, use another folder",
         quote(run), quote(file_name_of(quarantined.back().path)));
  }
}

void fail_no_such_step(Store& store, const std::string& run, int64_t step) {
  constexpr size_t kMostShown = 12;
  std::vector<int64_t> there;
  for (const StepFolder& folder : native::list_steps(store, run)) {
    if (folder.committed) there.push_back(folder.step);
  }
  std::string listed = there.size() > kMostShown ? "..." : "";
  for (size_t i = there.size() - std::min(there.size(), kMostShown); i < there.size(); ++i) {
    listed += fmt::format("{}{}", listed.empty() ? "" : ", ", there[i]);
  }
  for (const QuarantinedStep& quarantined : list_quarantined(store, run)) {
    if (quarantined.step != step) continue;
    fail(Fault::kInvalid,
         "step {} has been quarantined as {}. Read it with sk.load, or give the folder its name "
         "back",
         step, quote(quarantined.path));
  }
  fail(Fault::kInvalid, "{} has no step {}; {}", quote(run), step,
       there.empty() ? "it has no committed step at all" : "its committed steps are " + listed);
}

}  // namespace shardkeep
