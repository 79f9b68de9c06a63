#include "catalog/checkpoint.h"

#include <unordered_map>
#include <unordered_set>

#include "catalog/dequantize.h"
#include "catalog/quantization.h"

namespace shardkeep {
namespace {

// Whether it is about anything that `selection` asks for.
bool concerns(const Note& note, const Catalog& catalog, const Selection& selection) {
  if (note.names.empty()) {
    return note.key.empty() || std::ranges::any_of(catalog.entries(), [&](const Entry& entry) {
             return top_level_key(entry.name) == note.key && selection.chooses(entry.name);
           });
  }
  // A name may stand for all that was below it.
  return std::ranges::any_of(note.names, [&](const std::string& name) {
    return selection.chooses(name) || selection.chooses(name + "/*");
  });
}

// Says which entries of quantized weights are chosen, where their own names do not decide that: a
// weight also goes by the name that it has as floats, and its scales go with it.
std::unordered_map<const Entry*, bool> choose_quantized(const Checkpoint& checkpoint,
                                                        const Selection& selection) {
  std::unordered_map<const Entry*, bool> verdicts;
  Selection exclusions{selection.only, {}};
  std::erase_if(exclusions.only, [](const std::string& glob) { return !glob.starts_with('!'); });
  for (const QuantizedWeight& weight : quantized_weights(checkpoint)) {
    const std::string& stored = weight.codes->name;
    const bool is_excluded = !exclusions.chooses(stored) || !exclusions.chooses(weight.name);
    if (!is_excluded && !selection.chooses(stored) && !selection.chooses(weight.name)) continue;
    verdicts[weight.codes] = !is_excluded;
    for (const Entry* scale : weight.scales)
      verdicts[scale] |= !is_excluded && exclusions.chooses(scale->name);
  }
  return verdicts;
}

void apply_selection(Checkpoint& checkpoint, Selection selection,
                     const std::vector<std::string>& absent) {
  checkpoint.is_selected = true;
  const auto verdicts = choose_quantized(checkpoint, selection);
  const auto is_chosen = [&](const Entry& entry, bool by_name) {
    const auto verdict = verdicts.find(&entry);
    return verdict == verdicts.end() ? by_name : verdict->second;
  };
  const Catalog& all = checkpoint.catalog;
  for (const Entry& entry : all.entries()) {
    if (entry.spec().kind == Kind::kTensor && !is_chosen(entry, selection.chooses(entry.name)))
      checkpoint.left_out.push_back({entry.name, "it was not chosen", false});
  }
  std::erase_if(checkpoint.notes,
                [&](const Note& note) { return !concerns(note, all, selection); });
  if (!verdicts.empty()) {
    const Catalog named =
        Selection{std::exchange(selection.only, {}), {}}.apply(all, checkpoint.path, absent);
    std::vector<Entry> entries;
    std::ranges::copy_if(all.entries(), std::back_inserter(entries), [&](const Entry& entry) {
      return is_chosen(entry, named.find(entry.name) != nullptr);
    });
    checkpoint.catalog = Catalog(std::move(entries));
  }
  checkpoint.catalog = selection.apply(checkpoint.catalog, checkpoint.path, absent);
  for (Note& note : checkpoint.notes) {
    for (const Rename& rule : selection.renames) {
      const auto renamed = note.key.empty() ? std::nullopt : rule.apply(note.key + "/");
      if (renamed) note.key = top_level_key(*renamed);
    }
  }
}

}  // namespace

void Checkpoint::log_notes(std::span<const std::string> keys, const Log& log) const {
  for (const Note& note : notes) {
    if (note.key.empty() || std::ranges::count(keys, note.key) > 0) log(Level::kWarning, note.text);
  }
}

std::vector<std::string> top_level_keys(const Catalog& catalog) {
  std::vector<std::string> keys;
  std::unordered_set<std::string_view> seen;
  for (const Entry& entry : catalog.entries()) {
    const std::string_view key = top_level_key(entry.name);
    if (seen.insert(key).second) keys.emplace_back(key);
  }
  return keys;
}

Checkpoint select(Checkpoint checkpoint, const Selection& selection) {
  if (selection.is_empty()) return checkpoint;
  // These may be left out by name, whether or not the weights are dequantized first.
  std::vector<std::string> absent;
  for (const QuantizedWeight& weight : quantized_weights(checkpoint)) {
    absent.push_back(weight.name);
    absent.push_back(weight.codes->name);
    for (const Entry* scale : weight.scales) absent.push_back(scale->name);
  }
  for (const Note& note : checkpoint.notes)
    absent.insert(absent.end(), note.names.begin(), note.names.end());
  change_with_scales(checkpoint, [&](Checkpoint& one) { apply_selection(one, selection, absent); });
  return checkpoint;
}

std::optional<Checkpoint> spelled_as(const Checkpoint& checkpoint,
                                     std::span<const std::string> keys) {
  std::optional<Checkpoint> result;
  for (const auto& [key, spelling] : checkpoint.spellings) {
    const std::string_view own = top_level_key(spelling);
    if (std::ranges::count(keys, key) > 0 || std::ranges::count(keys, own) == 0) continue;
    if (!result) result = checkpoint;
    if (std::ranges::count(top_level_keys(result->catalog), own) > 0) continue;
    result->catalog = respelled(result->catalog, key, spelling);
    for (Note& note : result->notes) {
      if (note.key == key) note.key = own;
    }
  }
  return result;
}

}  // namespace shardkeep
