#include "formats/hf/companions.h"

#include <array>

#include "base/json.h"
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

// Turns the tags that stand for NaN, infinities and big integers back into those numbers.
void untag_numbers(OrderedJson& json) {
  if (!json.is_structured()) return;
  const bool may_be_tag = json.size() == 1 && json.front().is_string();
  if (may_be_tag && json.contains("$float")) {
    json = std::strtod(json.front().get<std::string>().c_str(), nullptr);
  } else if (may_be_tag && json.contains("$int")) {
    json = big_integer_json<OrderedJson>(hex_to_decimal(json.front().get<std::string>()));
  } else {
    for (OrderedJson& member : json) untag_numbers(member);
  }
}

// Also sets the checkpoint's step.
tree::Node read_trainer_state(CheckpointBuilder& builder, const std::string& path) {
  const std::string text = read_small_file(builder.store(), path);
  tree::Node state = reading(path, [&] { return tree::from_json(text); });
  if (const tree::Node* step = state.find("global_step"))
    builder.checkpoint().step = step->integer();
  return state;
}

}  // namespace

std::string trainer_state_text(const tree::Node& state) {
  auto json = parse_json<OrderedJson>(tree::to_json(state));
  untag_numbers(json);
  return dump_json(json) + "\n";
}

std::vector<std::string> companions_in(Store& store, const std::string& folder) {
  const std::vector<std::string> all = store.list(folder);
  std::vector<std::string> names;
  for (const Companion& companion : kCompanions) {
    if (std::ranges::count(all, companion.file) > 0) names.emplace_back(companion.file);
  }
  return names;
}

void add_companion(CheckpointBuilder& builder, const std::string& path, const std::string& key,
                   tree::Node (*read)(CheckpointBuilder&, const SourceFile&), tree::Node& root) {
  try {
    root.add({key}, path.ends_with(kTrainerState)
                        ? read_trainer_state(builder, path)
                        : read(builder, builder.add_file(path, "the " + key)));
  } catch (const Error& error) {
    if (error.is_inconclusive()) throw;
    builder.note_gap(key, fmt::format("{} is left out: {}", quote(key), error.what()));
  }
}

void add_companions(CheckpointBuilder& builder, const std::string& folder, tree::Node& root) {
  for (const std::string& name : companions_in(builder.store(), folder)) {
    const std::string key(std::ranges::find(kCompanions, name, &Companion::file)->key);
    if (root.find(key) == nullptr)
      add_companion(builder, join_path(folder, name), key, torch::read_state, root);
  }
}

}  // namespace shardkeep::hf
