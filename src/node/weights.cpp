#include "node/weights.h"

#include "engine/finite.h"
#include "native/index_file.h"
#include "native/rank_layout.h"

namespace shardkeep {
namespace {

Index index_in(const SlotView& view) {
  return native::decode_index(view.slot->index(view.header), view.header.target.world_size,
                              "the index in a slot");
}

}  // namespace

WeightScan::WeightScan(SlotView view) : view_(std::move(view)) {
  constexpr int64_t kChunk = 4 * kMiB;
  for (const WeightRange& range : view_.header.weights) {
    for (int64_t at = 0; at < range.size; at += kChunk)
      chunks_.push_back({range.file, range.offset + at, std::min(kChunk, range.size - at),
                         range.dtype, range.may_be_mask});
  }
}

// Finds the tensor to which it belongs.
void WeightScan::note_non_finite(const WeightRange& chunk, const std::byte* file) const {
  // A damaged index is left for the verification of the slot to find.
  passes([&] {
    const Index index = index_in(view_);
    const auto layout = native::layout_of(index, native::Offsets(index), view_.header.rank);
    const Image& image = layout.files.at(chunk.file).image;
    for (const ImageBox& box : image.boxes) {
      const int64_t start = std::ssize(image.header) + box.offset;
      const int64_t begin = std::max(start, chunk.offset);
      const int64_t end = std::min(start + box.bytes(), chunk.offset + chunk.size);
      if (begin >= end ||
          !has_non_finite(chunk.dtype, {file + begin, file + end}, chunk.may_be_mask))
        continue;
      return view_.slot->set_finding(view_.status.serial, {Weights::kNonFinite, box.id});
    }
  });
}

void WeightScan::work() {
  Slot& slot = *view_.slot;
  const uint32_t serial = view_.status.serial;
  if (const SlotStatus now = slot.status();
      now.serial != serial || now.copy != CopyState::kComplete)
    return;
  std::vector<HeldFile> files;
  if (!ignore_errors([&] { files = view_.files(); })) return;  // Verifying reports that.
  while (slot.finding(serial).weights == Weights::kUnchecked) {
    const size_t next = begun_++;
    if (next >= chunks_.size()) break;
    const WeightRange& chunk = chunks_[next];
    const HeldFile& held = files.at(chunk.file);
    const std::byte* const file = held.data().data();
    if (!(held.frozen && held.frozen->is_finite()) &&
        has_non_finite(chunk.dtype, {file + chunk.offset, static_cast<size_t>(chunk.size)},
                       chunk.may_be_mask))
      note_non_finite(chunk, file);
    ++ended_;
  }
  if (ended_ != chunks_.size()) return;
  slot.set_finding(serial, {Weights::kFinite});
  if (slot.finding(serial).weights != Weights::kFinite) return;
  for (const HeldFile& held : files) {
    if (held.frozen) held.frozen->set_finite();
  }
}

void WeightScan::work(int threads) {
  if (view_.finding().weights != Weights::kUnchecked) return;
  const size_t left = chunks_.size() - std::min(chunks_.size(), begun_.load());
  const int count = static_cast<int>(std::clamp<size_t>(left, 1, static_cast<size_t>(threads)));
  run_tasks({}, count, count, [&](int64_t, int) { work(); });
}

Finding check_weights(const SlotView& view, int threads) {
  WeightScan(view).work(threads);
  return view.finding();
}

std::string non_finite_weight(const SlotView& view) {
  const Finding found = view.finding();
  return found.weights == Weights::kNonFinite ? index_in(view).names.at(found.name) : "";
}

}  // namespace shardkeep
