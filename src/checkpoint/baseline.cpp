#include "checkpoint/baseline.h"

#include <deque>
#include <mutex>
#include <unordered_set>

namespace shardkeep {
namespace {

struct RecentLoads {
  static constexpr size_t kMost = 16;
  std::mutex mutex;
  std::deque<Baseline> steps;  // The last to be loaded from is first.
};

RecentLoads& recent_loads() {
  static RecentLoads loads;
  return loads;
}

}  // namespace

Baseline baseline_of(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                     const Loaded& loaded) {
  struct Tally {
    int64_t used = 0;
    int64_t unused = 0;
    Baseline::Tensors tensors;
  };
  std::map<std::string_view, Tally> tallies;
  for (const std::string& key : keys) tallies[key];
  const std::unordered_set<std::string_view> unused(loaded.unused.begin(), loaded.unused.end());
  for (const Entry& entry : checkpoint.catalog.entries()) {
    const auto found = tallies.find(top_level_key(entry.name));
    if (found == tallies.end()) continue;
    Tally& tally = found->second;
    const bool is_used = !unused.contains(entry.name);
    (is_used ? tally.used : tally.unused) += 1 + entry.spec().bytes();
    if (is_used && entry.spec().kind == Kind::kTensor)
      tally.tensors.emplace_back(hash_of(entry.name), entry.item.spec);
  }
  Baseline baseline{checkpoint.identity, {}};
  for (auto& [key, tally] : tallies) {
    if (tally.used > 0 && tally.used >= tally.unused)
      baseline.loaded.emplace(key, std::move(tally.tensors));
  }
  return baseline;
}

void remember_load(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                   const Loaded& loaded) {
  if (checkpoint.format != "shardkeep") return;
  Baseline baseline = baseline_of(checkpoint, keys, loaded);
  add_remembered_loads(baseline);
  auto& [mutex, steps] = recent_loads();
  const std::scoped_lock lock(mutex);
  std::erase_if(steps, [&](const Baseline& step) { return step.identity == baseline.identity; });
  steps.push_front(std::move(baseline));
  if (steps.size() > RecentLoads::kMost) steps.pop_back();
}

void add_remembered_loads(Baseline& baseline) {
  auto& [mutex, steps] = recent_loads();
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(steps, baseline.identity, &Baseline::identity);
  if (found != steps.end()) baseline.loaded.insert(found->loaded.begin(), found->loaded.end());
}

}  // namespace shardkeep
