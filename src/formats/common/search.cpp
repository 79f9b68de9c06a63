#include "formats/common/search.h"

#include <array>

#include "catalog/builder.h"

namespace shardkeep {
namespace {

constexpr std::array<std::string_view, 2> kLatestNames = {"latest", "latest_universal"};

// The prefix and the number of "global_step30", "checkpoint-500", "iter_0001000" or "200".
std::optional<std::pair<std::string, int64_t>> as_step(const std::string& name) {
  const std::string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
  const auto number = parse_digits(std::string_view(name).substr(prefix.size()));
  const std::string word = prefix.substr(0, prefix.find_last_not_of("-_=") + 1);
  constexpr std::array kWords = {"step", "steps",     "checkpoint", "ckpt",
                                 "iter", "iteration", "epoch"};
  const bool counts =
      word.empty() || std::ranges::any_of(kWords, [&](const char* w) { return word.ends_with(w); });
  return number && counts ? std::optional(std::pair(prefix, *number)) : std::nullopt;
}

std::optional<Lead> in_hub_cache(Store& store, const std::string& folder) {
  const std::string snapshots = join_path(folder, "snapshots");
  const std::string main = join_path(folder, "refs/main");
  if (!store.status(snapshots) || !store.status(join_path(folder, "blobs"))) return std::nullopt;
  if (!store.status(main)) return Lead{snapshots, ""};
  const std::string text = read_small_file(store, main);
  return Lead{path_within(snapshots, trimmed(text), main), ""};
}

}  // namespace

bool has_checkpoint_suffix(const std::string& name) {
  constexpr std::array kSuffixes = {".safetensors", ".pt",       ".pth",      ".ckpt", ".bin",
                                    ".distcp",      ".metadata", ".pdparams", ".pdopt"};
  // macOS leaves a "._" file beside each file on other file systems.
  return name != "training_args.bin" && !name.starts_with("._") &&
         std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

bool is_latest_name(std::string_view name) { return std::ranges::count(kLatestNames, name) > 0; }

std::optional<std::string> named_as_latest(Store& store, const std::string& folder) {
  std::optional<std::string> found;
  for (const std::string_view name : kLatestNames) {
    const std::string pointer = join_path(folder, name);
    const auto status = store.status(pointer);
    if (!status || status->size > (status->is_folder ? INT64_MAX : 4 * kKiB)) continue;
    const std::string tag =
        status->is_folder ? std::string(name) : trimmed(read_small_file(store, pointer));
    if (!tag.empty() && (!found || !store.status(*found)))
      found = path_within(folder, tag, pointer);
  }
  return found;
}

std::vector<NamedStep> steps_in(Store& store, const std::string& folder) {
  std::vector<NamedStep> steps;
  for (const std::string& name : store.list(folder)) {
    if (const auto step = as_step(name); step && !name.starts_with('.'))
      steps.push_back({step->second, name});
  }
  std::ranges::sort(steps);
  return steps;
}

std::optional<int64_t> step_in_name(const std::string& name) {
  const auto step = as_step(name);
  return step && !step->first.empty() ? std::optional(step->second) : std::nullopt;
}

std::optional<Lead> search_folder(Store& store, const std::string& folder) {
  if (const auto latest = named_as_latest(store, folder)) {
    if (store.status(*latest)) return Lead{*latest, ""};
    const bool is_universal = store.status(join_path(folder, kLatestNames[1])).has_value();
    fail(Fault::kDamaged,
         "in {}, '{}' names {}, which is not there. Give the folder of a step that is",
         quote(folder), kLatestNames.at(is_universal ? 1 : 0), quote(file_name_of(*latest)));
  }
  if (auto lead = in_hub_cache(store, folder)) return lead;
  std::vector<std::string> names = store.list(folder);
  std::ranges::sort(names);
  std::vector<std::string> folders;
  std::vector<std::string> files;
  std::map<std::string, std::map<int64_t, std::string>> series;
  for (const std::string& name : names) {
    // "lost+found" is at the root of a volume, and only root may list it.
    if (name.starts_with('.') || name == "lost+found") continue;
    const std::vector<std::string> inside = store.list(join_path(folder, name));
    if (inside.empty() && has_checkpoint_suffix(name)) files.push_back(name);
    if (std::ranges::none_of(inside, has_checkpoint_suffix)) continue;
    folders.push_back(name);
    if (const auto step = as_step(name)) series[step->first][step->second] = name;
  }
  std::vector<std::string> all = folders;
  all.insert(all.end(), files.begin(), files.end());
  if (all.empty()) return std::nullopt;
  if (series.size() != 1 && all.size() != 1) {
    fail(Fault::kInvalid, "{} has several things that may be checkpoints: {}. Give one of them",
         quote(folder), quote_some(all));
  }
  const std::string chosen = series.size() == 1 ? series.begin()->second.rbegin()->second : all[0];
  std::erase(all, chosen);
  if (const auto step = as_step(chosen)) {
    for (const std::string& name : names) {
      const auto other = as_step(name);
      if (!other || other->first != step->first || other->second <= step->second) continue;
      return Lead{join_path(folder, chosen),
                  fmt::format("in {}, this is {}, as the later {} has no weights", quote(folder),
                              quote(chosen), quote(name))};
    }
  }
  return Lead{join_path(folder, chosen),
              all.empty() ? ""
                          : fmt::format("in {}, this is {}, and not {}", quote(folder),
                                        quote(chosen), quote_some(all, 3))};
}

}  // namespace shardkeep
