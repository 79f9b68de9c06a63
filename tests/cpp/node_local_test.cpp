// Runs whose machines each have a disk of their own.
#include <numeric>

#include "fleet.h"
#include "native/commit.h"
#include "save/save.h"
#include "tools/survey.h"

namespace shardkeep::testing {
namespace {

using ::testing::_;
using ::testing::FieldsAre;

class NodeLocal : public ::testing::Test {
 protected:
  void SetUp() override { fleet.settings.node_local = true; }

  void train(const Seating& seating, const std::vector<int32_t>& steps) {
    fleet.run(seating, [&](Trainer& trainer, Group&) {
      trainer.restore();
      for (const int32_t step : steps) trainer.save(step, step);
      trainer->close();
    });
  }

  // Saves a step, and loses all memory before the commit is established.
  void seal(const Seating& seating, int32_t step) {
    fleet.run(seating, [&](Trainer& trainer, Group&) {
      trainer.restore();
      trainer.save(step, step);
      trainer->wait();
    });
    for (const size_t machine : seating) fleet.replace(machine);
  }

  void reboot(size_t machine, const std::shared_ptr<FaultStore>& disk) {
    fleet.replace(machine);
    disks.at(machine) = disk;
  }
  void wipe(size_t machine) { reboot(machine, std::make_shared<FaultStore>()); }

  std::array<std::shared_ptr<FaultStore>, 3> disks = {std::make_shared<FaultStore>(),
                                                      std::make_shared<FaultStore>(),
                                                      std::make_shared<FaultStore>()};
  Fleet fleet{[this](size_t machine) { return disks.at(machine); }};
};

TEST_F(NodeLocal, EachDiskKeepsTheSameStepsAndAnyLayoutRestoresThem) {
  fleet.settings.retention = {2};
  train({0, 0, 1, 2}, {1, 2, 3, 4});
  for (const auto& disk : disks) {
    EXPECT_THAT(steps_in(*disk), ElementsAre(3, 4));
    EXPECT_EQ(native::list_steps(*disk, kRun).size(), 2);
  }
  for (const Seating& seating : {Seating{0, 0, 1, 2}, {2, 1, 0}, {1, 2, 2, 0}})
    EXPECT_THAT(fleet.resume(seating), FieldsAre(4, "storage", IsEmpty()));
}

TEST_F(NodeLocal, StepsAreCommittedAndPrunedWhileTheJobRuns) {
  fleet.settings.retention = {1};
  fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
    for (const int32_t step : {1, 2}) {
      trainer.save(step, step);
      trainer->wait();
    }
    const auto is_done = [&] {
      return steps_in(*disks.at(static_cast<size_t>(group.rank()))) == std::vector<int64_t>{2};
    };
    for (int32_t step = 3; on_any_rank(group, "test", !is_done()); ++step) {
      ASSERT_LT(step, 10000);
      trainer.save(step, step, {kToMemory});
    }
  });
}

TEST_F(NodeLocal, AMissingMachineIsNamedAndNothingIsLostWhenItReturns) {
  train({0, 1, 1, 2}, {1, 2});
  EXPECT_THAT(fleet.resume({0, 2}).warnings,
              AllOf(HasSubstr("step 2 is damaged"), HasSubstr("has the files of ranks 1-2"),
                    HasSubstr("which were saved on")));
  EXPECT_THAT(fleet.resume({0, 1, 2}), FieldsAre(2, "storage", IsEmpty()));
}

TEST_F(NodeLocal, ANewMachineAtRankZeroDoesNotTakeTheRunForANewOne) {
  train({1, 2}, {1});
  EXPECT_THAT(fleet.resume({0, 1, 2}), FieldsAre(1, "storage", IsEmpty()));
  train({0, 1, 2}, {2});
  EXPECT_THAT(fleet.resume({2, 0, 1}), FieldsAre(2, "storage", IsEmpty()));
  wipe(0);
  EXPECT_THAT(fleet.resume({0, 1, 2}), FieldsAre(1, "storage", HasSubstr("files of rank 0")));
}

TEST_F(NodeLocal, AWipedMachineIsRestoredFromReplicasAndItsFilesAreWrittenAgain) {
  fleet.settings.replicas = 1;
  fleet.run({0, 1, 2}, [&](Trainer& trainer, Group&) {
    for (const int32_t step : {1, 2}) trainer.save(step, step);
    trainer->wait();
  });
  wipe(1);
  EXPECT_THAT(fleet.resume({0, 1, 2}), FieldsAre(2, "memory", _));
  for (size_t machine = 0; machine < disks.size(); ++machine) fleet.replace(machine);
  EXPECT_THAT(fleet.resume({0, 1, 2}), FieldsAre(2, "storage", IsEmpty()));
}

TEST_F(NodeLocal, AStepThatAgentsHaveRescuedOutlivesTheMemory) {
  fleet.run({0, 1}, [&](Trainer& trainer, Group&) { trainer.save(5, 5, {kToMemory}); });
  for (const size_t machine : {0, 1}) {
    EXPECT_TRUE(fleet.machine(machine).stop_agents());
    reboot(machine, disks.at(machine)->after_power_cut([] { return false; }));
  }
  EXPECT_THAT(fleet.resume({1, 0}), FieldsAre(5, "storage", _));
}

TEST_F(NodeLocal, ARestoreWithoutAMachineLosesNoSealedStep) {
  for (const int32_t step : {1, 2}) {  // The first is all that the run has.
    seal({0, 1, 2}, step);
    for (const Seating& seating : {Seating{0, 2}, {2, 0}}) {
      EXPECT_THAT(fleet.resume(seating).warnings,
                  HasSubstr(step == 1 ? "2 of the 3 node-local folders" : "files of rank 1"));
    }
    EXPECT_THAT(fleet.resume({0, 1, 2}), FieldsAre(step, "storage", IsEmpty()));
  }
}

TEST_F(NodeLocal, AFirstSaveThatWasCutShortLeavesANewRun) {
  seal({0, 1}, 1);
  native::remove_files(*disks[1], folder_of(1), [](const native::FileName&) { return true; });
  EXPECT_THAT(fleet.resume({0, 1}), FieldsAre(0, "", _));
}

TEST_F(NodeLocal, ASealedStepIsShownAndLoadedAsTheNewest) {
  train({0, 1}, {1});
  seal({0, 1}, 2);
  EXPECT_EQ(survey_run(*disks[1], kRun).back().state, "sealed");
  for (const std::string& path : {std::string(kRun), folder_of(2)}) {
    run_ranks(2, [&](const std::shared_ptr<Group>& group) {
      OwnedState state(group->rank());
      const auto& part = state.add("b", {3}, -1);
      EXPECT_EQ(load(disks.at(static_cast<size_t>(group->rank())), path, *group, state.receiver(),
                     {.strict = false, .log = ignore_log, .node_local = true})
                    .step,
                2);
      EXPECT_THAT(part, ElementsAre(2, 2, 2));
    });
  }
}

TEST_F(NodeLocal, AMachineThatComesBackDoesNotBringBackWhatWasGivenUp) {
  train({0, 1}, {1});
  seal({0, 1, 2}, 2);
  EXPECT_EQ(fleet.resume({0, 1}).value, 1);
  for (const size_t machine : {0, 1})
    EXPECT_GT(read_generation(*disks.at(machine), kRun).value_or(Generation()).number,
              read_generation(*disks[2], kRun).value_or(Generation()).number);
  EXPECT_EQ(fleet.resume({0, 1, 2}).value, 1);
}

TEST_F(NodeLocal, FilesThatGoBeforeTheCommitFailTheSaveAndCostNoEarlierStep) {
  fleet.settings.retention = {1};
  train({0, 1}, {1});
  for (const native::Role role : {native::Role::kData, native::Role::kReceipt}) {
    fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
      trainer.restore(1);
      trainer.save(2, 2);
      trainer->wait();
      on_first_rank(group, [&] {
        native::remove_files(*disks[1], folder_of(2),
                             [&](const native::FileName& file) { return file.role == role; });
      });
      EXPECT_THAT(error_of([&] { trainer->close(); }), HasSubstr("step 2 was not saved"));
    });
    for (const size_t machine : {0, 1}) fleet.replace(machine);
    EXPECT_EQ(fleet.resume({0, 1}).value, 1);
  }
}

TEST_F(NodeLocal, TheSaveAtWhichAJobStopsIsCommitted) {
  fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
    EXPECT_TRUE(trainer.save(1, 1, {.persist = false, .stop = group.rank() == 1}).stop);
    for (const size_t machine : {0, 1}) EXPECT_THAT(steps_in(*disks.at(machine)), ElementsAre(1));
  });
}

TEST_F(NodeLocal, AfterALossTheRestoredStepIsWholeOnDiskAndTheBestIsOneThatLoads) {
  fleet.settings.replicas = 1;
  fleet.settings.retention = {1, {}, Best{"loss"}};
  fleet.run({0, 1}, [&](Trainer& trainer, Group&) {
    trainer.save(1, 1, {.metrics = {{"loss", 0.1}}});
    trainer.restore();  // Establishes that commit.
    trainer.save(2, 2, {kToMemory});
    trainer->wait();
  });
  wipe(1);
  fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
    EXPECT_EQ(trainer.restore(), 2);
    EXPECT_EQ(trainer.warnings.find("step 1 is quarantined") != std::string::npos,
              group.rank() == 0);
    EXPECT_THAT(steps_in(*disks.at(static_cast<size_t>(group.rank()))), ElementsAre(2));
  });
  for (const size_t machine : {0, 1}) fleet.replace(machine);
  EXPECT_THAT(fleet.resume({0, 1}), FieldsAre(2, "storage", IsEmpty()));
}

TEST_F(NodeLocal, ARollbackHoldsOnEveryDisk) {
  train({0, 1}, {1, 2, 3});
  EXPECT_EQ(fleet.resume({0, 1}, 1).value, 1);
  EXPECT_EQ(fleet.resume({1, 0}).value, 1);
  fleet.run({1, 0}, [&](Trainer& trainer, Group&) {
    trainer.restore();
    trainer.save(2, 12);
    trainer.save(2, 22, {.replace = Replace::kYes});
    trainer->close();
  });
  EXPECT_THAT(fleet.resume({0, 1}), FieldsAre(22, "storage", IsEmpty()));
}

TEST_F(NodeLocal, AFullDiskFailsTheSaveOnAllRanksAndCostsNoEarlierStep) {
  fleet.settings.retention = {1};
  train({0, 1}, {1});
  disks[1]->set_hook([](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.ends_with(".safetensors")) fail(Fault::kIo, "No space left");
  });
  fleet.run({0, 1}, [&](Trainer& trainer, Group&) {
    trainer.restore();
    trainer.save(2, 2);
    EXPECT_THAT(error_of([&] { trainer->close(); }), HasSubstr("No space left"));
  });
  for (const size_t machine : {0, 1}) fleet.replace(machine);
  EXPECT_EQ(fleet.resume({0, 1}).value, 1);
}

// The power of both machines is cut before each change to either disk.
TEST_F(NodeLocal, APowerCutAtAnyMomentLeavesTheLastStepThatWasWaitedFor) {
  struct Cut {
    std::array<std::shared_ptr<FaultStore>, 2> disks;
    int32_t promised;
  };
  std::vector<Cut> cuts;
  std::mutex mutex;
  Random random(8);
  std::atomic<int32_t> promised = 0;
  const auto cut = [&](std::string_view operation, const std::string&) {
    if (!changes_storage(operation)) return;
    const std::scoped_lock lock(mutex);
    const auto lucky = [&] { return random.chance(2); };
    const int32_t step = promised;
    // Every change passes here first, so at most one for each thread falls between these two.
    cuts.push_back({{disks[0]->after_power_cut(lucky), disks[1]->after_power_cut(lucky)}, step});
  };
  for (const auto& disk : disks) disk->set_hook(cut);
  fleet.settings.retention = {1};
  fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
    for (const int32_t step : {1, 2, 3}) {
      trainer.save(step, step);
      trainer->wait();
      on_first_rank(group, [&] { promised = step; });
    }
    trainer->close();
  });
  for (const size_t machine : {0, 1}) fleet.replace(machine);
  ASSERT_GT(cuts.size(), 100);
  for (const Cut& one : cuts) {
    run_ranks(2, [&](const std::shared_ptr<Group>& group) {
      Trainer trainer(one.disks.at(static_cast<size_t>(1 - group->rank())), group,
                      {.node_local = true});
      EXPECT_GE(trainer.restore(), one.promised);
      trainer->close();
    });
  }
}

TEST_F(NodeLocal, OneCheckpointIsSavedAndLoadedAndAMissingPartIsNamed) {
  constexpr int64_t kSize = 3 * kMiB;  // A part takes several rounds to fetch.
  const auto part_of = [](OwnedState& state, const Group& group, int64_t size) -> auto& {
    const int64_t count = size / group.size();
    return state.add("w", {size}, ByHand{{{{group.rank() * count}, {count}}}}, {count}, -1);
  };
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    OwnedState state(group->rank());
    auto& part = part_of(state, *group, 2 * kSize);
    std::iota(part.begin(), part.end(), group->rank() * kSize);
    save(disks.at(static_cast<size_t>(group->rank())), "/one", *group, state.source(), Replace::kNo,
         {}, "", {}, true);
  });
  const auto load_on = [&](const Seating& seating, const std::string& error) {
    run_ranks(static_cast<int>(seating.size()), [&](const std::shared_ptr<Group>& group) {
      OwnedState state(group->rank());
      const auto& part = part_of(state, *group, 2 * kSize);
      const std::string problem = error_of([&] {
        load(disks.at(seating[static_cast<size_t>(group->rank())]), "/one", *group,
             state.receiver(), {.log = ignore_log, .node_local = true});
        std::vector<int32_t> expected(part.size());
        std::iota(expected.begin(), expected.end(), group->rank() * std::ssize(part));
        EXPECT_TRUE(part == expected);
      });
      EXPECT_EQ(problem.empty(), error.empty()) << problem;
      EXPECT_THAT(problem, HasSubstr(error));
    });
  };
  load_on({2, 1, 0}, "");
  load_on({0, 2}, "rank-00001");
}

}  // namespace
}  // namespace shardkeep::testing
