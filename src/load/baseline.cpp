#include "load/baseline.h"

#include <deque>

#include "base/mutex.h"

namespace shardkeep {
namespace {

struct RecentLoads {
  static constexpr size_t kMost = 16;
  Mutex mutex;
  std::deque<Baseline> steps SK_GUARDED_BY(mutex);  // The last to be loaded from is first.
};

RecentLoads& recent_loads() {
  static RecentLoads loads;
  return loads;
}

}  // namespace

Baseline baseline_of(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                     const Loaded& loaded, const Catalog* stored) {
  const std::unordered_set<std::string_view> unused(loaded.unused.begin(), loaded.unused.end());
  const std::unordered_set<std::string_view> asked(keys.begin(), keys.end());
  Baseline baseline{checkpoint.identity, {}};
  for (const Entry& entry : checkpoint.catalog.entries()) {
    const std::string_view key = top_level_key(entry.name);
    if (asked.contains(key) && !baseline.loaded.contains(key) && !unused.contains(entry.name))
      baseline.loaded.emplace(key, Baseline::Key());
  }
  for (const Entry& entry : (stored != nullptr ? *stored : checkpoint.catalog).entries()) {
    const auto found = baseline.loaded.find(top_level_key(entry.name));
    if (found == baseline.loaded.end() || entry.spec().kind == Kind::kContainer) continue;
    Baseline::Key& key = found->second;
    const uint64_t name = hash_of(entry.name);
    if (entry.spec().kind == Kind::kTensor) key.tensors.emplace_back(name, entry.spec().shape);
    if (unused.contains(entry.name) ||
        (stored != nullptr && checkpoint.catalog.find(entry.name) == nullptr))
      key.unloaded.insert(name);
  }
  return baseline;
}

void remember_load(Baseline baseline) {
  add_remembered_loads(baseline);
  RecentLoads& recent = recent_loads();
  const MutexLock lock(recent.mutex);
  std::erase_if(recent.steps,
                [&](const Baseline& step) { return step.identity == baseline.identity; });
  recent.steps.push_front(std::move(baseline));
  if (recent.steps.size() > RecentLoads::kMost) recent.steps.pop_back();
}

void add_remembered_loads(Baseline& baseline) {
  RecentLoads& recent = recent_loads();
  const MutexLock lock(recent.mutex);
  const auto found = std::ranges::find(recent.steps, baseline.identity, &Baseline::identity);
  if (found == recent.steps.end()) return;
  for (const auto& [name, earlier] : found->loaded) {
    const auto& unloaded = earlier.unloaded;
    std::erase_if(baseline.loaded.try_emplace(name, earlier).first->second.unloaded,
                  [&](uint64_t entry) { return !unloaded.contains(entry); });
  }
}

}  // namespace shardkeep
