// Two jobs that save to the folder of one checkpoint at the same time.
#include "../job.h"
#include "load/load.h"
#include "save/save.h"

namespace shardkeep::testing {
namespace {

constexpr const char* kFolder = "/checkpoint";

// Returns whether the save succeeded.
bool save_value(const std::shared_ptr<Store>& store, int32_t value, Replace replace) {
  OwnedState state(0);
  state.add("w", {2}, value);
  const std::string error = error_of(
      [&] { save(store, kFolder, *lone_group(), state.source(), replace, {.max_memory = kMiB}); });
  EXPECT_THAT(error,
              ::testing::AnyOf(IsEmpty(), HasSubstr("nother program"), HasSubstr("already holds")));
  return error.empty();
}

int32_t loaded_value(const std::shared_ptr<FaultStore>& store) {
  OwnedState state(0);
  const auto& w = state.add("w", {2}, -1);
  const auto copy = store->copy();
  EXPECT_THAT(
      error_of([&] { load(copy, kFolder, *lone_group(), state.receiver(), {.log = ignore_log}); }),
      IsEmpty());
  return w[0];
}

// A save that runs until just before its `stalling`-th change to storage, and waits there.
class StalledSave {
 public:
  StalledSave(const std::shared_ptr<FaultStore>& store, int32_t value, Replace replace,
              int stalling) {
    store->set_hook([this, stalling](std::string_view operation, const std::string&) {
      if (changes_storage(operation) && changes_++ == stalling) gate_.pass();
    });
    saved_ = std::async(std::launch::async, save_value, store, value, replace);
    while (!gate_.was_reached() &&
           saved_.wait_for(std::chrono::microseconds(50)) != std::future_status::ready) {
    }
    store->set_hook({});
  }
  bool has_stalled() const { return gate_.was_reached(); }
  // Lets it go on. Returns whether it succeeded.
  bool finish() {
    gate_.open();
    return saved_.get();
  }

 private:
  Gate gate_;
  std::atomic<int> changes_ = 0;
  std::future<bool> saved_;
};

// Job 1 overwrites, and job 2 overtakes it. Returns which of them had so many changes to make.
std::pair<bool, bool> overtake(Replace second_replaces, int first_stalls, int second_stalls) {
  SCOPED_TRACE(fmt::format("stalled at {} and {}", first_stalls, second_stalls));
  const auto store = std::make_shared<FaultStore>();
  store->grant_all_locks();
  const bool has_old = second_replaces == Replace::kYes;
  EXPECT_TRUE(!has_old || save_value(store, 0, Replace::kNo));
  StalledSave first(store, 1, Replace::kYes, first_stalls);
  StalledSave second(store, 2, second_replaces, second_stalls);
  const bool first_saved = first.finish();
  // The second job may die here.
  if (has_old || first_saved) {
    EXPECT_GE(loaded_value(store), first_saved ? 1 : 0);
  }
  const bool second_saved = second.finish();
  if (has_old || first_saved || second_saved) {
    const int32_t value = loaded_value(store);
    EXPECT_TRUE(value == 0 ? !first_saved && !second_saved
                           : (value == 1 ? first_saved : value == 2 && second_saved))
        << value;
  }
  EXPECT_TRUE(save_value(store, 3, Replace::kYes));
  EXPECT_EQ(loaded_value(store), 3);
  return {first.has_stalled(), second.has_stalled()};
}

TEST(Overwriting, TwoJobsLeaveACompleteCheckpointWhereverOneOvertakesTheOther) {
  const int stride = is_full_sweep() ? 1 : 3;
  for (const Replace replace : {Replace::kYes, Replace::kNo}) {
    int trials = 0;
    std::pair stalled{true, true};
    for (int first = 0; stalled.first && !HasFailure(); first += stride) {
      int second = 0;
      do {
        stalled = overtake(replace, first, second);
        second += stride;
        ++trials;
      } while (stalled.second && !HasFailure());
    }
    EXPECT_GT(trials * stride * stride, 200);
  }
}

TEST(Overwriting, ALoadThatItOvertakesSaysSoAndReportsNoDamage) {
  const auto store = std::make_shared<FaultStore>();
  ASSERT_TRUE(save_value(store, 1, Replace::kNo));
  store->set_hook([&](std::string_view, const std::string& path) {
    if (!path.ends_with(".meta")) return;
    store->set_hook({});
    EXPECT_TRUE(save_value(store, 2, Replace::kYes));
  });
  OwnedState state(0);
  state.add("w", {2}, -1);
  EXPECT_THAT(
      error_of([&] { load(store, kFolder, *lone_group(), state.receiver(), {.log = ignore_log}); }),
      HasSubstr("was overwritten while it was being loaded"));
  EXPECT_EQ(loaded_value(store), 2);
}

}  // namespace
}  // namespace shardkeep::testing
