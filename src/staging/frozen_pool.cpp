#include "staging/frozen_pool.h"

namespace shardkeep {
namespace {

// A file that has changed this often, such as a moving average's, keeps a spare copy.
constexpr int kChangesForSpare = 2;

bool is_for(const FrozenPool::Copy& copy, const native::DataRecord& wanted) {
  return copy.number == wanted.number && copy.file->suits(wanted.size);
}

}  // namespace

void FrozenPool::take_in(const Slots& slots) {
  for (const SlotView& view : look_at(slots, Replicas::kYes)) {
    for (size_t i = 0; i < view.header.files.size(); ++i) {
      const native::DataRecord& record = view.header.files[i];
      const auto file = is_held_apart(record) ? view.slot->frozen_file(i) : nullptr;
      if (file && std::ranges::find(copies_, file, &Copy::file) == copies_.end())
        copies_.push_back({file, record.number});
    }
  }
}

void FrozenPool::preallocate(const native::DataRecord& wanted) {
  if (std::ranges::any_of(copies_, [&](const Copy& copy) { return is_for(copy, wanted); })) return;
  copies_.push_back({source_.allocate_frozen(FrozenFile::size_for(wanted.size)), wanted.number});
}

void FrozenPool::release_if(const std::function<bool(const Copy&)>& unwanted) {
  std::erase_if(copies_, [&](const Copy& copy) {
    if (!is_free(copy) || !unwanted(copy)) return false;
    source_.release(*copy.file);
    return true;
  });
}

void FrozenPool::begin(const Slots& slots, const std::vector<native::DataRecord>& wanted) {
  in_use_ = frozen_ids_in(slots);
  release_if([&](const Copy& copy) {
    return std::ranges::none_of(wanted, [&](const auto& file) { return is_for(copy, file); });
  });
}

std::vector<FrozenPool::Copy*> FrozenPool::copies_of(const native::DataRecord& wanted) {
  std::vector<Copy*> found;
  for (Copy& copy : copies_) {
    if (is_for(copy, wanted) && copy.file->holds(wanted.size)) found.push_back(&copy);
  }
  return found;
}

void FrozenPool::found_unchanged(const Copy& copy) {
  copies_.splice(copies_.begin(), copies_, std::ranges::find(copies_, copy.file, &Copy::file));
  if (changes_[copy.number] >= kChangesForSpare) return;
  release_if([&](const Copy& other) { return other.number == copy.number && &other != &copy; });
}

FrozenPool::Copies::iterator FrozenPool::find_free(const native::DataRecord& wanted) {
  return std::ranges::find_if(
      copies_, [&](const Copy& copy) { return is_free(copy) && is_for(copy, wanted); });
}

bool FrozenPool::has_room_for(const native::DataRecord& wanted) {
  return find_free(wanted) != copies_.end() || source_.has_plenty(wanted.size);
}

FrozenPool::Copy& FrozenPool::take(const native::DataRecord& wanted) {
  const bool has_changed = !copies_of(wanted).empty();
  if (const auto found = find_free(wanted); found != copies_.end()) {
    copies_.splice(copies_.begin(), copies_, found);
  } else if (const auto problem = capture_error([&] {
               copies_.push_front(
                   {source_.allocate_frozen(FrozenFile::size_for(wanted.size)), wanted.number});
             })) {
    throw NoRoom(*problem);
  }
  Copy& copy = copies_.front();
  copy.file->begin(wanted.size);
  copy.is_verified = true;
  copy.digests.clear();
  const Memory& memory = copy.file->memory();
  if (has_changed && ++changes_[wanted.number] >= kChangesForSpare && pin_ && !copy.pin &&
      !memory.is_on_disk())
    copy.pin = pin_(memory.span(0, memory.size()), copy.file);
  return copy;
}

void FrozenPool::await_pinning() const {
  for (const Copy& copy : copies_) {
    if (copy.pin) copy.pin();
  }
}

void FrozenPool::disown() const {
  for (const Copy& copy : copies_) {
    if (copy.file->file() != nullptr) copy.file->file()->disown();
  }
}

}  // namespace shardkeep
