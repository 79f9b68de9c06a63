// What ranks tell each other of their states: names, specs and regions, but no addresses or values.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "tensor/state.h"

namespace shardkeep {

// A description has three sections, and equal sections of different ranks travel only once: the
// entries with their meshes (equal on all ranks of a pipeline stage), boxes given by hand (equal
// across data parallelism), and flat ranges (different on every rank, and short).
enum Section : uint8_t { kEntries, kBoxes, kFlatRanges, kSections };
using Description = std::array<std::string, kSections>;

Description describe(const State& state);

// A message, and the ranks, ascending, that sent it.
struct Collapsed {
  std::string bytes;
  std::vector<int> ranks;
};

// Each section's distinct messages, in the order of their lowest ranks.
using Descriptions = std::array<std::vector<Collapsed>, kSections>;

// What some ranks say about an entry: its spec, and whether they hold all of it, a part by a mesh,
// or a part by hand, whose regions are in another section.
struct EntryLayout {
  Spec spec;
  Sharding sharding = ByHand{};
  bool is_frozen = false;
};

// The first section, decoded. Its views point into the message.
struct DecodedEntries {
  struct Line {
    std::string_view name;
    uint32_t layout;
    int32_t tied_to;  // A line, or LiveEntry::kUntied.
  };
  std::vector<EntryLayout> layouts;
  std::vector<Line> lines;
};

DecodedEntries decode_entries(std::string_view bytes);

// One of the other sections. It names no entry, and leaves the regions encoded, as every rank of a
// job may send its own. Its views point into the message.
struct DecodedRegions {
  struct Line {
    uint32_t entry;  // A line of the same ranks' DecodedEntries.
    uint32_t regions;
  };
  std::vector<std::string_view> regions;
  std::vector<Line> lines;
};

DecodedRegions decode_region_section(std::string_view bytes);
std::vector<Region> decode_regions(std::string_view bytes);

}  // namespace shardkeep
