#include "save/copy_check.h"

#include "engine/digest.h"
#include "engine/source.h"
#include "kernels/checksum.h"
#include "kernels/strided.h"
#include "save/first_save.h"

namespace shardkeep {
namespace {

constexpr int64_t kLeastWindow = 16 * kKiB;
constexpr int64_t kMostWindows = 128;
constexpr int64_t kTaskBytes = 4 * kMiB;

// The same for the same elements, however they lie in the host's memory.
uint64_t digest_of(const State& state, const LiveEntry& entry, const Region& region) {
  const Spec& spec = state.layout_of(entry).spec;
  if (spec.kind == Kind::kValue) return checksum(state.json_of(entry));
  const LocalRegion& local = state.local_region_with(entry, region);
  const int64_t item = size_of(spec.dtype);
  const Walk walk(region.box.shape, dense_strides(region.box.shape, item), spec.dtype,
                  local.strides, spec.dtype);
  std::vector<std::byte> gathered;
  uint64_t digest = 0;
  for (int64_t at = region.begin; at < region.end;) {
    const int64_t count = std::min(kBlockSize / item, region.end - at);
    std::span<const std::byte> bytes(entry.data + (local.offset + walk.from_offset(at)),
                                     static_cast<size_t>(count * item));
    if (!walk.is_plain()) {
      gathered.resize(bytes.size());
      walk.copy(gathered.data(), bytes.data(), at, at + count);
      bytes = gathered;
    }
    const bool goes_on = walk.is_plain() && at + count < region.end;
    digest = mix(digest, goes_on ? kernels().checksum_in_sequence(bytes.data(), std::ssize(bytes))
                                 : checksum(bytes));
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

// For a job with a device. Each tensor is digested where it is.
void take_digests_anywhere(const State& state, std::vector<Probe>& probes, int threads) {
  std::vector<StridedView> views;
  std::vector<Probe*> owners;
  for (Probe& probe : probes) {
    if (state.layout_of(*probe.entry).spec.kind == Kind::kValue) {
      probe.digest = digest_of(state, *probe.entry, probe.region);
      continue;
    }
    const LocalRegion& local = state.local_region_with(*probe.entry, probe.region);
    for_each_box(probe.region, [&](const Box& box) {
      views.push_back(state.view_of(*probe.entry, local, box));
      owners.push_back(&probe);
    });
  }
  const std::vector<uint64_t> digests = digests_of(state.device().get(), views, threads);
  for (size_t i = 0; i < digests.size(); ++i)
    owners[i]->digest = mix(owners[i]->digest, digests[i]);
}

// The positions in the region's box that a sample compares.
std::pair<int64_t, int64_t> window_of(const Region& region, int64_t item, uint64_t round) {
  const int64_t size = std::max(kLeastWindow / item, ceil_div(region.size(), kMostWindows));
  const auto number = round % static_cast<uint64_t>(ceil_div(region.size(), size));
  const int64_t begin = region.begin + (static_cast<int64_t>(number) * size);
  return {begin, std::min(begin + size, region.end)};
}

// The terms of the names whose copies are stored apart, or else of all other names.
std::vector<uint64_t> terms_of(const BoundPlan& bound, const State& state, Sampling sampling,
                               bool kept_apart, const IoOptions& io) {
  std::vector<Probe> probes;
  std::vector<size_t> starts;  // The first probe of each task.
  int64_t bytes = kTaskBytes;  // In the last task.
  for (const ReplicatedRegion& replica : bound.plan.replicated) {
    if (replica.is_kept_apart != kept_apart) continue;
    const LiveEntry& some = state.entries()[bound.entry_of[replica.members[0]]];
    const int64_t item = size_of(state.layout_of(some).spec.dtype);
    const std::pair all(replica.region.begin, replica.region.end);
    const auto window = sampling.full ? all : window_of(replica.region, item, sampling.round);
    for (const uint32_t id : replica.members) {
      const auto [begin, end] = bound.plan.always_compared[id] ? all : window;
      const int64_t most = bound.has_device ? end - begin : kTaskBytes / item;
      for (int64_t at = begin; at < end; at += most) {
        const Region region{replica.region.box, at, std::min(at + most, end)};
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
  if (bound.has_device) {
    take_digests_anywhere(state, probes, io.threads);
  } else {
    run_tasks(io, std::ssize(starts) - 1, io.threads, [&](int64_t index, int) {
      const auto task = static_cast<size_t>(index);
      for (size_t i = starts[task]; i < starts[task + 1]; ++i)
        probes[i].digest = digest_of(state, *probes[i].entry, probes[i].region);
    });
  }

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

}  // namespace

std::vector<uint64_t> copy_terms(const BoundPlan& bound, const State& state, Sampling sampling,
                                 const IoOptions& io) {
  return terms_of(bound, state, sampling, false, io);
}

NameSet find_differing(Group& group, const BoundPlan& bound, const State& state,
                       std::vector<uint64_t> terms, bool is_first_save, const Phase& phase) {
  // Only holders know which names may differ, so a second half of the sum tells the others.
  const std::vector<std::string>& names = bound.plan.index.names;
  const size_t count = terms.size();
  terms.resize(2 * count);
  for (const ReplicatedRegion& replica : bound.plan.replicated) {
    for (const uint32_t id : replica.members)
      terms[count + id] = !is_first_save || replica.may_differ || is_known_difference(names[id]);
  }
  group.sum(terms, phase.text);

  std::vector<std::string> differing;
  std::vector<uint32_t> unexpected;
  for (uint32_t id = 0; id < count; ++id) {
    if (terms[id] == 0) continue;
    differing.push_back(names[id]);
    if (terms[count + id] == 0) unexpected.push_back(id);
  }
  refuse_plain_differences(group, bound, state, unexpected, phase);
  note_known_differences(differing);
  return {differing.begin(), differing.end()};
}

bool forget_equal(Group& group, const BoundPlan& bound, const State& state, NameSet& differing,
                  const IoOptions& io, const Phase& phase) {
  const Index& index = bound.plan.index;
  std::vector<uint32_t> ids;
  for (const Family& family : index.families) {
    if (family.spec.scope != Scope::kCopies) continue;
    std::ranges::copy_if(family.members, std::back_inserter(ids),
                         [&](uint32_t id) { return differing.contains(index.names[id]); });
  }
  if (ids.empty()) return false;
  std::vector<uint64_t> sums;
  run_collectively(group, phase, [&] {
    const std::vector<uint64_t> terms = terms_of(bound, state, {}, true, io);
    for (const uint32_t id : ids) sums.push_back(terms[id]);
  });
  group.sum(sums, phase.text);
  size_t forgotten = 0;
  for (size_t at = 0; at < ids.size(); ++at) {
    if (sums[at] == 0) forgotten += differing.erase(index.names[ids[at]]);
  }
  return forgotten > 0;
}

}  // namespace shardkeep
