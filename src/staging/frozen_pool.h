// A rank's copies of its frozen files: one of each, and more only of one that changes.
#pragma once

#include <list>

#include "engine/unchanged.h"
#include "staging/slot_source.h"

namespace shardkeep {

// For one thread at a time, which may be that of an overlapped copy.
class FrozenPool {
 public:
  // `source` must outlive it.
  explicit FrozenPool(SlotSource& source) : source_(source) {}

  struct Copy {
    std::shared_ptr<FrozenFile> file;
    int number = 0;            // Of the data file.
    bool is_verified = false;  // This process has filled it, or checked every byte.
    KnownDigests digests;
    Device::Pinning pin;
  };
  struct NoRoom : Error {
    explicit NoRoom(const Error& cause) : Error(cause) {}
  };

  // Takes the files that these slots refer to, which the process owns.
  void take_in(const Slots& slots);
  void preallocate(const native::DataRecord& wanted);
  // Before a snapshot. The files that `slots` refer to must not change. Of the others, it frees
  // those that suit none of `wanted`.
  void begin(const Slots& slots, const std::vector<native::DataRecord>& wanted);

  // The complete copies that may still be right, the likeliest first.
  std::vector<Copy*> copies_of(const native::DataRecord& wanted);
  // Notes that one of those is.
  void found_unchanged(const Copy& copy);
  // Whether `take` is likely to succeed.
  bool has_room_for(const native::DataRecord& wanted);
  // A copy to fill. It throws NoRoom if none can be allocated.
  Copy& take(const native::DataRecord& wanted);

  // Only the copies of files that change are worth pinning.
  void pin_with(Device::Pinner pin) { pin_ = std::move(pin); }
  void await_pinning() const;
  void disown() const;
  void leave() { copies_.clear(); }

 private:
  using Copies = std::list<Copy>;
  bool is_free(const Copy& copy) const { return !in_use_.contains(copy.file->id()); }
  Copies::iterator find_free(const native::DataRecord& wanted);
  void release_if(const std::function<bool(const Copy&)>& unwanted);

  SlotSource& source_;
  Copies copies_;  // The last that was used comes first.
  std::set<uint64_t> in_use_;
  std::map<int, int> changes_;  // How often each data file has been found changed.
  Device::Pinner pin_;
};

}  // namespace shardkeep
