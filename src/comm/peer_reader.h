// Lets ranks read files that only other ranks can open, with no thread that listens.
#pragma once

#include <condition_variable>

#include "base/mutex.h"
#include "comm/collectives.h"
#include "store/store.h"

namespace shardkeep {

// Reads are made in rounds that all ranks take part in. A rank joins a round when it wants bytes
// itself, or when it comes to a collective; that then waits until all ranks have come to it. So
// while any rank may read, all must use this in place of the group.
class PeerReader : public Group {
 public:
  using Opener = std::function<std::unique_ptr<ReadFile>(const std::string& path)>;

  // `group` must outlive its use. `open` gives the files that this rank serves.
  PeerReader(Group& group, Opener open, Phase phase)
      : group_(group), open_(std::move(open)), phase_(std::move(phase)) {}

  // Thread-safe. Fills `out` from the file that `holder` has at `path`, and returns that file's
  // size.
  int64_t fetch(int holder, const std::string& path, int64_t offset, std::span<std::byte> out);

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  void sum(std::span<uint64_t> words, const std::string& phase) override;
  bool has_links() const override { return true; }
  void exchange(std::span<const PeerBuffer> sent, std::span<const PeerBuffer> received,
                const std::string& phase) override {
    group_.exchange(sent, received, phase);
  }

 private:
  struct Want;
  bool take_turn(std::unique_lock<std::mutex>& lock, bool is_idle) SK_REQUIRES(mutex_);
  bool run_round(const std::vector<Want*>& wants, bool is_idle);

  Group& group_;
  Opener open_;
  Phase phase_;
  Mutex mutex_;
  std::condition_variable round_ended_;
  std::vector<Want*> wants_ SK_GUARDED_BY(mutex_);
  bool in_round_ SK_GUARDED_BY(mutex_) = false;
  std::exception_ptr failure_ SK_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
