// Conversions that are interrupted, and that ranks share.
#include <thread>

#include "../late_store.h"
#include "../support.h"
#include "native/names.h"
#include "save/save.h"
#include "tools/convert.h"
#include "tools/verify.h"

namespace shardkeep::testing {
namespace {

using Contents = std::map<std::string, std::string>;

// Each rank's error. They are threads, each on a machine of its own.
std::vector<std::string> run_split(
    LateFileSystem& shared, int size,
    const std::function<void(const std::shared_ptr<Store>&,
                             const std::shared_ptr<FileRendezvous>&)>& work) {
  std::vector<std::string> errors(static_cast<size_t>(size));
  std::vector<std::jthread> ranks;
  ranks.reserve(errors.size());
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      const auto store = shared.mount(rank);
      const auto rendezvous =
          std::make_shared<FileRendezvous>(store, RendezvousOptions{rank, size, "/meet", "task"});
      try {
        rendezvous->meet();
        work(store, rendezvous);
        rendezvous->leave();
      } catch (const Error& error) {
        rendezvous->leave(errors[static_cast<size_t>(rank)] = error.what());
      }
    });
  }
  ranks.clear();
  return errors;
}

class Conversions : public ::testing::TestWithParam<const char*> {
 protected:
  Conversions() {
    Random random(5);
    OwnedState state(0);
    for (const char* name : {"model/a", "model/b"}) {
      for (int32_t& value : state.add(name, {331, 499}, 0))
        value = static_cast<int32_t>(random.between(0, INT32_MAX));
    }
    state.add("model/c", {7}, 3);
    save(store, "/in", *lone_group(), state.source(), Replace::kNo, {});
    make_folders(*store, "/to");
    const auto alone = store->copy();
    write(alone);
    expected = contents_of(*alone);
  }

  // In chunks of 256 KiB. Returns what it logs.
  static std::string write(
      const std::shared_ptr<Store>& to,
      const std::shared_ptr<FileRendezvous>& rendezvous = std::make_shared<FileRendezvous>()) {
    const Checkpoint source = open_checkpoint(to, "/in");
    std::string log;
    Conversion conversion{&source, to, "/to/out"};
    conversion.io = rendezvous->attach({1, kBlockSize});
    conversion.log = [&](Level, const std::string& message) { log += message; };
    conversion.announce = [](int64_t) {};
    conversion.rendezvous = rendezvous;
    convert(conversion, GetParam());
    return log;
  }

  // Of all below "/to", but for the attempt in native names and for the manifest that has those.
  static Contents contents_of(FaultStore& from) {
    Contents contents;
    for (const std::string& path : from.paths()) {
      if (!path.starts_with("/to/") || path.ends_with(native::kManifestName)) continue;
      auto name = native::FileName::parse(file_name_of(path));
      if (name) name->attempt = {};
      contents[name ? name->text() : path] = from.content(path);
    }
    return contents;
  }

  static bool is_whole(const std::shared_ptr<Store>& in) {
    Checkpoint found;
    if (!ignore_errors([&] { found = open_checkpoint(in, "/to/out"); })) return false;
    EXPECT_THAT(verify(found, {}).damage, IsEmpty());
    return true;
  }

  // Kills a conversion, or cuts its power, at each operation, and runs it again.
  void resume_from_everywhere(bool cuts_power) {
    std::mutex mutex;
    Random random(6);
    std::vector<std::shared_ptr<FaultStore>> remains;
    const auto first = store->copy();
    first->set_hook([&](std::string_view operation, const std::string& path) {
      const std::scoped_lock lock(mutex);
      if (!path.starts_with("/to") || operation == "status" || operation == "list" ||
          (operation == "write" && !random.chance(8)))
        return;
      remains.push_back(cuts_power ? first->after_power_cut([&] { return !random.chance(4); })
                                   : first->copy());
    });
    write(first);
    first->set_hook({});
    int resumed = 0;
    for (const auto& left : remains) {
      if (is_whole(left)) continue;
      if (write(left).find("resuming") != std::string::npos) ++resumed;
      ASSERT_TRUE(is_whole(left));
      ASSERT_TRUE(contents_of(*left) == expected) << ::testing::PrintToString(left->paths());
    }
    if (!cuts_power) {
      EXPECT_GT(resumed, 5);
    }
  }

  LateFileSystem shared{3, Seconds(0.01)};
  std::shared_ptr<FaultStore> store = shared.server;
  Contents expected;
};

TEST_P(Conversions, AreResumedAfterAKillAtAnyMoment) { resume_from_everywhere(false); }

TEST_P(Conversions, AreFinishedAfterAPowerCutAtAnyMoment) { resume_from_everywhere(true); }

class FolderConversions : public Conversions {};

TEST_P(FolderConversions, AreResumedInAFolderThatWasThere) {
  make_folders(*store, "/to/out");
  resume_from_everywhere(false);
}

TEST_P(Conversions, AreWrittenAgainOnlyWhereTheyAreMissingOrDamaged) {
  std::atomic<int> writes = 0;
  std::atomic<int> receipts = 0;
  const auto count_writes = [&](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.find("/draft/") != std::string::npos) ++writes;
    if (operation == "create" && path.find("/receipt-") != std::string::npos && ++receipts == 4)
      fail(Fault::kIo, "broken");
  };
  const auto writes_in = [&](const std::shared_ptr<FaultStore>& in) {
    writes = 0;
    in->set_hook(count_writes);
    write(in);
    EXPECT_TRUE(contents_of(*in) == expected);
    return writes.load();
  };
  const auto fresh = store->copy();
  store->set_hook(count_writes);
  ASSERT_THAT(error_of([&] { write(store); }), HasSubstr("broken"));
  const auto damaged = store->copy();
  for (const std::string& path : damaged->paths()) {
    if (path.starts_with("/to/") && damaged->content(path).size() > 400'000)
      damaged->content(path)[100'000] ^= 1;
  }
  const int resuming = writes_in(store);
  EXPECT_LT(resuming, writes_in(fresh));
  EXPECT_LT(resuming, writes_in(damaged));
}

TEST_P(Conversions, AreSharedByRanksThatSeeEachOthersFilesLate) {
  EXPECT_THAT(
      run_split(shared, 3, [](const auto& own, const auto& rendezvous) { write(own, rendezvous); }),
      ElementsAre("", "", ""));
  EXPECT_GT(shared.stale_answers(), 0);
  EXPECT_TRUE(contents_of(*store) == expected);
  EXPECT_TRUE(is_whole(store->after_power_cut([] { return false; })));
}

TEST_P(Conversions, AreNotPublishedIfOneRankFailsAndAreResumedByFewer) {
  const auto errors = run_split(shared, 3, [&](const auto& own, const auto& rendezvous) {
    if (rendezvous->rank() == 2) {
      store->set_hook([thread = std::this_thread::get_id()](std::string_view operation,
                                                            const std::string& path) {
        if (std::this_thread::get_id() == thread && operation == "sync" &&
            path.find("/draft/") != std::string::npos)
          fail(Fault::kIo, "broken");
      });
    }
    write(own, rendezvous);
  });
  store->set_hook({});
  EXPECT_THAT(errors, ElementsAre("rank 2 failed: broken", "rank 2 failed: broken", "broken"));
  EXPECT_FALSE(is_whole(store));
  EXPECT_THAT(
      run_split(shared, 2, [](const auto& own, const auto& rendezvous) { write(own, rendezvous); }),
      ElementsAre("", ""));
  EXPECT_TRUE(is_whole(store));
}

INSTANTIATE_TEST_SUITE_P(To, Conversions,
                         ::testing::Values("shardkeep", "torch", "dcp", "hf", "megatron"));
INSTANTIATE_TEST_SUITE_P(To, FolderConversions,
                         ::testing::Values("shardkeep", "dcp", "hf", "megatron"));

}  // namespace
}  // namespace shardkeep::testing
