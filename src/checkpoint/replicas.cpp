#include "checkpoint/replicas.h"

#include "base/text.h"
#include "engine/source.h"
#include "engine/transfer.h"
#include "kernels/checksum.h"
#include "kernels/strided.h"

namespace shardkeep {
namespace {

constexpr int64_t kLeastWindow = 16 * kKiB;
constexpr int64_t kMostWindows = 128;
constexpr int64_t kTaskBytes = 4 * kMiB;

// The same for the same elements, however they lie in the host's memory.
uint64_t digest_of(const State& state, const LiveEntry& entry, const Region& region) {
  const Spec& spec = state.form_of(entry).spec;
  if (spec.kind == Kind::kValue) return checksum(state.json_of(entry));
  const Holding& holding = state.holding_with(entry, region);
  const int64_t item = size_of(spec.dtype);
  const Walk walk(region.box.shape, dense_strides(region.box.shape, item), spec.dtype,
                  holding.strides, spec.dtype);
  std::vector<std::byte> gathered;
  uint64_t digest = 0;
  for (int64_t at = region.begin; at < region.end;) {
    const int64_t count = std::min(kBlockSize / item, region.end - at);
    std::span<const std::byte> bytes(entry.data + (holding.offset + walk.from_offset(at)),
                                     static_cast<size_t>(count * item));
    if (!walk.is_plain()) {
      gathered.resize(bytes.size());
      walk.copy(gathered.data(), bytes.data(), at, at + count);
      bytes = gathered;
    }
    digest = mix(digest, checksum(bytes));
    at += count;
  }
  return digest;
}

// A region of an entry, and its digest.
struct Probe {
  uint32_t id;
  const LiveEntry* entry;
  Region region;
  int next_holder;
  uint64_t digest = 0;
};

// Those on a device come down together.
void take_digests(const State& state, std::span<Probe> probes) {
  std::vector<Strip> strips;
  std::vector<std::pair<Probe*, size_t>> distant;  // Each with its first strip.
  for (Probe& probe : probes) {
    if (!is_on_device(probe.entry->data)) {
      probe.digest = digest_of(state, *probe.entry, probe.region);
      continue;
    }
    distant.emplace_back(&probe, strips.size());
    const Holding& holding = state.holding_with(*probe.entry, probe.region);
    for_each_box(probe.region, [&](const Box& box) {
      strips.push_back(state.strip_of(*probe.entry, holding, box));
    });
  }
  if (distant.empty()) return;
  const Gathered gathered(state.device().get(), strips);
  for (const auto& [probe, first] : distant) {
    const int64_t size = probe->region.size() * strips[first].item;
    for (int64_t at = 0; at < size; at += kBlockSize) {
      probe->digest = mix(probe->digest, kernels().checksum(gathered[first].data() + at,
                                                            std::min(kBlockSize, size - at)));
    }
  }
}

// The positions in the replica's box that are compared.
std::pair<int64_t, int64_t> window_of(const Replica& replica, int64_t item, Sampling sampling) {
  const Region& region = replica.region;
  if (sampling.full || replica.may_differ) return {region.begin, region.end};
  const int64_t size = std::max(kLeastWindow / item, ceil_div(region.size(), kMostWindows));
  const auto number = sampling.round % static_cast<uint64_t>(ceil_div(region.size(), size));
  const int64_t begin = region.begin + (static_cast<int64_t>(number) * size);
  return {begin, std::min(begin + size, region.end)};
}

// Two ranks that hold a region of the entry and differ in it.
std::string differing_ranks(Group& group, const BoundPlan& bound, const State& state, uint32_t id,
                            const std::string& phase) {
  // Two words a rank: which region it holds, and what is in it.
  std::vector<uint64_t> words(2 * static_cast<size_t>(group.size()));
  uint64_t* mine = &words[2 * static_cast<size_t>(group.rank())];
  for (const Replica& replica : bound.plan.replicas) {
    if (std::ranges::find(replica.members, id) == replica.members.end()) continue;
    const Region& region = replica.region;
    mine[0] = mix(mine[0] + static_cast<uint64_t>(region.begin), checksum(to_string(region.box)));
    const LiveEntry& entry = state.entries()[bound.entry_of[id]];
    const int64_t step = kTaskBytes / size_of(state.form_of(entry).spec.dtype);
    for (int64_t at = region.begin; at < region.end; at += step) {
      Probe probe{id, &entry, {region.box, at, std::min(at + step, region.end)}, 0};
      take_digests(state, {&probe, 1});
      mine[1] = mix(mine[1], probe.digest);
    }
  }
  group.sum(words, phase);
  for (size_t a = 0; a < words.size(); a += 2) {
    for (size_t b = a + 2; words[a] != 0 && b < words.size(); b += 2) {
      if (words[a] == words[b] && words[a + 1] != words[b + 1]) {
        return fmt::format("rank {} and rank {}", a / 2, b / 2);
      }
    }
  }
  return "the ranks that hold it";
}

}  // namespace

std::vector<uint64_t> replica_terms(const BoundPlan& bound, const State& state, Sampling sampling,
                                    const Engine& engine) {
  std::vector<Probe> probes;
  std::vector<size_t> starts;  // Of the tasks.
  int64_t bytes = kTaskBytes;  // In the last.
  for (const Replica& replica : bound.plan.replicas) {
    const LiveEntry& some = state.entries()[bound.entry_of[replica.members[0]]];
    const int64_t item = size_of(state.form_of(some).spec.dtype);
    const auto [begin, end] = window_of(replica, item, sampling);
    for (const uint32_t id : replica.members) {
      for (int64_t at = begin; at < end; at += kTaskBytes / item) {
        const Region region{replica.region.box, at, std::min(at + (kTaskBytes / item), end)};
        bytes += region.size() * item;
        if (bytes > kTaskBytes) {
          starts.push_back(probes.size());
          bytes = region.size() * item;
        }
        probes.push_back({id, &state.entries()[bound.entry_of[id]], region, replica.next_holder});
      }
    }
  }
  starts.push_back(probes.size());
  run_tasks(engine, std::ssize(starts) - 1, engine.threads, [&](int64_t index, int) {
    const size_t first = starts[static_cast<size_t>(index)];
    take_digests(state,
                 std::span(probes).subspan(first, starts[static_cast<size_t>(index) + 1] - first));
  });

  std::vector<uint64_t> terms(bound.entry_of.size());
  for (const Probe& probe : probes) {
    auto place = static_cast<uint64_t>(probe.region.begin);
    for (const int64_t offset : probe.region.box.offset)
      place = mix(place, static_cast<uint64_t>(offset));
    terms[probe.id] +=
        ring_term(mix(probe.digest, mix(place, probe.id)), state.rank(), probe.next_holder);
  }
  return terms;
}

NameSet find_differing(Group& group, const BoundPlan& bound, const State& state,
                       std::vector<uint64_t> terms, const std::string& phase) {
  // Only holders know which entries are buffers, so a second half of the sum tells the others.
  const size_t count = terms.size();
  terms.resize(2 * count);
  for (const Replica& replica : bound.plan.replicas) {
    for (const uint32_t id : replica.members) terms[count + id] = replica.may_differ ? 1 : 0;
  }
  group.sum(terms, phase);

  NameSet buffers;
  std::vector<std::string> others;
  uint32_t first = 0;
  for (uint32_t id = 0; id < count; ++id) {
    if (terms[id] == 0) continue;
    const std::string& name = bound.plan.index.names[id];
    if (terms[count + id] != 0) {
      buffers.insert(name);
    } else {
      if (others.empty()) first = id;
      others.push_back(name);
    }
  }
  if (others.empty()) return buffers;
  const std::string ranks = differing_ranks(group, bound, state, first, phase);
  fail(Fault::kInvalid,
       "{} differs between {}{}. What several ranks give under one name is taken for copies of one "
       "thing, and stored once. If each rank has its own, wrap it in sk.PerRank; if they are parts "
       "of one tensor, in sk.Shard, or give the guide a split, average, layers or experts rule for "
       "it. The two names of a guide's tie, and the heads that ranks share, must be equal",
       quote(others[0]), ranks,
       others.size() > 1 ? " (and so do " + quote_some(std::span(others).subspan(1)) + ")" : "");
}

}  // namespace shardkeep
