#include "staging/locator.h"

#include "base/mutex.h"
#include "comm/peer_reader.h"
#include "native/reader.h"
#include "native/run.h"
#include "staging/inventory.h"

namespace shardkeep {
namespace {

// For ranks that saved the attempt: the rank of this job that serves their files.
using Holders = std::map<int, int>;

class PeerFile : public ReadFile {
 public:
  PeerFile(std::shared_ptr<PeerReader> reader, int holder, std::string name, int64_t size)
      : reader_(std::move(reader)), holder_(holder), name_(std::move(name)), size_(size) {}

  int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<std::byte> out) const override {
    if (!out.empty()) reader_->fetch(holder_, name_, offset, out);
  }

  std::shared_ptr<const std::byte> view(int64_t offset, int64_t size) const override {
    const auto buffer = std::make_shared_for_overwrite<std::byte[]>(static_cast<size_t>(size));
    read(offset, {buffer.get(), static_cast<size_t>(size)});
    return {buffer, buffer.get()};
  }

 private:
  std::shared_ptr<PeerReader> reader_;
  int holder_;
  std::string name_;
  int64_t size_;
};

class NearOrFarFiles : public Files {
 public:
  NearOrFarFiles(std::shared_ptr<Files> near, std::shared_ptr<PeerReader> reader,
                 native::Attempt attempt, Holders holders, bool has_index)
      : near_(std::move(near)),
        reader_(std::move(reader)),
        attempt_(attempt),
        holders_(std::move(holders)),
        has_index_(has_index) {}

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    const auto holder = holder_of(path);
    if (!holder) return near_->open(path);
    const std::string name = file_name_of(path);
    MutexLock lock(mutex_);
    if (!sizes_.contains(name)) {
      lock.unlock();
      const int64_t size = reader_->fetch(*holder, name, 0, {});
      lock.lock();
      sizes_[name] = size;
    }
    return std::make_unique<PeerFile>(reader_, *holder, name, sizes_[name]);
  }

  bool is_remote(const std::string& path) override {
    return holder_of(path) || near_->is_remote(path);
  }

 private:
  std::optional<int> holder_of(const std::string& path) const {
    const auto name = native::FileName::parse(file_name_of(path));
    if (!name || name->attempt != attempt_ || (has_index_ && name->role == native::Role::kIndex))
      return std::nullopt;
    const auto found = holders_.find(name->rank);
    return found == holders_.end() ? std::nullopt : std::optional(found->second);
  }

  std::shared_ptr<Files> near_;
  std::shared_ptr<PeerReader> reader_;
  native::Attempt attempt_;
  Holders holders_;
  bool has_index_;  // Every slot has it.
  Mutex mutex_;
  std::map<std::string, int64_t> sizes_ SK_GUARDED_BY(mutex_);
};

std::vector<int> ranks_on_disk(const SnapshotLocator::Places& where) {
  std::vector<int> ranks;
  if (!where.is_spread || !where.store) return ranks;
  for (const native::FileName& file : native::list_files(*where.store, where.folder)) {
    if (file.attempt == where.attempt && file.role == native::Role::kMeta)
      ranks.push_back(file.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

// Each rank tells which ranks' files it has. Where several have them, the askers spread out.
void add_holders(Holders& holders, const std::vector<int>& held, Group& group, const Phase& phase) {
  WireWriter out;
  out.put_list(held);
  std::map<int, std::vector<int>> all;
  for (const auto& [bytes, senders] : gather_distinct(group, out.take(), phase)) {
    for (const int saver : WireReader(bytes).get_list<std::vector<int>>()) {
      all[saver].push_back(senders[static_cast<size_t>(saver) % senders.size()]);
    }
  }
  for (const auto& [saver, ranks] : all)
    holders.try_emplace(saver, ranks[static_cast<size_t>(group.rank()) % ranks.size()]);
}

}  // namespace

SnapshotLocator::SnapshotLocator(const Places& where, Group& group, const Phase& phase)
    : group_(&group), files_(files_in(where.visible, where.store, traffic_)) {
  WireWriter receipts;
  std::vector<int> in_memory;
  for (const SlotView& slot : where.own) {
    in_memory.push_back(slot.header.rank);
    if (where.store) continue;
    SaveAttempt target = slot.header.target;
    target.node_local = false;
    receipts.put_text(native::encode_manifest(receipt_for(target, record_of(slot))));
  }
  if (!where.store) receipts_ = gather_distinct(group, receipts.take(), phase);
  if (!group.has_links()) return;

  Holders holders;
  add_holders(holders, in_memory, group, phase);
  std::vector<int> on_disk;
  if (where.is_spread) {
    run_collectively(group, phase, [&] { on_disk = ranks_on_disk(where); });
    add_holders(holders, on_disk, group, phase);
  }
  for (const SlotView& slot : where.visible) holders.erase(slot.header.rank);
  for (const int rank : on_disk) holders.erase(rank);
  std::erase_if(holders, [&](const auto& one) { return one.second == group.rank(); });
  if (!on_any_rank(group, phase, !holders.empty())) return;
  // Ranks ask for files by name, as each may have the folder at a path of its own.
  const auto open = [files = files_, folder = where.folder](const std::string& name) {
    return files->open(join_path(folder, name));
  };
  const auto reader = std::make_shared<PeerReader>(group, open, phase);
  group_ = reader.get();
  files_ = std::make_shared<NearOrFarFiles>(files_, reader, where.attempt, std::move(holders),
                                            !where.visible.empty());
}

Checkpoint SnapshotLocator::open_from_memory() const {
  native::Manifest manifest = join_sent_receipts(receipts_);
  if (std::ssize(manifest.ranks) != manifest.world_size)
    fail(Fault::kDamaged, "a slot has gone from memory");
  const std::string name = "memory:" + native::step_folder_name(manifest.step.value_or(0));
  return native::open_with(files_, name, std::move(manifest));
}

}  // namespace shardkeep
