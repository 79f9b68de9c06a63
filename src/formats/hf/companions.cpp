#include "formats/hf/companions.h"

#include <array>

#include "formats/torch/file.h"

namespace shardkeep::hf {
namespace {

struct Companion {
  std::string_view file;
  std::string_view key;  // Of two files with one key, the first is read.
};

constexpr std::array<Companion, 6> kCompanions = {{
    {"optimizer.pt", "optimizer"},
    {"optimizer.bin", "optimizer"},
    {"scheduler.pt", "scheduler"},
    {"scheduler.bin", "scheduler"},
    {"scaler.pt", "scaler"},
    {kTrainerState, "trainer_state"},
}};

// Python writes NaN and Infinity, as of a loss, which JSON lacks.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kNonFinite = {{
    {"NaN", R"({"$float":"nan"})"},
    {"Infinity", R"({"$float":"inf"})"},
    {"-Infinity", R"({"$float":"-inf"})"},
}};

std::string without_non_finite(std::string_view text) {
  std::string json;
  bool in_string = false;
  while (!text.empty()) {
    size_t length = in_string && text[0] == '\\' ? 2 : 1;
    std::string_view spelled = text.substr(0, length);
    if (text[0] == '"') in_string = !in_string;
    for (const auto& [word, tag] : kNonFinite) {
      if (in_string || !text.starts_with(word)) continue;
      length = word.size();
      spelled = tag;
    }
    json += spelled;
    text.remove_prefix(std::min(length, text.size()));
  }
  return json;
}

}  // namespace

tree::Node read_trainer_state(CheckpointBuilder& builder, const std::string& path) {
  const std::string text = without_non_finite(read_small_file(builder.store(), path));
  tree::Node state = reading(path, [&] { return tree::from_json(text); });
  if (const tree::Node* step = state.find("global_step"))
    builder.checkpoint().step = step->integer();
  return state;
}

std::string trainer_state_text(const tree::Node& state) {
  std::string text = tree::to_json(state);
  for (const auto& [word, tag] : kNonFinite) {
    for (size_t at = text.find(tag); at != std::string::npos; at = text.find(tag, at))
      text.replace(at, tag.size(), word);
  }
  return text + "\n";
}

std::vector<std::string> companions_in(Store& store, const std::string& folder) {
  const std::vector<std::string> all = store.list(folder);
  std::vector<std::string> names;
  for (const Companion& companion : kCompanions) {
    if (std::ranges::count(all, companion.file) > 0) names.emplace_back(companion.file);
  }
  return names;
}

void add_companions(CheckpointBuilder& builder, const std::string& folder, tree::Node& root) {
  for (const std::string& name : companions_in(builder.store(), folder)) {
    const std::string key(std::ranges::find(kCompanions, name, &Companion::file)->key);
    if (root.find(key) != nullptr) continue;
    const std::string path = join_path(folder, name);
    try {
      tree::Node state = name == kTrainerState
                             ? read_trainer_state(builder, path)
                             : torch::read_state(builder, builder.add_file(path, "the " + key));
      root.add({key}, std::move(state));
    } catch (const Error& error) {
      if (error.is_inconclusive()) throw;
      builder.note_gap(key, fmt::format("{} is left out: {}", quote(key), error.what()));
    }
  }
}

}  // namespace shardkeep::hf
