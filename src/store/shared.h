// Files in shared memory that outlive their process, in a folder that only this user can open.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "store/descriptor.h"
#include "store/memory.h"

namespace shardkeep {

// An open file. At most one process owns it, by a lock that the kernel frees at its death.
class SharedFile {
 public:
  SharedFile(std::string name, Descriptor fd) : name_(std::move(name)), fd_(std::move(fd)) {}

  const std::string& name() const { return name_; }
  bool is_removed() const;
  int64_t size() const;
  // Maps the whole file.
  Memory map() const;
  // Replaces the content with a short text. A reader may find the file empty meanwhile.
  void set_text(std::string_view text) const;
  std::string text() const;

  bool try_own() const;
  void disown() const;
  // Returns whether the file has no owner. If so, runs `work` while nobody can become one. The
  // owner must not call this.
  bool if_unowned(const std::function<void()>& work = {}) const;

 private:
  std::string name_;
  Descriptor fd_;
};

// How the pages of a new file are allocated.
struct Backing {
  int numa_node = -1;  // See Memory::prefer_node.
  // Called before the first page and now and then, with the bytes that are yet to come. It may
  // fail.
  std::function<void(int64_t left)> check_room;
};

// Calls refer to the folder that was opened, even once another has taken its name.
class SharedFolder {
 public:
  // Returns null if it is not there. Fails unless it is the user's, and closed to all others.
  static std::unique_ptr<SharedFolder> open(const std::string& path);
  // Opens the folder, and makes it if need be. It cannot be dissolved while the result lives.
  static std::unique_ptr<SharedFolder> join(const std::string& path);

  const std::string& path() const { return path_; }
  // A path to `name` that is short enough for a socket's address, and works only in this process.
  std::string address_of(std::string_view name) const;
  bool is_removed() const;
  std::vector<std::string> list() const;

  // Returns null if it is not there.
  std::unique_ptr<SharedFile> open_file(const std::string& name) const;
  // Opens a file, and makes it, empty, if need be.
  std::unique_ptr<SharedFile> touch(const std::string& name) const;
  // Makes a file of zeros that the caller owns. Its memory is reserved, so that using it cannot end
  // in SIGBUS; until then its name ends in kUnfinished. Fails if there is not enough memory.
  std::unique_ptr<SharedFile> create(const std::string& name, int64_t size,
                                     const Backing& backing = {}) const;
  static constexpr std::string_view kUnfinished = ".new";
  void remove(const std::string& name) const;

  // Leaves the folder. If nobody else has joined it, and no name in it is `precious`, removes it
  // with all that it holds. Returns whether it is gone.
  bool dissolve(const std::function<bool(const std::string&)>& precious) const;

  SharedFolder(std::string path, Descriptor fd) : path_(std::move(path)), fd_(std::move(fd)) {}

 private:
  Descriptor open_at(const std::string& name, int flags) const;

  std::string path_;
  Descriptor fd_;
};

// Sleeps while `word`, which processes may share, equals `seen`, for at most `most`.
void await_change(const std::atomic<uint32_t>& word, uint32_t seen, Seconds most);
// Changes the word, and wakes all who wait for that.
void announce_change(std::atomic<uint32_t>& word);

}  // namespace shardkeep
