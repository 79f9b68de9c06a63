#include "catalog/checkpoint.h"

#include <unordered_set>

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
  checkpoint.is_selected = true;
  for (const Entry& entry : checkpoint.catalog.entries()) {
    if (entry.spec().kind == Kind::kTensor && !selection.chooses(entry.name))
      checkpoint.left_out.push_back({entry.name, "it was not chosen", false});
  }
  std::vector<std::string> absent;
  for (const Note& note : checkpoint.notes)
    absent.insert(absent.end(), note.names.begin(), note.names.end());
  std::erase_if(checkpoint.notes,
                [&](const Note& note) { return !concerns(note, checkpoint.catalog, selection); });
  checkpoint.catalog = selection.apply(checkpoint.catalog, checkpoint.path, absent);
  for (Note& note : checkpoint.notes) {
    for (const Rename& rule : selection.renames) {
      const auto renamed = note.key.empty() ? std::nullopt : rule.apply(note.key + "/");
      if (renamed) note.key = top_level_key(*renamed);
    }
  }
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
