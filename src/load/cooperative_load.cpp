#include "load/cooperative_load.h"

#include "comm/staged_exchange.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr int64_t kLeastShare = kMiB;

uint64_t mix_all(uint64_t digest, const Dims& numbers) {
  for (const int64_t number : numbers) digest = mix(digest, static_cast<uint64_t>(number));
  return digest;
}

// Identifies the stored bytes that a region is made of, since a name may mean another thing on
// another rank. Nothing if any of them is computed.
std::optional<uint64_t> origin_of(const Sources& sources, const Item& item, const Region& region,
                                  DType dtype) {
  uint64_t digest = mix_all(mix_all(0, region.box.offset), region.box.shape);
  digest = mix_all(digest, {region.begin, region.end, static_cast<int64_t>(dtype),
                            static_cast<int64_t>(item.spec->dtype)});
  bool is_stored = true;
  item.pieces(region.box, [&](const Piece& piece) {
    const Source& source = sources.files.at(piece.source);
    is_stored = is_stored && source.is_file();
    digest = mix(mix(digest, checksum(source.path)), static_cast<uint64_t>(piece.offset));
    digest = mix_all(mix_all(mix_all(digest, piece.box.offset), piece.box.shape), piece.strides);
  });
  return is_stored ? std::optional(digest) : std::nullopt;
}

}  // namespace

// Calls `visit(stretch, first, last)` with ranges of elements.
template <typename Visit>
void CooperativeLoad::Team::for_each_in_share(size_t member, const Visit& visit) const {
  const int64_t share = std::max(ceil_div(bytes, std::ssize(ranks)), kLeastShare);
  const int64_t begin = share * static_cast<int64_t>(member % ranks.size());
  auto stretch = std::ranges::upper_bound(stretches, begin, {}, &Stretch::start) - 1;
  for (; stretch != stretches.end() && stretch->start < begin + share; ++stretch) {
    const auto element = [&](int64_t at) {
      return std::clamp<int64_t>((at - stretch->start) / stretch->item, 0,
                                 stretch->local->region.size());
    };
    if (element(begin) < element(begin + share))
      visit(*stretch, element(begin), element(begin + share));
  }
}

CooperativeLoad::CooperativeLoad(const Sources& sources, const State& state, const Match& match,
                                 Group& group, const Phase& phase)
    : group_(group), phase_(phase), device_(state.device().get()) {
  // Whole tensors, boxes and flat ranges, since each kind may be shared with other ranks.
  std::array<Team, 3> kinds;
  run_collectively(group, phase, [&] {
    const std::vector<bool> overlapping = find_overlapping(state, match);
    for (size_t id = 0; id < match.tensors.size(); ++id) {
      const auto& [entry, item] = match.tensors[id];
      const LocalLayout& form = state.layout_of(*entry);
      const int64_t size = size_of(form.spec.dtype);
      if (overlapping[id] || item.spec->scope != Scope::kShared ||
          item.spec->shape != form.spec.shape)
        continue;
      for (const LocalRegion& local : form.local_regions) {
        const Region& region = local.region;
        if (local.strides != dense_strides(region.box.shape, size)) continue;
        const auto origin = origin_of(sources, item, region, form.spec.dtype);
        if (!origin) continue;
        const auto* hand = std::get_if<ByHand>(&form.sharding);
        const bool is_flat = hand != nullptr && hand->flat_start;
        Team& team = kinds.at(is_flat ? 2 : (region.box.shape == form.spec.shape ? 0 : 1));
        team.stretches.push_back(
            {id, &local, entry->data + (local.offset + (region.begin * size)), size, team.bytes});
        team.bytes += region.size() * size;
        team.digest = mix(team.digest, *origin);
      }
    }
  });
  const auto ranks = static_cast<size_t>(group.size());
  std::vector<uint64_t> digests(kinds.size() * ranks);
  for (size_t kind = 0; kind < kinds.size(); ++kind)
    digests[(kind * ranks) + static_cast<size_t>(group.rank())] = kinds.at(kind).digest;
  group.sum(digests, phase.text);
  for (size_t kind = 0; kind < kinds.size(); ++kind) {
    Team& team = kinds.at(kind);
    for (int rank = 0; rank < group.size(); ++rank) {
      if (rank == group.rank()) team.place = team.ranks.size();
      if (digests[(kind * ranks) + static_cast<size_t>(rank)] == team.digest)
        team.ranks.push_back(rank);
    }
    if (team.ranks.size() > 1 && team.bytes >= kLeastShare) teams_.push_back(std::move(team));
  }
}

Portions CooperativeLoad::portions() const {
  Portions portions;
  for (const Team& team : teams_) {
    for (const Stretch& stretch : team.stretches)
      portions[{stretch.tensor, stretch.local}] = {stretch.local->region.box, 0, 0};
    team.for_each_in_share(team.place, [&](const Stretch& stretch, int64_t first, int64_t last) {
      const Region& all = stretch.local->region;
      portions[{stretch.tensor, stretch.local}] = {all.box, all.begin + first, all.begin + last};
    });
  }
  return portions;
}

void CooperativeLoad::pass_on() const {
  uint64_t vote = 0;
  for (const Team& team : teams_) {
    const size_t size = team.ranks.size();
    const auto peer_buffers = [&](size_t peer, size_t from, size_t count) {
      std::vector<PeerBuffer> all;
      for (size_t member = from; member < from + count; ++member) {
        team.for_each_in_share(member, [&](const Stretch& stretch, int64_t first, int64_t last) {
          all.push_back({team.ranks[peer % size],
                         {stretch.data + (first * stretch.item),
                          static_cast<size_t>((last - first) * stretch.item)}});
        });
      }
      return all;
    };
    // Each member has the shares from its own on, and their number doubles with each exchange.
    for (size_t have = 1; have < size; have *= 2) {
      const size_t count = std::min(have, size - have);
      exchange_anywhere(group_, device_, peer_buffers(team.place + size - have, team.place, count),
                        peer_buffers(team.place + have, team.place + have, count), phase_);
    }
    const uint64_t digest = mix(team.digest, digest_anywhere(device_, peer_buffers(0, 0, size)));
    vote += ring_term(digest, group_.rank(), team.ranks[(team.place + 1) % size]);
  }
  if (agree<Vote>(group_, phase_, {}, vote)) {
    fail(Fault::kIo,
         "tensors that the ranks have passed on to each other have arrived damaged; the checkpoint "
         "itself is valid, so load it again");
  }
}

}  // namespace shardkeep
