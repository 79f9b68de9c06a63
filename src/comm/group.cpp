#include "comm/group.h"

#include <cstring>
#include <map>

#include "base/numbers.h"
#include "base/text.h"
#include "base/wire.h"
#include "kernels/checksum.h"
#include "store/cores.h"

namespace shardkeep {
namespace {

class LoneGroup : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void sum(std::span<uint64_t> /*words*/, const std::string& /*phase*/) override {}
};

size_t words_for(size_t bytes) { return (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t); }

[[noreturn]] void fail_unlinked(const std::string& phase) {
  fail(Fault::kInvalid,
       "{} has to send data from rank to rank, as node_local= and replicas= do. That needs ranks "
       "which torch.distributed has joined",
       phase);
}

[[noreturn]] void fail_out_of_step(Group& group, const std::string& phase) {
  std::string phases;
  for (const Collapsed& sent : gather_distinct(group, phase, phase)) {
    phases +=
        fmt::format("{}{} in {}", phases.empty() ? "" : "; ", format_ranks(sent.ranks), sent.bytes);
  }
  fail(Fault::kInvalid,
       "the ranks are out of step: {}. Every rank must make the same calls, with the same steps "
       "and options",
       phases);
}

[[noreturn]] void fail_together(Group& group, const std::string& phase,
                                const std::optional<Error>& problem) {
  constexpr int kMostShown = 3;
  WireWriter out;
  if (problem) {
    out.put(static_cast<int>(problem->fault()));
    out.put_text(problem->what());
  }
  std::optional<Fault> fault;
  std::string message;
  int count = 0;
  for (const Collapsed& sent : gather_distinct(group, out.take(), phase)) {
    if (sent.bytes.empty()) continue;
    WireReader in(sent.bytes);
    const auto kind = in.get<Fault>();
    // Damage is what a caller may fall back from, so any other fault outranks it.
    if (!fault || fault == Fault::kDamaged) fault = kind;
    if (++count > kMostShown) continue;
    const bool everywhere = std::ssize(sent.ranks) == group.size();
    message += fmt::format("{}{}{}", message.empty() ? "" : "\n",
                           everywhere ? "" : format_ranks(sent.ranks) + ": ", in.get_text());
  }
  if (count > kMostShown) message += fmt::format("\nand {} more", count - kMostShown);
  throw Error(fault.value_or(Fault::kInvalid), message);
}

}  // namespace

void Group::exchange(std::span<const PeerBuffer> /*sent*/, std::span<const PeerBuffer> /*received*/,
                     const std::string& phase) {
  fail_unlinked(phase);
}

std::shared_ptr<Group> Group::twin(const std::string& phase) { fail_unlinked(phase); }

void require_links(const Group& group, const std::string& phase) {
  if (!group.has_links()) fail_unlinked(phase);
}

std::shared_ptr<Group> lone_group() { return std::make_shared<LoneGroup>(); }

std::vector<Collapsed> gather_distinct(Group& group, std::string_view message,
                                       const std::string& phase) {
  // Ranks write to separate words, so a sum gathers them.
  std::vector<uint64_t> labels(2 * static_cast<size_t>(group.size()));
  labels[2 * static_cast<size_t>(group.rank())] = checksum(message);
  labels[(2 * static_cast<size_t>(group.rank())) + 1] = message.size();
  group.sum(labels, phase);

  std::vector<Collapsed> distinct;
  std::map<std::pair<uint64_t, uint64_t>, size_t> positions;
  size_t total = 0;
  for (size_t at = 0; at < labels.size(); at += 2) {
    const auto [found, added] =
        positions.try_emplace({labels[at], labels[at + 1]}, distinct.size());
    if (added) {
      distinct.push_back({std::string(labels[at + 1], '\0'), {}});
      total += words_for(labels[at + 1]);
    }
    distinct[found->second].ranks.push_back(static_cast<int>(at / 2));
  }
  if (distinct.size() == 1) {
    distinct[0].bytes = message;
    return distinct;
  }

  std::vector<uint64_t> words(total);
  uint64_t* at = words.data();
  for (const Collapsed& sent : distinct) {
    if (sent.ranks[0] == group.rank() && !message.empty()) {
      std::memcpy(at, message.data(), message.size());
    }
    at += words_for(sent.bytes.size());
  }
  group.sum(words, phase);
  at = words.data();
  for (Collapsed& sent : distinct) {
    std::memcpy(sent.bytes.data(), at, sent.bytes.size());
    at += words_for(sent.bytes.size());
  }
  return distinct;
}

std::string broadcast(Group& group, std::string_view message, const std::string& phase) {
  return gather_distinct(group, group.rank() == 0 ? message : "", phase)[0].bytes;
}

int64_t highest_of(Group& group, int64_t number, const std::string& phase) {
  std::vector<uint64_t> words(static_cast<size_t>(group.size()));
  words[static_cast<size_t>(group.rank())] = static_cast<uint64_t>(number);
  group.sum(words, phase);
  for (const uint64_t word : words) number = std::max(number, static_cast<int64_t>(word));
  return number;
}

Votes agree(Group& group, const std::string& phase, const std::optional<Error>& problem,
            const Votes& votes) {
  std::array<uint64_t, 2 + std::tuple_size_v<Votes>> words = {sameness_vote(group, phase),
                                                              problem ? 1U : 0U};
  std::ranges::copy(votes, words.begin() + 2);
  group.sum(words, phase);
  if (words[1] != 0) fail_together(group, phase, problem);
  if (words[0] != 0) fail_out_of_step(group, phase);
  Votes sums{};
  std::copy(words.begin() + 2, words.end(), sums.begin());
  return sums;
}

std::string run_on_root(Group& group, const std::string& phase,
                        const std::function<std::string()>& work) {
  std::string decision;
  const auto problem = capture_error([&] {
    if (group.rank() == 0) decision = work();
  });
  // Its size is the first vote, and a short one fits in the others.
  Votes votes = {decision.size()};
  const auto is_short = [&] { return votes[0] <= sizeof(Votes) - sizeof(uint64_t); };
  if (is_short()) std::memcpy(&votes[1], decision.data(), decision.size());
  votes = agree(group, phase, problem, votes);
  if (is_short()) return {reinterpret_cast<const char*>(&votes[1]), votes[0]};
  std::vector<uint64_t> words(words_for(votes[0]));
  std::memcpy(words.data(), decision.data(), decision.size());
  group.sum(words, phase);
  return {reinterpret_cast<const char*>(words.data()), votes[0]};
}

uint64_t ring_term(uint64_t digest, int rank, int next_rank) {
  return mix(digest, static_cast<uint64_t>(rank)) - mix(digest, static_cast<uint64_t>(next_rank));
}

uint64_t sameness_vote(const Group& group, std::string_view text) {
  return ring_term(checksum(text), group.rank(), (group.rank() + 1) % group.size());
}

Neighbours find_neighbours(Group& group, std::string_view memory, const std::string& phase) {
  const auto size = static_cast<size_t>(group.size());
  const auto rank = static_cast<size_t>(group.rank());
  const std::array<uint64_t, 3> own = {checksum(memory), checksum(affinity_limit().holder),
                                       checksum(quota_limit().value_or(CoreLimit()).holder)};
  std::vector<uint64_t> words(own.size() * size);
  for (size_t i = 0; i < own.size(); ++i) words[(i * size) + rank] = own.at(i);
  group.sum(words, phase);
  const auto alike = [&](size_t i, size_t ranks) {
    return static_cast<int>(
        std::ranges::count(std::span(words).subspan(i * size, ranks), own.at(i)));
  };
  return {alike(0, rank), alike(0, size), alike(1, size), alike(2, size)};
}

}  // namespace shardkeep
