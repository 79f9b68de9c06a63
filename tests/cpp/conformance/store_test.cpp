// The contract of store/store.h, which every Store must pass. To add one, add it to `all_stores`.
#include "../late_store.h"
#include "../support.h"
#include "engine/source.h"
#include "engine/write.h"
#include "fake_client.h"
#include "store/retrying.h"

namespace shardkeep::testing {
namespace {

using ::testing::UnorderedElementsAre;

// Where stores rightly differ.
struct Abilities {
  bool empty_folders = true;
  bool links = true;
  bool locks = true;  // Otherwise every lock is granted.
  bool reopening = true;
};
constexpr Abilities kLikeS3{false, false, false, false};
constexpr Abilities kLikeHdfs{true, false, false, false};

struct Mounted {
  std::shared_ptr<Store> store;
  std::string root;                // A folder that does not exist yet.
  std::function<void()> cut_off;   // Makes storage give no answer. Unset for a real disk.
  std::shared_ptr<void> lifetime;  // What the store needs to live on.
};

struct StoreKind {
  const char* name;
  Abilities can;
  std::function<Mounted()> mount;
};

Mounted on_disk(std::shared_ptr<Store> store) {
  const auto folder = std::make_shared<TemporaryFolder>();
  return {std::move(store), *folder / "root", {}, folder};
}

Mounted on_client(std::shared_ptr<Store> (*make)(std::shared_ptr<Client>), bool has_folders) {
  const auto client = std::make_shared<FakeClient>(has_folders);
  return {make(client), "fake://bucket/root", [client] { client->is_down = true; }};
}

Mounted on_server(const std::shared_ptr<FaultStore>& server) {
  return {server, "/root", [server] { server->fail_queries(EIO, 0, INT64_MAX); }};
}

Mounted retried(Mounted inner) {
  inner.store = retrying_store(inner.store, Seconds(0.01));
  return inner;
}

Mounted on_late_client() {
  const auto all = std::make_shared<LateFileSystem>(2, Seconds(60));
  return {all->mount(0), "/root", on_server(all->server).cut_off, all};
}

std::vector<StoreKind> all_stores() {
  return {
      {"Posix", {}, [] { return on_disk(posix_store()); }},
      {"ObjectsLikeS3", kLikeS3, [] { return on_client(object_store, false); }},
      {"ObjectsLikeHdfs", kLikeHdfs, [] { return on_client(object_store, true); }},
      {"RoutingToPosix", {}, [] { return on_disk(routing_store(nullptr)); }},
      {"RoutingToObjects", kLikeS3, [] { return on_client(routing_store, false); }},
      {"RetryingPosix", {}, [] { return retried(on_disk(posix_store())); }},
      {"RetryingObjects", kLikeS3, [] { return retried(on_client(routing_store, false)); }},
      {"RetryingFault", {}, [] { return retried(on_server(std::make_shared<FaultStore>())); }},
      {"Fault", {}, [] { return on_server(std::make_shared<FaultStore>()); }},
      {"Late", {.locks = false}, on_late_client},
  };
}

std::optional<Fault> fault_of(const std::function<void()>& work) {
  const auto error = capture_error(work);
  return error ? std::optional(error->fault()) : std::nullopt;
}

std::string random_text(int64_t size) {
  const std::vector<std::byte> bytes = Random(1).bytes(size);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// The contract of a ReadFile.
void expect_ranges(const ReadFile& file, const std::string& text) {
  const int64_t size = std::ssize(text);
  ASSERT_EQ(file.size(), size);
  Random random(2);
  for (int round = 0; round < 50; ++round) {
    const int64_t offset = random.between(0, size);
    const int64_t count = random.between(0, std::min(size - offset, round % 2 == 0 ? 99 : size));
    ASSERT_EQ(read_text(file, offset, count),
              text.substr(static_cast<size_t>(offset), static_cast<size_t>(count)));
  }
  EXPECT_EQ(read_text(file, size, 0), "");
  if (const auto view = file.view(0, size)) {
    EXPECT_EQ(std::string(reinterpret_cast<const char*>(view.get()), text.size()), text);
  }
  // A read is never short.
  EXPECT_EQ(fault_of([&] { read_text(file, size - 1, 2); }), Fault::kDamaged);
  EXPECT_EQ(fault_of([&] { read_text(file, size + 1, 1); }), Fault::kDamaged);
}

TEST(FileInMemory, ReadsAnyRangeAndNothingPastItsEnd) {
  const auto text = std::make_shared<std::string>(random_text(100'000));
  expect_ranges(*file_in_memory(text), *text);
}

TEST(PosixStore, MakesFoldersFromAPathThatEndsInASlash) {
  const TemporaryFolder folder;
  make_folders(*posix_store(), folder / "a/b/");
  EXPECT_THAT(posix_store()->list(folder / "a"), ElementsAre("b"));
}

class EveryStore : public ::testing::TestWithParam<StoreKind> {
 protected:
  EveryStore() { make_folders(store, mounted.root); }

  std::string at(std::string_view name) const { return join_path(mounted.root, name); }
  void write(std::string_view name, std::string_view text) {
    write_text(store, at(name), text, Sync::kYes);
  }
  std::string read(std::string_view name) { return read_text(store, at(name)); }
  std::vector<std::string> names() { return store.list(mounted.root); }

  Abilities can = GetParam().can;
  Mounted mounted = GetParam().mount();
  Store& store = *mounted.store;
};

TEST_P(EveryStore, SaysSoWhenSomethingIsAbsent) {
  write("file", "x");
  for (const std::string& path : {at("none"), at("none/below"), at("file/below"), at("fil")}) {
    SCOPED_TRACE(path);
    EXPECT_FALSE(store.status(path));
    EXPECT_THAT(store.list(path), IsEmpty());
    EXPECT_EQ(fault_of([&] { store.open(path); }), Fault::kNotFound);
    EXPECT_THAT(error_of([&] { store.open(path); }), HasSubstr(path));
    EXPECT_EQ(fault_of([&] { store.try_lock(path, Locking::kShared); }), Fault::kNotFound);
    for (const Replace replace : {Replace::kNo, Replace::kYes})
      EXPECT_EQ(fault_of([&] { store.rename(path, at("new"), replace); }), Fault::kNotFound);
    EXPECT_FALSE(store.link(path, at("new")));
    store.remove(path);
    store.remove_folder(path);
  }
  EXPECT_THAT(names(), ElementsAre("file"));
}

TEST_P(EveryStore, NeverTakesSilenceForAbsenceOrDamage) {
  if (!mounted.cut_off) return;  // tests/python/test_read_errors.py makes a real disk fail.
  write("file", random_text(100'000));
  const auto file = store.open(at("file"));
  mounted.cut_off();
  for (const std::string& path : {at("file"), at("none")}) {
    EXPECT_EQ(fault_of([&] { store.status(path); }), Fault::kIo);
    EXPECT_EQ(fault_of([&] { store.list(path); }), Fault::kIo);
    EXPECT_EQ(fault_of([&] { store.open(path); }), Fault::kIo);
    EXPECT_EQ(fault_of([&] { store.try_lock(path, Locking::kShared); }), Fault::kIo);
  }
  EXPECT_EQ(fault_of([&] { read_text(*file, 0, file->size()); }), Fault::kIo);
}

TEST_P(EveryStore, ReadsAnyRangeAndNothingPastTheEnd) {
  const std::string text = random_text(100'000);
  write("file", text);
  expect_ranges(*store.open(at("file")), text);
  write("empty", "");
  EXPECT_EQ(read("empty"), "");
}

TEST_P(EveryStore, GivesAnOpenFilesOwnBytesOrFailsOnceItIsReplaced) {
  const std::string text = random_text(100'000);
  write("file", text);
  const auto file = store.open(at("file"));
  write("other", std::string(text.size(), 'x'));
  store.rename(at("other"), at("file"), Replace::kYes);
  std::string found = text;
  const auto fault = fault_of([&] { found = read_text(*file, 0, file->size()); });
  EXPECT_EQ(fault.value_or(Fault::kIo), Fault::kIo);
  EXPECT_TRUE(found == text);
}

TEST_P(EveryStore, NeverCreatesAFileOverAnother) {
  write("file", "first");
  for (const FileUse use : {FileUse::kSmall, FileUse::kBulk})
    EXPECT_THAT(error_of([&] { store.create(at("file"), 1, use); }), HasSubstr(at("file")));
  EXPECT_EQ(read("file"), "first");
}

TEST_P(EveryStore, ShowsASmallFileThatIsNotSynced) {
  write_text(store, at("note"), "text", Sync::kNo);
  EXPECT_EQ(read("note"), "text");
}

TEST_P(EveryStore, WritesBulkFilesOfAnySize) {
  const Memory memory = Memory::allocate(9 * kMiB);  // More than one part of an object.
  const std::string block = random_text(kMiB - 1);
  for (int64_t i = 0; i < 9; ++i)
    std::memcpy(memory.data() + (i * kMiB) + 1, block.data(), block.size());
  for (const int64_t size : {int64_t{0}, int64_t{5000}, kIoAlignment, (8 * kMiB) + 5000}) {
    const std::string name = std::to_string(size);
    const auto file = store.create(at(name), size, FileUse::kBulk);
    write_from_memory(*file, memory.data(), size, {});
    file->finish();
    EXPECT_EQ(store.status(at(name)).value_or(FileStatus{.size = -1}).size, size);
    EXPECT_TRUE(read(name) == std::string_view(reinterpret_cast<const char*>(memory.data()),
                                               static_cast<size_t>(size)));
  }
  EXPECT_EQ(names().size(), 4);
}

TEST_P(EveryStore, ReopensAFileWithItsContentIfItCan) {
  const Memory memory = Memory::allocate(kIoAlignment);
  const auto write_block = [&](WriteFile& file, int64_t block, char letter) {
    std::memset(memory.data(), letter, kIoAlignment);
    file.write(block * kIoAlignment, memory.span(0, kIoAlignment));
  };
  const auto first = store.create(at("file"), kIoAlignment + 3, FileUse::kBulk);
  const auto second = store.reopen(at("file"), kIoAlignment + 3);
  ASSERT_EQ(second != nullptr, can.reopening);
  if (!second) return;
  write_block(*second, 1, 'b');
  write_block(*first, 0, 'a');
  store.reopen(at("file"), kIoAlignment + 3)->finish();
  EXPECT_EQ(read("file"), std::string(kIoAlignment, 'a') + "bbb");
}

TEST_P(EveryStore, RenamesOverAFileOnlyIfAsked) {
  write("a", "first");
  write("b", "second");
  EXPECT_FALSE(store.rename(at("a"), at("b"), Replace::kNo));
  EXPECT_EQ(read("a") + read("b"), "firstsecond");
  EXPECT_TRUE(store.rename(at("a"), at("b"), Replace::kYes));
  EXPECT_TRUE(store.rename(at("b"), at("c"), Replace::kNo));
  EXPECT_EQ(read("c"), "first");
  EXPECT_THAT(names(), ElementsAre("c"));
}

TEST_P(EveryStore, RenamesAFolderWithAllThatIsInIt) {
  for (const char* folder : {"old/inner", "older"}) make_folders(store, at(folder));
  write("old/inner/file", "deep");
  write("older/file", "other");
  EXPECT_FALSE(store.rename(at("old"), at("older"), Replace::kNo));
  EXPECT_TRUE(store.rename(at("old"), at("new"), Replace::kNo));
  EXPECT_EQ(read("new/inner/file") + read("older/file"), "deepother");
  EXPECT_THAT(names(), UnorderedElementsAre("new", "older"));
}

TEST_P(EveryStore, PlacesAFileOverAnotherOnlyIfAsked) {
  for (const bool has_check : {false, true}) {
    PlaceOptions how{at("temporary")};
    if (has_check) how.last_check = [&] { EXPECT_THAT(names(), ::testing::Contains("temporary")); };
    EXPECT_TRUE(store.place(at("file"), "first", how));
    EXPECT_FALSE(store.place(at("file"), "second", how));
    EXPECT_EQ(read("file"), "first");
    how.replace = Replace::kYes;
    EXPECT_TRUE(store.place(at("file"), "third", how));
    EXPECT_EQ(read("file"), "third");
    EXPECT_THAT(names(), ElementsAre("file"));
    store.remove(at("file"));
  }
}

// The commit relies on this to keep a displaced job out.
TEST_P(EveryStore, PlacesNothingIfTheLastCheckFailsOrTheTemporaryFileIsRemoved) {
  PlaceOptions how{at("temporary")};
  how.last_check = [] { fail(Fault::kDisplaced, "too late"); };
  EXPECT_EQ(fault_of([&] { store.place(at("file"), "text", how); }), Fault::kDisplaced);
  EXPECT_THAT(names(), IsEmpty());
  how.last_check = [&] { store.remove(at("temporary")); };
  EXPECT_EQ(fault_of([&] { store.place(at("file"), "text", how); }), Fault::kNotFound);
  EXPECT_THAT(names(), IsEmpty());
}

TEST_P(EveryStore, Appends) {
  EXPECT_EQ(store.append(at("log"), "one"), 3);
  EXPECT_EQ(store.append(at("log"), "two"), 6);
  EXPECT_EQ(read("log"), "onetwo");
  EXPECT_THAT(names(), ElementsAre("log"));
}

TEST_P(EveryStore, ListsAndRemovesFilesAndFolders) {
  EXPECT_TRUE(store.make_folder(at("a")));
  EXPECT_EQ(store.status(at("a")).has_value(), can.empty_folders);
  make_folders(store, at("a/b"));
  for (const char* name : {"a/b/deep", "a/.hidden", "a b", "ab"}) write(name, "text");
  EXPECT_FALSE(store.make_folder(at("a")));
  store.sync_folder(at("a"));
  EXPECT_THAT(names(), UnorderedElementsAre("a", "a b", "ab"));
  EXPECT_THAT(store.list(at("a")), UnorderedElementsAre("b", ".hidden"));
  EXPECT_THAT(store.list(at("ab")), IsEmpty());
  EXPECT_TRUE(store.status(at("a")).value_or(FileStatus{}).is_folder);
  EXPECT_FALSE(store.status(at("ab")).value_or(FileStatus{true}).is_folder);

  store.remove_folder(at("a/b"));  // It is not empty.
  store.remove_folder(at("ab"));   // It is no folder.
  EXPECT_EQ(read("a/b/deep") + read("ab"), "texttext");
  store.remove(at("a/b/deep"));
  store.remove_folder(at("a/b"));
  EXPECT_THAT(store.list(at("a")), ElementsAre(".hidden"));
}

TEST_P(EveryStore, LinksOrDoesNothing) {
  write("a", "first");
  write("b", "second");
  EXPECT_FALSE(store.link(at("a"), at("b")));
  EXPECT_EQ(read("b"), "second");
  ASSERT_EQ(store.link(at("a"), at("c")), can.links);
  ASSERT_EQ(store.status(at("c")).has_value(), can.links);
  const auto inode = [&](const char* name) {
    return store.status(at(name)).value_or(FileStatus{}).inode;
  };
  EXPECT_EQ(inode("a"), inode("c"));
  EXPECT_EQ(inode("a") != inode("b"), can.links);
  store.remove(at("a"));
  if (can.links) {
    EXPECT_EQ(read("c"), "first");
  }
}

TEST_P(EveryStore, HasSharedAndExclusiveLocksOrGrantsThemAll) {
  const auto is_free = [&](const char* name, Locking how) {
    return !!store.try_lock(at(name), how);
  };
  write("a", "");
  auto lock = store.try_lock(at("a"), Locking::kShared);
  ASSERT_TRUE(lock);
  EXPECT_TRUE(is_free("a", Locking::kShared));
  EXPECT_EQ(is_free("a", Locking::kExclusive), !can.locks);
  lock.reset();
  lock = store.try_lock(at("a"), Locking::kExclusive);
  ASSERT_TRUE(lock);
  store.rename(at("a"), at("b"), Replace::kNo);  // The lock stays with the file.
  EXPECT_EQ(is_free("b", Locking::kShared), !can.locks);
  lock.reset();
  EXPECT_TRUE(is_free("b", Locking::kExclusive));
}

TEST_P(EveryStore, HasOneSpellingForAPath) {
  make_folders(store, at("a/b"));
  for (const char* spelling : {"a/b/", "a//b", "a/./b", "a/../a/b"})
    EXPECT_EQ(store.canonical(at(spelling)), store.canonical(at("a/b"))) << spelling;
  EXPECT_EQ(store.canonical(at("none/")), store.canonical(mounted.root) + "/none");
}

INSTANTIATE_TEST_SUITE_P(Conformance, EveryStore, ::testing::ValuesIn(all_stores()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace shardkeep::testing
