// A hash index over items that live elsewhere, by their position there.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

namespace shardkeep {

inline uint64_t hash_of(std::string_view text) { return std::hash<std::string_view>()(text); }

// It allocates once, where std::unordered_map would for each item; that matters because a state's
// names are indexed at every save. It holds at most `capacity` ids.
class IdTable {
 public:
  explicit IdTable(size_t capacity = 0) : cells_(std::bit_ceil((2 * capacity) + 1), kFree) {}

  // Returns the id for which `matches` is true. If there is none, adds `id` and returns it.
  template <typename Matches>
  uint32_t insert(uint64_t hash, uint32_t id, const Matches& matches) {
    uint32_t& cell = cells_[probe(hash, matches)];
    if (cell == kFree) cell = id;
    return cell;
  }

  template <typename Matches>
  std::optional<uint32_t> find(uint64_t hash, const Matches& matches) const {
    const uint32_t cell = cells_[probe(hash, matches)];
    return cell == kFree ? std::nullopt : std::optional(cell);
  }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;

  template <typename Matches>
  size_t probe(uint64_t hash, const Matches& matches) const {
    const size_t mask = cells_.size() - 1;
    size_t at = hash & mask;
    while (cells_[at] != kFree && !matches(cells_[at])) at = (at + 1) & mask;
    return at;
  }

  std::vector<uint32_t> cells_;
};

}  // namespace shardkeep
