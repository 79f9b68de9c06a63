// The ranks of a job. The framework supplies one collective, a sum, and if it can, links between
// any two ranks. comm/collectives.h builds everything else on these.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace shardkeep {

// Bytes to send to another rank, or room for those that it sends.
struct PeerBuffer {
  int peer = 0;
  std::span<std::byte> bytes;
};

// In each call, `phase` says what the job is doing. It is only for the message of a failure.
class Group {
 public:
  virtual ~Group() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Replaces each word with its sum over the ranks, modulo 2^64. If a rank does not arrive in
  // time, it fails with an Error that names that rank.
  virtual void sum(std::span<uint64_t> words, const std::string& phase) = 0;

  // Whether the group supports `exchange` and `twin`.
  virtual bool has_links() const { return false; }
  // Sends and receives; only the ranks that are named take part. Buffers between two ranks are
  // matched in their order, and have the same sizes on both sides. None is empty.
  virtual void exchange(std::span<const PeerBuffer> sent, std::span<const PeerBuffer> received,
                        const std::string& phase);
  // Collective. A second group of the same ranks, for exchanges on another thread. After one of
  // its exchanges has failed, a new twin is needed.
  virtual std::shared_ptr<Group> twin(const std::string& phase);
  // On a twin, from any thread: makes the exchange in progress fail, and all later ones.
  virtual void sever() {}
};

// The group of a process that works alone.
std::shared_ptr<Group> lone_group();

// Fails unless the group has links. The message says which options need them.
void require_links(const Group& group, const std::string& phase);

}  // namespace shardkeep
