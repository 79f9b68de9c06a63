// A slot: a buffer that holds a rank's files byte for byte, with a header and a status. The status
// is all that its trainer and the agent tell each other, so either may die at any instant.
#pragma once

#include "node/frozen_file.h"
#include "node/slot_header.h"

namespace shardkeep {

// How far the copy into the slot has come.
enum class CopyState : uint8_t {
  kNone,
  kCopying,
  kComplete,
  kTorn,     // The copy failed, or its trainer died in it.
  kDamaged,  // It was complete, and has failed a checksum since.
};

// How far its persisting has come.
enum class Stage : uint8_t {
  kIdle,  // Nobody has asked for it to be persisted.
  kQueued,
  kWriting,
  kDecided,  // The outcome is known, but retention, or a stuck write or removal, is not over.
  kDone,
};

// How its persisting has ended.
enum class Outcome : uint8_t {
  kNone,
  kCommitted,
  kWritten,   // This node has done its part, and did not wait for the others.
  kNeedless,  // The run has gone on without it.
  kFailed,
  kSealed,  // Its files and its receipt are durable in a node-local folder. Trainers commit that.
};

// How a slot is to be persisted.
struct PersistFlags {
  bool awaited : 1 = false;  // A live job waits for the commit, so other nodes are waited for too.
  bool rescue : 1 = false;   // It was saved to memory only, and its job is in trouble.
  bool hurried : 1 = false;  // Its job or its machine is about to end, so write_rate is ignored.
  uint8_t unused : 5 = 0;
};

struct SlotStatus {
  uint32_t serial = 0;  // Rises with each snapshot.
  CopyState copy = CopyState::kNone;
  Stage stage = Stage::kIdle;
  Outcome outcome = Outcome::kNone;
  PersistFlags flags;

  // Whether it is queued or being persisted. Meanwhile the slot must not be filled again.
  bool is_pending() const { return stage != Stage::kIdle && stage != Stage::kDone; }
  // Whether it is pending for another reason than a stuck write that has been given up.
  bool is_moving() const { return is_pending() && outcome != Outcome::kFailed; }
};

// What is known of the weights in a snapshot.
enum class Weights : uint8_t {
  kUnchecked,
  kFinite,
  kNonFiniteElsewhere,  // The step's commit tells of NaN or Inf in another rank's part.
  kNonFinite,
};

struct Finding {
  Weights weights = Weights::kUnchecked;
  uint32_t name = 0;  // With kNonFinite: the position of one such weight in the index.

  bool is_non_finite() const { return weights > Weights::kFinite; }
};

// How persisting went.
struct Report {
  Clock::time_point began;
  Clock::time_point decided;
  Fault fault = Fault::kIo;
  // Why it was not committed; or if it was, why retention failed. Long texts are cut.
  std::string message;
};

// Where the parts of a snapshot lie in its slot, which has them in this order after its status.
struct SlotMap {
  explicit SlotMap(const SlotHeader& header);

  static constexpr int64_t kContent = kBlockSize;  // So that blocks count from the slot's start.
  std::vector<int64_t> files;  // Each starts a block. One that is held apart takes no room.
  int64_t checksums = 0;       // These and the values are the image of the meta file.
  int64_t values = 0;
  int64_t index = 0;
  int64_t header = 0;
};

// Where a data file of a snapshot lies.
struct HeldFile {
  std::shared_ptr<FrozenFile> frozen;  // Null if it is in the slot itself.
  const Memory* memory = nullptr;
  int64_t offset = 0;
  int64_t size = 0;
  std::span<uint64_t> checksums;  // As the slot has them.

  std::span<std::byte> data() const { return memory->span(offset, size); }
};

// Thread-safe, and safe among processes that have each mapped the file.
class Slot {
 public:
  // A slot in this process's own memory.
  Slot(Memory memory, std::shared_ptr<FrozenFiles> frozen)
      : memory_(std::move(memory)), frozen_(std::move(frozen)) {}
  // Fails if the file is too small to be a slot.
  Slot(std::unique_ptr<SharedFile> file, std::shared_ptr<FrozenFiles> frozen);

  // Changes with the layout of a slot. Versions that differ in it do not see each other's slots.
  static constexpr int kLayoutVersion = 3;
  static int64_t size_for(const SlotHeader& header);

  const SharedFile* file() const { return file_.get(); }  // Null unless it is shared.
  const Memory& memory() const { return memory_; }
  SlotStatus status() const;
  // Nothing if the slot has moved on from `status`, has no snapshot, or has a damaged header.
  std::optional<SlotHeader> header(const SlotStatus& status) const;
  Report report() const;
  // What is known of the weights in the snapshot with that `serial`.
  Finding finding(uint32_t serial) const;
  // Any process may call it. A finding that says less than the stored one is ignored.
  void set_finding(uint32_t serial, Finding found);

  // A counter that rises with each change of the status, and while a live persister works on it.
  uint32_t pulse() const;
  void await_pulse(uint32_t seen, Seconds most) const;
  void beat();

  // Only its owner may call it. Empties the slot, unless it is pending.
  bool try_clear();
  // Starts a snapshot in an empty slot. With `flags`, it is persisted once it is complete.
  void begin(const SlotHeader& header, std::string_view values, std::string_view index,
             std::optional<PersistFlags> flags);
  // Makes `frozen`, which is complete, the file at `position` of the snapshot that has been begun.
  void refer_to(size_t position, const FrozenFile& frozen);
  // Changes the state from `from` to `to`, if the snapshot is still the one with that `serial`.
  void set_copy_state(uint32_t serial, CopyState from, CopyState to);
  // Marks the copy as failed. Until the slot has an outcome, its report has the `cause`.
  void tear(uint32_t serial, std::string_view cause);

  // Queues a complete snapshot, also again. False if it is pending, or no longer of that `serial`.
  bool request(uint32_t serial, PersistFlags flags);
  // Notes that nobody waits for the commit any more.
  void unawait(uint32_t serial);
  // Lifts the cap on the rate at which it is being written.
  void hurry();
  // Notes that its owner has gone: a copy in progress will never end, and nobody waits.
  void orphan();

  // The persister calls these two, on a pending slot.
  void set_writing();
  void set_stage(Stage stage, Outcome outcome, const Report& report);

  // The frozen files that its snapshot refers to, as far as they are there.
  std::vector<std::shared_ptr<FrozenFile>> frozen_files() const;
  // The one at `position`, or null if it has gone.
  std::shared_ptr<FrozenFile> frozen_file(size_t position) const;
  // These point into the slot's memory.
  std::string_view values(const SlotHeader& header) const;
  std::string_view index(const SlotHeader& header) const;
  std::span<uint64_t> checksums(const SlotHeader& header, size_t position) const;
  // The ids of the frozen files that its snapshot refers to.
  std::vector<uint64_t> frozen_ids() const;

 private:
  struct Control;
  Control& control() const;
  void set_message(std::string_view text);
  template <typename Change>
  bool update(const Change& change);

  std::unique_ptr<SharedFile> file_;
  Memory memory_;
  std::shared_ptr<FrozenFiles> frozen_;
};

// A slot as it was at one moment.
struct SlotView {
  std::shared_ptr<Slot> slot;
  SlotStatus status;
  SlotHeader header;

  const native::Attempt& attempt() const { return header.target.attempt; }
  bool is_complete() const { return status.copy == CopyState::kComplete; }
  // Whether it was to be persisted, and storage has failed or the run was not in its place.
  bool is_refused() const {
    return status.outcome == Outcome::kFailed ||
           (status.outcome == Outcome::kNeedless && slot->report().fault == Fault::kDisplaced);
  }
  Finding finding() const { return slot->finding(status.serial); }
  // Of a complete snapshot. If a frozen file is gone or damaged, they mark the snapshot and fail.
  std::vector<HeldFile> files() const;
  native::Payload payload() const;
};

using Slots = std::vector<std::shared_ptr<Slot>>;

enum class Replicas : uint8_t { kNo, kYes };

// Views of the slots that have a snapshot with a valid header, newest first.
std::vector<SlotView> look_at(const Slots& slots, Replicas replicas = Replicas::kNo);

// The ids of the frozen files that any of them refers to.
std::set<uint64_t> frozen_ids_in(const Slots& slots);
// The memory of each, with that of the frozen files which none before it refers to.
std::vector<int64_t> memory_sizes(const Slots& slots);

// Whether one of `slots` is that file.
bool is_among(const SharedFile& file, const Slots& slots);

// Tells a persister that is slow from one that is gone.
class Heartbeat {
 public:
  // For how long the pulses of `slots` have been the same at each call.
  Seconds silence(const Slots& slots);

 private:
  uint64_t pulses_ = 0;
  Clock::time_point heard_ = Clock::now();
};

}  // namespace shardkeep
