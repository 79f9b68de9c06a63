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

const SlotView& Snapshot::begin(const std::shared_ptr<Slot>& slot,
                                std::optional<PersistFlags> flags) {
  slot->begin(view_.header, values_, local_plan_->index, flags);
  view_.slot = slot;
  view_.status = slot->status();
  return view_;
}

Capture& Snapshot::capture() {
  if (capture_) return *capture_;
  const SlotMap map(view_.header);
  std::byte* const slot = view_.slot->memory().data();
  auto* checksums = reinterpret_cast<uint64_t*>(slot + map.checksums);
  std::vector<Capture::File> files;
  for (size_t i = 0; i < map.files.size(); ++i) {
    const Image& image = local_plan_->layout.files[i].image;
    files.push_back({local_plan_->fill_of(image, state_), slot + map.files[i], checksums});
    checksums += ceil_div(image.size(), kBlockSize);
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
  or_tear([&] { is_left = capture().copy_undeferrable(threads); });
  return is_left;
}

void Snapshot::finish(int threads, const Watch& watch) {
  or_tear([&] {
    capture().copy_rest(threads);
    auto changed = watch ? watch() : std::nullopt;
    if (const auto id = capture().find_changed(); id && !changed)
      changed = local_plan_->bound.plan.index.names[*id];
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
