#include "plan/global_layout.h"

#include <deque>
#include <map>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

// A layout or some regions, and the ranks that sent it, linked to what was said before about the
// same names. Names about which the same was said end at the same link.
struct Link {
  const EntryLayout* layout;
  std::string_view regions;
  const std::vector<int>* ranks;
  const Link* previous;
};

struct Name {
  std::string_view text;
  const Link* last = nullptr;
  std::optional<std::string_view> tied_to;  // Set while every rank that names it says so.
};

class Merger {
 public:
  void add_entries(const Collapsed& message) {
    const DecodedEntries& decoded = decoded_entries_.emplace_back(decode_entries(message.bytes));
    std::vector<uint32_t>& ids = line_ids_.emplace_back();
    Made made;
    for (const DecodedEntries::Line& line : decoded.lines) {
      const auto [found, added] = ids_.try_emplace(line.name, names_.size());
      if (added) names_.push_back({line.name, nullptr, std::nullopt});
      Name& name = names_[ids.emplace_back(found->second)];
      extend(name, line.layout, {&decoded.layouts[line.layout], {}, &message.ranks, name.last},
             made);
      std::optional<std::string_view> tied_to;
      if (line.tied_to != LiveEntry::kUntied) {
        tied_to = decoded.lines[static_cast<size_t>(line.tied_to)].name;
      }
      name.tied_to = added || name.tied_to == tied_to ? tied_to : std::nullopt;
    }
    for (const int rank : message.ranks) ids_by_rank_[rank] = &ids;
  }

  void add_region_section(const Collapsed& message) {
    const DecodedRegions decoded = decode_region_section(message.bytes);
    Made made;
    for (const auto& [entry, regions] : decoded.lines) {
      Name& name = names_[ids_by_rank_.at(message.ranks[0])->at(entry)];
      extend(name, regions, {nullptr, decoded.regions[regions], &message.ranks, name.last}, made);
    }
  }

  const std::vector<Name>& names() const { return names_; }
  uint32_t id_of(std::string_view name) const { return ids_.at(name); }

 private:
  // The links of one message, by the number of what they say and by what came before.
  using Made = std::map<std::pair<uint32_t, const Link*>, const Link*>;

  void extend(Name& name, uint32_t number, const Link& link, Made& made) {
    const Link*& known = made[{number, name.last}];
    if (known == nullptr) known = &links_.emplace_back(link);
    name.last = known;
  }

  std::deque<DecodedEntries> decoded_entries_;
  std::deque<std::vector<uint32_t>> line_ids_;
  std::unordered_map<int, const std::vector<uint32_t>*> ids_by_rank_;
  std::deque<Link> links_;
  std::vector<Name> names_;
  std::unordered_map<std::string_view, uint32_t> ids_;
};

// The spec that some ranks give a name.
struct Declaration {
  const Spec* spec;
  const std::vector<int>* ranks;
};

// Lowest rank first.
std::vector<Declaration> declarations_of(const Name& name) {
  std::vector<Declaration> declarations;
  for (const Link* link = name.last; link != nullptr; link = link->previous) {
    if (link->layout != nullptr) declarations.push_back({&link->layout->spec, link->ranks});
  }
  std::ranges::reverse(declarations);
  return declarations;
}

ShardGroup tiled_shard_group(const Name& name, const Spec& spec, Scope scope, bool may_differ) {
  std::vector<HeldRegion> held;
  for (const Link* link = name.last; link != nullptr; link = link->previous) {
    if (link->layout == nullptr) {
      for (Region& region : decode_regions(link->regions))
        held.push_back({std::move(region), *link->ranks});
    } else if (const auto* mesh = std::get_if<OnMesh>(&link->layout->sharding)) {
      append_held(*mesh, spec.shape, *link->ranks, held);
    } else if (std::holds_alternative<Whole>(link->layout->sharding) && volume(spec.shape) > 0) {
      held.push_back({Region::of(Box::whole(spec.shape)), *link->ranks});
    }
  }
  ShardGroup shard_group{spec, may_differ, {}, tiling_of(name.text, spec.shape, std::move(held))};
  shard_group.spec.scope = scope;
  return shard_group;
}

std::vector<ShardGroup> own_shard_groups(const std::vector<Declaration>& declarations,
                                         Scope scope) {
  std::vector<ShardGroup> shard_groups;
  for (const auto& [declared, ranks] : declarations) {
    Spec spec = *declared;
    spec.scope = scope;
    auto shard_group = std::ranges::find(shard_groups, spec, &ShardGroup::spec);
    if (shard_group == shard_groups.end()) {
      shard_group = shard_groups.insert(
          shard_group, {spec, false, {}, {{Region::of(Box::whole(spec.shape)), {}}}});
    }
    std::vector<int>& holders = shard_group->regions[0].holders;
    holders.insert(holders.end(), ranks->begin(), ranks->end());
    std::ranges::sort(holders);
  }
  return shard_groups;
}

bool is_frozen(const Name& name) {
  for (const Link* link = name.last; link != nullptr; link = link->previous) {
    if (link->layout != nullptr && !link->layout->is_frozen) return false;
  }
  return true;
}

std::vector<ShardGroup> shard_groups_of(const Name& name, bool differs) {
  const std::vector<Declaration> declarations = declarations_of(name);
  const Spec& first = *declarations[0].spec;
  Scope least = first.scope;
  for (const Declaration& d : declarations) least = std::min(least, d.spec->scope);
  const auto odd = std::ranges::find_if(declarations, [&](const Declaration& d) {
    return !same_kind_dtype_shape(*d.spec, first) ||
           (d.spec->scope == Scope::kPerRank) != (first.scope == Scope::kPerRank);
  });
  const bool mixes_in_per_rank = std::ranges::any_of(
      declarations, [](const Declaration& d) { return d.spec->scope == Scope::kPerRank; });
  const bool may_differ = least != Scope::kShared && !mixes_in_per_rank;
  if (least == Scope::kPerRank || (may_differ && odd != declarations.end()))
    return own_shard_groups(declarations, least < Scope::kBuffer ? Scope::kCopies : least);
  if (odd != declarations.end()) {
    const auto said = [](const Declaration& d) {
      return fmt::format("{}{} on {}", to_string(*d.spec),
                         d.spec->scope == Scope::kPerRank ? " in a PerRank" : "",
                         format_ranks(*d.ranks));
    };
    fail(Fault::kInvalid,
         "{} is {}, but {}. If these are parts of one tensor, wrap them in sk.Shard; if each rank "
         "has its own, wrap it in sk.PerRank on every rank",
         quote(name.text), said(declarations[0]), said(*odd));
  }
  if (differs && least == Scope::kBuffer) return own_shard_groups(declarations, least);
  // A tensor that has lost its elements has no copies to keep.
  const bool keeps_copies = differs && first.kind != Kind::kContainer && volume(first.shape) > 0;
  return {
      tiled_shard_group(name, first, keeps_copies ? Scope::kCopies : Scope::kShared, may_differ)};
}

}  // namespace

GlobalLayout merge_descriptions(const Descriptions& descriptions, const NameSet& differing) {
  Merger merger;
  for (const Collapsed& message : descriptions[kEntries]) merger.add_entries(message);
  for (const Section section : {kBoxes, kFlatRanges}) {
    for (const Collapsed& message : descriptions.at(section)) merger.add_region_section(message);
  }
  GlobalLayout layout;
  std::map<std::pair<const Link*, bool>, std::pair<size_t, size_t>> shard_group_ranges;
  for (uint32_t id = 0; id < merger.names().size(); ++id) {
    const Name& name = merger.names()[id];
    layout.names.emplace_back(name.text);
    // A tie that only some of the ranks know of, as across pipeline stages, is stored twice.
    if (name.tied_to && merger.names()[merger.id_of(*name.tied_to)].last == name.last) {
      layout.ties.push_back({id, merger.id_of(*name.tied_to)});
      continue;
    }
    const bool differs = differing.contains(name.text);
    const auto [found, added] = shard_group_ranges.try_emplace({name.last, differs});
    auto& [begin, end] = found->second;
    if (added) {
      begin = layout.shard_groups.size();
      for (ShardGroup& shard_group : shard_groups_of(name, differs))
        layout.shard_groups.emplace_back(std::move(shard_group)).is_frozen = is_frozen(name);
      end = layout.shard_groups.size();
    }
    for (size_t i = begin; i < end; ++i) layout.shard_groups[i].members.push_back(id);
  }
  return layout;
}

}  // namespace shardkeep
