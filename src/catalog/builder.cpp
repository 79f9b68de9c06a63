#include "catalog/builder.h"

#include "catalog/attachments.h"
#include "catalog/limits.h"
#include "engine/read.h"
#include "tensor/items.h"

namespace shardkeep {
// The store, and one more file, with no name, in memory.
class CheckpointBuilder::MemoryFiles : public Files {
 public:
  explicit MemoryFiles(std::shared_ptr<Files> store) : store_(std::move(store)) {}
  std::unique_ptr<ReadFile> open(const std::string& path) override {
    return path.empty() ? file_in_memory(bytes) : store_->open(path);
  }
  bool is_remote(const std::string& path) override {
    return !path.empty() && store_->is_remote(path);
  }

  std::shared_ptr<std::string> bytes = std::make_shared<std::string>();

 private:
  std::shared_ptr<Files> store_;
};

std::shared_ptr<const ReadFile> SourceFile::open() const {
  std::shared_ptr<const ReadFile> file = open_source(*store, source);
  refuse_stand_in(*file, path());
  return file;
}

CheckpointBuilder::CheckpointBuilder(const std::shared_ptr<Store>& store, std::string format,
                                     std::string path)
    : store_(store), in_memory_(std::make_shared<MemoryFiles>(store)) {
  checkpoint_.format = std::move(format);
  checkpoint_.path = std::move(path);
  checkpoint_.sources.store = in_memory_;
}

SourceFile CheckpointBuilder::add_file(const std::string& path, std::string role,
                                       std::optional<int64_t> rank) {
  const auto status = store_->status(path);
  if (!status) fail(Fault::kDamaged, "{} ({}) is missing", quote(path), role);
  std::vector<Source>& files = checkpoint_.sources.files;
  files.push_back({path, std::move(role), status->size, {}, std::make_shared<CrcRanges>()});
  if (rank && *rank < kMostRanks) files.back().rank = static_cast<int>(*rank);
  return {store_, files.back(), static_cast<uint32_t>(files.size() - 1)};
}

Item CheckpointBuilder::add_in_memory(Spec spec, Dims strides, std::string_view bytes) {
  std::vector<Source>& files = checkpoint_.sources.files;
  if (!in_memory_source_) {
    in_memory_source_ = static_cast<uint32_t>(files.size());
    files.push_back({"", "arrays that were decoded"});
  }
  std::string& held = *in_memory_->bytes;
  const int64_t offset = std::ssize(held);
  held += bytes;
  files[*in_memory_source_].size = std::ssize(held);
  return tensor_item(std::move(spec), *in_memory_source_, offset, std::move(strides));
}

void CheckpointBuilder::add(std::string name, Item item) {
  if (std::ssize(name) > kLongestName) {
    fail(Fault::kDamaged, "the name {} is longer than the limit of {}", quote(shorten(name, 60)),
         format_bytes(kLongestName));
  }
  entries_.push_back({valid_utf8(std::move(name)), std::move(item), {}, {}});
}

void CheckpointBuilder::add_copies(const Item& lowest, std::vector<Item> by_rank) {
  copies_[lowest.content.get()] = std::move(by_rank);
}

void CheckpointBuilder::note(std::string key, std::string text) {
  checkpoint_.notes.push_back({std::move(key), std::move(text), false});
}

void CheckpointBuilder::note_gap(std::string key, std::string text,
                                 std::vector<std::string> names) {
  note_unread(std::move(key), std::move(text), std::move(names));
  checkpoint_.notes.back().is_damage = true;
}

void CheckpointBuilder::note_unread(std::string key, std::string text,
                                    std::vector<std::string> names) {
  if (names.empty()) names = {key};
  checkpoint_.notes.push_back({std::move(key), std::move(text), true, std::move(names)});
}

void CheckpointBuilder::note_unread_optimizer(const std::string& why) {
  const std::string path = quote(checkpoint_.path);
  note_unread("optimizer",
              fmt::format("the optimizer's state in {} is left out, as {}", path, why));
  note("model", fmt::format("the weights in {} are those with which the model computed, and not "
                            "the optimizer's master copies",
                            path));
}

void CheckpointBuilder::note_risk(std::string key, std::string text, Risk risk) {
  checkpoint_.notes.push_back({.key = std::move(key), .text = std::move(text), .risk = risk});
}

void CheckpointBuilder::note_other_weights(const std::vector<std::string>& files,
                                           const std::string& read) {
  if (files.empty()) return;
  checkpoint_.notes.push_back(
      {"model",
       fmt::format("{} has two sets of weights, {} and {}. Give the file that you mean in place of "
                   "the folder",
                   quote(checkpoint_.path), quote(read), quote_some(files)),
       true});
}

std::string CheckpointBuilder::sample(const Item& item, int64_t begin, int64_t count, DType dtype) {
  const Box whole = Box::whole(item.spec->shape);
  const Region region{whole, begin, std::min(begin + count, whole.volume())};
  std::string bytes(static_cast<size_t>(region.size() * size_of(dtype)), '\0');
  read_region(checkpoint_.sources, "a sample", item, region, dtype,
              reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

Checkpoint CheckpointBuilder::finish() && {
  for (Entry& entry : entries_) {
    const auto copies = copies_.find(entry.item.content.get());
    if (copies == copies_.end()) continue;
    entry.of_rank = [items = copies->second](int rank) {
      return rank < std::ssize(items) ? std::optional(items[static_cast<size_t>(rank)])
                                      : std::nullopt;
    };
  }
  take_attachments(entries_);
  find_ties(entries_);
  checkpoint_.catalog = reading(checkpoint_.path, [&] { return Catalog(std::move(entries_)); });
  uint64_t sizes = 0;
  for (const Source& file : checkpoint_.sources.files) {
    sizes = mix(sizes, static_cast<uint64_t>(file.size));
  }
  checkpoint_.identity = fmt::format("{} {:x}", checkpoint_.step.value_or(-1), sizes);
  return std::move(checkpoint_);
}

void refuse_stand_in(const ReadFile& file, const std::string& path) {
  const std::string start = read_text(file, 0, std::min<int64_t>(file.size(), 32));
  if (start.empty()) {
    fail(Fault::kDamaged, "{} is empty: its save, copy or download was cut off", quote(path));
  }
  if (start.starts_with("version https://git-lfs")) {
    fail(Fault::kDamaged, "{} is a Git LFS pointer, not the file itself; run `git lfs pull`",
         quote(path));
  }
  for (const std::string_view mark : {"<!DOCTYPE", "<!doctype", "<html", "<?xml"}) {
    if (start.starts_with(mark)) {
      fail(Fault::kDamaged, "{} is a web page, not the file itself; download it again",
           quote(path));
    }
  }
}

std::string path_within(const std::string& folder, std::string_view name, const std::string& by) {
  if (name.empty() || name.starts_with('/') || name.find('\0') != std::string_view::npos ||
      fmt::format("/{}/", name).find("/../") != std::string::npos) {
    fail(Fault::kDamaged, "{} names {}, which is not in its folder", quote(by), quote(name));
  }
  return join_path(folder, name);
}

std::string trimmed(std::string text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.erase(text.find_last_not_of(kBlanks) + 1);
  return text.erase(0, text.find_first_not_of(kBlanks));
}

std::string read_small_file(Store& store, const std::string& path) {
  const auto file = store.open(path);
  if (file->size() > kLargestJsonFile) {
    fail(Fault::kDamaged, "{} has {}, and is larger than the limit of 100 MB", quote(path),
         format_bytes(file->size()));
  }
  if (file->size() > 0) refuse_stand_in(*file, path);
  return read_text(*file, 0, file->size());
}

bool is_rounded(CheckpointBuilder& builder, const Item& master, const Item& copy) {
  constexpr int64_t kEnd = 256;
  if (!is_float(copy.spec->dtype) || !is_float(master.spec->dtype)) return false;
  const auto is_alike = [&, dtype = copy.spec->dtype](int64_t at) {
    return builder.sample(master, at, kEnd, dtype) == builder.sample(copy, at, kEnd, dtype);
  };
  return is_alike(0) && is_alike(std::max<int64_t>(0, volume(copy.spec->shape) - kEnd));
}

}  // namespace shardkeep
