#include "native/reader.h"

#include <cstring>
#include <deque>
#include <unordered_map>

#include "base/json.h"
#include "base/mutex.h"
#include "catalog/attachments.h"
#include "engine/copies.h"
#include "guide/pads_and_ties.h"
#include "kernels/checksum.h"
#include "native/index_file.h"
#include "native/offsets.h"
#include "native/run.h"
#include "native/stage_ties.h"
#include "tensor/items.h"

namespace shardkeep::native {
namespace {

// A result that is worked out on first use. A failure is not kept, so the next use tries again.
template <typename T>
class Lazy {
 public:
  template <typename Make>
  const T& get(const Make& make) const {
    const MutexLock lock(mutex_);
    if (!value_) value_ = make();
    return *value_;
  }

 private:
  mutable Mutex mutex_;
  mutable std::optional<T> value_ SK_GUARDED_BY(mutex_);
};

std::string read_verified(Files& store, const Source& source, int64_t offset,
                          const TextRecord& record) {
  std::string text = read_text(*open_source(store, source), offset, record.size);
  if (checksum(text) != record.digest) {
    fail(Fault::kDamaged,
         "{} ({}) fails its checksum: it is damaged, or comes from another rank, step or attempt",
         quote(source.path), source.role);
  }
  return text;
}

std::string owner_of(const RankRecord& record) {
  if (record.host.empty()) return fmt::format("rank {}", record.rank);
  return fmt::format("rank {}, saved to the node-local folder of {}", record.rank,
                     quote(record.host));
}

// A rank's meta file.
class RankMeta {
 public:
  RankMeta(std::shared_ptr<Files> store, std::string path, RankRecord record)
      : store_(std::move(store)),
        record_(std::move(record)),
        source_{std::move(path),
                "the checksums and values of " + owner_of(record_),
                record_.values_offset() + record_.values.size,
                {}},
        checksums_(record_.data.size()) {}

  const RankRecord& record() const { return record_; }

  std::span<const uint64_t> checksums(size_t file) const {
    return checksums_[file].get([&] {
      const auto blocks = [&](size_t i) { return ceil_div(record_.data[i].size, kBlockSize); };
      constexpr int64_t kEach = sizeof(uint64_t);
      int64_t offset = 0;
      for (size_t i = 0; i < file; ++i) offset += blocks(i) * kEach;
      const std::string bytes = read_verified(*store_, source_, offset,
                                              {blocks(file) * kEach, record_.data[file].digest});
      std::vector<uint64_t> table(bytes.size() / kEach);
      std::memcpy(table.data(), bytes.data(), bytes.size());
      return table;
    });
  }

  // By name as a JSON string.
  const std::unordered_map<std::string, std::string>& values() const {
    return values_.get([&] {
      const std::string text =
          read_verified(*store_, source_, record_.values_offset(), record_.values);
      std::unordered_map<std::string, std::string> values;
      for (size_t begin = 0; begin < text.size();) {
        const size_t tab = text.find('\t', begin);
        const size_t end = text.find('\n', tab);
        if (end == std::string::npos) break;
        values[text.substr(begin, tab - begin)] = text.substr(tab + 1, end - tab - 1);
        begin = end + 1;
      }
      return values;
    });
  }

  const std::string& value(const std::string& name) const {
    try {
      const auto found = values().find(json_string(name));
      if (found != values().end()) return found->second;
      fail(Fault::kDamaged, "it is not in {}", quote(source_.path));
    } catch (const Error& error) {
      fail(error.fault(), "cannot read {}: {}", quote(name), error.what());
    }
  }

 private:
  std::shared_ptr<Files> store_;
  RankRecord record_;
  Source source_;
  std::vector<Lazy<std::vector<uint64_t>>> checksums_;
  Lazy<std::unordered_map<std::string, std::string>> values_;
};

// What all items of one checkpoint share.
struct Opened {
  explicit Opened(Index read) : index(std::move(read)), offsets(index) {}

  // The source number and the header size of a rank's file.
  std::pair<uint32_t, int64_t> file(int rank, int number) const {
    const std::vector<DataRecord>& files = ranks[static_cast<size_t>(rank)].record().data;
    const auto found = std::ranges::lower_bound(files, number, {}, &DataRecord::number);
    return {first_source[static_cast<size_t>(rank)] + static_cast<uint32_t>(found - files.begin()),
            found->header_size};
  }

  Index index;
  Offsets offsets;
  std::deque<RankMeta> ranks;
  std::vector<uint32_t> first_source;
};

// One family. A key is a member's number, with a rank above it if the family is not shared.
class FamilyContent : public Content {
 public:
  FamilyContent(std::shared_ptr<const Opened> opened, size_t number)
      : opened_(std::move(opened)), number_(number), family_(opened_->index.families[number]) {}

  static int64_t key_of(size_t member, int rank) {
    return static_cast<int64_t>((static_cast<uint64_t>(rank) << 32U) | member);
  }

  const Family& family() const { return family_; }

  // Of a family that is not shared.
  const std::shared_ptr<const std::vector<HeldRegion>>& holders() const {
    return holders_.get(
        [&] { return std::make_shared<std::vector<HeldRegion>>(holders_of(family_.runs)); });
  }

  void pieces(int64_t key, const Box& wanted, const PieceVisitor& visit) const override {
    for (size_t r = 0; r < family_.runs.size(); ++r) {
      const PartRun& run = family_.runs[r];
      if (family_.spec.scope == Scope::kShared) {
        const auto [first, last] = run.touching(wanted);
        for (int i = first; i < last; ++i) visit_part(key, r, i, visit);
      } else {
        const int rank = rank_in(key);
        for (int i = run.part_of(rank).value_or(run.count); i < run.count && run.rank(i) == rank;
             ++i)
          visit_part(key, r, i, visit);
      }
    }
  }

  std::string json(int64_t key) const override {
    if (family_.spec.kind != Kind::kValue) return "null";
    const int rank = family_.spec.scope == Scope::kShared ? family_.runs[0].rank(0) : rank_in(key);
    const uint32_t id = family_.members[static_cast<size_t>(member_in(key))];
    return opened_->ranks[static_cast<size_t>(rank)].value(opened_->index.names[id]);
  }

 private:
  static int rank_in(int64_t key) { return static_cast<int>(static_cast<uint64_t>(key) >> 32U); }
  static int64_t member_in(int64_t key) { return static_cast<uint32_t>(key); }

  void visit_part(int64_t key, size_t r, int i, const PieceVisitor& visit) const {
    const PartRun& run = family_.runs[r];
    if (run.first.region.size() == 0) return;
    const auto [source, header] = opened_->file(run.rank(i), family_.file);
    const PartOffset at = opened_->offsets.of(number_, r, i);
    visit_flat(run.region(i), source, header + at.first + (member_in(key) * at.stride),
               size_of(family_.spec.dtype), visit);
  }

  std::shared_ptr<const Opened> opened_;
  size_t number_;
  const Family& family_;
  Lazy<std::shared_ptr<const std::vector<HeldRegion>>> holders_;
};

// The files must hold just what the index puts in them.
void check_agrees(const Opened& opened) {
  for (const RankMeta& meta : opened.ranks) {
    const RankRecord& record = meta.record();
    std::vector<std::pair<int, int64_t>> expected;
    for (const auto& [number, sizes] : opened.offsets.data_sizes()) {
      const int64_t size = sizes[static_cast<size_t>(record.rank)];
      if (size > 0) expected.emplace_back(number, size);
    }
    const auto listed = [](const DataRecord& f) {
      return std::pair(f.number, f.size - f.header_size);
    };
    if (!std::ranges::equal(expected, record.data, {}, {}, listed)) {
      fail(Fault::kDamaged, "it does not agree with the manifest on the files of rank {}",
           record.rank);
    }
  }
}

// A member of a family that is not shared.
struct Membership {
  std::shared_ptr<const FamilyContent> content;
  size_t member;

  Item item(int rank) const {
    return {{content, &content->family().spec}, content, FamilyContent::key_of(member, rank)};
  }
};

std::optional<Item> item_stored_by(const std::vector<Membership>& memberships, int rank) {
  for (const Membership& membership : memberships) {
    for (const PartRun& run : membership.content->family().runs) {
      if (run.part_of(rank)) return membership.item(rank);
    }
  }
  return std::nullopt;
}

void set_own_items(Entry& entry, std::vector<Membership> memberships) {
  int lowest = INT32_MAX;
  for (const Membership& membership : memberships) {
    for (const PartRun& run : membership.content->family().runs) {
      const int rank = std::min(run.rank(0), run.rank(run.count - 1));
      if (rank < lowest) entry.item = membership.item(lowest = rank);
    }
  }
  entry.of_rank = std::bind_front(item_stored_by, std::move(memberships));
}

// Copies of different shapes are in several families, and each of them is a full one.
std::shared_ptr<const std::vector<HeldRegion>> holders_in(
    const std::vector<Membership>& memberships) {
  if (memberships.size() == 1) return memberships[0].content->holders();
  HeldRegion all;
  for (const Membership& membership : memberships) {
    const std::vector<HeldRegion>& held = *membership.content->holders();
    if (held.size() > 1) fail(Fault::kDamaged, "a sharded tensor is stored in several shapes");
    if (all.holders.empty() || held[0].holders[0] < std::ranges::min(all.holders))
      all.region = held[0].region;
    all.holders.insert(all.holders.end(), held[0].holders.begin(), held[0].holders.end());
  }
  std::ranges::sort(all.holders);
  if (std::ranges::adjacent_find(all.holders) != all.holders.end())
    fail(Fault::kDamaged, "a rank has two copies of one tensor");
  return std::make_shared<std::vector<HeldRegion>>(1, std::move(all));
}

void set_copies(Entry& entry, const std::string& name, const std::vector<Membership>& memberships,
                const std::shared_ptr<const Sources>& sources) {
  const auto stored_by = [memberships](int rank) {
    return memberships.size() == 1 ? memberships[0].item(rank)
                                   : item_stored_by(memberships, rank).value_or(Item());
  };
  entry.copies = std::make_shared<Copies>(name, holders_in(memberships), stored_by, sources);
  entry.item = agreed_copy(entry.copies);
}

std::vector<Entry> entries_of(const std::shared_ptr<const Opened>& opened, const Sources& sources) {
  const Index& index = opened->index;
  std::vector<Entry> entries(index.names.size());
  std::map<uint32_t, std::vector<Membership>> own;
  for (size_t f = 0; f < index.families.size(); ++f) {
    const Family& family = index.families[f];
    Membership membership{std::make_shared<FamilyContent>(opened, f), 0};
    for (const uint32_t id : family.members) {
      if (family.spec.scope == Scope::kShared) {
        entries[id].item = membership.item(0);
      } else {
        own[id].push_back(membership);
      }
      ++membership.member;
    }
  }
  std::shared_ptr<const Sources> lasting;
  for (auto& [id, memberships] : own) {
    if (memberships[0].content->family().spec.scope != Scope::kCopies) {
      set_own_items(entries[id], std::move(memberships));
      continue;
    }
    if (!lasting) lasting = std::make_shared<Sources>(sources);
    set_copies(entries[id], index.names[id], memberships, lasting);
  }
  for (const Tie& tie : index.ties) {
    entries[tie.alias] = entries[tie.owner];
    entries[tie.alias].tied_to = index.names[tie.owner];
  }
  for (size_t id = 0; id < entries.size(); ++id) entries[id].name = index.names[id];
  return entries;
}

// A save stores padding, copies and ties as the ranks had them, so that they can resume exactly.
// This resolves them for a reader.
void apply_own_guide(Checkpoint& checkpoint, std::vector<Entry>& entries, const std::string& text) {
  checkpoint.own_guide = {text, "the checkpoint's guide"};
  checkpoint.guide = std::make_shared<Guide>(*checkpoint.own_guide);
  Deriver deriver(checkpoint.sources);
  GuideWarnings unheeded;
  average_saved_copies(entries, deriver);
  join_stage_ties(entries, *checkpoint.guide, checkpoint.sources);
  apply_pads_and_ties(entries, *checkpoint.guide, deriver, unheeded);
  find_ties(entries);
}

bool has_our_manifest(Store& store, const std::string& folder) {
  if (!has_manifest(store, folder)) return false;
  const auto file = store.open(join_path(folder, kManifestName));
  return read_text(*file, 0, std::min(file->size(), std::ssize(kManifestStart))) == kManifestStart;
}

// In a live run, retention may take the step that was the newest a moment ago.
Checkpoint open_newest(const std::shared_ptr<Store>& store, const std::string& run) {
  for (int tries_left = 8;; --tries_left) {
    const std::vector<StepFolder> steps = list_steps(*store, run);
    const auto newest = newest_committed(steps);
    if (!newest && tries_left > 0) continue;
    if (!newest) {
      fail(Fault::kDamaged, "the run {} has no committed step{}", quote(run),
           steps.empty()
               ? ""
               : fmt::format(": {} {}", quote(file_name_of(steps.back().path)),
                             steps.back().superseded ? "was rolled back" : "has no manifest.json"));
    }
    try {
      return open_step(store, newest->path);
    } catch (const Error&) {
      if (tries_left == 0 || has_manifest(*store, newest->path)) throw;
    }
  }
}

}  // namespace

Checkpoint open_with(const std::shared_ptr<Files>& store, const std::string& folder,
                     Manifest manifest) {
  const Attempt attempt = manifest.attempt;
  const TextRecord& index = manifest.ranks.at(0).index;
  const Source index_file{
      FileName{Role::kIndex, 0, attempt}.in(folder),
      manifest.is_node_local() ? "the index, by " + owner_of(manifest.ranks[0]) : "the index",
      index.size,
      {}};
  Index decoded = decode_index(read_verified(*store, index_file, 0, index), manifest.world_size,
                               index_file.path);
  const auto opened =
      interpreting(index_file.path, [&] { return std::make_shared<Opened>(std::move(decoded)); });

  Checkpoint checkpoint;
  checkpoint.format = "shardkeep";
  checkpoint.path = folder;
  checkpoint.identity = attempt.text();
  checkpoint.step = manifest.step;
  if (!manifest.non_finite.empty()) {
    checkpoint.notes.push_back(
        {std::string(top_level_key(manifest.non_finite)),
         fmt::format("{} has NaN or Inf in {}", quote(folder), quote(manifest.non_finite))});
  }
  checkpoint.world_size = manifest.world_size;
  checkpoint.sources.store = store;
  for (RankRecord& record : manifest.ranks) {
    const int rank = record.rank;
    const RankMeta& meta = opened->ranks.emplace_back(
        store, FileName{Role::kMeta, rank, attempt}.in(folder), std::move(record));
    opened->first_source.push_back(static_cast<uint32_t>(checkpoint.sources.files.size()));
    for (size_t i = 0; i < meta.record().data.size(); ++i) {
      const DataRecord& file = meta.record().data[i];
      checkpoint.sources.files.push_back(
          {FileName{Role::kData, rank, attempt, file.number}.in(folder),
           "the data of " + owner_of(meta.record()), file.size,
           [opened, &meta, i] { return meta.checksums(i); }});
      checkpoint.sources.files.back().rank = rank;
    }
    checkpoint.metadata_checks.emplace_back([opened, &meta] { meta.values(); });
  }
  checkpoint.catalog = interpreting(index_file.path, [&] {
    check_agrees(*opened);
    std::vector<Entry> entries = entries_of(opened, checkpoint.sources);
    take_attachments(entries);
    if (!manifest.guide.empty()) apply_own_guide(checkpoint, entries, manifest.guide);
    return Catalog(std::move(entries));
  });
  return checkpoint;
}

Checkpoint open_step(const std::shared_ptr<Store>& store, const std::string& folder,
                     const std::shared_ptr<Files>& files) {
  if (!has_manifest(*store, folder)) {
    fail(Fault::kDamaged,
         "{} has no {}: its save was never committed, or the folder was copied in part",
         quote(folder), kManifestName);
  }
  std::unique_ptr<Lock> pinned = pin(*store, folder);
  Checkpoint checkpoint = open_with(files ? files : store, folder, read_manifest(*store, folder));
  checkpoint.pin = std::move(pinned);
  return checkpoint;
}

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status) {
  std::string folder = path;
  if (!status.is_folder) {
    const std::string name = file_name_of(path);
    if (name != kManifestName && !FileName::parse(name)) return std::nullopt;
    folder = parent_of(path);
  }
  // First, as a large job's folder takes long to list.
  bool is_step = false;
  passes([&] { is_step = has_our_manifest(*store, folder); });
  if (is_step) return open_step(store, folder);
  // A run's folder may hold a stray file of ours, but never a manifest.
  const bool is_run =
      !list_steps(*store, folder).empty() || store->status(join_path(folder, kGenerationName));
  const bool is_ours = !list_files(*store, folder).empty() || has_our_manifest(*store, folder);
  if (is_ours && (!is_run || has_manifest(*store, folder))) {
    return open_step(store, folder);
  }
  if (!status.is_folder || !is_run) return std::nullopt;
  return open_newest(store, folder);
}

}  // namespace shardkeep::native
