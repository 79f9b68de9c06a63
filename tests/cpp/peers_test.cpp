// Restores from the memory of other machines, with and without replicas, on shared storage.
#include "agent/clean.h"
#include "fleet.h"

namespace shardkeep::testing {
namespace {

using ::testing::_;
using ::testing::FieldsAre;

class Peers : public ::testing::Test {
 protected:
  // Persists step 1, saves steps 2 and 3 to memory, and dies. Storage takes no tensors meanwhile.
  void crash(const Seating& seating, const std::function<void()>& last_act = [] {}) {
    fleet.run(seating, [&](Trainer& trainer, Group& group) {
      trainer.save(1, 1);
      trainer->wait();
      for (const int32_t step : {2, 3}) trainer.save(step, step, {kToMemory});
      trainer->wait();
      on_first_rank(group, [&] {
        is_full = true;
        last_act();
      });
    });
  }

  // Restores, and dies.
  Resumed peek(const Seating& seating) {
    Resumed resumed;
    fleet.run(seating, [&](Trainer& trainer, Group& group) {
      const int32_t value = trainer.restore();
      if (group.rank() == 0) resumed = {value, trainer.source, trainer.warnings};
    });
    return resumed;
  }

  void SetUp() override {
    store->set_hook([this](std::string_view operation, const std::string& path) {
      if (!path.ends_with(".safetensors")) return;
      if (operation == "create" && is_full) fail(Fault::kIo, "No space left");
      if (operation == "read") ++data_reads;
    });
  }

  std::atomic<bool> is_full = false;
  std::atomic<int> data_reads = 0;
  const std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
  Fleet fleet{[this](size_t) { return store; }};
};

TEST_F(Peers, RanksThatHaveMovedOrChangedInNumberRestoreFromMemory) {
  crash({0, 0, 1, 1});
  data_reads = 0;
  for (const Seating& seating : {Seating{0, 0, 1, 1}, {1, 0, 1, 0}, {1, 0}, {2, 1, 0}})
    EXPECT_THAT(peek(seating), FieldsAre(3, "memory", _));
  EXPECT_EQ(data_reads, 0);
}

TEST_F(Peers, WithNoReplicaALostMachineCostsTheStepsSinceTheCommit) {
  crash({0, 1, 2});
  fleet.replace(1);
  EXPECT_THAT(peek({0, 1, 2}), FieldsAre(1, "storage", HasSubstr("snapshot of it from rank 1")));
}

TEST_F(Peers, AnyOneMachineIsReplacedFromItsReplicasWithNoReadOfStorage) {
  fleet.settings.replicas = 1;
  const Seating seating = {0, 0, 1, 2};
  crash(seating);
  int32_t step = 3;
  for (const size_t lost : {0, 1, 2, 0}) {
    fleet.replace(lost);
    data_reads = 0;
    fleet.run(seating, [&](Trainer& trainer, Group&) {
      EXPECT_EQ(trainer.restore(), step);
      EXPECT_EQ(trainer.source, "memory");
      trainer.save(step + 1, step + 1, {kToMemory});
      error_of([&] { trainer->wait(); });
    });
    EXPECT_EQ(data_reads, 0);
    ++step;
  }
}

TEST_F(Peers, TwoReplicasOutliveTwoMachinesAndCloseCommitsTheirStep) {
  fleet.settings.replicas = 2;
  crash({0, 1, 2});
  fleet.replace(0);
  fleet.replace(2);
  is_full = false;
  EXPECT_THAT(fleet.resume({3, 1}), FieldsAre(3, "memory", _));
  EXPECT_EQ(committed(store), (Steps{{1, 1}, {3, 3}}));
  EXPECT_TRUE(fleet.machine(1).stop_agents());
  EXPECT_TRUE(fleet.machine(1).is_empty());
}

TEST_F(Peers, AReplicaThatIsTornOrDamagedGivesWayToTheStepBefore) {
  fleet.settings.replicas = 1;
  for (const auto spoil : {tear, flip_bit}) {
    is_full = false;
    fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
      const int32_t done = trainer.restore();
      for (const int32_t step : {done + 1, done + 2}) trainer.save(step, step, {kToMemory});
      trainer->wait();
      on_first_rank(group, [&] {
        is_full = true;
        spoil(fleet.machine(0).slot_of(1, done + 2));
      });
    });
    fleet.replace(1);
    EXPECT_THAT(peek({0, 1}), FieldsAre(spoil == tear ? 1 : 2, "memory", HasSubstr("step")));
  }
}

TEST_F(Peers, ASnapshotThatIsDamagedOnAnotherMachineIsNeverLoaded) {
  crash({0, 1}, [&] { flip_bit(fleet.machine(1).slot_of(1, 3)); });
  EXPECT_THAT(peek({1, 0}), FieldsAre(2, "memory", HasSubstr("step 3 is damaged in memory")));
}

TEST_F(Peers, AReplicaThatArrivesDamagedIsAWarningAndIsNotKept) {
  fleet.settings.replicas = 1;
  fleet.network.tamper = [](std::span<std::byte> bytes) {
    if (std::ssize(bytes) >= kIoAlignment) bytes[9] ^= std::byte{1};
  };
  fleet.run({0, 1}, [&](Trainer& trainer, Group& group) {
    trainer.save(1, 1, {kToMemory});
    trainer->wait();
    EXPECT_THAT(trainer.warnings, HasSubstr("has arrived damaged"));
    on_first_rank(group, [&] { EXPECT_FALSE(fleet.machine(0).slot_of(1, 1).is_complete()); });
    trainer->close();
  });
  EXPECT_EQ(committed(store), (Steps{{1, 1}}));
}

TEST_F(Peers, ARollbackKeepsTheStepThatOnlyReplicasHave) {
  fleet.settings.replicas = 1;
  crash({0, 1});
  fleet.replace(1);
  is_full = false;
  EXPECT_THAT(fleet.resume({0, 1}, 1), FieldsAre(1, _, HasSubstr("step 3 is superseded")));
  EXPECT_THAT(fleet.resume({0, 1}, 3), FieldsAre(3, "storage", _));
}

TEST_F(Peers, ARestoreInALiveJobKeepsTheReplicas) {
  fleet.settings.replicas = 1;
  is_full = true;
  fleet.run({0, 1}, [&](Trainer& trainer, Group&) {
    trainer.save(1, 1, {kToMemory});
    EXPECT_EQ(trainer.restore(), 1);
  });
  fleet.replace(1);
  EXPECT_THAT(peek({0, 1}), FieldsAre(1, "memory", _));
}

TEST_F(Peers, CleaningKeepsAReplicaThatStorageCannotStandInFor) {
  fleet.settings.replicas = 1;
  crash({0, 1});
  fleet.replace(1);
  // A write of the agent's that is refused as the cleaning begins would be given as the reason.
  EXPECT_FALSE(fleet.machine(0).stop_agents());
  is_full = false;
  Node node(SharedFolder::open(Node::path_for(fleet.machine(0).shared_memory(), kRun)));
  const Cleaning cleaning = clean(store, node, {});
  EXPECT_EQ(cleaning.result, Cleaning::Result::kKept);
  EXPECT_THAT(cleaning.problem, HasSubstr("its replica of rank 1"));
  EXPECT_EQ(peek({0, 1}).value, 3);
}

TEST_F(Peers, ReplicasNeedOtherMachinesLinksAndTwoSlots) {
  fleet.settings.replicas = 2;
  EXPECT_THAT(fleet.resume({0, 0, 1}).warnings, HasSubstr("each snapshot gets 1 replica"));
  EXPECT_THAT(fleet.resume({0, 0}).warnings, HasSubstr("the job has 1 machine"));
  EXPECT_THAT(error_of([&] { Trainer(store, lone_group(), {.slots = 1, .replicas = 1}); }),
              HasSubstr("needs two slots"));
  const std::array machines = {&fleet.machine(0), &fleet.machine(1)};
  const auto start = [&](const std::shared_ptr<Group>& group) {
    Settings settings{machines.at(static_cast<size_t>(group->rank()))};
    settings.replicas = 1;
    EXPECT_THAT(error_of([&] { Trainer(store, group, settings); }), HasSubstr("torch.distributed"));
  };
  run_ranks(2, start, {.has_links = false});
}

}  // namespace
}  // namespace shardkeep::testing
