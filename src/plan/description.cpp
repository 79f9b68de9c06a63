#include "plan/description.h"

#include <unordered_map>

#include "base/wire.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

enum class How : uint8_t { kWhole, kOnMesh, kByHand };

// Writes runs of evenly spaced ranks: the count, the first rank and the spacing of each.
void put_ranks(WireWriter& out, const MeshRanks& ranks) {
  for (size_t begin = 0, end = 0; begin < ranks.size(); begin = end) {
    const int step = begin + 1 < ranks.size() ? ranks[begin + 1] - ranks[begin] : 0;
    end = begin + 1;
    while (end < ranks.size() && ranks[end] - ranks[end - 1] == step) ++end;
    out.put(static_cast<int64_t>(end - begin));
    out.put(ranks[begin]);
    out.put(step);
  }
}

std::vector<int> get_ranks(WireReader& in, int64_t total) {
  std::vector<int> ranks;
  ranks.reserve(static_cast<size_t>(total));
  while (std::ssize(ranks) < total) {
    const auto [count, first, step] = std::array{in.get<int>(), in.get<int>(), in.get<int>()};
    for (int i = 0; i < count; ++i) ranks.push_back(first + (i * step));
  }
  return ranks;
}

std::string encode_declaration(const LocalLayout& local, bool is_frozen) {
  WireWriter out;
  out.put(is_frozen ? 1 : 0);
  out.put(static_cast<int>(local.spec.kind));
  out.put(static_cast<int>(local.spec.scope));
  out.put(static_cast<int>(local.spec.dtype));
  out.put_list(local.spec.shape);
  out.put_text(local.spec.type);
  out.put(static_cast<int>(local.spec.training_dtype.value_or(local.spec.dtype)));
  if (const auto* mesh = std::get_if<OnMesh>(&local.sharding)) {
    out.put(static_cast<int>(How::kOnMesh));
    out.put_list(mesh->mesh_shape);
    put_ranks(out, mesh->ranks);
    for (const Placement& placement : mesh->placements) {
      out.put(placement.dim + 1);
      out.put(placement.split_factor);
    }
  } else {
    out.put(static_cast<int>(std::holds_alternative<Whole>(local.sharding) ? How::kWhole
                                                                           : How::kByHand));
  }
  return out.take();
}

EntryLayout decode_declaration(WireReader in) {
  EntryLayout layout;
  layout.is_frozen = in.get<bool>();
  Spec& spec = layout.spec = Spec{in.get<Kind>(), in.get<Scope>(), in.get<DType>(),
                                  in.get_list<Dims>(), std::string(in.get_text())};
  if (const auto trained = in.get<DType>(); trained != spec.dtype) spec.training_dtype = trained;
  const How how = in.get<How>();
  if (how == How::kWhole) layout.sharding = Whole{};
  if (how == How::kOnMesh) {
    const auto shape = in.get_list<Dims>();
    OnMesh mesh{shape, get_ranks(in, volume(shape)), {}};
    while (!in.done()) mesh.placements.push_back({in.get<int>() - 1, in.get()});
    layout.sharding = std::move(mesh);
  }
  return layout;
}

// Returns an empty text if the layout has nothing for this section.
std::string encode_regions(const LocalLayout& local, Section section) {
  const auto* hand = std::get_if<ByHand>(&local.sharding);
  if (hand == nullptr || hand->flat_start.has_value() != (section == kFlatRanges)) return {};
  WireWriter out;
  for (const LocalRegion& held : local.local_regions) {
    out.put_list(held.region.box.offset);
    out.put_list(held.region.box.shape);
    out.put(held.region.begin);
    out.put(held.region.end);
  }
  return out.take();
}

// Each line has a name (or, in a section of regions, how many entries further on it is), the number
// of a layout, that layout's text if it is new, and in kEntries a tie. Layouts are numbered by
// first use, so those that differ only in their strides get one number.
std::string encode(const State& state, Section section) {
  constexpr int64_t kUnseen = -1;
  constexpr int64_t kSilent = -2;
  std::vector<int64_t> number_of(2 * state.layouts().size(), kUnseen);
  std::unordered_map<std::string, int64_t> layouts;
  WireWriter out;
  const LiveEntry* previous = state.entries().data();
  for (const LiveEntry& entry : state.entries()) {
    int64_t& layout = number_of[(size_t{2} * entry.layout) + (entry.is_frozen ? 1 : 0)];
    std::string fresh;
    if (layout == kUnseen) {
      const LocalLayout& local = state.layout_of(entry);
      fresh = section == kEntries ? encode_declaration(local, entry.is_frozen)
                                  : encode_regions(local, section);
      layout = kSilent;
      if (!fresh.empty()) {
        const auto [found, added] = layouts.try_emplace(fresh, std::ssize(layouts));
        layout = found->second;
        if (!added) fresh.clear();
      }
    }
    if (layout == kSilent) continue;
    section == kEntries ? out.put_text(entry.name) : out.put(&entry - previous);
    previous = &entry;
    out.put(layout);
    if (!fresh.empty()) out.put_text(fresh);
    if (section == kEntries) out.put(entry.tied_to + 1);
  }
  return out.take();
}

}  // namespace

Description describe(const State& state) {
  Description description = {encode(state, kEntries)};
  for (const Section section : {kBoxes, kFlatRanges}) {
    const std::string lines = encode(state, section);
    if (lines.empty()) continue;
    // The checksum keeps equal regions of different entries from being taken for one message.
    WireWriter start;
    start.put(static_cast<int64_t>(checksum(description[kEntries])));
    description.at(section) = start.take() + lines;
  }
  return description;
}

DecodedEntries decode_entries(std::string_view bytes) {
  DecodedEntries decoded;
  for (WireReader in(bytes); !in.done();) {
    const std::string_view name = in.get_text();
    const auto layout = in.get<uint32_t>();
    if (layout == decoded.layouts.size())
      decoded.layouts.push_back(decode_declaration(WireReader(in.get_text())));
    decoded.lines.push_back({name, layout, in.get<int32_t>() - 1});
  }
  return decoded;
}

DecodedRegions decode_region_section(std::string_view bytes) {
  DecodedRegions decoded;
  WireReader in(bytes);
  if (!in.done()) in.get();
  for (uint32_t entry = 0; !in.done();) {
    entry += in.get<uint32_t>();
    const auto regions = in.get<uint32_t>();
    if (regions == decoded.regions.size()) decoded.regions.push_back(in.get_text());
    decoded.lines.push_back({entry, regions});
  }
  return decoded;
}

std::vector<Region> decode_regions(std::string_view bytes) {
  std::vector<Region> regions;
  for (WireReader in(bytes); !in.done();)
    regions.push_back({Box{in.get_list<Dims>(), in.get_list<Dims>()}, in.get(), in.get()});
  return regions;
}

}  // namespace shardkeep
