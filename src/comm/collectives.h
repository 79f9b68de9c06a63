// What the ranks of a job do together. Every rank makes each of these calls, and either all return
// or all throw.
#pragma once

#include <array>
#include <bit>
#include <functional>
#include <optional>

#include "base/error.h"
#include "comm/group.h"
#include "plan/description.h"

namespace shardkeep {

// The call that a collective belongs to.
struct Phase {
  // For a call whose name is all that the ranks must have in common, such as "sk.save".
  Phase(const char* call) : tag(call), text(call) {}
  Phase(const std::string& call) : tag(call), text(call) {}
  Phase(std::string its_tag, std::string its_text)
      : tag(std::move(its_tag)), text(std::move(its_text)) {}

  std::string tag;   // What ranks compare: the call, and the arguments that they must share.
  std::string text;  // What messages say: "the save of step 5 (persist=False)".
};

// One rank's word in a collective: a number, or 1 for yes. The result has the sum over the ranks.
struct Vote {
  Vote(uint64_t own = 0) : sum(own) {}
  // In a result: whether any rank has said yes.
  explicit operator bool() const { return sum != 0; }

  uint64_t sum;
};

// `agree` always exchanges this many, so ranks that are in different calls still meet, and can tell
// the user so.
using VoteWords = std::array<uint64_t, 10>;

// One collective of constant size. Fails if the ranks are in different phases, or if any has a
// `problem`. Otherwise returns the sums of the words.
VoteWords agree_on_words(Group& group, const Phase& phase, const std::optional<Error>& problem,
                         const VoteWords& own);

// The same for a struct whose members are all Votes, which gives each word a name.
template <typename Votes = Vote>
Votes agree(Group& group, const Phase& phase, const std::optional<Error>& problem,
            const Votes& own = {}) {
  static_assert(sizeof(Votes) <= sizeof(VoteWords));
  using Used = std::array<uint64_t, sizeof(Votes) / sizeof(uint64_t)>;
  auto used = std::bit_cast<Used>(own);
  VoteWords words{};
  std::ranges::copy(used, words.begin());
  std::copy_n(agree_on_words(group, phase, problem, words).begin(), used.size(), used.begin());
  return std::bit_cast<Votes>(used);
}

// Whether any rank gives true.
inline bool on_any_rank(Group& group, const Phase& phase, bool own,
                        const std::optional<Error>& problem = {}) {
  return agree<Vote>(group, phase, problem, own).sum != 0;
}

// A rank's term in a sum over a ring of ranks. The sum is zero if all have the same `digest`, and
// otherwise only by a chance of 2^-64.
uint64_t ring_term(uint64_t digest, int rank, int next_rank);

// Not collective. A vote whose result is yes if the ranks give different texts.
Vote difference_vote(const Group& group, std::string_view text);

// Whether all ranks give the same `text`.
inline bool same_on_all_ranks(Group& group, const Phase& phase, std::string_view text,
                              const std::optional<Error>& problem = {}) {
  return !agree(group, phase, problem, difference_vote(group, text));
}

// Runs `work` on each rank. If it fails on one, this fails on all.
inline void run_collectively(Group& group, const Phase& phase, const std::function<void()>& work) {
  agree(group, phase, capture_error(work));
}

// Runs `work` on rank 0, and gives every rank its result or its failure.
std::string run_on_root(Group& group, const Phase& phase, const std::function<std::string()>& work);

// Each distinct message once, with its senders. Equal messages travel only as digests.
std::vector<Collapsed> gather_distinct(Group& group, std::string_view message, const Phase& phase);

// The highest of the ranks' numbers.
int64_t highest_of(Group& group, int64_t number, const Phase& phase);

}  // namespace shardkeep
