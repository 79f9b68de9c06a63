#include "job/setup.h"

#include <set>

#include "base/text.h"
#include "kernels/checksum.h"
#include "store/cores.h"

namespace shardkeep {
namespace {

Neighbours find_neighbours(Group& group, std::string_view memory, const Phase& phase) {
  const auto size = static_cast<size_t>(group.size());
  const auto rank = static_cast<size_t>(group.rank());
  const std::array<uint64_t, 3> own = {checksum(memory), checksum(affinity_limit().holder),
                                       checksum(quota_limit().value_or(CoreLimit()).holder)};
  std::vector<uint64_t> words(own.size() * size);
  for (size_t i = 0; i < own.size(); ++i) words[(i * size) + rank] = own.at(i);
  group.sum(words, phase.text);
  const auto alike = [&](size_t i, size_t ranks) {
    return static_cast<int>(
        std::ranges::count(std::span(words).subspan(i * size, ranks), own.at(i)));
  };
  return {alike(0, rank), alike(0, size), alike(1, size), alike(2, size)};
}

}  // namespace

native::Attempt begin_job(Group& group, const Phase& phase, const std::function<void()>& check) {
  const uint64_t job = group.rank() == 0 ? native::Attempt::first().job : 0;
  return {agree<Vote>(group, phase, capture_error(check), job).sum, 0};
}

Neighbours share_cores(Group& group, const Phase& phase, IoOptions& io, std::string_view memory) {
  const Neighbours neighbours = find_neighbours(group, memory, phase);
  if (io.threads == 0) io.threads = default_threads(neighbours.on_cores, neighbours.in_quota);
  return neighbours;
}

void check_coordinates(Group& group, const Phase& phase, const std::string& guide,
                       const std::optional<Coordinates>& coordinates) {
  const std::vector<Collapsed> guides =
      gather_distinct(group, (coordinates ? "+" : "") + guide, phase);
  if (guides.size() > 1) {
    fail(Fault::kInvalid,
         "the ranks have {} different guides. Give each the same, with the same sizes; only the "
         "coordinates differ",
         guides.size());
  }
  if (!coordinates) return;
  for (const auto& [name, axis] : {std::pair("pp", coordinates->pp), {"ep", coordinates->ep}}) {
    const auto pair_of = [size = axis.size](int rank) {
      return fmt::format("({}, {})", rank, size);
    };
    std::set<std::string> given;
    for (Collapsed& pair : gather_distinct(group, pair_of(axis.rank), phase))
      given.insert(std::move(pair.bytes));
    run_collectively(group, phase, [&, name = name, size = axis.size] {
      for (int rank = 0; rank < size; ++rank) {
        if (given.contains(pair_of(rank))) continue;
        fail(Fault::kInvalid,
             "no rank has the coordinates {}={}, so a part of the model would be missing. All of "
             "its ranks must take part",
             name, pair_of(rank));
      }
    });
  }
}

}  // namespace shardkeep
