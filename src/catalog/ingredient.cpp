#include "catalog/ingredient.h"

#include <map>
#include <set>

#include "engine/crc_verifier.h"

namespace shardkeep {
namespace {

// Each checkpoint's files are opened by its own store.
class TwoStores : public Files {
 public:
  TwoStores(std::shared_ptr<Files> first, const Sources& second)
      : first_(std::move(first)), second_(second.store) {
    for (const Source& source : second.files) {
      if (source.is_file()) second_paths_.insert(source.path);
    }
  }
  std::unique_ptr<ReadFile> open(const std::string& path) override { return at(path).open(path); }
  bool is_remote(const std::string& path) override { return at(path).is_remote(path); }

 private:
  Files& at(const std::string& path) const {
    return second_paths_.contains(path) ? *second_ : *first_;
  }

  std::shared_ptr<Files> first_;
  std::shared_ptr<Files> second_;
  std::set<std::string> second_paths_;
};

// Content whose sources are numbered from `first` on.
class Renumbered : public Content {
 public:
  Renumbered(std::shared_ptr<const Content> inner, uint32_t first)
      : inner_(std::move(inner)), first_(first) {}

  void pieces(int64_t key, const Box& wanted, const PieceVisitor& visit) const override {
    inner_->pieces(key, wanted, [&](const Piece& piece) {
      visit({piece.box, first_ + piece.source, piece.offset, piece.strides});
    });
  }
  void boxes(int64_t key, const Box& whole, const BoxVisitor& visit) const override {
    inner_->boxes(key, whole,
                  [&](const StoredBox& stored) { visit({stored.box, first_ + stored.source}); });
  }
  std::string json(int64_t key) const override { return inner_->json(key); }

 private:
  std::shared_ptr<const Content> inner_;
  uint32_t first_;
};

// A computed file that reads its inputs by their old numbers, and has their CRCs checked under the
// new ones.
class CheckedComputation : public ReadFile {
 public:
  CheckedComputation(const Source::Computation& computation, Sources own, const Sources& all,
                     uint32_t first)
      : own_(std::move(own)) {
    own_.verifier = std::make_shared<CrcVerifier>(all, first);
    file_ = computation(own_);
  }
  int64_t size() const override { return file_->size(); }
  void read(int64_t offset, std::span<std::byte> out) const override { file_->read(offset, out); }

 private:
  Sources own_;
  std::unique_ptr<ReadFile> file_;
};

void append_sources(Sources& sources, const std::shared_ptr<const Checkpoint>& other) {
  const auto first = static_cast<uint32_t>(sources.files.size());
  const bool has_crcs = std::ranges::any_of(
      other->sources.files, [](const Source& source) { return source.crc_ranges != nullptr; });
  sources.store = std::make_shared<TwoStores>(sources.store, other->sources);
  for (Source source : other->sources.files) {
    if (source.computation) {
      source.computation = [other, first, has_crcs, inner = source.computation](
                               const Sources& all) -> std::unique_ptr<ReadFile> {
        if (!has_crcs || !all.verifier) return inner(other->sources);
        return std::make_unique<CheckedComputation>(inner, other->sources, all, first);
      };
    } else if (!source.is_file()) {  // No path tells it from what the first has in memory.
      source.computation = [other, held = source](const Sources&) {
        return open_source(*other->sources.store, held);
      };
    }
    sources.files.push_back(std::move(source));
  }
}

}  // namespace

std::vector<Entry> add_ingredient(Checkpoint& checkpoint, const Checkpoint& other) {
  const auto first = static_cast<uint32_t>(checkpoint.sources.files.size());
  checkpoint.ingredients.push_back(std::make_shared<const Checkpoint>(other));
  append_sources(checkpoint.sources, checkpoint.ingredients.back());

  const auto renumbered = [first](Item item) {
    item.content = std::make_shared<Renumbered>(item.content, first);
    return item;
  };
  std::map<const Content*, std::shared_ptr<const Content>> contents;  // Ties stay ties.
  std::vector<Entry> entries = other.catalog.entries();
  for (Entry& entry : entries) {
    auto& content = contents[entry.item.content.get()];
    if (!content) content = renumbered(entry.item).content;
    entry.item.content = content;
    if (entry.as_saved) entry.as_saved = renumbered(*entry.as_saved);
    if (entry.of_rank) {
      entry.of_rank = [renumbered, of_rank = entry.of_rank](int rank) {
        const std::optional<Item> item = of_rank(rank);
        return item ? std::optional(renumbered(*item)) : std::nullopt;
      };
    }
    entry.copies = nullptr;  // Reading the item still fails if they disagree.
  }
  return entries;
}

}  // namespace shardkeep
