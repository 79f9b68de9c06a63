#include "native/index_file.h"

#include "base/numbers.h"
#include "catalog/spec_json.h"
#include "plan/held_region.h"

namespace shardkeep::native {
namespace {

constexpr int kVersionWithCopies = 2;

Json encode_run(const PartRun& run) {
  const Region& region = run.first.region;
  Json json = {{"offset", dims_to_json(region.box.offset)},
               {"shape", dims_to_json(region.box.shape)},
               {"rank", run.first.rank}};
  if (!region.is_box()) json["range"] = {region.begin, region.end};
  if (run.count == 1) return json;
  json["count"] = run.count;
  json["rank_step"] = run.rank_step;
  if (run.axis != PartRun::kSame)
    json["along"] = run.axis == PartRun::kFlat ? Json("range") : Json(run.axis);
  return json;
}

// Fails unless every part of the run lies in a tensor of `shape`.
void check_extent(const PartRun& run, const Dims& shape) {
  Region all = run.first.region;
  if (run.axis == PartRun::kFlat)
    all.end = checked_add(all.begin, checked_mul(all.size(), run.count));
  if (all.end > all.box.volume()) fail(Fault::kDamaged, "a range lies outside its box");
  if (run.axis >= 0) {
    int64_t& size = all.box.shape[static_cast<size_t>(run.axis)];
    size = checked_mul(size, run.count);
  }
  if (!lies_within(all.box, shape)) fail(Fault::kDamaged, "a run lies outside its tensor");
  if (run.axis != PartRun::kSame && all.size() == 0) fail(Fault::kDamaged, "a run is empty");
}

PartRun decode_run(const Json& json, const Spec& spec, int world_size) {
  PartRun run;
  const Box box{dims_from_json(json.at("offset")), dims_from_json(json.at("shape"))};
  if (!lies_within(box, spec.shape)) fail(Fault::kDamaged, "a box lies outside its tensor");
  run.first = {Region::of(box), static_cast<int>(json_int(json.at("rank"), 0, world_size - 1))};
  if (json.contains("range")) {
    run.first.region.begin = json_int(json["range"].at(0));
    run.first.region.end = json_int(json["range"].at(1), run.first.region.begin);
  }
  if (json.contains("count")) {
    run.count = static_cast<int>(json_int(json["count"], 1, kMostRanks));
    run.rank_step = static_cast<int>(json_int(json.at("rank_step"), -world_size, world_size));
    const int64_t last = run.first.rank + (int64_t{run.count - 1} * run.rank_step);
    if (last < 0 || last >= world_size)
      fail(Fault::kDamaged, "a run names a rank that is not there");
  }
  if (json.contains("along")) {
    run.axis = json["along"] == "range"
                   ? PartRun::kFlat
                   : static_cast<int>(json_int(json["along"], 0, std::ssize(spec.shape) - 1));
  }
  check_extent(run, spec.shape);
  return run;
}

void check_parts(const Family& family, std::string_view name) {
  if (family.spec.scope == Scope::kShared)
    return check_tiling(name, family.spec.shape, family.runs);
  if (family.runs.empty()) fail(Fault::kDamaged, "no rank has {}", quote(name));
  if (family.spec.scope == Scope::kCopies && volume(family.spec.shape) > 0)
    return check_tiling(name, family.spec.shape, holders_of(family.runs));
  const Region whole = Region::of(Box::whole(family.spec.shape));
  for (const PartRun& run : family.runs) {
    if (run.first.region != whole || run.axis != PartRun::kSame)
      fail(Fault::kDamaged, "a rank has only a part of its own {}", quote(name));
  }
}

uint32_t decode_id(const Json& json, const Index& index) {
  return static_cast<uint32_t>(json_int(json, 0, std::ssize(index.names) - 1));
}

Family decode_family(const Json& json, const Index& index) {
  Family family;
  family.spec = spec_from_json(json);
  family.file = static_cast<int>(json_int(json.at("file"), 0, INT32_MAX));
  for (const Json& member : json.at("members")) family.members.push_back(decode_id(member, index));
  for (const Json& run : json.at("runs")) {
    family.runs.push_back(decode_run(run, family.spec, index.world_size));
  }
  if (family.members.empty()) fail(Fault::kDamaged, "a family has no members");
  check_parts(family, index.names[family.members[0]]);
  return family;
}

// Each name is an alias of a stored name, or in one shared family, or in families of one other
// scope.
void check_names(const Index& index) {
  std::vector<std::optional<Scope>> scopes(index.names.size());
  for (const Family& family : index.families) {
    for (const uint32_t member : family.members) {
      if (scopes[member] &&
          (scopes[member] == Scope::kShared || scopes[member] != family.spec.scope)) {
        fail(Fault::kDamaged, "{} is stored twice", quote(index.names[member]));
      }
      scopes[member] = family.spec.scope;
    }
  }
  std::vector<int> aliased(index.names.size());
  for (const Tie& tie : index.ties) {
    if (!scopes[tie.owner]) fail(Fault::kDamaged, "a tie leads nowhere");
    ++aliased[tie.alias];
  }
  for (size_t id = 0; id < scopes.size(); ++id) {
    if (aliased[id] != (scopes[id] ? 0 : 1)) {
      fail(Fault::kDamaged, "{} is not stored exactly once", quote(index.names[id]));
    }
  }
}

}  // namespace

std::string encode_index(const Index& index) {
  Json families = Json::array();
  for (const Family& family : index.families) {
    Json& json = families.emplace_back(spec_to_json(family.spec));
    json["file"] = family.file;
    json["members"] = family.members;
    json["runs"] = Json::array();
    for (const PartRun& run : family.runs) json["runs"].push_back(encode_run(run));
  }
  Json ties = Json::array();
  for (const Tie& tie : index.ties) ties.push_back({tie.alias, tie.owner});
  Json json = {
      {"names", index.names}, {"families", std::move(families)}, {"ties", std::move(ties)}};
  const auto has_copies = [](const Family& family) { return family.spec.scope == Scope::kCopies; };
  if (std::ranges::any_of(index.families, has_copies)) json["version"] = kVersionWithCopies;
  try {
    return json.dump() + "\n";
  } catch (const Json::exception& error) {
    fail(Fault::kInvalid, "a name is not UTF-8: {}", printable(error.what()));
  }
}

int version_needed_by(std::string_view index) {
  // An object's keys are written in the order of the alphabet, so this one comes last.
  const std::string ending = fmt::format(",\"version\":{}}}\n", kVersionWithCopies);
  return index.ends_with(ending) ? kVersionWithCopies : 1;
}

Index decode_index(std::string_view text, int world_size, const std::string& path) {
  return interpreting(path, [&] {
    Json json = parse_json(text);
    Index index;
    index.world_size = world_size;
    index.names.reserve(json.at("names").size());
    for (Json& name : json["names"]) index.names.push_back(std::move(name.get_ref<std::string&>()));
    for (const Json& family : json.at("families")) {
      index.families.push_back(decode_family(family, index));
    }
    for (const Json& tie : json.at("ties")) {
      index.ties.push_back({decode_id(tie.at(0), index), decode_id(tie.at(1), index)});
    }
    check_names(index);
    return index;
  });
}

}  // namespace shardkeep::native
