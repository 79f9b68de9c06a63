#include "save/snapshot.h"

#include "base/text.h"

namespace shardkeep {

Snapshot::Snapshot(std::shared_ptr<const LocalSavePlan> local_plan, const State& state,
                   SlotHeader header)
    : local_plan_(std::move(local_plan)), state_(state), values_(local_plan_->values_of(state)) {
  for (const auto& [number, image] : local_plan_->layout.files) {
    header.files.push_back({number, image.size(), std::ssize(image.header), 0});
  }
  header.values = native::TextRecord::of(values_);
  header.index = native::TextRecord::of(local_plan_->index);
  header.taken = Clock::now();
  view_.header = std::move(header);
}

const SlotView& Snapshot::begin(SlotPool& pool, std::optional<PersistFlags> flags, bool overlaps,
                                int threads, Delays& delays) {
  const SlotHeader& header = view_.header;
  for (size_t i = 0; i < header.files.size(); ++i) {
    if (!is_held_apart(header.files[i])) continue;
    frozen_.emplace_back(i, header.files[i],
                         local_plan_->fill_of(local_plan_->layout.files[i].image, state_),
                         state_.device().get(), pool.frozen());
    if (overlaps) frozen_.back().try_to_defer();
  }
  const auto start = Clock::now();
  double comparing = 0;
  view_.slot = pool.take(Needs::of(header), delays.wait, [&] {
    const auto begun = Clock::now();
    for (FrozenCapture& frozen : frozen_) comparing -= frozen.prepare(threads);
    comparing += seconds_since(begun);
  });
  delays.setup = seconds_since(start) - delays.wait - comparing;
  view_.slot->begin(header, values_, local_plan_->index, flags);
  view_.status = view_.slot->status();
  return view_;
}

Capture& Snapshot::capture() {
  if (capture_) return *capture_;
  const SlotHeader& header = view_.header;
  const SlotMap map(header);
  std::vector<Capture::File> files;
  for (size_t i = 0; i < header.files.size(); ++i) {
    if (is_held_apart(header.files[i])) continue;
    files.push_back({local_plan_->fill_of(local_plan_->layout.files[i].image, state_),
                     view_.slot->memory().data() + map.files[i],
                     view_.slot->checksums(header, i).data()});
  }
  return capture_.emplace(std::move(files), state_.device().get());
}

void Snapshot::or_tear(const std::function<void()>& work) const {
  try {
    if (const auto problem = capture_error(work)) throw Error(*problem);
  } catch (const Error& error) {
    view_.slot->tear(view_.status.serial, error.what());
    throw;
  } catch (...) {
    view_.slot->tear(view_.status.serial, "");
    throw;
  }
}

bool Snapshot::copy_undeferrable(int threads) {
  bool is_left = false;
  or_tear([&] {
    is_left = capture().copy_undeferrable(threads);
    for (FrozenCapture& frozen : frozen_) {
      if (!frozen.is_deferred()) frozen.finish(view_, threads);
      is_left = is_left || frozen.is_deferred();
    }
  });
  return is_left;
}

void Snapshot::finish(int threads, const Watch& watch) {
  or_tear([&] {
    capture().copy_rest(threads);
    for (FrozenCapture& frozen : frozen_) frozen.finish(view_, threads);
    auto changed = watch ? watch() : std::nullopt;
    auto id = capture().find_changed();
    for (const FrozenCapture& frozen : frozen_) id = id ? id : frozen.find_changed();
    if (id && !changed) changed = local_plan_->bound.plan.index.names[*id];
    if (!changed) return;
    fail(Fault::kInvalid,
         "{} was changed while it was being copied. With overlap=True, nothing but an optimizer's "
         "step may change parameters and their optimizer state after a save; before any other "
         "write, call wait_for_snapshot()",
         quote(*changed));
  });
  view_.slot->set_copy_state(view_.status.serial, CopyState::kCopying, CopyState::kComplete);
}

}  // namespace shardkeep
