// Coordinates the processes that share a `--split` command. They exchange small notes in a folder,
// so they need only storage that all can see.
#pragma once

#include "base/clock.h"
#include "base/mutex.h"
#include "engine/io_options.h"
#include "store/store.h"

namespace shardkeep {

struct RendezvousOptions {
  int rank = 0;
  int size = 1;
  std::string folder;          // Where they meet.
  std::string task;            // Tells them from other groups that meet there.
  Seconds timeout{600};        // For a rank that gives no sign of life.
  std::function<void()> poll;  // Cancels a wait by throwing.
};

// All ranks make the same calls in the same order. When one has failed or fallen silent, the
// others' calls fail with Fault::kCancelled, and name it.
class FileRendezvous {
 public:
  FileRendezvous() = default;  // For one process alone.
  FileRendezvous(std::shared_ptr<Store> store, RendezvousOptions options);

  int rank() const { return options_.rank; }
  int size() const { return options_.size; }
  bool leads() const { return rank() == 0; }
  // With `total` units distributed in order: how many each rank gets, and which rank gets `unit`.
  int64_t quota(int64_t total) const { return std::max<int64_t>(1, ceil_div(total, size())); }
  int owner(int64_t unit, int64_t total) const {
    return static_cast<int>(std::min<int64_t>(unit / quota(total), size() - 1));
  }

  // Returns this rank's share of `things`, distributed in order by `size_of(thing)`.
  template <typename Thing, typename SizeOf>
  std::vector<Thing> share_of(const std::vector<Thing>& things, const SizeOf& size_of) const {
    int64_t total = 0;
    int64_t before = 0;
    for (const Thing& thing : things) total += size_of(thing);
    std::vector<Thing> own;
    for (const Thing& thing : things) {
      if (owner(before + (size_of(thing) / 2), total) == rank()) own.push_back(thing);
      before += size_of(thing);
    }
    return own;
  }

  // Waits for all ranks. Notes that an earlier group has left are ignored.
  void meet();
  // Makes `io`'s work show that this rank is alive, and stop when another is not.
  IoOptions attach(IoOptions io);

  // Returns rank 0's text.
  std::string announce(std::string text);
  // Returns each rank's text on rank 0, and at once nothing on the others.
  std::vector<std::string> collect(std::string text);
  // Returns each rank's text on all.
  std::vector<std::string> exchange(std::string text);
  // Fails unless all ranks give the same `text`. `differ` ends the message.
  void check_same(std::string_view text, std::string_view differ);

  // The last call, which waits for rank 0's. With a `failure`, it tells the others, and does not
  // fail itself.
  void leave(std::string_view failure = {});

 private:
  struct Sign {
    int64_t beats = -1;  // -1 until the rank has arrived.
    Clock::time_point seen;
    bool has_left = false;
  };

  std::string path_of(int rank, std::string_view what) const;
  void open_meeting();
  void join_meeting();
  void close_meeting(Seconds timeout);
  void pulse();
  void beat() SK_REQUIRES(mutex_);
  void watch() SK_REQUIRES(mutex_);
  void reset_signs(int count, int64_t beats);
  void pause(Clock::time_point start);
  std::string hear(int rank, int round);

  std::shared_ptr<Store> store_;
  RendezvousOptions options_;
  std::string meeting_;
  int round_ = 0;

  Mutex mutex_;
  int64_t beats_ SK_GUARDED_BY(mutex_) = 0;
  Clock::time_point beaten_ SK_GUARDED_BY(mutex_);
  Clock::time_point watched_ SK_GUARDED_BY(mutex_);
  std::vector<Sign> signs_ SK_GUARDED_BY(mutex_);  // Rank 0 watches the others, and they watch it.
  std::string trouble_ SK_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
