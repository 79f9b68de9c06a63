// The data files of frozen tensors lie beside the slots, so that snapshots can share them.
#pragma once

#include <map>
#include <set>

#include "base/mutex.h"
#include "engine/io_options.h"
#include "engine/source.h"
#include "native/manifest.h"
#include "store/shared.h"

namespace shardkeep {

// Whether a snapshot has this file in a FrozenFile, and not in its slot.
bool is_held_apart(const native::DataRecord& file);

// One data file and its checksums. It does not change while any slot refers to it. Thread-safe, and
// safe among processes that have each mapped it.
class FrozenFile {
 public:
  FrozenFile(uint64_t id, Memory memory) : id_(id), memory_(std::move(memory)) {}
  FrozenFile(uint64_t id, std::unique_ptr<SharedFile> file);

  // The memory that a data file of `size` bytes takes.
  static int64_t size_for(int64_t size);

  uint64_t id() const { return id_; }
  const SharedFile* file() const { return file_.get(); }  // Null unless it is shared.
  const Memory& memory() const { return memory_; }
  // Whether a data file of `size` bytes fits, without much waste.
  bool suits(int64_t size) const;

  // Only its owner may call these two, and fills `data` and `checksums` in between.
  void begin(int64_t size);
  void complete();
  // Whether it holds a complete data file of `size` bytes, and no damage has been found.
  bool holds(int64_t size) const;
  static constexpr int64_t kDataOffset = kBlockSize;
  std::span<std::byte> data() const;
  std::span<uint64_t> checksums() const;
  // The data and the checksums together.
  std::span<std::byte> content() const;

  // Checks every byte, and notes any damage.
  bool verify(const IoOptions& io);
  // Whether a check for NaN has found none in its weights.
  bool is_finite() const;
  void set_finite();

 private:
  struct Control;
  Control& control() const;

  uint64_t id_;
  std::unique_ptr<SharedFile> file_;
  Memory memory_;
};

// The frozen files of a node's folder, or without one, of this process. Thread-safe.
class FrozenFiles {
 public:
  explicit FrozenFiles(std::shared_ptr<SharedFolder> folder = nullptr)
      : folder_(std::move(folder)) {}

  // These two give a new file of `size` bytes of memory, which the caller owns.
  std::shared_ptr<FrozenFile> create(int64_t size, const Backing& backing);
  std::shared_ptr<FrozenFile> add(Memory memory);
  // Null if it has gone.
  std::shared_ptr<FrozenFile> find(uint64_t id);
  // Only the file's owner may call it.
  void remove(const FrozenFile& frozen);

  // For a process that owns none. Maps those among the folder's `names`, so that they outlast the
  // folder's removal. Of those with no owner, it removes all that are not `in_use`.
  void sweep(const std::vector<std::string>& names,
             const std::function<std::set<uint64_t>()>& in_use);

 private:
  std::shared_ptr<SharedFolder> folder_;
  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<FrozenFile>> files_ SK_GUARDED_BY(mutex_);
};

// Whether `data` has those checksums of its blocks.
bool has_checksums(std::span<const std::byte> data, std::span<const uint64_t> checksums,
                   const IoOptions& io);

}  // namespace shardkeep
