// Loads another system's checkpoint from the machines' own disks. The readers' conformance suite
// does so for each format.
#include <numeric>

#include "disks.h"
#include "load/spread_store.h"

namespace shardkeep::testing {
namespace {

using ::testing::Each;
using ::testing::Not;

constexpr const char* kShardIndex = "model.safetensors.index.json";

std::string shard_name(int number) {
  return fmt::format("model-0000{}-of-00002.safetensors", number + 1);
}

// A folder of Hugging Face's, with one tensor in each of two shards.
class Spread : public ::testing::Test {
 protected:
  std::string shard(int number, int32_t first) const {
    std::vector<int32_t> values(static_cast<size_t>(count));
    std::iota(values.begin(), values.end(), first + number);
    const std::string header =
        fmt::format(R"({{"w{}":{{"dtype":"I32","shape":[{}],"data_offsets":[0,{}]}}}})", number,
                    count, 4 * count);
    const uint64_t size = header.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header +
           std::string(reinterpret_cast<const char*>(values.data()), 4 * values.size());
  }

  void put(size_t machine, const std::string& name, const std::string& bytes) {
    put_file(*disks[machine], join_path(folder_on(machine), name), bytes);
  }

  // Machine 0 gets the first shard, and machine 1 the second and the index.
  void save(const std::string& folder, int32_t first) {
    for (const int number : {0, 1})
      put(number, join_path(folder, shard_name(number)), shard(number, first));
    put(1, join_path(folder, kShardIndex),
        fmt::format(R"({{"weight_map":{{"w0":"{}","w1":"{}"}}}})", shard_name(0), shard_name(1)));
  }

  // Each rank loads all of w0, and its part of w1. Returns the error that all of them have.
  std::string load_from(const std::function<std::string(size_t machine)>& path_on, int32_t first) {
    const auto work = [&](size_t machine, Group& group) {
      OwnedState state(group.rank());
      const int64_t part = count / group.size();
      const auto& whole = state.add("model/w0", {count}, -1);
      const auto& own =
          state.add("model/w1", {count}, ByHand{{{{group.rank() * part}, {part}}}}, {part}, -1);
      const auto problem = capture_error([&] {
        load(disks[machine], path_on(machine), group, state.receiver(),
             {.io = {.threads = 3}, .log = ignore_log, .node_local = true});
      });
      if (problem && problem->is_inconclusive()) throw Error(*problem);
      std::vector<int32_t> expected(whole.size() + 1, -1);
      if (!problem) std::iota(expected.begin(), expected.end(), first);
      EXPECT_TRUE(std::ranges::equal(whole, std::span(expected).first(whole.size())));
      EXPECT_TRUE(std::ranges::equal(
          own,
          std::span(expected).subspan(static_cast<size_t>(1 + (group.rank() * part)), own.size())));
      if (problem) throw Error(*problem);
    };
    const std::vector<std::string> errors = errors_on(seating, work, network);
    EXPECT_THAT(errors, Each(errors[0]));
    return errors[0];
  }

  std::string load_from(const std::string& name, int32_t first = 0) {
    return load_from([&](size_t machine) { return join_path(folder_on(machine), name); }, first);
  }

  int64_t count = 12;
  Disks disks = empty_disks(3);
  std::vector<size_t> seating = {2, 0, 0, 1};
  Network network;
};

TEST_F(Spread, ThePathMayBeTheFolderOrAFileThatOneMachineHas) {
  save("model", 7);
  for (const std::string& name : std::vector<std::string>{
           "model", "model/", join_path("model", kShardIndex), join_path("model", shard_name(0))})
    EXPECT_EQ(load_from(name, 7), "") << name;
  EXPECT_THAT(load_from("other"), AllOf(HasSubstr("does not exist"), HasSubstr("other' (rank 3)")));
}

TEST_F(Spread, AllTakeTheNewestStepThatAnyMachineHas) {
  save("run/checkpoint-5", 5);
  save("run/checkpoint-10", 10);
  put(2, "run/checkpoint-2/" + shard_name(0), shard(0, 2));
  EXPECT_EQ(load_from("run", 10), "");
  put(0, "run/checkpoint-15/" + shard_name(0), shard(0, 15));
  EXPECT_THAT(load_from("run"),
              AllOf(HasSubstr("checkpoint-15"), HasSubstr("missing: '" + shard_name(1)),
                    HasSubstr("disk-0/run' (ranks 1-2)"), HasSubstr("disk-2/run' (rank 0)")));
  put(1, "run/latest", "checkpoint-5");
  EXPECT_EQ(load_from("run", 5), "");
  put(0, "run/latest", "checkpoint-10");
  EXPECT_THAT(load_from("run"), HasSubstr("latest' differ"));
}

TEST_F(Spread, FoldersOfDifferentStepsAreNotJoined) {
  for (const std::string inner : {"", "/actor"}) {
    save("checkpoint-5" + inner, 5);
    save("checkpoint-10" + inner, 10);
    const auto newest = [&](size_t machine) {
      return fmt::format("{}/checkpoint-{}{}", folder_on(machine), machine == 1 ? 5 : 10, inner);
    };
    EXPECT_THAT(load_from(newest, 0), AllOf(HasSubstr("step 10 on"), HasSubstr("step 5 on")));
  }
}

TEST_F(Spread, EveryByteOfACopyIsCompared) {
  count = 5 * kMiB;
  save("model", 1);
  put(1, "model/" + shard_name(0), shard(0, 1));
  EXPECT_EQ(load_from("model", 1), "");
  std::string& copy = disks[0]->content(folder_on(0) + "/model/" + shard_name(0));
  for (const size_t at : {size_t{9 * kMiB}, copy.size() - 1}) {
    copy[at] ^= 1;
    EXPECT_THAT(load_from("model"),
                AllOf(HasSubstr(shard_name(0) + "' differ"), HasSubstr("disk-0/model' (ranks 1-2)"),
                      HasSubstr("disk-1/model' (rank 3)")));
    copy[at] ^= 1;
  }
}

TEST_F(Spread, WhatEachMachineWritesForItselfMayDiffer) {
  save("model", 1);
  for (const size_t machine : {0, 1}) {
    put(machine, "model/rng_state.pth", std::string(machine + 1, 'x'));
    put(machine, "model/logs/events", std::to_string(machine));
    put(machine, "model/trainer_state.json",
        fmt::format(R"({{"global_step":3,"log_history":[{{"runtime":{}}}]}})", 9 + machine));
    put(machine, "model/config.json",
        fmt::format(R"({{"model_type":"x","_name_or_path":"{}"}})", folder_on(machine)));
  }
  EXPECT_EQ(load_from("model", 1), "");
  // The load does not ask for the trainer's state, but this shows the shard beside it to be stale.
  put(1, "model/trainer_state.json", R"({"global_step":2})");
  EXPECT_THAT(load_from("model"), HasSubstr("trainer_state.json' differ"));
}

TEST_F(Spread, TheIndexOfAnotherCopyOfTheModelIsNoConflictButThatOfAnotherLayoutIs) {
  save("model", 1);
  seating = {1, 0};
  const auto put_index = [&](int w0, int w1) {
    put(0, join_path("model", kShardIndex),
        fmt::format(R"({{"weight_map":{{"w1":"{}","w0":"{}"}}}})", shard_name(w1), shard_name(w0)));
  };
  put_index(2, 3);
  EXPECT_EQ(load_from("model", 1), "");
  put_index(1, 0);
  EXPECT_THAT(load_from("model"), HasSubstr("index.json' differ"));
}

TEST_F(Spread, AnErrorOfOneDiskReachesAllAndIsNeverTakenForAbsence) {
  save("run/checkpoint-5", 5);
  save("run/checkpoint-10", 10);
  put(0, "run/checkpoint-10/" + shard_name(1), shard(1, 10));
  seating = {0, 1, 2};
  int64_t query = 0;
  for (bool was_met = true; was_met; query += is_full_sweep() ? 1 : 3) {
    disks[1]->fail_queries(EIO, query, 1);
    const std::string error = load_from("run", 10);
    was_met = disks[1]->failed_queries() > 0;
    if (!error.empty()) {
      EXPECT_THAT(error, HasSubstr("Input/output error")) << "at query " << query;
    }
  }
  EXPECT_GT(query, 20);
}

TEST_F(Spread, AFileThatNoLoadNeedsMayBeUnreadable) {
  save("model", 1);
  put(0, "model/notes", "");
  disks[0]->set_hook([](std::string_view, const std::string& path) {
    if (path.ends_with("notes")) fail(Fault::kIo, "Input/output error");
  });
  EXPECT_EQ(load_from("model", 1), "");
}

TEST_F(Spread, BytesThatChangeOnTheWayAreAnError) {
  count = 48 * kKiB;
  save("model", 1);
  network.tamper = [](std::span<std::byte> bytes) {
    if (std::ssize(bytes) > 32 * kKiB) bytes.back() ^= std::byte{1};
  };
  EXPECT_THAT(load_from("model"), HasSubstr("was damaged on its way from rank"));
}

TEST_F(Spread, TheJobReadsEachByteAboutOnce) {
  count = 3 * kMiB;
  save("model", 1);
  seating = {0, 0, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2};
  std::atomic<int64_t> sent = 0;
  network.tamper = [&](std::span<std::byte> bytes) { sent += std::ssize(bytes); };
  EXPECT_EQ(load_from("model", 1), "");
  for (const size_t machine : {0, 1}) EXPECT_LT(disks[machine]->bytes_read(), 4 * count + kMiB);
  // Each rank gets w0, of which it fetches one share, and one share of w1.
  EXPECT_LT(sent, int64_t{13} * 4 * count);
}

TEST_F(Spread, RanksThatShareAFolderSendAndCompareNothing) {
  count = 48 * kKiB;
  disks.assign(3, disks[0]);
  for (const int number : {0, 1}) put(0, shard_name(number), shard(number, 1));
  network.tamper = [](std::span<std::byte>) { ADD_FAILURE() << "a rank has sent something"; };
  EXPECT_EQ(load_from([](size_t) { return folder_on(0); }, 1), "");
  EXPECT_LT(disks[0]->bytes_read(), int64_t{6} * 4 * count);  // Four times w0, and w1 once.
}

TEST_F(Spread, NoNameReachesOutOfTheFolderOnEitherSide) {
  save("a/b/model", 1);
  put(0, "a/b/config.json", "beside");
  put(0, "secret", "outside");
  put(0, "a/b/model-2/deep/secret", "outside");
  for (const auto& disk : disks) {
    disk->set_hook([](std::string_view, const std::string& path) {
      EXPECT_THAT(path, Not(HasSubstr("secret")));
    });
  }
  const auto errors = errors_on({0, 1}, [&](size_t machine, Group& group) {
    const auto census = std::make_shared<Census>(disks[machine], folder_on(machine) + "/a/b/model",
                                                 Census::Mark(), group, "test");
    const auto store = spread_store(disks[machine], census, kMiB);
    const std::string folder = census->path();
    EXPECT_EQ(read_text(*store, join_path(parent_of(folder), "config.json")), "beside");
    for (const std::string& path : {folder + "/../../../secret", folder + "/x/../../secret",
                                    folder + "-2/deep/secret", folder_on(0) + "/secret"}) {
      EXPECT_THAT(error_of([&] { store->open(path); }), HasSubstr("is outside"));
      if (machine == 0) continue;
      EXPECT_THAT(error_of([&] { census->peers().fetch(0, path, 0, {}); }),
                  AllOf(HasSubstr("on rank 0"), HasSubstr("is outside")));
    }
    run_collectively(census->peers(), "test", [] {});
  });
  EXPECT_THAT(errors, Each(""));
  put(1, join_path("a/b/model", kShardIndex), R"({"weight_map":{"w0":"../../../secret"}})");
  EXPECT_THAT(load_from("a/b/model"), HasSubstr("not in its folder"));
}

TEST_F(Spread, ManyThreadsReadAnyRangesWhileOtherRanksWait) {
  const std::vector<std::byte> bytes = Random(1).bytes(100 * kKiB);
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  for (size_t file = 0; file < 6; ++file)
    put(file % 2, fmt::format("{}/file", file), text.substr(file));
  const auto errors = errors_on(seating, [&](size_t machine, Group& group) {
    const auto census =
        std::make_shared<Census>(disks[machine], folder_on(machine), Census::Mark(), group, "test");
    const auto store = spread_store(disks[machine], census, 64 * kKiB);
    parallel_for(int64_t{30} * group.rank(), 4, [&](int64_t task, int) {
      Random random(static_cast<uint64_t>(task));
      const size_t number = random.below(6);
      const auto file = store->open(fmt::format("{}/{}/file", census->path(), number));
      const int64_t at = random.between(0, file->size());
      const int64_t size = std::min(random.between(0, 20 * kKiB), file->size() - at);
      EXPECT_TRUE(read_text(*file, at, size) ==
                  text.substr(number + static_cast<size_t>(at), static_cast<size_t>(size)));
      EXPECT_THAT(error_of([&] { read_text(*file, file->size() - 1, 2); }), HasSubstr("cut off"));
    });
    run_collectively(census->peers(), "test", [] {});
  });
  EXPECT_THAT(errors, Each(""));
}

}  // namespace
}  // namespace shardkeep::testing
