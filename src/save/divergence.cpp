#include "save/divergence.h"

#include "engine/finite.h"
#include "staging/inventory.h"

namespace shardkeep {
namespace {

bool is_under_any(std::string_view name, const std::set<std::string, std::less<>>& parents) {
  for (size_t end = name.find('/'); end != std::string_view::npos; end = name.find('/', end + 1)) {
    if (parents.contains(name.substr(0, end))) return true;
  }
  return parents.contains(name);
}

// As in a wrapper's state_dict that has a "model", or in a module's state_dict under any key.
bool is_named_like_weight(std::string_view name, const Spec& spec) {
  const std::string_view last = name.substr(name.find_last_of("./") + 1);
  return name.find("/model/") != std::string_view::npos ||
         (!spec.shape.empty() && (last == "weight" || last == "bias"));
}

}  // namespace

std::set<std::string, std::less<>> model_names(const State& state) {
  std::set<std::string, std::less<>> names(state.models().begin(), state.models().end());
  names.emplace("model");
  return names;
}

std::vector<WeightRange> weight_ranges(const LocalSavePlan& local_plan, const State& state) {
  const std::vector<LiveEntry>& entries = state.entries();
  // A tied tensor is a weight if any of its names says so.
  const auto owner_of = [&](size_t id) {
    return entries[id].tied_to == LiveEntry::kUntied ? id
                                                     : static_cast<size_t>(entries[id].tied_to);
  };
  const auto models = model_names(state);
  const std::set<std::string, std::less<>> extras(state.extras().begin(), state.extras().end());
  std::vector<bool> is_weight(entries.size());
  const bool has_model = std::ranges::any_of(entries, [&](const LiveEntry& entry) {
    return state.layout_of(entry).spec.kind == Kind::kTensor && is_under_any(entry.name, models);
  });
  for (size_t id = 0; id < entries.size(); ++id) {
    const std::string& name = entries[id].name;
    const Spec& spec = state.layout_of(entries[id]).spec;
    if ((spec.scope == Scope::kShared || spec.scope == Scope::kPerRank) &&
        (has_model ? is_under_any(name, models) : is_named_like_weight(name, spec)) &&
        !is_under_any(name, extras))
      is_weight[owner_of(id)] = true;
  }
  std::vector<WeightRange> ranges;
  for (size_t file = 0; file < local_plan.layout.files.size(); ++file) {
    const Image& image = local_plan.layout.files[file].image;
    for (const ImageBox& box : image.boxes) {
      const size_t id = owner_of(local_plan.bound.entry_of[box.id]);
      if (!may_be_non_finite(box.dtype) || !is_weight[id]) continue;
      const bool is_frozen = entries[id].is_frozen;
      const int64_t offset = std::ssize(image.header) + box.offset;
      const WeightRange* const last = ranges.empty() ? nullptr : &ranges.back();
      if (last == nullptr || last->file != file || last->dtype != box.dtype ||
          last->may_be_mask != is_frozen || last->offset + last->size != offset)
        ranges.push_back({file, offset, 0, box.dtype, is_frozen});
      ranges.back().size += box.bytes();
    }
  }
  return ranges;
}

bool has_non_finite(const Slots& slots, const native::Attempt& attempt) {
  // The finding first, as that is cheaper than decoding a slot's header.
  return std::ranges::any_of(slots, [&](const std::shared_ptr<Slot>& slot) {
    return slot->finding(slot->status().serial).is_non_finite() &&
           !complete_slots_of({slot}, attempt).empty();
  });
}

std::optional<std::string> find_non_finite_weight(Group& group, const std::vector<SlotView>& own,
                                                  const Phase& phase) {
  WireWriter out;
  for (const SlotView& view : own) {
    if (view.finding().is_non_finite()) out.put_text(non_finite_weight(view));
  }
  std::optional<std::string> weight;
  for (const Collapsed& sent : gather_distinct(group, out.take(), phase)) {
    for (WireReader in(sent.bytes); !in.done();) {
      if (const std::string_view name = in.get_text(); !weight || !name.empty()) weight = name;
    }
  }
  return weight;
}

void DivergenceCheck::start(Background& background, const SlotView& snapshot) {
  scan_ = std::make_shared<WeightScan>(snapshot);
  if (snapshot.header.weights.empty()) return;
  try {
    done_ = background.run([scan = scan_] { scan->work(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // Out of threads, so `finish` does it all.
  }
}

bool DivergenceCheck::finish(int threads) {
  const auto scan = std::exchange(scan_, nullptr);
  if (scan) scan->work(threads);
  if (done_.valid()) std::exchange(done_, {}).wait();
  return scan != nullptr;
}

}  // namespace shardkeep
