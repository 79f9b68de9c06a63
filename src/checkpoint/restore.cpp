#include "checkpoint/restore.h"

#include <deque>

#include "base/text.h"
#include "checkpoint/choice.h"
#include "checkpoint/peers/reach.h"
#include "checkpoint/persisting.h"
#include "checkpoint/succession.h"
#include "formats/native/reader.h"
#include "run/aside.h"

namespace shardkeep {
namespace {

void insist(const std::optional<Error>& rescue_failure) {
  if (!rescue_failure) return;
  fail(rescue_failure->fault(),
       "{}\nAn earlier job has left that step in memory, and it has to reach storage before this "
       "one can go on. Fix that, or give the step up with `shardkeep clean --force` on each "
       "machine",
       rescue_failure->what());
}

// For a job that will not go on from what the one before has left in memory.
void persist_inheritance(Succession& succession) {
  insist(succession.settle({}, true));
  if (succession.has_non_finite()) insist(succession.settle_finite(true));
}

std::string describe_job(const Rank& rank) {
  return fmt::format("{} and {}", count_of(rank.group->size(), "rank"),
                     rank.options.terms.retention.text());
}

class Restorer {
 public:
  Restorer(Rank& rank, const Receiver& receiver, const RestoreOptions& options,
           const std::string& phase)
      : rank_(rank),
        group_(*rank.group),
        store_(*rank.store),
        run_(rank.options.folder),
        receiver_(receiver),
        options_(options),
        phase_(phase),
        succession_(rank, phase),
        wish_{options.step, {}} {}

  std::optional<Restored> run() {
    for (bool first = true;; first = false) {
      prepare(first);
      const auto choice = choose();
      if (!choice) return finish_as_new();
      if (!options_.step) hold(*choice);
      if (auto restored = try_load(*choice)) {
        finish(*choice, *restored);
        return restored;
      }
    }
  }

 private:
  std::string folder_of(int64_t step) const {
    return join_path(run_, native::step_folder_name(step));
  }

  void warn(const std::string& message) const {
    if (group_.rank() != 0) return;
    rank_.record({EventKind::kFallback, {}, message});
    rank_.options.log(Level::kWarning, message);
  }

  // A step that is not finite is kept, but the job needs the one before it.
  void settle_non_finite() {
    if (!succession_.is_foreign() || !succession_.has_non_finite()) return;
    if (const auto failure = succession_.settle({}, true)) warn(failure->what());
    insist(succession_.settle_finite(false));
  }

  // After this, all that can be restored is in every rank's reach, and no later step can appear.
  void prepare(bool first) {
    const Recalled* const newest = succession_.newest_whole();
    if (options_.step) {
      if (const auto failure = succession_.settle(options_.step, false)) throw Error(*failure);
      // The steps that a rollback leaves behind are kept, also one that a crash left in memory.
      if (succession_.is_foreign()) persist_inheritance(succession_);
    } else if (!first || newest == nullptr || !newest->at_hand || rank_.options.node_local) {
      const auto failure = succession_.settle({}, false);
      if (succession_.is_foreign()) insist(failure);
      if (failure) warn(failure->what());
    }
    if (!options_.step) settle_non_finite();
    succession_.begin();
    wish_.lacks = succession_.lacks();
  }

  std::optional<Choice> choose() {
    const std::string chosen = decide(group_, phase_, [&] {
      const auto choice =
          choose_step(rank_.store, run_, wish_, succession_.memory(), succession_.previous());
      return choice ? choice->encode() : "";
    });
    return chosen.empty() ? std::nullopt : std::optional(Choice::decode(chosen));
  }

  const Recalled* recalled(const Choice& choice) const {
    const std::vector<Recalled>& memory = succession_.memory();
    const auto found = std::ranges::find(memory, choice.attempt,
                                         [](const Recalled& r) { return r.target.attempt; });
    return found == memory.end() ? nullptr : &*found;
  }

  // Before the load, which may fail for a reason that is not the checkpoint's.
  void hold(const Choice& choice) {
    const Recalled* const in_memory = recalled(choice);
    if (in_memory == nullptr) {
      rank_.set_newest(std::nullopt);
    } else if (!rank_.newest || rank_.newest->target.attempt != choice.attempt) {
      rank_.set_newest(Rank::Newest{in_memory->target, choice.stored, in_memory->needs_replicas(),
                                    choice.non_finite.has_value()});
    }
    if (!choice.stored && choice.damaged_copy.empty() && succession_.is_foreign()) {
      succession_.rescue(choice.attempt);
    }
  }

  Reach reach_for(const Choice& choice) const {
    Reach::Whereabouts where{choice.attempt,
                             {},
                             {},
                             choice.in_memory ? nullptr : rank_.store,
                             folder_of(choice.step),
                             rank_.options.node_local};
    together(group_, phase_, [&] {
      if (recalled(choice) == nullptr) return;
      where.own = whole_slots_of(rank_.pool.own(), choice.attempt, Replicas::kYes);
      where.visible = whole_slots_of(rank_.pool.visible(), choice.attempt, Replicas::kYes);
    });
    return {where, group_, phase_};
  }

  Checkpoint open(const Choice& choice, const Reach& reach) const {
    if (choice.in_memory) return reach.open_from_memory();
    const std::string folder = folder_of(choice.step);
    if (!store_.status(folder) && !rank_.options.node_local) {
      fail(Fault::kInvalid,
           "{} is not there, as it is for rank 0. Every rank must give the same folder, on a file "
           "system that they share, or pass node_local=True",
           quote(folder));
    }
    Checkpoint checkpoint = native::open_step(rank_.store, folder, reach.files());
    if (const auto problem = native::wrong_folder_name(folder, checkpoint.step))
      throw Error(Fault::kInvalid, *problem);
    checkpoint.step = choice.step;
    return checkpoint;
  }

  // Nothing if it is damaged.
  std::optional<Restored> try_load(const Choice& choice) {
    const Reach reach = reach_for(choice);
    Group& readers = reach.group();
    Checkpoint& checkpoint = opened_.emplace_back();
    Restored restored;
    try {
      const auto problem = problem_of([&] {
        checkpoint = open(choice, reach);
        choose_copies(checkpoint, rank_.options.copies);
      });
      if (agree(readers, phase_, problem, {sameness_vote(group_, checkpoint.identity)})[0] != 0) {
        fail(Fault::kInvalid, "the ranks see different checkpoints in {}",
             quote(folder_of(choice.step)));
      }
      LoadOptions how{options_.strict, rank_.options.engine, rank_.options.log};
      how.guidance.guide = {rank_.options.guide, "the guide"};
      how.coordinates = rank_.options.coordinates;
      how.done = std::bind_front(&Continuity::go_on_from, &rank_.continuity);
      restored.is_finite = !choice.non_finite;
      restored.loaded = load(checkpoint, readers, receiver_, how, phase_);
    } catch (const Error& error) {
      if (error.fault() != Fault::kDamaged) throw;
      rank_.tenure.check_in_place(phase_);
      // Where slots were read beside the folder, they are suspected first.
      const bool in_memory = recalled(choice) != nullptr;
      if (in_memory) {
        succession_.spoil(choice.attempt);
      } else {
        wish_.spoiled.insert(choice.step);
      }
      if (choice.in_memory || !in_memory) {
        damage_.push_back(fmt::format("step {} is damaged{}: {}", choice.step,
                                      in_memory ? " in memory" : "", error.what()));
        if (wish_.lacks.contains(choice.step)) damage_.back() += "\n" + wish_.lacks[choice.step];
      }
      return std::nullopt;
    }
    const Votes read = agree(group_, phase_, std::nullopt,
                             {reach.traffic().memory > 0, reach.traffic().storage > 0});
    const bool from_storage = read[1] != 0 || (read[0] == 0 && !choice.in_memory);
    restored.source = !from_storage ? "memory" : (read[0] != 0 ? "memory and storage" : "storage");
    return restored;
  }

  std::vector<std::string> all_damage() const {
    std::vector<std::string> all = succession_.damage();
    all.insert(all.end(), damage_.begin(), damage_.end());
    return all;
  }

  std::nullopt_t finish_as_new() {
    rank_.tenure.check_in_place(phase_);
    std::string damage;
    for (const std::string& message : all_damage()) damage += message + "\n";
    if (!damage.empty()) {
      fail(Fault::kDamaged, "{}{}", damage,
           options_.step ? "Ask for another step"
                         : fmt::format("{} has no sound step to fall back on. To start anew, use "
                                       "another folder",
                                       quote(run_)));
    }
    together(group_, phase_, [&] {
      if (!rank_.disk.leads) return;
      if (options_.step) fail_no_such_step(store_, run_, *options_.step);
      check_is_new(store_, run_);
    });
    if (!succession_.memory().empty() || succession_.has_undecided())
      rank_.tenure.begin({}, phase_);
    rank_.set_newest(std::nullopt);
    tidy_up(-1, true);
    rank_.continuity.start_new();
    rank_.record({EventKind::kStart, {}, "a new run, with " + describe_job(rank_)});
    return std::nullopt;
  }

  void set_damage_aside(const Choice& choice) {
    for (const std::string& message : all_damage()) warn(message);
    if (!choice.damaged_copy.empty()) {
      warn(fmt::format("step {} is damaged in storage, and is written again from memory: {}",
                       choice.step, choice.damaged_copy));
      wish_.spoiled.insert(choice.step);
    }
    together(group_, phase_, [&] {
      if (!rank_.disk.leads) return;
      for (const int64_t step : wish_.spoiled) {
        if (rank_.options.node_local && !store_.status(folder_of(step))) continue;
        const auto problem = problem_of([&] {
          const std::string path = set_aside(store_, folder_of(step), Aside::kDamaged);
          warn(fmt::format("the damaged step {} is set aside as {}; step {} is restored", step,
                           quote(path), choice.step));
        });
        if (problem)
          rank_.options.log(Level::kWarning,
                            fmt::format("step {} cannot be set aside: {}", step, problem->what()));
      }
    });
  }

  // Retention sees one folder, and would keep such a step in place of one that can be loaded.
  void set_lacking_best_aside(const Choice& choice) {
    const Retention& retention = rank_.options.terms.retention;
    if (!retention.best || wish_.lacks.empty() || !rank_.disk.leads) return;
    quietly([&] {
      for (const Ruling& ruling : rule(store_, run_, retention)) {
        const int64_t step = ruling.step.step;
        if (!ruling.stays || !ruling.step.counts() || step >= choice.step ||
            !wish_.lacks.contains(step))
          continue;
        const std::string path = set_aside(store_, ruling.step.path, Aside::kDamaged);
        warn(
            fmt::format("step {} is set aside as {}: {}", step, quote(path), wish_.lacks.at(step)));
      }
    });
  }

  bool is_persisted(const Choice& choice) const {
    const auto& newest = rank_.newest;
    return choice.stored ||
           (newest && newest->target.attempt == choice.attempt && newest->requested);
  }

  void heal(const Choice& choice) {
    const Recalled& in_memory = *recalled(choice);
    if (!in_memory.needs_replicas() && !rank_.options.node_local)
      return succession_.rescue(choice.attempt);
    const auto failure =
        problem_of([&] { rewrite_together(rank_, in_memory.target, false, phase_); });
    if (failure) warn(fmt::format("step {} is only in memory: {}", choice.step, failure->what()));
    rank_.set_newest(Rank::Newest{in_memory.target, !failure, true});
  }

  // The later steps stop counting only once this one can take their place.
  void roll_back(const Choice& choice) {
    rank_.ledger.read(store_, run_, group_, phase_);
    const Recalled* const in_memory = recalled(choice);
    if (in_memory != nullptr && !is_persisted(choice) && rank_.ledger.highest() > choice.step) {
      const bool needs_replicas = in_memory->needs_replicas();
      (needs_replicas ? rewrite_together : persist_together)(rank_, in_memory->target, false,
                                                             phase_);
      rank_.set_newest(Rank::Newest{in_memory->target, true, needs_replicas});
    }
    together(group_, phase_, [&] {
      if (!rank_.disk.leads) return;
      const std::vector<int64_t> later = make_newest(store_, run_, choice.step);
      if (later.empty()) return;
      const std::string message = fmt::format(
          "rolled back to step {}; {} superseded, and kept", choice.step,
          later.size() == 1
              ? fmt::format("step {} is", later[0])
              : fmt::format("{} steps from {} to {} are", later.size(), later[0], later.back()));
      options_.step ? warn(message) : rank_.record({EventKind::kFallback, {}, message});
    });
    hold(choice);
  }

  // Storage that cannot be written can still be restored from.
  void leave_non_finite(const Choice& choice) {
    warn(fmt::format("{}, so step {} is restored, the newest with finite weights", choice.skipped,
                     choice.step));
    const auto problem = problem_of([&] {
      together(group_, phase_, [&] {
        if (rank_.disk.leads)
          quietly([&] { prune_non_finite(store_, run_, rank_.options.terms.retention); });
      });
      roll_back(choice);
    });
    if (problem && problem->fault() != Fault::kIo) throw Error(*problem);
    if (problem) warn(fmt::format("the later steps cannot be superseded: {}", problem->what()));
  }

  // With strict=False, a name that only the damaged step has may have got anything from it.
  void check_not_tainted(const Loaded& loaded) {
    together(group_, phase_, [&] {
      for (const std::string& name : loaded.missing) {
        const auto has_it = [&](const Checkpoint& c) { return c.catalog.find(name) != nullptr; };
        if (std::none_of(opened_.begin(), opened_.end() - 1, has_it)) continue;
        fail(Fault::kInvalid,
             "{} may have been read from a damaged step, and the step before lacks it. Build the "
             "state anew, and restore again",
             quote(name));
      }
    });
  }

  void finish(const Choice& choice, const Restored& restored) {
    const bool fell_back = opened_.size() > 1;
    const bool heals = !choice.damaged_copy.empty();
    // Snapshots of later steps must be neither committed nor restored from now on.
    const Recalled* const newest = succession_.newest_whole();
    if (options_.step || fell_back || heals || !choice.skipped.empty() ||
        succession_.has_undecided() || (newest && newest->target.attempt != choice.attempt)) {
      rank_.tenure.begin(
          choice.in_memory ? std::vector{choice.attempt} : std::vector<native::Attempt>(), phase_);
    }
    if (heals || !all_damage().empty()) set_damage_aside(choice);
    set_lacking_best_aside(choice);
    if (heals) heal(choice);
    if (options_.step) roll_back(choice);
    if (!choice.skipped.empty()) leave_non_finite(choice);
    const Recalled* const in_memory = recalled(choice);
    // The machine that is lost may have taken a part of every stored step with it.
    if (rank_.options.node_local && !heals && in_memory != nullptr && in_memory->needs_replicas() &&
        !is_persisted(choice))
      heal(choice);
    tidy_up(choice.step, in_memory == nullptr || in_memory->target.world_size != group_.size());
    if (fell_back) check_not_tainted(restored.loaded);
    rank_.record({EventKind::kStart, choice.step,
                  fmt::format("restored from {}, with {}", restored.source, describe_job(rank_))});
    rank_.options.log(Level::kInfo, fmt::format("restored step {} of {} from {}", choice.step,
                                                quote(run_), restored.source));
  }

  // Slots that suit another layout are freed now, before any rank allocates its own.
  void tidy_up(int64_t step, bool release_slots) {
    rank_.pool.forget_others(release_slots);
    succession_.finish();
    if (group_.rank() == 0) quietly([&] { warn_of_unfinished(step); });
    rank_.ledger.read(store_, run_, group_, phase_);
    rank_.ledger.note(step);
  }

  void warn_of_unfinished(int64_t restored) const {
    for (const Recalled& recalled : succession_.memory()) {
      const Target& target = recalled.target;
      if (options_.step || target.step <= restored ||
          !succession_.previous().admits(target.attempt))
        continue;
      std::vector<int> lacking;
      for (int rank = 0; rank < target.world_size; ++rank) {
        if (!recalled.ranks[static_cast<size_t>(rank)]) lacking.push_back(rank);
      }
      if (lacking.empty()) continue;
      warn(fmt::format("step {} is skipped: memory has no whole snapshot of it from {}",
                       target.step, format_ranks(lacking)));
    }
    const std::vector<native::StepFolder> steps = native::list_steps(store_, run_);
    for (const native::StepFolder& step : steps) {
      if (!step.is_dangling || step.step <= restored) continue;
      warn(fmt::format("{} is a link to nothing, so step {} is restored", quote(step.path),
                       restored));
      set_aside(store_, step.path, Aside::kDamaged);  // The run has to be able to save that step.
    }
    if (steps.empty() || steps.back().is_dangling || steps.back().committed ||
        steps.back().step <= restored)
      return;
    warn(fmt::format(
        "{} is skipped: it has no {}, so its save did not finish or it was copied in part",
        quote(steps.back().path), native::kManifestName));
  }

  Rank& rank_;
  Group& group_;
  Store& store_;
  const std::string& run_;
  const Receiver& receiver_;
  const RestoreOptions& options_;
  const std::string& phase_;
  Succession succession_;
  Wish wish_;
  std::deque<Checkpoint> opened_;  // Each that has been tried, and is pinned to the end.
  std::vector<std::string> damage_;
};

}  // namespace

std::optional<Restored> restore(Rank& rank, const Receiver& receiver, const RestoreOptions& options,
                                const std::string& phase) {
  rank.ledger.forget();
  rank.continuity.begin_restore();
  try {
    return Restorer(rank, receiver, options, phase).run();
  } catch (const Error& error) {
    rank.continuity.forget();
    rank.record({EventKind::kFailure, options.step, fmt::format("not restored: {}", error.what())});
    throw;
  }
}

void take_over(Rank& rank, const std::string& phase) {
  rank.ledger.forget();
  Succession succession(rank, phase);
  persist_inheritance(succession);
  rank.committer.reconcile(succession.previous(), phase);
  rank.tenure.begin({}, phase);
  rank.set_newest(std::nullopt);
  rank.pool.forget_others(false);
  succession.finish();
  rank.record({EventKind::kStart, {}, "opened by a save, with " + describe_job(rank)});
}

}  // namespace shardkeep
