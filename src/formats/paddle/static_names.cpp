#include "formats/paddle/static_names.h"

#include "base/json.h"
#include "tensor/items.h"

namespace shardkeep::paddle {

StaticNames StaticNames::parse(const std::string& json) {
  return interpreting(kStaticNamesKey, [&] {
    const Json record = parse_json(json);
    return StaticNames{record.at("parameters").get<std::map<std::string, std::string>>(),
                       record.at("flex_checkpoint").get<bool>()};
  });
}

std::string StaticNames::json() const {
  return interpreting(kStaticNamesKey, [&] {
    return Json{{"parameters", parameters}, {"flex_checkpoint", flex_checkpoint}}.dump();
  });
}

Checkpoint with_static_names_of(Checkpoint source, const Checkpoint& other) {
  const Entry* found = other.catalog.find(kStaticNamesKey);
  if (found == nullptr || found->spec().kind != Kind::kValue) {
    fail(Fault::kInvalid,
         "{} has no static names. --names-from takes a checkpoint that AutoTrainer has saved: with "
         "Checkpointing, or else without to_static",
         quote(other.path));
  }
  std::vector<Entry> entries = source.catalog.entries();
  std::erase_if(entries, [](const Entry& entry) { return entry.name == kStaticNamesKey; });
  entries.push_back({kStaticNamesKey, value_item(found->item.json())});
  source.catalog = Catalog(std::move(entries));
  return source;
}

}  // namespace shardkeep::paddle
