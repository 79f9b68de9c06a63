#include "comm/collectives.h"

#include <cstring>
#include <map>

#include "base/numbers.h"
#include "base/text.h"
#include "base/wire.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

size_t words_for(size_t bytes) { return (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t); }

[[noreturn]] void fail_out_of_step(Group& group, const Phase& phase) {
  std::string phases;
  for (const Collapsed& sent : gather_distinct(group, phase.text, phase)) {
    phases +=
        fmt::format("{}{} in {}", phases.empty() ? "" : "; ", format_ranks(sent.ranks), sent.bytes);
  }
  fail(Fault::kInvalid,
       "the ranks are out of step: {}. Every rank must make the same calls, with the same steps "
       "and options",
       phases);
}

[[noreturn]] void raise_problems(Group& group, const Phase& phase,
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
    // A caller may fall back from damage, but not from another fault, so that outranks it.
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

std::vector<Collapsed> gather_distinct(Group& group, std::string_view message, const Phase& phase) {
  // Ranks write to separate words, so a sum gathers them.
  std::vector<uint64_t> labels(2 * static_cast<size_t>(group.size()));
  labels[2 * static_cast<size_t>(group.rank())] = checksum(message);
  labels[(2 * static_cast<size_t>(group.rank())) + 1] = message.size();
  group.sum(labels, phase.text);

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
  group.sum(words, phase.text);
  at = words.data();
  for (Collapsed& sent : distinct) {
    std::memcpy(sent.bytes.data(), at, sent.bytes.size());
    at += words_for(sent.bytes.size());
  }
  return distinct;
}

int64_t highest_of(Group& group, int64_t number, const Phase& phase) {
  std::vector<uint64_t> words(static_cast<size_t>(group.size()));
  words[static_cast<size_t>(group.rank())] = static_cast<uint64_t>(number);
  group.sum(words, phase.text);
  for (const uint64_t word : words) number = std::max(number, static_cast<int64_t>(word));
  return number;
}

VoteWords agree_on_words(Group& group, const Phase& phase, const std::optional<Error>& problem,
                         const VoteWords& own) {
  struct Message {
    Vote phases_differ;
    Vote has_problem;
    VoteWords votes;
  };
  auto words = std::bit_cast<std::array<uint64_t, sizeof(Message) / sizeof(uint64_t)>>(
      Message{difference_vote(group, phase.tag), problem.has_value(), own});
  group.sum(words, phase.text);
  const auto all = std::bit_cast<Message>(words);
  if (all.has_problem) raise_problems(group, phase, problem);
  if (all.phases_differ) fail_out_of_step(group, phase);
  return all.votes;
}

std::string run_on_root(Group& group, const Phase& phase,
                        const std::function<std::string()>& work) {
  std::string decision;
  const auto problem = capture_error([&] {
    if (group.rank() == 0) decision = work();
  });
  // A short decision fits into the first collective. Other ranks add zeros.
  struct Votes {
    Vote size;
    std::array<char, sizeof(VoteWords) - sizeof(Vote)> text{};
  } votes{decision.size()};
  decision.copy(votes.text.data(), votes.text.size());
  votes = agree(group, phase, problem, votes);
  const size_t size = votes.size.sum;
  if (size <= votes.text.size()) return {votes.text.data(), size};
  std::vector<uint64_t> words(words_for(size));
  std::memcpy(words.data(), decision.data(), decision.size());
  group.sum(words, phase.text);
  return {reinterpret_cast<const char*>(words.data()), size};
}

uint64_t ring_term(uint64_t digest, int rank, int next_rank) {
  return mix(digest, static_cast<uint64_t>(rank)) - mix(digest, static_cast<uint64_t>(next_rank));
}

Vote difference_vote(const Group& group, std::string_view text) {
  return ring_term(checksum(text), group.rank(), (group.rank() + 1) % group.size());
}

}  // namespace shardkeep
