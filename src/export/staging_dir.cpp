// Its name is ".shardkeep-<destination>-<fingerprint>-<random>". Whoever takes it over renames it,
// so that even without locks the conversion that had it can neither open a file nor publish.
#include "export/staging_dir.h"

#include "base/text.h"
#include "base/wire.h"
#include "engine/scratch.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr std::string_view kOwnerLock = "owner";
constexpr std::string_view kWritersLock = "writers";
constexpr std::string_view kJournalPrefix = "receipt-";
constexpr std::string_view kMovingNote = "moving";

std::string staging_prefix(const Conversion& conversion) {
  const std::string name = file_name_of(conversion.store->canonical(conversion.path));
  return fmt::format("{}{:016x}-", kScratchPrefix, checksum(name));
}

std::vector<std::string> staging_dirs_in(const Conversion& conversion, const std::string& home) {
  const std::string prefix = staging_prefix(conversion);
  std::vector<std::string> names = conversion.store->list(home);
  std::erase_if(names, [&](const std::string& name) { return !name.starts_with(prefix); });
  return names;
}

// Locks a staging folder. Returns null if it was never fully made, or is half removed.
std::unique_ptr<Lock> claim_staging_dir(const Conversion& conversion, const std::string& path) {
  constexpr double kForTheDying = 2;
  constexpr double kForOrphans = 30;
  Store& store = *conversion.store;
  const std::string owner = join_path(path, kOwnerLock);
  const std::string writers = join_path(path, kWritersLock);
  if (!store.status(owner) || !store.status(writers)) return nullptr;
  auto lock = lock_within(store, owner, Locking::kExclusive, kForTheDying);
  if (!lock || !lock_within(store, writers, Locking::kExclusive, kForOrphans)) {
    fail(Fault::kInvalid,
         "another conversion is writing {}; end it, or wait for it. To share one among ranks, "
         "pass --split",
         quote(conversion.path));
  }
  return lock;
}

}  // namespace

StagingDir::StagingDir(const Conversion& conversion, const std::string& home, uint64_t fingerprint)
    : store_(*conversion.store) {
  const std::string prefix = fmt::format("{}{:016x}-", staging_prefix(conversion), fingerprint);
  path_ = join_path(home, prefix + random_word());
  for (const std::string& name : staging_dirs_in(conversion, home)) {
    const std::string path = join_path(home, name);
    std::unique_ptr<Lock> lock = claim_staging_dir(conversion, path);
    if (lock && !lock_ && name.starts_with(prefix) && store_.rename(path, path_, Replace::kNo)) {
      lock_ = std::move(lock);
      continue;
    }
    if (lock) {
      conversion.log(Level::kInfo,
                     "starting anew: an unfinished conversion is of another source, or "
                     "had other options");
    }
    lock.reset();
    remove_tree(store_, path);
  }
  is_taken_over_ = lock_ != nullptr;
  try {
    make_folders(store_, staged_output());
    if (is_taken_over_) return;
    for (const std::string_view name : {kOwnerLock, kWritersLock})
      write_text(store_, join_path(path_, name), "", Sync::kNo);
    store_.sync_folder(path_);
    lock_ = store_.try_lock(join_path(path_, kOwnerLock), Locking::kExclusive);
  } catch (const Error&) {
    if (!is_taken_over_) ignore_errors([&] { remove(); });
    throw;
  }
}

std::unique_ptr<Lock> StagingDir::lock_for_writing() const {
  auto lock = store_.try_lock(join_path(path_, kWritersLock), Locking::kShared);
  if (!lock) fail(Fault::kInvalid, "another conversion has taken over {}", quote(path_));
  return lock;
}

void StagingDir::add_journal_entry(std::string_view text) const {
  write_note(store_, join_path(path_, std::string(kJournalPrefix) + random_word()), text);
}

std::vector<std::string> StagingDir::journal() const {
  std::vector<std::string> texts;
  for (const std::string& name : store_.list(path_)) {
    if (!name.starts_with(kJournalPrefix)) continue;
    if (auto text = read_note(store_, join_path(path_, name))) texts.push_back(std::move(*text));
  }
  return texts;
}

void StagingDir::begin_moving(const std::vector<std::string>& names) {
  WireWriter out;
  for (const std::string& name : names) out.put_text(name);
  store_.remove(join_path(path_, kMovingNote));
  write_note(store_, join_path(path_, kMovingNote), out.take());
  is_moving_ = true;
}

void StagingDir::undo_moving(const Conversion& conversion) {
  Store& store = *conversion.store;
  for (const std::string& own : staging_dirs_in(conversion, conversion.path)) {
    const StagingDir left(store, join_path(conversion.path, own));
    const auto note = read_note(store, join_path(left.path(), kMovingNote));
    if (!note) continue;
    const std::unique_ptr<Lock> lock = claim_staging_dir(conversion, left.path());
    std::vector<std::string_view> names;
    for (WireReader in(*note); !in.done();) names.push_back(in.get_text());
    const auto is_name = [](std::string_view name) {
      return !name.empty() && name != "." && name != ".." && name.find('/') == std::string::npos;
    };
    // Once the last has gone, the destination is complete.
    if (!lock || names.empty() || !std::ranges::all_of(names, is_name) ||
        !store.status(join_path(left.staged_output(), names.back())))
      continue;
    for (const std::string_view name : names) {
      if (store.status(join_path(conversion.path, name)))
        store.rename(join_path(conversion.path, name), join_path(left.staged_output(), name),
                     Replace::kNo);
    }
    store.remove(join_path(left.path(), kMovingNote));
  }
}

bool StagingDir::abandon(bool may_resume) {
  if (is_moving_ || (may_resume && !journal().empty())) return true;
  remove();
  return false;
}

void StagingDir::remove() {
  // First, so that what an interruption leaves is not taken for a staging folder.
  store_.remove(join_path(path_, kWritersLock));
  lock_.reset();  // NFS keeps a name for a file that is open.
  remove_tree(store_, path_);
}

}  // namespace shardkeep
