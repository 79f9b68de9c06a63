// The processes that share one piece of work. They tell each other the little that they must by
// notes in a folder, so they need only storage that all can see.
#pragma once

#include <mutex>

#include "base/clock.h"
#include "engine/io_options.h"
#include "store/store.h"

namespace shardkeep {

struct RendezvousOptions {
  int rank = 0;
  int size = 1;
  std::string folder;          // In which they meet.
  std::string task;            // Tells them from other crews that meet there.
  Seconds timeout{600};        // For a rank that gives no sign of life.
  std::function<void()> poll;  // Cancels a wait by throwing.
};

// All ranks make the same calls in the same order. When one has failed or fallen silent, the
// others' calls fail with Fault::kCancelled, and name it.
class FileRendezvous {
 public:
  FileRendezvous() = default;  // Of one process.
  FileRendezvous(std::shared_ptr<Store> store, RendezvousOptions rendezvous_options);

  int rank() const { return options_.rank; }
  int size() const { return options_.size; }
  bool leads() const { return rank() == 0; }
  // Where `total` units are dealt out in order: how many each rank gets, and who gets one.
  int64_t quota(int64_t total) const { return std::max<int64_t>(1, ceil_div(total, size())); }
  int owner(int64_t unit, int64_t total) const {
    return static_cast<int>(std::min<int64_t>(unit / quota(total), size() - 1));
  }

  // Waits for all. Nothing that an earlier crew has left is taken for this one's.
  void meet();
  // `io`, whose work shows that this rank is alive, and stops when another is not.
  IoOptions attach(IoOptions io);

  // Returns rank 0's text.
  std::string announce(std::string text);
  // Returns each rank's text on rank 0, and at once nothing on the others.
  std::vector<std::string> collect(std::string text);
  // Returns each rank's text on all.
  std::vector<std::string> exchange(std::string text);
  // Fails unless all have the same `text`, saying that some `differ`.
  void check_same(std::string_view text, std::string_view differ);

  // The last call, which waits for rank 0's. With a `failure`, it tells the others, and does not
  // fail itself.
  void leave(std::string_view failure = {});

 private:
  struct Sign {
    int64_t beats = -1;  // 0 once it has come.
    Clock::time_point seen;
    bool has_left = false;
  };

  std::string path_of(int rank, std::string_view what) const;
  void open_meeting();
  void join_meeting();
  void close_meeting(Seconds timeout);
  void pulse();
  void beat();
  void watch();
  void pause(Clock::time_point start);
  std::string hear(int rank, int round);

  std::shared_ptr<Store> store_;
  RendezvousOptions options_;
  std::string meeting_;
  int round_ = 0;

  std::mutex mutex_;
  int64_t beats_ = 0;
  Clock::time_point beaten_;
  Clock::time_point watched_;
  std::vector<Sign> signs_;  // Rank 0 watches the others, and they watch it.
  std::string trouble_;
};

}  // namespace shardkeep
