#include "doctor/storage_checks.h"

#include "base/text.h"
#include "engine/scratch.h"
#include "engine/write.h"
#include "node/frozen_file.h"
#include "store/machine.h"
#include "store/memory.h"
#include "store/url.h"

namespace shardkeep::doctor {
namespace {

constexpr const char* kOtherStorage =
    "Use a file system such as ext4, XFS, NFS or Lustre. For a bucket, give its URL and not a "
    "mount";

class StorageTrial {
 public:
  StorageTrial(Store& store, std::string folder, const IoOptions& io, const Note& note)
      : store_(store), folder_(std::move(folder)), io_(io), note_(note) {}

  void run() {
    guarded("rename", &StorageTrial::check_rename);
    if (!is_url(folder_)) {
      guarded("locks", &StorageTrial::check_locks);
      guarded("hard links", &StorageTrial::check_links);
    }
    guarded("speed", &StorageTrial::check_speed);
  }

 private:
  void guarded(const char* check, void (StorageTrial::*work)()) {
    if (const auto problem = capture_error([&] { (this->*work)(); })) {
      note_({check, Severity::kProblem, problem->what(),
             is_url(folder_) ? "Let these credentials list, read, write and delete there"
                             : fmt::format("Check the free space, the quota and `ulimit -f`. {}",
                                           kOtherStorage)});
    }
  }

  std::string file(std::string_view name) const { return join_path(folder_, name); }

  // A commit puts a manifest in place, and must find it if another has done so.
  void check_rename() {
    const auto start = Clock::now();
    const bool has_placed = store_.place(file("placed"), "first", {file("first")});
    store_.sync_folder(folder_);
    const double seconds = seconds_since(start);
    const bool has_replaced = store_.place(file("placed"), "second", {file("second")});
    if (!has_placed || has_replaced || read_text(store_, file("placed")) != "first") {
      note_({"rename", Severity::kProblem, "a commit can replace another, or does not show",
             is_url(folder_) ? "Use a store that has conditional writes" : kOtherStorage});
      return;
    }
    store_.place(file("placed"), "third", {file("third"), Sync::kYes, Replace::kYes});
    note_({"rename", Severity::kOk,
           fmt::format("a commit takes {:.0f} ms, and replaces no other", 1000 * seconds)});
  }

  void check_locks() {
    write_text(store_, file("lock"), "", Sync::kNo);
    const auto held = store_.try_lock(file("lock"), Locking::kExclusive);
    if (held && !store_.try_lock(file("lock"), Locking::kExclusive))
      return note_({"locks", Severity::kOk, "a lock keeps a second job out"});
    note_({"locks", Severity::kWarning,
           "the storage has no locks, so a second job on a run takes it over instead of failing",
           "Mount Lustre with flock, and NFS without nolock; or start one job at a time"});
  }

  void check_links() {
    write_text(store_, file("original"), "text", Sync::kNo);
    if (store_.link(file("original"), file("link")))
      return note_({"hard links", Severity::kOk, "steps can share the files of frozen weights"});
    note_({"hard links", Severity::kWarning, "there are none, so each step has all frozen weights",
           "For a LoRA run, allow for that room, or use storage with hard links"});
  }

  struct Rates {
    double write = 0;  // In bytes a second.
    double read = 0;
    bool is_direct = false;
  };

  // Writes as a save does, and reads it back.
  Rates measure(int64_t size) {
    constexpr int64_t kPiece = 8 * kMiB;
    const Fill noise = [](int64_t offset, std::span<std::byte> out) {
      auto number = static_cast<uint64_t>(offset);
      for (uint64_t& word : std::span(reinterpret_cast<uint64_t*>(out.data()), out.size() / 8))
        word = mix(0, number++);
    };
    const std::string path = file(fmt::format("bulk-{}", size));
    auto start = Clock::now();
    const auto out = store_.create(path, size, FileUse::kBulk);
    const std::vector<uint64_t> checksums = write_from_fill(*out, noise, size, io_);
    out->finish();
    Rates rates{static_cast<double>(size) / seconds_since(start), 0, out->is_direct()};

    constexpr int kReaders = 4;
    const auto in = store_.open(path);
    const Memory buffers = Memory::allocate(kReaders * kPiece);
    start = Clock::now();
    run_tasks(io_, size / kPiece, kReaders, [&](int64_t piece, int reader) {
      const std::span bytes = buffers.span(reader * kPiece, kPiece);
      in->read(piece * kPiece, bytes);
      const auto own =
          std::span(checksums).subspan(static_cast<size_t>(piece * kPiece / kBlockSize));
      if (!has_checksums(bytes, own.first(kPiece / kBlockSize), {}))
        fail(Fault::kDamaged, "{} reads back other bytes than were written", quote(path));
    });
    rates.read = static_cast<double>(size) / seconds_since(start);
    store_.remove(path);
    return rates;
  }

  void check_speed() {
    constexpr int64_t kUnit = 8 * kMiB;
    constexpr double kSeconds = 4;
    constexpr double kSlow = 50e6;
    Rates rates = measure(kUnit);
    const int64_t room = is_url(folder_) ? kGiB : std::min(kGiB, space_of(folder_).free / 4);
    const auto size =
        std::min(room, static_cast<int64_t>(std::min(rates.write, rates.read) * kSeconds));
    if (size >= 2 * kUnit) rates = measure(round_down(size, kUnit));
    if (rates.is_direct) {
      note_({"direct I/O", Severity::kOk, "saves leave the page cache to the training data"});
    } else if (!is_url(folder_)) {
      note_({"direct I/O", Severity::kWarning,
             "the storage refuses it, so saves go through the page cache, which takes more CPU",
             "If commits lag, use storage that takes O_DIRECT"});
    }
    const bool is_slow = std::min(rates.write, rates.read) < kSlow;
    note_(
        {"speed", is_slow ? Severity::kWarning : Severity::kOk,
         fmt::format("one process writes {:.0f} MB/s and reads {:.0f} MB/s, so 10 GB take {:.0f} s "
                     "to commit",
                     rates.write / 1e6, rates.read / 1e6, 1e10 / rates.write),
         is_slow ? "Persist no more often than that allows, or use faster storage, such as local "
                   "disks with node_local=True"
                 : ""});
  }

  Store& store_;
  std::string folder_;
  const IoOptions& io_;
  const Note& note_;
};

Finding place_finding(const std::string& folder) {
  if (is_url(folder)) return {"storage", Severity::kOk, quote(folder) + " is in an object store"};
  const std::string type = mount_of(folder).type;
  const int64_t free = space_of(folder).free;
  Finding finding{"storage", Severity::kWarning,
                  fmt::format("{} is on {}, with {} free", quote(folder), type,
                              free == INT64_MAX ? "any amount" : format_bytes(free))};
  if (type == "tmpfs" || type == "ramfs") {
    finding.advice = "That is memory, which a restart of the machine empties. Use a disk";
  } else if (type == "overlay") {
    finding.advice = "That is the container's own layer, which goes with it. Use a volume";
  } else if (free < kGiB) {
    finding.advice = "Make room for the steps that you keep, and one more";
  } else {
    finding.severity = Severity::kOk;
  }
  return finding;
}

}  // namespace

std::string nearest_folder(Store& store, const std::string& path) {
  std::string folder = store.canonical(path);
  while (!is_url(folder) && !store.status(folder)) folder = parent_of(folder);
  return folder;
}

void check_storage(Store& store, const std::string& path, const IoOptions& io, const Note& note) {
  std::string folder;
  std::string own;
  const auto problem = capture_error([&] {
    folder = nearest_folder(store, path);
    own = join_path(folder, fmt::format("{}doctor-{}", kScratchPrefix, random_word()));
    store.make_folder(own);
    write_text(store, join_path(own, "trial"), "trial", Sync::kYes);
  });
  try {
    if (problem) {
      note({"storage", Severity::kProblem, problem->what(),
            is_url(path) ? "Check the URL, and let these credentials list, read, write and delete "
                           "there"
                         : "Choose a folder that you can write to, on storage that has room"});
    } else {
      note(place_finding(folder));
      StorageTrial(store, own, io, note).run();
    }
  } catch (const Error&) {
    ignore_errors([&] { remove_tree(store, own); });
    throw;
  }
  if (own.empty()) return;
  if (const auto left = capture_error([&] { remove_tree(store, own); }); left && !problem) {
    note({"storage", Severity::kProblem, left->what(),
          fmt::format("Allow deleting there, which retention needs; then remove {}", quote(own))});
  }
}

}  // namespace shardkeep::doctor
