// What becomes of snapshots in memory when their trainers die, on one machine and on several.
#include "job.h"

namespace shardkeep::testing {
namespace {

class Rescues : public ::testing::Test {
 protected:
  // With two machines, the first has the first half of the ranks.
  Settings settings(const Group& group, int machines) {
    return {group.rank() * machines / group.size() == 0 ? &a : &b, {2}};
  }

  // Persists step 1, saves steps 2 and 3 to memory, and dies after `last_act`.
  void crash(int ranks, int machines, const std::function<void()>& last_act = [] {}) {
    run_ranks(ranks, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(store, group, settings(*group, machines));
      trainer.save(1, 1);
      trainer->wait();
      for (const int32_t step : {2, 3}) trainer.save(step, step, {kToMemory});
      on_first_rank(*group, last_act);
    });
  }

  // As if the rank had died in the middle of a persistent save.
  static void relabel(const SlotView& view) {
    const std::string index(view.slot->index(view.header));
    view.slot->try_clear();
    view.slot->begin(view.header, "", index, PersistFlags{.awaited = true});
  }

  static void ask_to_persist(const SlotView& view) {
    view.slot->request(view.status.serial, {.awaited = true});
  }

  static std::string failure_of(const SlotView& view) {
    eventually([&] { return view.slot->status().stage == Stage::kDone; });
    return view.slot->report().message;
  }

  void fill_disk() const {
    store->set_hook([](std::string_view operation, const std::string& path) {
      if (operation == "write") fail(Fault::kIo, "cannot write {}: No space left on device", path);
    });
  }

  bool comes_to_have(int64_t step) const {
    return eventually([&] { return native::has_manifest(*store, folder_of(step)); });
  }

  // The value, and where it came from, or the warnings of rank 0. The job then closes.
  std::tuple<int32_t, std::string, std::string> resume(int ranks, int machines,
                                                       const Network& network = {}) {
    std::tuple<int32_t, std::string, std::string> result;
    run_ranks(
        ranks,
        [&](const std::shared_ptr<Group>& group) {
          Trainer trainer(store, group, settings(*group, machines));
          const int32_t value = trainer.restore();
          if (group->rank() == 0) result = {value, trainer.source, trainer.warnings};
          trainer->close();
        },
        network);
    return result;
  }

  const std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
  Machine a{store};
  Machine b{store};
};

using ::testing::_;
using ::testing::FieldsAre;

TEST_F(Rescues, TheNewestWholeStepIsCommittedAndTakesNoOtherStepsPlace) {
  for (const int32_t step : {10, 20, 21, 22, 23}) {
    run_ranks(2, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(store, group, settings(*group, 1));
      trainer.restore();
      trainer.save(step, step, {step % 10 == 0});
      run_collectively(*group, "test", [] {});
    });
    EXPECT_TRUE(comes_to_have(step));
  }
  a.stop_agents();
  EXPECT_EQ(committed(store), (Steps{{10, 10}, {20, 20}, {22, 22}, {23, 23}}));
  EXPECT_TRUE(a.is_empty());
}

TEST_F(Rescues, ATornSnapshotGivesWayToTheOneBefore) {
  crash(3, 1, [&] { tear(a.slot_of(1, 3)); });
  EXPECT_TRUE(comes_to_have(2));
  EXPECT_THAT(resume(3, 1),
              FieldsAre(2, "memory", HasSubstr("no complete snapshot of it from rank 1")));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {2, 2}}));
}

TEST_F(Rescues, AnyNumberOfRanksRestoresFromMemoryEvenIfStorageIsFull) {
  crash(3, 1, [&] { fill_disk(); });
  for (const int ranks : {1, 4, 2, 3}) {
    run_ranks(ranks, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(store, group, settings(*group, 1));
      EXPECT_EQ(trainer.restore(), 3);
      EXPECT_EQ(trainer.source, "memory");
      EXPECT_THAT(error_of([&] { trainer.save(4, 4); }), HasSubstr("No space left"));
    });
  }
  {
    Trainer trainer(store, lone_group(), {&a});
    EXPECT_THAT(error_of([&] { trainer.restore(1); }), HasSubstr("has to reach storage"));
    trainer->close();
  }
  EXPECT_FALSE(a.stop_agents());
  EXPECT_FALSE(a.is_empty());  // They go only once they are persisted.
  store->set_hook({});
  EXPECT_THAT(resume(2, 1), FieldsAre(3, "memory", _));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {3, 3}}));
}

TEST_F(Rescues, TheRestoredSnapshotIsKeptUntilTheNewJobHasOneOfItsOwn) {
  crash(4, 1, [&] {
    store->set_hook([](std::string_view operation, const std::string& path) {
      if (operation == "write" && path.ends_with("safetensors")) fail(Fault::kIo, "No space left");
    });
  });
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings(*group, 1));
    EXPECT_EQ(trainer.restore(), 3);
    trainer->wait();
    trainer.save(4, 4, {kToMemory});
    on_first_rank(*group, [&] { tear(a.slot_of(0, 4)); });
  });
  store->set_hook({});
  EXPECT_THAT(resume(3, 1), FieldsAre(3, "memory", _));
}

TEST_F(Rescues, ADamagedSnapshotIsNamedAndNeverCommitted) {
  crash(2, 1, [&] { flip_bit(a.slot_of(1, 3)); });
  EXPECT_THAT(resume(2, 1), FieldsAre(2, "memory", HasSubstr("step 3 is damaged in memory")));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {2, 2}}));
}

TEST_F(Rescues, ASnapshotThatIsDamagedAfterItsCommitIsReadFromStorage) {
  crash(2, 1);
  EXPECT_TRUE(comes_to_have(3));
  flip_bit(a.slot_of(1, 3));
  EXPECT_THAT(resume(2, 1),
              FieldsAre(3, "storage", AllOf(HasSubstr("damaged in memory"), HasSubstr("'w'"))));
}

TEST_F(Rescues, AStepThatHasLostAFileIsWrittenAgainFromMemory) {
  crash(2, 1);
  EXPECT_TRUE(
      eventually([&] { return a.slot_of(0, 3).status.stage == Stage::kDone && comes_to_have(3); }));
  for (const native::FileName& file : native::list_files(*store, folder_of(3))) {
    if (file.role == native::Role::kIndex) store->remove(file.in(folder_of(3)));
  }
  EXPECT_THAT(resume(2, 1), FieldsAre(3, "memory", HasSubstr("is missing")));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {3, 3}}));
}

TEST_F(Rescues, MemoryIsNotRestoredOnceTheRunHasGoneOnElsewhere) {
  Gate gate;
  crash(2, 1, [&] {
    store->set_hook([&](std::string_view operation, const std::string& path) {
      if (operation == "make_folder" && path == folder_of(3)) gate.pass();
    });
  });
  Trainer elsewhere(store, lone_group(), {});
  EXPECT_EQ(elsewhere.restore(), 1);
  elsewhere.save(2, 12);
  elsewhere->close();
  gate.open();
  EXPECT_THAT(resume(2, 1), FieldsAre(12, "storage", _));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {2, 12}}));
}

TEST_F(Rescues, NodesWithNoLinksCommitThroughStorageAndReadWhatTheyHaveFromMemory) {
  crash(4, 2);
  EXPECT_TRUE(comes_to_have(3));
  // The second machine lacks the replica, which rank 0 wrote.
  EXPECT_THAT(resume(4, 2, {.has_links = false}), FieldsAre(3, "memory and storage", IsEmpty()));
}

TEST_F(Rescues, NodesThatHaveDifferentStepsSettleOnTheOneThatAllHave) {
  crash(4, 2, [&] {
    for (const int rank : {2, 3}) b.slot_of(rank, 3).slot->try_clear();
  });
  EXPECT_TRUE(comes_to_have(2));
  EXPECT_THAT(resume(4, 2), FieldsAre(2, _, _));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {2, 2}}));
  EXPECT_EQ(native::list_steps(*store, kRun).size(), 2);  // The half of step 3 is gone.
}

TEST_F(Rescues, ADeathInAPersistentSaveOnOneNodeLeavesTheStepBeforeOnAll) {
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings(*group, 2));
    for (const int32_t step : {1, 2}) trainer.save(step, step, {kToMemory});
    on_first_rank(*group, [&] {
      relabel(b.slot_of(1, 2));
      ask_to_persist(a.slot_of(0, 2));
    });
    if (group->rank() == 0) {
      EXPECT_THAT(failure_of(a.slot_of(0, 2)),
                  HasSubstr("rank 1 failed: its snapshot was not finished"));
    }
  });
  EXPECT_TRUE(a.stop_agents() && b.stop_agents());
  EXPECT_EQ(committed(store), (Steps{{1, 1}}));
  EXPECT_TRUE(a.is_empty() && b.is_empty());
}

TEST_F(Rescues, AnAgentStopsByTheDeadlineThoughAllOfStorageHangs) {
  const auto gate = std::make_shared<Gate>();
  {
    Trainer trainer(store, lone_group(), {&a, {}, 0.2});
    trainer.save(1, 1, {kToMemory});
    store->set_hook([gate](std::string_view, const std::string&) { gate->pass(); });
  }
  EXPECT_FALSE(a.stop_agents());
  EXPECT_FALSE(a.is_empty());
  gate->open();
}

TEST_F(Rescues, ANodeThatIsLostAfterWritingItsPartCostsNoStep) {
  crash(2, 2, [&] {
    store->set_hook([](std::string_view operation, const std::string& path) {
      if (operation == "create" && path.find("/rank-00000") != std::string::npos)
        fail(Fault::kIo, "down");
    });
  });
  EXPECT_FALSE(a.stop_agents());
  EXPECT_TRUE(b.stop_agents());
  EXPECT_TRUE(b.is_empty());
  store->set_hook({});
  EXPECT_THAT(resume(2, 2), FieldsAre(3, _, _));
}

TEST_F(Rescues, StoppingOneAgentOfALiveJobCommitsTheNewestStepOnAllNodes) {
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, settings(*group, 2));
    trainer.save(1, 1, {kToMemory});
    on_first_rank(*group, [&] {
      EXPECT_TRUE(b.stop_agents());
      EXPECT_TRUE(comes_to_have(1));
    });
    trainer.save(1, 11);  // It was the user's to save again.
    trainer.save(2, 2);
    trainer->close();
  });
  EXPECT_EQ(committed(store), (Steps{{1, 11}, {2, 2}}));
}

TEST_F(Rescues, ARankIsNotLeftWaitingForOneThatHasDiedOnItsNode) {
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    Trainer trainer(store, group, {&a, {}, 3600});
    for (const int32_t step : {1, 2}) trainer.save(step, step, {kToMemory});
    on_first_rank(*group, [&] {
      a.slot_of(1, 2).slot->try_clear();  // It had not begun its copy.
      ask_to_persist(a.slot_of(0, 2));
    });
    if (group->rank() == 1) return;
    EXPECT_THAT(failure_of(a.slot_of(0, 2)), HasSubstr("rank 1 had not written"));
    EXPECT_TRUE(comes_to_have(1));
  });
}

TEST_F(Rescues, AReceiptThatAPowerCutHasEmptiedIsNoFailureOfAnotherMachine) {
  crash(2, 2, [&] {
    const SaveAttempt target = b.slot_of(1, 3).header.target;
    store->make_folder(target.folder());
    const native::FileName receipt{native::Role::kReceipt, 1, target.attempt};
    write_text(*store, receipt.in(target.folder()), "", Sync::kYes);
    EXPECT_TRUE(a.stop_agents());
    EXPECT_TRUE(b.stop_agents());
  });
  EXPECT_TRUE(committed(store).contains(3));
}

}  // namespace
}  // namespace shardkeep::testing
