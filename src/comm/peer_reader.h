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

  struct Options {
    bool checks;  // Sends a checksum along, for files that have none of their own.
    // Runs on all ranks for each request that any has made. It may make collectives on `group`.
    std::function<void(std::string_view request)> convene;
  };

  // `group` must outlive its use. `open` gives the files that this rank serves.
  PeerReader(Group& group, Opener open, Phase phase, Options options = {})
      : group_(group),
        open_(std::move(open)),
        phase_(std::move(phase)),
        options_(std::move(options)) {}

  // Thread-safe. Fills `out` from the file that `holder` has at `path`, and returns that file's
  // size.
  int64_t fetch(int holder, const std::string& path, int64_t offset, std::span<std::byte> out);
  // Thread-safe. Returns when the ranks have run the options' `convene` on this request.
  void convene(const std::string& request);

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
  void await(std::vector<Want>& own);
  bool take_turn(std::unique_lock<std::mutex>& lock, bool is_idle) SK_REQUIRES(mutex_);
  bool run_round(const std::vector<Want*>& wants, bool is_idle);

  Group& group_;
  Opener open_;
  Phase phase_;
  Options options_;
  Mutex mutex_;
  std::condition_variable round_ended_;
  std::vector<Want*> wants_ SK_GUARDED_BY(mutex_);
  bool in_round_ SK_GUARDED_BY(mutex_) = false;
  std::exception_ptr failure_ SK_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
