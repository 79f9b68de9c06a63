#include "formats/paddle/ranks.h"

#include "formats/common/optimizer_names.h"
#include "tensor/views.h"

namespace shardkeep::paddle {
namespace {

constexpr int64_t kMostOnAxis = 1 << 16;

constexpr std::array<std::pair<std::string_view, int64_t Place::*>, 4> kAxes = {
    {{"tp", &Place::tp}, {"pp", &Place::stage}, {"shard", &Place::shard}, {"moe", &Place::ep}}};

[[noreturn]] void refuse_pieces(const std::string& folder, const std::string& key,
                                const std::string& why) {
  fail(Fault::kDamaged, "in {}, {} {}. The file of a sharding rank is missing, or of another save",
       quote(folder), quote(key), why);
}

Item whole_of(const std::string& folder, const std::string& key, const std::vector<Item>& pieces,
              const Dims& shape) {
  const auto refuse = [&](const std::string& why) { refuse_pieces(folder, key, why); };
  if (shape.size() > 1 && pieces.size() > 1 && pieces[1].spec->shape == shape)
    refuse("is whole in the files of two ranks, so one is a copy");
  if (pieces[0].spec->shape == shape) return pieces[0];
  std::vector<Slab> slabs;
  int64_t left = volume(shape);
  for (const Item& piece : pieces) {
    if (piece.spec->shape.size() != 1 || piece.spec->dtype != pieces[0].spec->dtype)
      refuse(fmt::format("is {}, for a weight of {}", to_string(*piece.spec), to_string(shape)));
    // Ranges are aligned, so a range of one element is only a placeholder for an empty one.
    if (piece.spec->shape[0] == 1 || left == 0) continue;
    slabs.push_back({piece, 0, std::min(left, piece.spec->shape[0])});
    left -= slabs.back().size;
  }
  if (slabs.empty()) return pieces[0];
  if (left > 0) refuse(fmt::format("lacks {} of its {}", left, count_of(volume(shape), "element")));
  return reshaped(joined(slabs, 0), shape);
}

}  // namespace

std::optional<Place> place_in(std::string_view name, std::string_view stem,
                              std::string_view suffix) {
  if (!name.starts_with(stem) || !name.substr(stem.size()).ends_with(suffix)) return std::nullopt;
  std::string_view rest = name.substr(stem.size(), name.size() - stem.size() - suffix.size());
  Place place;
  char mark = '.';
  for (const auto& [label, axis] : kAxes) {
    if (!rest.starts_with(mark) || !rest.substr(1).starts_with(label)) continue;
    rest.remove_prefix(1 + label.size());
    const std::string_view digits = rest.substr(0, rest.find('_'));
    const auto number = parse_digits(digits);
    if (!number || *number >= kMostOnAxis) return std::nullopt;
    place.*axis = *number;
    rest.remove_prefix(digits.size());
    mark = '_';
  }
  return rest.empty() ? std::optional(place) : std::nullopt;
}

RankSet::RankSet(const std::vector<std::string>& names, std::string stem, std::string suffix)
    : stem_(std::move(stem)), suffix_(std::move(suffix)) {
  for (const std::string& name : names) {
    const auto place = place_in(name, stem_, suffix_);
    if (!place) continue;
    const auto [other, added] = names_.emplace(*place, name);
    if (added) continue;
    fail(Fault::kDamaged, "{} and {} are both one rank's, so the folder has files of several saves",
         quote(other->second), quote(name));
  }
}

Place RankSet::sizes() const {
  Place sizes{1, 1, 1, 1};
  for (const auto& [at, name] : names_)
    sizes = widest(sizes, {at.stage + 1, at.ep + 1, at.tp + 1, at.shard + 1});
  return sizes;
}

std::vector<std::string> RankSet::missing(const Place& sizes) const {
  constexpr size_t kMostNamed = 1000;
  std::vector<std::string> absent;
  const Box all = Box::whole({sizes.stage, sizes.ep, sizes.tp, sizes.shard});
  check_shape(all.shape);
  for (int64_t i = 0; i < all.volume() && absent.size() < kMostNamed; ++i) {
    const Dims at = index_at(all, i);
    const Place place{at[0], at[1], at[2], at[3]};
    if (names_.contains(place)) continue;
    std::string variant;
    for (const auto& [label, axis] : kAxes) {
      if (sizes.*axis > 1)
        variant += fmt::format("{}{}{:02}", variant.empty() ? '.' : '_', label, place.*axis);
    }
    absent.push_back(stem_ + variant + suffix_);
  }
  return absent;
}

Place widest(const Place& a, const Place& b) {
  Place sizes;
  for (const auto& [label, axis] : kAxes) sizes.*axis = std::max(a.*axis, b.*axis);
  return sizes;
}

void unshard(CheckpointBuilder& builder, const std::vector<Training>& ranks, const Shapes& shapes,
             Training& whole) {
  const std::string& folder = builder.checkpoint().path;
  for (const auto kind : {&Training::masters, &Training::opt_states}) {
    std::vector<std::string> keys;
    std::unordered_map<std::string, std::vector<Item>> by_key;
    for (const Training& rank : ranks) {
      for (const auto& [key, item] : (rank.*kind).all()) {
        if (!by_key.contains(key)) keys.push_back(key);
        by_key[key].push_back(item);
      }
    }
    for (const std::string& key : keys) {
      const auto [name, accumulator] =
          kind == &Training::opt_states ? split_opt_state_key(key) : std::pair(key, "");
      const auto shape = shapes.find(name);
      const std::vector<Item>& pieces = by_key[key];
      const bool is_number = is_power_state(accumulator);
      if (shape == shapes.end() && !is_number && pieces.size() > 1)
        refuse_pieces(folder, key, "has no known shape");
      const bool is_cut = !is_number && shape != shapes.end();
      (whole.*kind).add(key, is_cut ? whole_of(folder, key, pieces, shape->second) : pieces[0]);
    }
  }
  for (const Training& rank : ranks) {
    if (!whole.scheduler) whole.scheduler = rank.scheduler;
  }
}

}  // namespace shardkeep::paddle
