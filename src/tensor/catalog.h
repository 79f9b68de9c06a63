// A catalog: the names in a checkpoint of any format, and where their content lies.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/id_table.h"
#include "tensor/box.h"
#include "tensor/names.h"
#include "tensor/spec.h"

namespace shardkeep {

// A box of a tensor in a file. `source` numbers the checkpoint's files; `offset` is that of the
// box's first element; strides are in bytes.
struct Piece {
  Box box;
  uint32_t source = 0;
  int64_t offset = 0;
  Dims strides;
};

// What is known of a piece without looking into its file.
struct StoredBox {
  Box box;
  uint32_t source = 0;
};

using PieceVisitor = std::function<void(const Piece&)>;
using BoxVisitor = std::function<void(const StoredBox&)>;

// Tells where the content of some entries lies. A format's reader implements it, and chooses the
// keys that tell its entries apart. Pieces are made on demand, because a large job has as many as
// it has tensors times ranks. Thread-safe.
class Content {
 public:
  virtual ~Content() = default;
  // Visits at least the pieces that meet `wanted`. All of a tensor's pieces tile it.
  virtual void pieces(int64_t key, const Box& wanted, const PieceVisitor& visit) const = 0;
  // Visits the box and the file of each piece, without reading any tensor data. The result is the
  // same for every key, unless ranks have their own tensors.
  virtual void boxes(int64_t key, const Box& whole, const BoxVisitor& visit) const {
    pieces(key, whole, [&](const Piece& piece) { visit({piece.box, piece.source}); });
  }
  virtual std::string json(int64_t key) const = 0;
};

// One tensor, value or container.
struct Item {
  std::shared_ptr<const Spec> spec;
  std::shared_ptr<const Content> content;
  int64_t key = 0;

  void pieces(const Box& wanted, const PieceVisitor& visit) const {
    content->pieces(key, wanted, visit);
  }
  void boxes(const BoxVisitor& visit) const { content->boxes(key, Box::whole(spec->shape), visit); }
  std::string json() const { return content->json(key); }
  // Whether the two are stored as one, as tied weights are.
  bool same_as(const Item& other) const { return content == other.content && key == other.key; }
};

// Equal for tensors that are stored as one.
using Identity = std::pair<const void*, int64_t>;
inline Identity identity_of(const Item& item) { return {item.content.get(), item.key}; }

class Copies;

// Small files by name, each as a tensor of bytes: a model's config, its tokenizer, and the like.
using Attachments = std::map<std::string, Item>;

struct Entry {
  std::string name;
  Item item;            // Where ranks have their own, this is the lowest rank's.
  std::string tied_to;  // The name under which it is stored, if that is another.
  // Set if the scope is kBuffer or kPerRank: the item of one rank, if it saved one.
  std::function<std::optional<Item>(int rank)> of_rank;
  // Set if a guide has dropped the tensor's padding or averaged it: the tensor with its padding, or
  // with its copies stacked by rank.
  std::optional<Item> as_saved;
  std::string history;  // What has been done to it since it was opened; a dry run shows this.
  // Set for a replicated tensor or value whose copies differed, so that each holder stored its own.
  // Unless a copy is chosen, `item` can then be read only if all agree within rounding.
  std::shared_ptr<const Copies> copies;
  bool is_chosen = false;  // `item` is the copy that the user has asked for.
  // What its model was saved with. All tensors of one model share them.
  std::shared_ptr<const Attachments> attachments;

  const Spec& spec() const { return *item.spec; }
  void add_history(const std::string& event) { history += history.empty() ? event : "; " + event; }
};

class Catalog {
 public:
  Catalog() = default;
  // Keeps the order of `entries`. Fails if a name is there twice.
  explicit Catalog(std::vector<Entry> entries);

  const std::vector<Entry>& entries() const { return entries_; }
  const Entry* find(std::string_view name) const;
  size_t position(const Entry& entry) const {
    return static_cast<size_t>(&entry - entries_.data());
  }

 private:
  std::vector<Entry> entries_;
  IdTable by_name_;
};

// A tensor or value in a listing, where what each rank saved for itself stands on its own.
struct Listed {
  std::string name;
  Item item;
  const Entry* entry = nullptr;
};

// Lists every tensor and value. Per-rank ones are named "<name>/@<rank>". Any other that differed
// among ranks appears once, under its plain name.
std::vector<Listed> list_items(const Catalog& catalog, int world_size);

// Ties each entry to the first that has the same item, and to no other.
void find_ties(std::vector<Entry>& entries);

}  // namespace shardkeep
