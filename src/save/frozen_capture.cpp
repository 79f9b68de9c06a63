#include "save/frozen_capture.h"

namespace shardkeep {

FrozenCapture::FrozenCapture(size_t position, const native::DataRecord& record, LiveFill fill,
                             Device* device, FrozenPool& pool)
    : position_(position),
      record_(record),
      pool_(&pool),
      capture_({{std::move(fill), nullptr, nullptr}}, device) {}

double FrozenCapture::choose(int threads) {
  for (FrozenPool::Copy* const copy : pool_->copies_of(record_)) {
    FrozenFile& file = *copy->file;
    is_filled_ =
        is_unchanged(capture_.fill(), file.data(), file.checksums(), copy->digests, threads);
    if (is_filled_ && !copy->is_verified) is_filled_ = copy->is_verified = file.verify({threads});
    if (!is_filled_) continue;
    pool_->found_unchanged(*(copy_ = copy));
    return 0;
  }
  const auto start = Clock::now();
  copy_ = &pool_->take(record_);
  return seconds_since(start);
}

double FrozenCapture::prepare(int threads) {
  copy_ = nullptr;
  is_filled_ = false;
  return is_deferred_ && pool_->has_room_for(record_) ? 0 : choose(threads);
}

void FrozenCapture::finish(const SlotView& view, int threads) {
  if (std::exchange(is_finished_, true)) return;
  if (copy_ == nullptr) choose(threads);
  FrozenFile& file = *copy_->file;
  capture_.aim(file.data().data(), file.checksums().data());
  if (!is_filled_) {
    capture_.copy_rest(threads);
    file.complete();
  }
  std::ranges::copy(file.checksums(), view.slot->checksums(view.header, position_).begin());
  view.slot->refer_to(position_, file);
}

}  // namespace shardkeep
