// A run's life on a store that loses power, fails or hangs at every single operation. Unless
// the sweep is full, that is every kind of operation, for half of the shapes of job.
#include "job.h"
#include "tools/prune.h"

namespace shardkeep::testing {
namespace {

constexpr const char* kNotes = "/jobs/run/step-000000001/notes.txt";

struct Shape {
  int ranks;
  int machines;  // With none, each rank persists its own slots.
};

class Cluster {
 public:
  Cluster(const std::shared_ptr<Store>& store, Shape shape) : shape_(shape) {
    for (int i = 0; i < shape.machines; ++i) machines.emplace_back(store);
  }
  Settings settings(const Group& group, Retention retention, double timeout = 60) {
    const auto index = static_cast<size_t>(group.rank() * shape_.machines / group.size());
    return {machines.empty() ? nullptr : &machines[index], std::move(retention), timeout};
  }

  std::deque<Machine> machines;

 private:
  Shape shape_;
};

std::string name_of(const ::testing::TestParamInfo<Shape>& test) {
  return fmt::format("{}_ranks_{}_agents", test.param.ranks, test.param.machines);
}

std::vector<Shape> shapes(std::vector<Shape> always, const std::vector<Shape>& in_a_full_sweep) {
  if (is_full_sweep()) always.insert(always.end(), in_a_full_sweep.begin(), in_a_full_sweep.end());
  return always;
}

// The number of trials that shows a sweep not to be empty, given that for a full one.
int enough(int in_a_full_sweep) { return is_full_sweep() ? in_a_full_sweep : 10; }

class Jobs : public ::testing::TestWithParam<Shape> {};
INSTANTIATE_TEST_SUITE_P(Of, Jobs, ::testing::ValuesIn(shapes({{2, 0}, {3, 2}}, {{1, 1}, {3, 1}})),
                         name_of);

class JobsWithAgents : public Jobs {};
INSTANTIATE_TEST_SUITE_P(Of, JobsWithAgents,
                         ::testing::ValuesIn(shapes({{1, 1}, {2, 2}}, {{2, 1}})), name_of);

// What a power cut could leave just before each change to `store`.
class PowerCuts {
 public:
  explicit PowerCuts(const std::shared_ptr<FaultStore>& store) : store_(*store) {
    store->set_hook([this](std::string_view operation, const std::string& path) {
      if (changes_storage(operation) && sample_.takes(operation, path)) cut();
    });
  }
  // Each with the value that `acknowledged` had.
  std::vector<std::pair<int32_t, std::shared_ptr<FaultStore>>> finish() {
    store_.set_hook({});
    cut();
    return std::move(cuts_);
  }

  std::atomic<int32_t> acknowledged = 0;

 private:
  void cut() {
    const std::scoped_lock lock(mutex_);
    const int32_t least = acknowledged;
    cuts_.emplace_back(least, store_.after_power_cut([] { return false; }));
    cuts_.emplace_back(least, store_.after_power_cut([] { return true; }));
    for (int i = 0; i < 2; ++i) {
      cuts_.emplace_back(least, store_.after_power_cut([&] { return random_.chance(2); }));
    }
  }

  FaultStore& store_;
  OperationSample sample_;
  std::mutex mutex_;
  Random random_{11};
  std::vector<std::pair<int32_t, std::shared_ptr<FaultStore>>> cuts_;
};

void write_notes(Store& store) {
  write_text(store, kNotes, "mine", Sync::kYes);
  store.sync_folder(parent_of(kNotes));
}

// Restores, and saves the next step, which may be one that was begun before.
int32_t go_on(const std::shared_ptr<Store>& store) {
  const Steps before = committed(store);
  Trainer trainer(store, lone_group(), {});
  const int32_t value = trainer.restore();
  EXPECT_EQ(value, before.empty() ? 0 : before.rbegin()->second);
  trainer.save(before.empty() ? 1 : before.rbegin()->first + 1, 99);
  trainer->close();
  EXPECT_EQ(committed(store).rbegin()->second, 99);
  return value;
}

TEST_P(Jobs, APowerCutAtAnyOperationLeavesTheLastCommitOrALaterOne) {
  const auto store = std::make_shared<FaultStore>();
  Cluster cluster(store, GetParam());
  PowerCuts cuts(store);
  run_ranks(GetParam().ranks, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, cluster.settings(*group, {1, 3}));
    trainer.restore();
    int32_t value = 0;
    for (const int64_t step : {1, 2, 2, 3, 4}) {  // Step 2 is saved again, with another value.
      trainer->wait(*trainer.save(step, ++value, {true, Replace::kYes}).future);
      on_first_rank(*group, [&] {
        if (step == 1) write_notes(*store);
        cuts.acknowledged = value;
      });
    }
    trainer->close();
  });
  const auto all = cuts.finish();
  EXPECT_GT(all.size(), 4 * enough(100));
  for (const auto& [least, after] : all) {
    ASSERT_TRUE(least == 0 || after->status(kNotes));
    ASSERT_TRUE(least < 4 || committed(after).contains(3));  // By keep_every.
    ASSERT_GE(go_on(after), least);
  }
  EXPECT_EQ(committed(store), (Steps{{3, 4}, {4, 5}}));
  // Nothing else is left but the log. Each step has one frozen file.
  EXPECT_EQ(store->paths().size(), 5 + (2 * (4 + (2 * GetParam().ranks))));
}

// Kills every process just before the `killing`-th change to storage while step 3 is persisted, and
// goes on with what that leaves. Returns false if there were not so many.
bool survives_kill(Shape shape, int killing, bool storage_crashes, bool job_returns) {
  const auto store = std::make_shared<FaultStore>();
  std::shared_ptr<FaultStore> left;
  std::optional<Cluster> memory;
  {
    Cluster cluster(store, shape);
    Gate copied;
    std::mutex mutex;
    OperationSample sample;
    int count = 0;
    const auto kill = [&](std::string_view operation, const std::string& path) {
      if (!changes_storage(operation)) return;
      copied.pass();
      const std::scoped_lock lock(mutex);
      if (!sample.takes(operation, path) || count++ != killing) return;
      // Memory first: a slot may lag behind storage, but never be ahead of it.
      Cluster copies(store, shape);
      for (size_t i = 0; i < copies.machines.size(); ++i)
        copies.machines[i].copy_memory_of(cluster.machines[i]);
      left = storage_crashes ? store->after_power_cut([] { return false; }) : store->copy();
      memory.emplace(left, shape);
      for (size_t i = 0; i < copies.machines.size(); ++i)
        memory->machines[i].copy_memory_of(copies.machines[i]);
    };
    run_ranks(shape.ranks, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(store, group, cluster.settings(*group, {1}));
      trainer.save(1, 1);
      trainer.save(2, 2, {kToMemory});
      trainer->wait();
      on_first_rank(*group, [&] { store->set_hook(kill); });
      trainer.save(3, 3);
      on_first_rank(*group, [&] { copied.open(); });
      trainer->wait();
      on_first_rank(*group, [&] { store->set_hook({}); });
      trainer->close();
    });
  }
  if (!memory) return false;
  if (job_returns) {
    run_ranks(shape.ranks, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(left, group, memory->settings(*group, {1}));
      EXPECT_EQ(trainer.restore(), 3) << killing;
      EXPECT_TRUE(shape.machines > 1 || trainer.source == "memory");
      trainer->close();
    });
  } else {
    for (Machine& machine : memory->machines) machine.start_agent();
    for (Machine& machine : memory->machines) EXPECT_TRUE(machine.stop_agents());
  }
  const Steps steps = committed(left->after_power_cut([] { return false; }));
  EXPECT_TRUE(steps.contains(3)) << killing;
  for (const Machine& machine : memory->machines)
    EXPECT_TRUE(eventually([&] { return machine.is_empty(); }));
  return true;
}

TEST_P(JobsWithAgents, WhereMemorySurvivesAKillAtAnyOperationLosesNoSnapshot) {
  for (const int variant : {0, 1, 2, 3}) {
    int killing = 0;
    while (survives_kill(GetParam(), killing, variant % 2 == 0, variant < 2) && !HasFailure())
      ++killing;
    EXPECT_GT(killing, enough(20));
  }
}

enum class Trouble : uint8_t {
  kIoError,   // Of one operation of any kind. A write fails when none, or half, of it is done.
  kDiskFull,  // From one change on, until the end of the save.
  kHang,      // Of one operation, until the run has gone on without it.
};

enum class Trial : uint8_t {
  kTroubled,
  kTooSlow,     // The save failed before it got to the trouble.
  kUntroubled,  // It has not so many operations.
};

// Saves steps 1 to 4 with keep=1, with `trouble` at the `failing`-th operation during step 2.
// `short_timeout` is for troubles that only a timeout ends.
Trial try_trouble(Shape shape, Trouble trouble, int failing, Seconds short_timeout) {
  const auto store = std::make_shared<FaultStore>();
  const auto count = std::make_shared<std::atomic<int>>();
  const auto gate = std::make_shared<Gate>();
  const auto sample = std::make_shared<OperationSample>();
  const auto hook = [=](std::string_view operation, const std::string& path) {
    if (trouble != Trouble::kIoError && !changes_storage(operation)) return;
    const bool is_chosen = sample->takes(operation, path) && (*count)++ == failing;
    if (trouble == Trouble::kHang) return is_chosen ? gate->pass() : void();
    const bool takes_room =
        operation == "write" || operation == "create" || operation == "make_folder";
    if (is_chosen || (trouble == Trouble::kDiskFull && *count > failing && takes_room)) {
      fail(Fault::kIo, "cannot {} {}: {}", operation, path,
           trouble == Trouble::kDiskFull ? "No space left on device" : "Input/output error");
    }
  };
  // Where not even a marker can be left, the other ranks learn of a failure by their timeout.
  const bool times_out =
      trouble == Trouble::kHang || (trouble == Trouble::kDiskFull && shape.ranks > 1);
  Cluster cluster(store, shape);
  std::atomic<bool> failed = false;
  run_ranks(shape.ranks, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group,
                    cluster.settings(*group, {1}, times_out ? short_timeout.count() : 10));
    const auto save_until_it_works = [&](int32_t step) {
      std::string last_error;
      ASSERT_TRUE(eventually([&] {
        last_error = error_of([&] {
          trainer.save(step, step, {true, Replace::kYes});
          run_collectively(*group, "test", [&] { trainer->wait(); });
        });
        return last_error.empty();
      })) << last_error;
    };
    save_until_it_works(1);
    on_first_rank(*group, [&] {
      write_notes(*store);
      store->set_hook(hook);
    });
    trainer.save(2, 2);
    const std::string error = error_of([&] { trainer->wait(); });
    if (!error.empty()) failed = true;
    on_first_rank(*group, [&] { store->set_hook({}); });
    const Steps steps = committed(store->after_power_cut([] { return false; }));
    EXPECT_FALSE(steps.empty());
    EXPECT_TRUE(!error.empty() || steps.contains(2)) << "dropped in silence at " << failing;
    EXPECT_THAT(error, ::testing::AnyOf(IsEmpty(), HasSubstr("step 2 was not saved")));
    save_until_it_works(3);
    on_first_rank(*group, [&] { gate->open(); });
    save_until_it_works(4);
    trainer->close();
  });
  const Steps steps = committed(store->copy());
  EXPECT_EQ(*steps.rbegin(), (std::pair<const int64_t, int32_t>(4, 4)));
  EXPECT_TRUE(times_out || steps.size() == 1);
  EXPECT_TRUE(store->status(kNotes));
  if (*count > failing) return Trial::kTroubled;
  return failed ? Trial::kTooSlow : Trial::kUntroubled;
}

// Puts `trouble` at each sampled operation of a save in turn. Returns how many there were.
int sweep(Shape shape, Trouble trouble) {
  // A save with no trouble has to meet the timeout, in any build. Four of them give the measure.
  const auto start = Clock::now();
  try_trouble(shape, Trouble::kIoError, INT_MAX, {});
  const Seconds timeout = std::max(Seconds(Clock::now() - start) / 2, Seconds(0.05));
  int failing = 0;
  int slack = 1;
  while (!::testing::Test::HasFailure()) {
    const Trial trial = try_trouble(shape, trouble, failing, slack * timeout);
    if (trial == Trial::kUntroubled) break;
    if (trial == Trial::kTroubled) ++failing;
    slack = trial == Trial::kTooSlow ? 2 * slack : 1;
    EXPECT_LE(slack, 256) << "the save fails with no trouble, before operation " << failing;
  }
  return failing;
}

TEST_P(Jobs, AFailureAtAnyOperationIsRaisedLosesNothingAndPasses) {
  for (const Trouble trouble : {Trouble::kIoError, Trouble::kDiskFull})
    EXPECT_GT(sweep(GetParam(), trouble), enough(20));
}

TEST_P(Jobs, AHangAtAnyOperationEndsByTheDeadlineAndPasses) {
  EXPECT_GT(sweep(GetParam(), Trouble::kHang), enough(20));
}

std::shared_ptr<FaultStore> run_of_four_steps() {
  const auto store = std::make_shared<FaultStore>();
  Trainer trainer(store, lone_group(), {});
  for (const int32_t step : {1, 2, 3, 4}) trainer.save(step, step);
  trainer->close();
  write_notes(*store);
  return store->copy();
}

TEST(Rollback, APowerCutAtAnyOperationLeavesTheOldLineOrTheNew) {
  const auto store = run_of_four_steps();
  PowerCuts cuts(store);
  Trainer trainer(store, lone_group(), {});
  EXPECT_EQ(trainer.restore(2), 2);
  cuts.acknowledged = 2;
  trainer->wait(*trainer.save(3, 13).future);
  cuts.acknowledged = 13;
  trainer->close();
  for (const auto& [least, after] : cuts.finish()) {
    const int32_t value = go_on(after);
    ASSERT_TRUE(value == 13 || (value == 2 && least <= 2) || (value == 4 && least == 0)) << value;
    const auto paths = after->paths();
    ASSERT_GE(std::ranges::count(paths, native::kManifestName, file_name_of), 5);  // None is lost.
  }
}

// Runs `work` on copies of `store` with each operation failing in turn, and then `check`.
void with_each_failure(const std::shared_ptr<FaultStore>& store,
                       const std::function<void(const std::shared_ptr<FaultStore>&)>& work,
                       const std::function<void(const std::shared_ptr<FaultStore>&)>& check) {
  for (int failing = 0, count = 1; failing < count && !::testing::Test::HasFailure(); ++failing) {
    const auto copy = store->copy();
    std::atomic<int> seen = 0;
    copy->set_hook([&](std::string_view, const std::string&) {
      if (seen++ == failing) fail(Fault::kIo, "Input/output error");
    });
    EXPECT_THAT(error_of([&] { work(copy); }),
                ::testing::AnyOf(IsEmpty(), HasSubstr("Input/output")));
    copy->set_hook({});
    count = seen;
    check(copy);
  }
}

TEST(Restore, AFailedReadIsNeverTakenForDamageOrForANewRun) {
  const auto restore = [](const auto& store) {
    Trainer trainer(store, lone_group(), {});
    EXPECT_EQ(trainer.restore(), 4);
  };
  with_each_failure(run_of_four_steps(), restore,
                    [](const auto& store) { EXPECT_EQ(committed(store).size(), 4); });
}

TEST(Prune, OfSupersededStepsLeavesNothingThatHidesTheStepsSavedInTheirPlace) {
  const auto store = run_of_four_steps();
  Trainer(store, lone_group(), {}).restore(2);
  PowerCuts cuts(store);
  prune_run(*store, kRun, {.delete_quarantined = true});
  for (const auto& [unused, after] : cuts.finish()) ASSERT_EQ(go_on(after), 2);
  EXPECT_EQ(native::list_steps(*store, kRun).size(), 2);
}

TEST(Prune, LosesNoStepThatIsToStayWhateverFailsOrWhenThePowerGoes) {
  const auto prune = [](const auto& store) { prune_run(*store, kRun, {{1, 3}}); };
  const auto check = [](const auto& store) {
    const Steps steps = committed(store);
    EXPECT_TRUE(steps.contains(3) && steps.contains(4) && store->status(kNotes));
  };
  const auto store = run_of_four_steps();
  with_each_failure(store, prune, check);
  PowerCuts cuts(store);
  prune(store);
  for (const auto& [unused, after] : cuts.finish()) check(after);
  EXPECT_EQ(committed(store), (Steps{{3, 3}, {4, 4}}));
}

// The agent of a dead job stands still before its `stalling`-th operation on step 3, while a job on
// another machine rolls back and goes on. Returns false if there were not so many.
bool fences_off(int stalling, bool with_locks) {
  const auto store = std::make_shared<FaultStore>();
  if (!with_locks) store->grant_all_locks();
  Machine old_machine(store);
  Gate gate;
  OperationSample sample;
  std::atomic<int> count = 0;
  {
    Trainer old_job(store, lone_group(), {&old_machine, {2}});
    for (const int32_t step : {1, 2}) old_job.save(step, step);
    old_job->wait();
    store->set_hook([&](std::string_view operation, const std::string& path) {
      if (sample.takes(operation, path) && count++ == stalling) gate.pass();
    });
    const Saved saved = old_job.save(3, 3);
    eventually([&] { return gate.was_reached() || saved.future->is_settled(); });
    store->set_hook({});
  }
  Trainer new_job(store, lone_group(), {});
  EXPECT_EQ(new_job.restore(2), 2);
  if (stalling % 2 == 0) new_job->wait(*new_job.save(3, 13).future);
  gate.open();
  old_machine.stop_agents();
  if (stalling % 2 != 0) new_job.save(3, 13);
  new_job->close();
  Steps steps = committed(store);
  steps.erase(1);  // Which the old job's policy may have taken.
  EXPECT_EQ(steps, (Steps{{2, 2}, {3, 13}})) << stalling;
  return gate.was_reached();
}

TEST(Generations, AnAgentOfAnOlderOneCannotCommitOrPruneWhereverItStood) {
  for (const bool with_locks : {true, false}) {
    int stalling = 0;
    while (fences_off(stalling, with_locks) && !HasFailure()) ++stalling;
    EXPECT_GT(stalling, enough(50));
  }
}

}  // namespace
}  // namespace shardkeep::testing
