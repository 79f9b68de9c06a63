// The interface to storage; nothing else calls the file system. Every store must pass
// tests/cpp/conformance/store_test.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// Direct I/O needs memory, offsets and sizes that are multiples of this.
constexpr int64_t kIoAlignment = 4096;

// Every call here is thread-safe, and fails by throwing an Error that names the path. Storage has
// three answers: there, absent (kNotFound, or an empty result) and unknown (kIo).

class ReadFile {
 public:
  virtual ~ReadFile() = default;
  virtual int64_t size() const = 0;
  // Fills all of `out`. A file that ends before that is damaged.
  virtual void read(int64_t offset, std::span<std::byte> out) const = 0;
  // Maps a range that starts at a multiple of 64 KiB, and reads it in, for as long as the result
  // lives. Returns null if that is not possible for any reason; `read` then reports the cause.
  virtual std::shared_ptr<const std::byte> view(int64_t /*offset*/, int64_t /*size*/) const {
    return nullptr;
  }
  // Lets the page cache drop what has been read, from the start of the file up to `end`.
  virtual void uncache(int64_t /*end*/) const {}
};

class WriteFile {
 public:
  virtual ~WriteFile() = default;
  // If `size` is not 0, each write to a bulk file must consist of whole parts of that size, or end
  // the file. If `in_flight` is 1, the writes must also be in order.
  struct Parts {
    int64_t size = 0;
    int in_flight = 0;
  };
  virtual Parts parts() const { return {}; }
  // In a bulk file, the address, size and offset of `bytes` are multiples of kIoAlignment: the
  // last write may run past the file's size.
  virtual void write(int64_t offset, std::span<const std::byte> bytes) = 0;
  // Whether the writes so far have gone past the page cache.
  virtual bool is_direct() const { return false; }
  // Cuts the file to its size and makes its content durable. Its name is not, until `sync_folder`.
  virtual void finish() = 0;
};

enum class FileUse : uint8_t {
  kSmall,  // Written in one piece from any memory.
  kBulk,   // Written in aligned pieces, in any order, past the page cache where that is possible.
};

enum class Replace : uint8_t { kNo, kYes };

enum class Sync : uint8_t { kNo, kYes };

struct PlaceOptions {
  std::string temporary;  // A free name, in the file's folder or one above it.
  Sync sync = Sync::kYes;
  Replace replace = Replace::kNo;
  // Called while the temporary file is listed. Nothing is placed if this fails, or if somebody
  // removes the temporary file.
  std::function<void()> last_check;
};

enum class Locking : uint8_t { kShared, kExclusive };

// Held until it is destroyed or its process ends. It stays with a file that is renamed.
class Lock {
 public:
  virtual ~Lock() = default;
};

struct FileStatus {
  bool is_folder = false;  // Of what a symbolic link points to.
  bool is_link = false;
  int64_t size = 0;
  uint64_t stamp = 0;        // Changes whenever the file does. 0 if storage does not tell.
  bool is_special = false;   // A device, a pipe or a socket, or a link to one.
  bool is_dangling = false;  // A symbolic link to nothing.
  uint64_t inode = 0;        // The same for all names of one file. 0 where there are no links.
};

// All that reading an open checkpoint needs.
class Files {
 public:
  virtual ~Files() = default;
  virtual std::unique_ptr<ReadFile> open(const std::string& path) = 0;
  // Whether `path`, which need not exist, is across a network. Reading it is then slow, and what
  // another machine has written there may show late.
  virtual bool is_remote(const std::string& /*path*/) { return false; }
};

class Store : public Files {
 public:
  // Fails if `path` exists: no file is ever rewritten.
  virtual std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) = 0;
  // Opens an unpublished bulk file of `size` bytes again, keeping its content, so that several
  // processes can write separate ranges of it. Returns null if this storage cannot do that.
  virtual std::unique_ptr<WriteFile> reopen(const std::string& /*path*/, int64_t /*size*/) {
    return nullptr;
  }
  // Renames a file or a folder. Returns false, and does nothing, if `to` exists and is not to be
  // replaced. Atomic, except on an object store: see relocate.h.
  virtual bool rename(const std::string& from, const std::string& to, Replace replace) = 0;
  // Writes a small file atomically, by default by renaming a temporary file. Returns false if
  // `path` exists and is not to be replaced.
  virtual bool place(const std::string& path, std::string_view text, const PlaceOptions& how);
  // Adds to the end of a small file, and makes the file, but no folder, if it is not there.
  // Returns the new size. It is not durable, and may be lost if another machine appends at once.
  virtual int64_t append(const std::string& path, std::string_view text);
  // Gives a file a second name, which is durable after `sync_folder`. Returns false, and does
  // nothing, where that cannot be done.
  virtual bool link(const std::string& from, const std::string& to) = 0;
  // Removes a file. One that is not there is no error.
  virtual void remove(const std::string& path) = 0;
  // An advisory lock on a file; null if another's is in the way. Storage that has no locks grants
  // them all, so no checkpoint's integrity may rest on one.
  virtual std::unique_ptr<Lock> try_lock(const std::string& path, Locking how) = 0;

  // Makes one folder. Returns false if it was there.
  virtual bool make_folder(const std::string& path) = 0;
  // Removes a folder if it is there and empty.
  virtual void remove_folder(const std::string& path) = 0;
  // Makes the folder's list of names durable.
  virtual void sync_folder(const std::string& path) = 0;
  // The names in a folder, in any order; none if it is not there.
  virtual std::vector<std::string> list(const std::string& path) = 0;

  // Returns nothing if `path` is not there.
  virtual std::optional<FileStatus> status(const std::string& path) = 0;
  // Returns the one spelling of a path, which need not exist.
  virtual std::string canonical(const std::string& path) = 0;
  // Differs among stores that use other credentials or servers for the same URL.
  virtual uint64_t access_digest() { return 0; }
};

// The store for local and network file systems.
std::shared_ptr<Store> posix_store();

std::string join_path(std::string_view folder, std::string_view name);
// These two ignore trailing slashes. The root of a URL is its own parent.
std::string parent_of(std::string_view path);
std::string file_name_of(std::string_view path);

std::string read_text(const ReadFile& file, int64_t offset, int64_t size);
// A file of more than `most` bytes is refused unread, as damaged.
std::string read_text(Store& store, const std::string& path, int64_t most = int64_t{1} << 31U);

// Creates a small file.
void write_text(Store& store, const std::string& path, std::string_view text, Sync sync);

// Waits for a lock that others hold only briefly. Returns null if it is still held after `seconds`.
std::unique_ptr<Lock> lock_within(Store& store, const std::string& path, Locking how,
                                  double seconds);

// Makes a folder and its missing parents, and makes the name of each durable.
void make_folders(Store& store, const std::string& path);

}  // namespace shardkeep
