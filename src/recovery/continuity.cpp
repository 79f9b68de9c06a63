#include "recovery/continuity.h"

#include <ranges>
#include <unordered_map>

#include "base/text.h"
#include "load/match.h"
#include "native/keys.h"
#include "save/divergence.h"

namespace shardkeep {
namespace {

// For each step that a job may go on from, its number, its identity and its keys: the newest, and
// if that is not finite, those down to the newest that is.
std::string describe_newest(Store& store, const std::string& run) {
  WireWriter out;
  const std::vector<native::StepFolder> steps = native::list_steps(store, run);
  for (const native::StepFolder& step : std::views::reverse(steps)) {
    if (!step.counts()) continue;
    const auto manifest = native::find_manifest(store, step.path);
    native::Keys keys;
    const bool is_finite = manifest &&
                           passes([&] { keys = native::read_keys(store, step.path, *manifest); }) &&
                           manifest->non_finite.empty();
    out.put(step.step);
    out.put_text(manifest ? manifest->attempt.text() : "");
    out.put(std::ssize(keys));
    for (const auto& [key, has_tensor] : keys) out.put_text(key);
    if (is_finite) break;
  }
  return out.take();
}

[[noreturn]] void fail_unrestored(
    const std::string& run, int64_t step, const std::vector<std::string>& names,
    std::string_view advice = "Restore it with the rest of the state") {
  std::string list;
  for (const std::string& name : names | std::views::take(8))
    list += (list.empty() ? "" : ", ") + quote(unescape_key(top_level_key(name)));
  fail(Fault::kInvalid,
       "step {} of {} has {}, which this job has not restored, so a save would put a fresh one in "
       "its place. {}, or use another folder. To start it anew "
       "on purpose, give the Checkpointer fresh=[{}]",
       step, quote(run), quote_some(names), advice, list);
}

}  // namespace

void Continuity::go_on_from(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                            const Loaded& loaded) {
  const std::vector<std::string> stored = top_level_keys(checkpoint.catalog);
  Known earlier = std::exchange(earlier_, {});
  Baseline baseline = baseline_of(checkpoint, keys, loaded);
  for (const std::string& key : keys) earlier.accepted.erase(key);
  if (earlier.baseline) baseline.loaded.merge(earlier.baseline->loaded);
  known_ = {.baseline = std::move(baseline),
            .step = checkpoint.step.value_or(0),
            .stored = {stored.begin(), stored.end()},
            .accepted = std::move(earlier.accepted)};
}

// For a job that has not restored: the step that it has read with `sk.load`, or else the newest.
void Continuity::find_baseline(const Phase& phase) {
  const std::string steps =
      run_on_root(group_, phase, [&] { return describe_newest(store_, options_.folder); });
  Known newest{.is_new = true};
  for (WireReader in(steps); !in.done();) {
    Known found{.step = in.get()};
    Baseline& baseline = found.baseline.emplace(std::string(in.get_text()));
    for (int64_t left = in.get(); left > 0; --left) found.stored.emplace(in.get_text());
    add_remembered_loads(baseline);
    if (newest.is_new && vouched_ == found.step) {
      for (const std::string& key : found.stored) baseline.loaded.try_emplace(key);
    }
    if (on_any_rank(group_, phase, !baseline.loaded.empty())) {
      known_ = std::move(found);
      return;
    }
    if (newest.is_new) newest = std::move(found);
  }
  if (!newest.is_new && options_.fresh.keys.empty()) {
    fail(Fault::kInvalid,
         "{} already has step {}, and this job has not restored it, so a save would put another "
         "state in its place. Call restore() first, or read that step with sk.load; for another "
         "model, use another folder. To go on in this run all the same, give the Checkpointer "
         "fresh=True",
         quote(options_.folder), newest.step);
  }
  known_ = std::move(newest);
}

std::set<std::string> Continuity::loaded_by_any_rank(const Phase& phase) {
  WireWriter out;
  if (known_.baseline) {
    add_remembered_loads(*known_.baseline);
    for (const auto& [key, tensors] : known_.baseline->loaded) out.put_text(key);
  }
  std::set<std::string> keys;
  for (const Collapsed& sent : gather_distinct(group_, out.take(), phase)) {
    for (WireReader in(sent.bytes); !in.done();) keys.emplace(in.get_text());
  }
  return keys;
}

// Of older steps only the tensors count. A program may save a plain value just now and then.
void Continuity::check_unrestored(std::set<std::string> keys) const {
  const std::string& run = options_.folder;
  std::vector<std::string> found;
  std::ranges::set_intersection(keys, known_.stored, std::back_inserter(found));
  if (!found.empty()) fail_unrestored(run, known_.step, found);
  std::set<uint64_t> seen;
  const std::vector<native::StepFolder> steps = native::list_steps(store_, run);
  for (const native::StepFolder& step : std::views::reverse(steps)) {
    if (!step.counts() || step.step >= known_.step) continue;
    passes([&] {
      const native::Manifest manifest = native::read_manifest(store_, step.path);
      if (!seen.insert(manifest.ranks[0].index.digest).second) return;
      Baseline read{manifest.attempt.text(), {}};
      add_remembered_loads(read);
      for (const auto& [key, has_tensor] : native::read_keys(store_, step.path, manifest)) {
        if (has_tensor && keys.erase(key) > 0 && !read.loaded.contains(key)) found.push_back(key);
      }
    });
    if (!found.empty())
      fail_unrestored(run, step.step, found, "Read it with sk.load from " + quote(step.path));
  }
}

// What `only=` or `strict=False` has left out of a key must not be saved with other values.
void Continuity::check_left_out(const State& state) const {
  if (!known_.baseline) return;
  const auto& loaded = known_.baseline->loaded;
  for (const LiveEntry& entry : state.entries()) {
    const auto found = loaded.find(top_level_key(entry.name));
    if (found != loaded.end() && found->second.unloaded.contains(hash_of(entry.name)) &&
        !options_.fresh.has(found->first))
      fail_unrestored(options_.folder, known_.step, {entry.name});
  }
}

// It is another model if most of the stored tensors are no longer in it.
void Continuity::check_same_model(const std::string& key, const Baseline::Key& stored,
                                  const Index& index) const {
  const auto& restored = stored.tensors;
  std::unordered_map<uint64_t, const Spec*> live;
  for (const Family& family : index.families) {
    for (const uint32_t id : family.members) live[hash_of(index.names[id])] = &family.spec;
  }
  for (const Tie& tie : index.ties)
    live[hash_of(index.names[tie.alias])] = live[hash_of(index.names[tie.owner])];
  const int64_t kept = std::ranges::count_if(restored, [&](const auto& tensor) {
    const Spec* const spec = live[tensor.first];
    return spec != nullptr && (spec->shape == tensor.second || extends(spec->shape, tensor.second));
  });
  if (2 * kept >= std::ssize(restored)) return;
  fail(Fault::kInvalid,
       "{0} is another model than the one in step {1} of {2}: it has {3} of that one's {4}. Use "
       "another folder. To replace the model in this run on purpose, give the Checkpointer "
       "fresh=[{0}]",
       quote(unescape_key(key)), known_.step, quote(options_.folder), kept,
       count_of(std::ssize(restored), "tensor"));
}

void Continuity::check(const Index& index, const State& state, const Phase& phase) {
  if (index.names.empty()) fail(Fault::kInvalid, "the state is empty, so there is nothing to save");
  if (options_.fresh.all) return;
  if (!known_.is_new && !known_.baseline) find_baseline(phase);
  if (known_.is_new) {
    for (const auto& [key, has_tensor] : native::keys_of(index)) known_.accepted.insert(key);
    return;
  }
  const std::set<std::string> loaded = loaded_by_any_rank(phase);
  std::set<std::string> keys;
  std::set<std::string> unrestored;
  for (const auto& [key, has_tensor] : native::keys_of(index)) {
    if (known_.accepted.contains(key) || options_.fresh.has(key)) continue;
    keys.insert(key);
    if (!loaded.contains(key)) unrestored.insert(key);
  }
  run_collectively(group_, phase, [&] {
    if (group_.rank() == 0 && !unrestored.empty()) check_unrestored(unrestored);
    check_left_out(state);
    if (!known_.baseline) return;
    std::set<std::string> models;
    for (const std::string& name : model_names(state)) models.emplace(top_level_key(name));
    for (const auto& [key, stored] : known_.baseline->loaded) {
      if (keys.contains(key) && (models.contains(key) || !stored.unloaded.empty()))
        check_same_model(key, stored, index);
    }
  });
  known_.accepted.merge(keys);
}

}  // namespace shardkeep
