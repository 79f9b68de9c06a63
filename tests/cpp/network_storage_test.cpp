// Storage that machines share across a network: writes show late, and reads are dear.
#include <numeric>

#include "fleet.h"
#include "late_store.h"
#include "save/save.h"

namespace shardkeep::testing {
namespace {

using ::testing::_;
using ::testing::FieldsAre;

class NetworkStorage : public ::testing::Test {
 protected:
  // Each rank loads all of one tensor and half of another. Returns the error.
  std::string load_replicated(int ranks, const Network& network = {}) {
    std::string problem;
    const auto work = [&](const std::shared_ptr<Group>& group) {
      OwnedState state(group->rank());
      const auto& all = state.add("all", {kSize}, -1);
      const int64_t half = kSize / 2;
      const int64_t first = group->rank() % 2 * half;
      const auto& part = state.add("halves", {kSize}, ByHand{{{{first}, {half}}}}, {half}, -1);
      const std::string own = error_of([&] {
        load(files.mount(0), "/one", *group, state.receiver(), {.log = ignore_log});
        EXPECT_TRUE(all == numbers);
        EXPECT_TRUE(std::ranges::equal(part, std::span(numbers).subspan(first, half)));
      });
      if (group->rank() == 0) problem = own;
    };
    run_ranks(ranks, work, network);
    return problem;
  }

  void save_numbers() {
    OwnedState state(0);
    std::iota(numbers.begin(), numbers.end(), 0);
    for (const char* name : {"all", "halves"})
      std::ranges::copy(numbers, state.add(name, {kSize}, 0).begin());
    save(files.server, "/one", *lone_group(), state.source(), Replace::kNo, {});
  }

  static constexpr int64_t kSize = (2 * kMiB) + 2;
  std::vector<int32_t> numbers = std::vector<int32_t>(kSize);
  LateFileSystem files{2, Seconds(0.15)};
  Fleet fleet{[this](size_t machine) { return files.mount(static_cast<int>(machine)); }};
};

TEST_F(NetworkStorage, StepsAreCommittedPrunedAndRestoredThoughWritesShowLate) {
  fleet.settings.retention = {2};
  fleet.run({0, 1}, [&](Trainer& trainer, Group&) {
    trainer.restore();
    for (const int32_t step : {1, 2, 3, 4}) trainer.save(step, step);
    trainer.save(4, 14, {.replace = Replace::kYes});
    trainer->close();
    EXPECT_THAT(trainer.warnings, ::testing::Not(HasSubstr("could not")));
  });
  EXPECT_THAT(fleet.resume({1, 0}), FieldsAre(14, "storage", IsEmpty()));
  EXPECT_EQ(committed(files.server), (Steps{{3, 3}, {4, 14}}));
  EXPECT_GT(files.stale_answers(), 0);
}

TEST_F(NetworkStorage, JobsThatFollowEachOtherAtOnceLoseNoStep) {
  for (int32_t step = 1; step <= 4; ++step) {
    fleet.run(step % 2 == 0 ? Seating{0, 1} : Seating{1, 0}, [&](Trainer& trainer, Group& group) {
      EXPECT_EQ(trainer.restore(), step - 1);
      trainer.save(step, step, {step == 2});
      run_collectively(group, "test", [] {});
    });
  }
  EXPECT_EQ(fleet.resume({0, 1}).value, 4);
  EXPECT_EQ(fleet.resume({1, 0}, 2).value, 2);
  EXPECT_EQ(fleet.resume({0, 1}).value, 2);
  EXPECT_EQ(committed(files.server).rbegin()->first, 2);
}

TEST_F(NetworkStorage, ACheckpointCanBeLoadedOnEveryRankAsSoonAsItIsSaved) {
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    const auto store = files.mount(group->rank());
    for (const int32_t value : {5, 6}) {
      OwnedState state(group->rank());
      auto& w = state.add("w", {2}, ByHand{{{{group->rank()}, {1}}}}, {1}, value);
      save(store, "/one", *group, state.source(), Replace::kYes, {});
      w[0] = 0;
      load(store, "/one", *group, state.receiver(), {.log = ignore_log});
      EXPECT_EQ(w[0], value);
    }
  });
}

TEST_F(NetworkStorage, WhatRanksHaveInCommonIsReadOnce) {
  save_numbers();
  constexpr int64_t kStored = 8 * kSize;
  for (const int ranks : {2, 3, 5}) {
    const int64_t before = files.server->bytes_read();
    EXPECT_EQ(load_replicated(ranks), "");
    EXPECT_LT(files.server->bytes_read() - before, kStored * 11 / 10);
  }
  const int64_t before = files.server->bytes_read();
  EXPECT_EQ(load_replicated(2, {.has_links = false}), "");
  EXPECT_GE(files.server->bytes_read() - before, kStored * 3 / 2);
}

TEST_F(NetworkStorage, WhatIsDamagedOnItsWayBetweenRanksIsAnError) {
  save_numbers();
  const Tamper flip = [](std::span<std::byte> bytes) { bytes.back() ^= std::byte{1}; };
  EXPECT_THAT(load_replicated(3, {.tamper = flip}), HasSubstr("have arrived damaged"));
}

TEST_F(NetworkStorage, NodeLocalIsRefused) {
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    EXPECT_THAT(error_of([&] { Trainer(files.mount(group->rank()), group, {.node_local = true}); }),
                HasSubstr("storage that machines share"));
  });
}

}  // namespace
}  // namespace shardkeep::testing
