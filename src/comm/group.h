// The ranks of a job, and what they do together. The framework supplies one collective, and if it
// can, links between any two ranks.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "base/error.h"
#include "plan/description.h"

namespace shardkeep {

// Bytes to or from another rank.
struct PeerBuffer {
  int peer = 0;
  std::span<std::byte> bytes;
};

class Group {
 public:
  virtual ~Group() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Replaces each word with its sum over the ranks, modulo 2^64. If a rank does not arrive in
  // time, it fails with an Error that names that rank and `phase`.
  virtual void sum(std::span<uint64_t> words, const std::string& phase) = 0;

  // Whether it has the calls below.
  virtual bool has_links() const { return false; }
  // Only the ranks that are named take part. Parcels between two ranks are matched in their order,
  // and have the same sizes on both sides. None is empty.
  virtual void exchange(std::span<const PeerBuffer> sent, std::span<const PeerBuffer> received,
                        const std::string& phase);
  // Collective. The same ranks, for exchanges on another thread. It is of no use once one has
  // failed.
  virtual std::shared_ptr<Group> twin(const std::string& phase);
  // For a twin, from any thread: fails the exchange in progress, and all later ones.
  virtual void sever() {}
};

// One process alone.
std::shared_ptr<Group> lone_group();

// Fails, saying what needs them, unless the group has links.
void require_links(const Group& group, const std::string& phase);

// Everything below is collective: every rank calls it, and either all return or all throw.

// Each distinct message once, with its senders. Equal messages travel only as digests.
std::vector<Collapsed> gather_distinct(Group& group, std::string_view message,
                                       const std::string& phase);

// Rank 0's message.
std::string broadcast(Group& group, std::string_view message, const std::string& phase);

// The highest of the ranks' numbers.
int64_t highest_of(Group& group, int64_t number, const std::string& phase);

using Votes = std::array<uint64_t, 10>;

// One collective of constant size, with which every operation starts. Fails if ranks are in
// different phases, or if any has a `problem`. Otherwise returns the sums of the votes.
Votes agree(Group& group, const std::string& phase, const std::optional<Error>& problem,
            const Votes& votes = {});

// Runs `work` on each rank. If it fails on one, this fails on all.
inline void run_collectively(Group& group, const std::string& phase,
                             const std::function<void()>& work) {
  agree(group, phase, capture_error(work));
}

// Runs `work` on rank 0, and gives every rank its result or its failure.
std::string run_on_root(Group& group, const std::string& phase,
                        const std::function<std::string()>& work);

// A rank's term of a sum that is zero if, and as good as only if, all ranks of a ring have the
// same `digest`.
uint64_t ring_term(uint64_t digest, int rank, int next_rank);

// A vote that sums to zero if all ranks give the same `text`.
uint64_t sameness_vote(const Group& group, std::string_view text);

struct Neighbours {
  int place = 0;     // This rank's number among those that share its memory.
  int count = 1;     // Of those.
  int on_cores = 1;  // How many ranks may run on the same cores.
  int in_quota = 1;  // And how many share the quota of its cgroup.
};

// Ranks share their memory if they give the same `memory`.
Neighbours find_neighbours(Group& group, std::string_view memory, const std::string& phase);

}  // namespace shardkeep
