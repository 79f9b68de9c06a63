// Builds a Checkpoint as a format's reader finds its files and names.
#pragma once

#include <unordered_map>

#include "base/text.h"
#include "catalog/checkpoint.h"

namespace shardkeep {

// A file of a checkpoint, known to be there.
struct SourceFile {
  std::shared_ptr<Files> store;
  Source source;
  uint32_t number = 0;

  const std::string& path() const { return source.path; }
  // Thread-safe. Fails, saying so, if it is empty or only stands in for its content.
  std::shared_ptr<const ReadFile> open() const;
};

class CheckpointBuilder {
 public:
  CheckpointBuilder(const std::shared_ptr<Store>& store, std::string format, std::string path);

  Store& store() const { return *store_; }
  // Its catalog is empty until `finish`.
  Checkpoint& checkpoint() { return checkpoint_; }

  // `role` is for messages: "the data of rank 3". Fails if the file is missing.
  SourceFile add_file(const std::string& path, std::string role, std::optional<int64_t> rank = {});
  // Keeps in memory a tensor whose bytes the reader had to decode.
  Item add_in_memory(Spec spec, Dims strides, std::string_view bytes);
  void add(std::string name, Item item);
  // Gives each rank's copy of a buffer that differs among the ranks. Add the buffer first.
  void add_copies(const Item& lowest, std::vector<Item> by_rank);

  // Adds a note. `key` is the top-level key that it is about, or empty for all.
  void note(std::string key, std::string text);
  // Notes something that should be there and is not, but leaves the rest usable. With no `names`,
  // all under the key is missing.
  void note_gap(std::string key, std::string text, std::vector<std::string> names = {});
  // Notes something that is there, but is not read.
  void note_unread(std::string key, std::string text, std::vector<std::string> names = {});
  // `why` is a clause that follows "as".
  void note_unread_optimizer(const std::string& why);
  // Notes a problem that a load would find by checking its state, but that a conversion would not.
  void note_risk(std::string key, std::string text, Risk risk);
  // Notes weights, such as an adapter's, that belong to the model but are not read with it.
  void note_other_weights(const std::vector<std::string>& files, const std::string& read);

  // Reads a flat range of a tensor: the few values by which a reader checks or tells things apart.
  std::string sample(const Item& item, int64_t begin, int64_t count, DType dtype);

  // Takes back the entries added so far, for a reader that has more to do with them.
  std::vector<Entry> take_entries() { return std::exchange(entries_, {}); }

  // Entries with the same item become ties.
  Checkpoint finish() &&;

 private:
  class MemoryFiles;

  std::shared_ptr<Store> store_;
  std::shared_ptr<MemoryFiles> in_memory_;
  std::optional<uint32_t> in_memory_source_;
  Checkpoint checkpoint_;
  std::vector<Entry> entries_;
  std::unordered_map<const Content*, std::vector<Item>> copies_;
};

// Runs `read`, and puts the file's name in front of what it finds wrong.
template <typename Read>
auto reading(std::string_view path, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.fault() != Fault::kDamaged && error.fault() != Fault::kInvalid) throw;
    fail(error.fault(), "cannot read {}: {}", quote(path), error.what());
  }
}

// Fails, saying what it is, if the file is what a failed download leaves in place of the real one.
void refuse_stand_in(const ReadFile& file, const std::string& path);

// Returns the path in `folder` of `name`, which comes from the file `by`. Fails if it would lead
// out of the folder.
std::string path_within(const std::string& folder, std::string_view name, const std::string& by);

// Removes the blanks and line ends around a text.
std::string trimmed(std::string text);

// Reads all of a file. Fails if it is larger than kLargestJsonFile.
std::string read_small_file(Store& store, const std::string& path);

// Whether `copy` is `master`, rounded, as far as a few values at each end show.
bool is_rounded(CheckpointBuilder& builder, const Item& master, const Item& copy);

}  // namespace shardkeep
