#include "formats/hf/base_prefix.h"

#include "formats/hf/lora.h"

namespace shardkeep::hf {
namespace {

using Names = std::map<std::string, std::string>;

// The first parts of the keys, each with its dot.
std::set<std::string> prefixes_in(const std::vector<Entry>& weights) {
  std::set<std::string> prefixes;
  for (const Entry& weight : weights) {
    if (!weight.name.starts_with(kModel)) continue;
    std::string_view key = std::string_view(weight.name).substr(kModel.size());
    if (key.starts_with(kPeftPrefix)) key.remove_prefix(kPeftPrefix.size());
    if (const size_t dot = key.find('.'); dot != std::string_view::npos)
      prefixes.emplace(key.substr(0, dot + 1));
  }
  return prefixes;
}

// New names for the keys that begin with `from`. None if the adapter would not fit those.
Names fitting_names(const Adapter& adapter, std::vector<Entry> base, const std::string& from,
                    const std::string& to) {
  const std::string start = std::string(kModel) + from;
  Names names;
  for (const Entry& weight : base) {
    if (weight.name.starts_with(start))
      names[weight.name] = fmt::format("{}{}{}", kModel, to, weight.name.substr(start.size()));
  }
  rename_all(base, names);
  std::set<std::string_view> distinct;
  for (const Entry& weight : base) distinct.insert(weight.name);
  return distinct.size() == base.size() && adapter_fits(base, adapter.weights, adapter.config)
             ? names
             : Names();
}

}  // namespace

bool add_prefix_for(const Adapter& adapter, std::vector<Entry>& base) {
  for (const std::string& prefix : prefixes_in(adapter.weights)) {
    if (const Names names = fitting_names(adapter, base, "", prefix); !names.empty()) {
      rename_all(base, names);
      return true;
    }
  }
  return false;
}

Names remove_prefix_for(const Adapter& adapter, std::vector<Entry>& base) {
  std::vector<Names> choices;
  for (const std::string& prefix : prefixes_in(base)) {
    if (Names names = fitting_names(adapter, base, prefix, ""); !names.empty())
      choices.push_back(std::move(names));
  }
  if (choices.size() != 1) return {};
  rename_all(base, choices[0]);
  Names old_names;
  for (const auto& [before, after] : choices[0]) old_names[after] = before;
  return old_names;
}

void rename_all(std::vector<Entry>& entries, const Names& names) {
  for (Entry& entry : entries) {
    for (std::string* name : {&entry.name, &entry.tied_to}) {
      if (const auto found = names.find(*name); found != names.end()) *name = found->second;
    }
  }
}

}  // namespace shardkeep::hf
