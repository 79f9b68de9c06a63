// Restore, retention, rescue and clean, with storage that fails to answer at every single query.
#include <cerrno>
#include <cstring>

#include "../job.h"
#include "agent/clean.h"
#include "run/quarantine.h"
#include "tools/prune.h"

namespace shardkeep::testing {
namespace {

constexpr int kRanks = 2;
constexpr int64_t kForAWhile = 6;  // Queries in a row.
constexpr int64_t kForGood = INT64_MAX;

constexpr std::array kErrors = {ESTALE, EIO, EMFILE, EACCES};
constexpr std::array kCounts = {int64_t{1}, kForAWhile, kForGood};

Retention policy() { return {2, 4, Best{"loss", 1}}; }

// Step 1 is the best, and step 4 a multiple. Step 7 is only in the memory of a job that has died.
class CrashedRun {
 public:
  explicit CrashedRun(double timeout) {
    const auto live = std::make_shared<FaultStore>();
    Machine machine(live);
    run_ranks(kRanks, [&](const std::shared_ptr<Group>& group) {
      {
        Trainer trainer(live, group, {&machine, policy()});
        for (int32_t step = 1; step <= 6; ++step)
          trainer.save(step, step, {.metrics = {{"loss", step}}});
        trainer->close();
      }
      on_first_rank(*group, [&] { closed = live->copy(); });
      Trainer trainer(live, group, {&machine, policy(), timeout});
      trainer.restore();
      trainer.save(7, 7, {kToMemory});
      on_first_rank(*group, [&] {
        memory.copy_memory_of(machine);
        crashed = live->copy();
      });
    });
  }

  std::shared_ptr<FaultStore> closed;  // Before that job.
  std::shared_ptr<FaultStore> crashed;
  Machine memory{nullptr};
};

struct Trial {
  std::shared_ptr<FaultStore> store;
  Machine machine{store};
  double timeout = 0;
  bool must_succeed = false;  // The errors end within the timeout.

  // Ends the errors, and returns how many there were.
  int64_t recover() const {
    const int64_t failed = store->failed_queries();
    store->fail_queries(0, 0, 0);
    return failed;
  }
  // Runs `work`. It may fail only if the errors last, and then as an error of storage.
  void attempt(const std::function<void()>& work) const {
    const auto problem = capture_error(work);
    if (!problem) return;
    EXPECT_FALSE(must_succeed) << problem->what();
    EXPECT_TRUE(problem->is_inconclusive()) << problem->what();
  }
  // Retention that has outlasted a short timeout may still be deleting.
  Steps steps() {
    machine.come_to_rest();
    return committed(store);
  }
  void expect_restores(int32_t newest) {
    // A dead job's snapshot is written under that job's timeout, which a busy machine can exceed.
    std::optional<Error> problem;
    retry_for(Seconds(60), [&] {
      problem = capture_error([&] {
        Trainer trainer(store, lone_group(), {&machine, policy()});
        EXPECT_EQ(trainer.restore(), newest);
        trainer->close();
      });
      return !problem || !problem->is_inconclusive();
    });
    if (problem) ADD_FAILURE() << problem->what();
    const Steps kept = steps();
    for (const int32_t step : {1, 4, 6, newest}) EXPECT_TRUE(kept.contains(step)) << step;
    EXPECT_THAT(list_quarantined(*store, kRun), IsEmpty());
  }
};

enum class Start : uint8_t { kClosed, kCrashed };

class Unanswered : public ::testing::TestWithParam<int> {
 protected:
  // Runs `trial` with the errors beginning at each of its queries in turn. It returns `recover()`.
  // Unless the sweep is full, each query is the first for only one error and one count of errors.
  static void sweep(Start start, const std::function<int64_t(Trial&)>& run) {
    int64_t queries = 0;
    int64_t trials = 0;
    const int64_t stride = is_full_sweep() ? 1 : std::ssize(kErrors) * std::ssize(kCounts);
    int64_t share =
        (std::ranges::find(kErrors, GetParam()) - kErrors.begin()) * std::ssize(kCounts);
    for (const int64_t count : kCounts) {
      const double timeout = count == kForGood ? 0.02 : 60;
      const CrashedRun original(timeout);
      int64_t first = share++ % stride;
      for (;; first += stride, ++trials) {
        SCOPED_TRACE(fmt::format("{} errors from query {}", count, first));
        Trial trial{(start == Start::kClosed ? original.closed : original.crashed)->copy()};
        trial.timeout = timeout;
        trial.must_succeed = count != kForGood;
        if (start == Start::kCrashed) trial.machine.copy_memory_of(original.memory);
        trial.store->fail_queries(GetParam(), first, count);
        const int64_t failed = run(trial);
        if (HasFailure()) return;
        if (failed == 0) break;
      }
      queries = std::max(queries, first);
    }
    EXPECT_GT(queries, 20);
    if (!is_full_sweep()) return;
    fmt::print("{}: {} queries, {} trials\n",
               ::testing::UnitTest::GetInstance()->current_test_info()->name(), queries, trials);
  }

  static int64_t restore(Trial& trial, Machine* machine, int32_t newest) {
    int64_t failed = 0;
    {
      std::optional<Trainer> trainer;
      trial.attempt([&] {
        trainer.emplace(trial.store, lone_group(), Settings{machine, policy(), trial.timeout});
        EXPECT_EQ(trainer->restore(), newest);
      });
      failed = trial.recover();
    }
    trial.expect_restores(newest);
    return failed;
  }
};

INSTANTIATE_TEST_SUITE_P(By, Unanswered, ::testing::ValuesIn(kErrors),
                         [](const auto& test) { return strerrorname_np(test.param); });

TEST_P(Unanswered, ARestoreFromStorageGivesTheNewestStepOrAnError) {
  sweep(Start::kClosed, [](Trial& trial) { return restore(trial, nullptr, 6); });
}

TEST_P(Unanswered, ARestoreAfterACrashGivesTheLastSnapshotOrAnError) {
  sweep(Start::kCrashed, [](Trial& trial) { return restore(trial, &trial.machine, 7); });
}

TEST(HeldSlot, IsALiveJobsOnlyIfItIsOwned) {
  const CrashedRun original(60);
  Trial trial{original.crashed->copy()};
  trial.machine.copy_memory_of(original.memory);
  const auto expect_refusal = [&](Fault fault, const std::string& text) {
    const auto problem = capture_error(
        [&] { Trainer(trial.store, lone_group(), {&trial.machine, policy(), 0.2}).restore(); });
    const Error error = problem.value_or(Error(Fault::kCancelled, "no error"));
    EXPECT_EQ(error.fault(), fault);
    EXPECT_THAT(error.what(), HasSubstr(text));
  };
  const std::shared_ptr<Slot> slot = trial.machine.slot_of(0, 7).slot;
  ASSERT_TRUE(slot->file()->try_own());
  expect_refusal(Fault::kInvalid, "another live job");
  slot->file()->disown();
  // As the agent does at each of its rounds.
  EXPECT_TRUE(slot->file()->if_unowned([&] { expect_refusal(Fault::kIo, "still inspecting"); }));
  trial.expect_restores(7);
}

TEST_P(Unanswered, ACommitAndItsRetentionDeleteOnlyWhatNoRuleKeeps) {
  sweep(Start::kClosed, [](Trial& trial) {
    int64_t failed = 0;
    bool is_saved = false;
    trial.attempt([&] {
      Trainer trainer(trial.store, lone_group(), {nullptr, policy(), trial.timeout});
      trainer.save(7, 7, {.metrics = {{"loss", 7}}});
      trainer->wait();
      is_saved = true;
    });
    failed = trial.recover();
    if (trial.must_succeed) {
      EXPECT_EQ(trial.steps(), (Steps{{1, 1}, {4, 4}, {6, 6}, {7, 7}}));
    }
    const int32_t newest = restored(trial.store, 1);
    EXPECT_GE(newest, is_saved ? 7 : 6);
    for (const int32_t step : {1, 4, 6}) EXPECT_TRUE(trial.steps().contains(step)) << step;
    return failed;
  });
}

TEST_P(Unanswered, PruningByHandDeletesOnlyWhatNoRuleKeeps) {
  sweep(Start::kClosed, [](Trial& trial) {
    trial.must_succeed = false;  // Nothing is tried again here.
    trial.attempt([&] { prune_run(*trial.store, kRun, {{1, 4, policy().best}, true}); });
    const int64_t failed = trial.recover();
    EXPECT_TRUE(failed > 0 || !trial.steps().contains(5));
    trial.expect_restores(6);
    return failed;
  });
}

TEST_P(Unanswered, ARescueCommitsTheLastSnapshotOrKeepsIt) {
  sweep(Start::kCrashed, [](Trial& trial) {
    trial.machine.start_agent();
    const bool is_rescued = trial.machine.stop_agents();
    const int64_t failed = trial.recover();
    EXPECT_TRUE(is_rescued || !trial.must_succeed);
    EXPECT_TRUE(!is_rescued || trial.steps().contains(7));
    trial.expect_restores(7);
    return failed;
  });
}

TEST_P(Unanswered, CleanFreesTheLastSnapshotOnlyOnceItIsCommitted) {
  sweep(Start::kCrashed, [](Trial& trial) {
    Node node(SharedFolder::open(Node::path_for(trial.machine.shared_memory(), kRun)));
    const bool is_freed = clean(trial.store, node, {}).result == Cleaning::Result::kFreed;
    const int64_t failed = trial.recover();
    EXPECT_TRUE(is_freed || !trial.must_succeed);
    EXPECT_TRUE(!is_freed || trial.steps().contains(7));
    trial.expect_restores(7);
    return failed;
  });
}

}  // namespace
}  // namespace shardkeep::testing
