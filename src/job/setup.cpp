#include "job/setup.h"

#include <set>

#include "base/text.h"

namespace shardkeep {

native::Attempt begin_job(Group& group, const std::string& phase,
                          const std::function<void()>& check) {
  const uint64_t job = group.rank() == 0 ? native::Attempt::first().job : 0;
  return {agree(group, phase, capture_error(check), {job})[0], 0};
}

Neighbours share_cores(Group& group, const std::string& phase, IoOptions& io,
                       std::string_view memory) {
  const Neighbours neighbours = find_neighbours(group, memory, phase);
  if (io.threads == 0) io.threads = default_threads(neighbours.on_cores, neighbours.in_quota);
  return neighbours;
}

void check_coordinates(Group& group, const std::string& phase, const std::string& guide,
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
