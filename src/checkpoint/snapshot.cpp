#include "checkpoint/snapshot.h"

#include "base/text.h"

namespace shardkeep {

Snapshot::Snapshot(std::shared_ptr<const Blueprint> blueprint, const State& state, Label label)
    : blueprint_(std::move(blueprint)), state_(state), values_(blueprint_->values_of(state)) {
  for (const auto& [number, image] : blueprint_->layout.files) {
    label.files.push_back({number, image.size(), std::ssize(image.header), 0});
  }
  label.values = native::TextRecord::of(values_);
  label.index = native::TextRecord::of(blueprint_->index);
  label.taken = Clock::now();
  sight_.label = std::move(label);
}

const Sight& Snapshot::begin(const std::shared_ptr<Slot>& slot, std::optional<Plea> plea) {
  slot->begin(sight_.label, values_, blueprint_->index, plea);
  sight_.slot = slot;
  sight_.status = slot->status();
  return sight_;
}

Capture& Snapshot::capture() {
  if (capture_) return *capture_;
  const SlotMap map(sight_.label);
  std::byte* const slot = sight_.slot->memory().data();
  auto* checksums = reinterpret_cast<uint64_t*>(slot + map.checksums);
  std::vector<Capture::File> files;
  for (size_t i = 0; i < map.files.size(); ++i) {
    const Image& image = blueprint_->layout.files[i].image;
    files.push_back({blueprint_->fill_of(image, state_), slot + map.files[i], checksums});
    checksums += ceil_div(image.size(), kBlockSize);
  }
  return capture_.emplace(std::move(files), state_.device().get());
}

void Snapshot::or_tear(const std::function<void()>& work) const {
  try {
    if (const auto problem = problem_of(work)) throw Error(*problem);
  } catch (const Error& error) {
    sight_.slot->tear(sight_.status.serial, error.what());
    throw;
  } catch (...) {
    sight_.slot->tear(sight_.status.serial, "");
    throw;
  }
}

bool Snapshot::copy_unsteady(int threads) {
  bool is_left = false;
  or_tear([&] { is_left = capture().copy_unsteady(threads); });
  return is_left;
}

void Snapshot::finish(int threads, const Watch& watch) {
  or_tear([&] {
    capture().copy_rest(threads);
    auto changed = watch ? watch() : std::nullopt;
    if (const auto id = capture().find_changed(); id && !changed)
      changed = blueprint_->bound.plan.index.names[*id];
    if (!changed) return;
    fail(Fault::kInvalid,
         "{} was changed while it was being copied. With overlap=True, nothing but an optimizer's "
         "step may change parameters and their slots after a save; before any other write, call "
         "wait_for_snapshot()",
         quote(*changed));
  });
  sight_.slot->set_snap(sight_.status.serial, Snap::kCopying, Snap::kWhole);
}

}  // namespace shardkeep
