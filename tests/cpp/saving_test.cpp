// Saves on storage that is slow, stuck or failing, and what retention leaves.
#include "job.h"

namespace shardkeep::testing {
namespace {

// Holds up the writes to the files whose path has `part` in it.
std::shared_ptr<Gate> block_writes(FaultStore& store, const std::string& part) {
  const auto gate = std::make_shared<Gate>();
  store.set_hook([gate, part](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.find(part) != std::string::npos) gate->pass();
  });
  return gate;
}

class Saving : public ::testing::TestWithParam<bool> {
 protected:
  Settings settings(double timeout = 60, std::optional<int> slots = {}) {
    return {GetParam() ? &machine : nullptr, {}, timeout, slots};
  }
  const std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
  Machine machine{store};
};
INSTANTIATE_TEST_SUITE_P(With, Saving, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "agent" : "thread"; });

TEST_P(Saving, AFailureOnOneRankIsRaisedOnceOnAllByALaterSave) {
  store->set_hook([](std::string_view operation, const std::string& path) {
    if (operation == "sync" && path.find("step-000000001/rank-00001") != std::string::npos) {
      fail(Fault::kIo, "Input/output error");
    }
  });
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings());
    const Saved saved = trainer.save(1, 1);
    eventually([&] { return group->rank() == 0 || saved.future->is_settled(); });
    EXPECT_THAT(
        error_of([&] { trainer.save(2, 2); }),
        AllOf(HasSubstr("step 1 was not saved"), HasSubstr("rank 1"), HasSubstr("Input/output")));
    trainer.save(2, 2);
    trainer->close();
  });
  EXPECT_EQ(committed(store), (Steps{{2, 2}}));
}

TEST_P(Saving, OnASlowDiskEveryPersistedStepLandsWithItsOwnBytes) {
  store->set_hook([](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.ends_with("safetensors")) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  });
  Steps expected;
  for (int32_t step = 1; step <= 201; ++step) {
    if (step <= 100 || step % 5 == 0 || step == 201) expected[step] = step;
  }
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings());
    for (int32_t step = 1; step <= 201; ++step)
      trainer.save(step, step, {step <= 100 || step % 5 == 0});
    EXPECT_LE(machine.slots().size(), 6);
    trainer->close();  // Persists step 201.
  });
  EXPECT_EQ(committed(store), expected);
}

TEST_P(Saving, ARankWhoseWriteHangsIsNamedInTimeAndLaterSavesWork) {
  const auto gate = block_writes(*store, "step-000000001/rank-00002");
  run_ranks(3, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings(1));
    trainer.save(1, 1);
    EXPECT_THAT(error_of([&] { trainer->wait(); }),
                AllOf(HasSubstr("step 1 was not saved"), HasSubstr("rank 2")));
    for (const int32_t step : {2, 3, 4, 5}) trainer.save(step, step);
    trainer->close();
  });
  EXPECT_EQ(committed(store), (Steps{{2, 2}, {3, 3}, {4, 4}, {5, 5}}));
  gate->open();
}

TEST_P(Saving, WithStorageStuckForGoodSavesFailAndMemoryStaysBounded) {
  const auto gate = block_writes(*store, "safetensors");
  Trainer trainer(store, lone_group(), settings(0.2));
  for (int32_t step = 1; step <= 3; ++step) {
    trainer.save(step, step);
    EXPECT_THAT(error_of([&] { trainer->wait(); }), HasSubstr("no progress"));
  }
  EXPECT_THAT(error_of([&] { trainer.save(4, 4); }),
              AllOf(HasSubstr("no slot is free"), HasSubstr("stuck")));
  EXPECT_LE(machine.slots().size(), 3);
  gate->open();
  trainer.save(4, 4);
  trainer->close();
  EXPECT_EQ(committed(store), (Steps{{4, 4}}));
}

TEST_P(Saving, WithNoFreeSlotASaveWaitsOrIsSkippedByAllRanks) {
  const auto gate = block_writes(*store, "step-000000001/rank-00001");
  std::jthread opener;
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    // Rank 0 would have room for more.
    Trainer trainer(store, group, settings(60, group->rank() == 0 ? 3 : 2));
    trainer.save(1, 1);
    const SaveOptions if_free{.persist = false, .skip_if_busy = true};
    EXPECT_FALSE(trainer.save(2, 2, if_free).skipped);
    const Saved skipped = trainer.save(3, 3, if_free);
    EXPECT_TRUE(skipped.skipped && skipped.bytes == 0);
    on_first_rank(*group, [&] {
      opener = std::jthread([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
        gate->open();
      });
    });
    const Saved waited = trainer.save(4, 4, {.persist = true, .skip_if_busy = true});
    EXPECT_FALSE(waited.skipped);
    EXPECT_EQ(waited.wait_seconds > 0, group->rank() == 1);
    trainer->close();
  });
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {4, 4}}));
}

TEST_P(Saving, OneSlotIsEnough) {
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings(60, 1));
    for (int32_t step = 1; step <= 7; ++step) trainer.save(step, step, {step % 3 == 0});
    EXPECT_EQ(machine.slots().size(), GetParam() ? 2 : 0);
    trainer->close();
  });
  EXPECT_EQ(committed(store), (Steps{{3, 3}, {6, 6}, {7, 7}}));
}

TEST_P(Saving, WithoutLocksTheOlderOfTwoLiveJobsIsStoppedAtItsCommit) {
  store->grant_all_locks();
  Trainer older(store, lone_group(), settings());
  older->wait(*older.save(1, 1).future);
  Trainer newer(store, lone_group(), {});
  EXPECT_EQ(newer.restore(), 1);
  older.save(2, 2);
  EXPECT_THAT(error_of([&] { older->close(); }), HasSubstr("another job has taken over"));
  newer.save(2, 12);
  newer->close();
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {2, 12}}));
}

TEST(Retention, CountsOnlyWholeStepsAndLeavesOtherFiles) {
  const auto store = std::make_shared<FaultStore>();
  Trainer trainer(store, lone_group(), {nullptr, {2}});
  for (const int32_t step : {1, 2}) trainer.save(step, step);
  trainer->wait();
  write_text(*store, folder_of(1) + "/notes.txt", "mine", Sync::kYes);
  store->remove(native::list_files(*store, folder_of(2))[0].in(folder_of(2)));
  trainer.save(3, 3);
  trainer->wait();
  EXPECT_TRUE(native::has_manifest(*store, folder_of(1)));
  trainer.save(4, 4);
  trainer->close();
  EXPECT_EQ(committed(store), (Steps{{3, 3}, {4, 4}}));
  EXPECT_THAT(store->list(folder_of(1)), ElementsAre("notes.txt"));
}

}  // namespace
}  // namespace shardkeep::testing
