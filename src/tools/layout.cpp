#include "tools/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

namespace shardkeep {
namespace {

// Entries that stand alone at the top level are summed up as one group.
size_t group_for(std::vector<GroupTotal>& groups, const std::string& name) {
  const std::string_view key =
      name.find('/') == std::string::npos ? "(top level)" : top_level_key(name);
  auto found = std::ranges::find(groups, key, &GroupTotal::key);
  if (found == groups.end()) found = groups.insert(found, {std::string(key)});
  return static_cast<size_t>(found - groups.begin());
}

std::string label_of(const Source& source, const std::string& folder) {
  if (source.rank) return fmt::format("rank {}", *source.rank);
  if (!source.is_file()) return "computed";
  const bool is_below = source.path.starts_with(folder + "/");
  return is_below ? source.path.substr(folder.size() + 1) : std::string(file_name_of(source.path));
}

// Fills in the owners, and returns the number of each source's.
std::vector<size_t> find_owners(const Checkpoint& checkpoint, LayoutSurvey& survey) {
  using Key = std::tuple<bool, std::optional<int>, std::string>;
  std::map<Key, std::vector<size_t>> sources;
  const std::vector<Source>& files = checkpoint.sources.files;
  for (size_t i = 0; i < files.size(); ++i)
    sources[{!files[i].rank, files[i].rank, label_of(files[i], checkpoint.path)}].push_back(i);
  std::vector<size_t> numbers(files.size());
  for (const auto& [key, own] : sources) {
    for (const size_t source : own) numbers[source] = survey.owners.size();
    survey.owners.push_back(
        {std::get<1>(key), std::get<2>(key), std::vector<int64_t>(survey.groups.size())});
  }
  return numbers;
}

}  // namespace

std::vector<GroupTotal> totals_by_group(std::span<const Listed> items) {
  std::vector<GroupTotal> groups;
  for (const Listed& listed : items) {
    const size_t number = group_for(groups, listed.name);
    GroupTotal& group = groups[number];
    const Spec& spec = *listed.item.spec;
    ++(spec.kind == Kind::kTensor ? group.tensors : group.values);
    if (spec.kind == Kind::kTensor && listed.entry->tied_to.empty()) group.bytes += spec.bytes();
  }
  return groups;
}

LayoutSurvey survey_layout(const Checkpoint& checkpoint, std::span<const Listed> items,
                           int64_t most_boxes) {
  LayoutSurvey survey{totals_by_group(items)};
  const std::vector<size_t> owner_of = find_owners(checkpoint, survey);
  std::map<std::tuple<Dims, int64_t, std::vector<KeptBox>>, size_t> known;
  for (const Listed& listed : items) {
    const Spec& spec = *listed.item.spec;
    if (spec.kind != Kind::kTensor) continue;
    const size_t group = group_for(survey.groups, listed.name);
    CutPattern pattern{spec.shape};
    const auto add = [&](const StoredBox& stored) {
      const size_t owner = owner_of.at(stored.source);
      if (++pattern.pieces <= most_boxes) pattern.boxes.push_back({stored.box, owner});
      if (listed.entry->tied_to.empty())
        survey.owners[owner].bytes[group] += stored.box.volume() * size_of(spec.dtype);
    };
    if (spec.bytes() > 0) listed.item.boxes(add);
    std::ranges::sort(pattern.boxes);
    const auto [at, is_new] =
        known.try_emplace({pattern.shape, pattern.pieces, pattern.boxes}, survey.patterns.size());
    if (is_new) survey.patterns.push_back(std::move(pattern));
    survey.patterns[at->second].tensors.push_back(&listed);
  }
  return survey;
}

}  // namespace shardkeep
