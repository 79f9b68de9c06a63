#include "node/slot.h"

#include <array>

#include "base/text.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr int64_t kControlSize = SlotMap::kContent;
constexpr size_t kMostFiles = 4096;

int64_t ticks_of(Clock::time_point time) { return time.time_since_epoch().count(); }
Clock::time_point time_of(int64_t ticks) { return Clock::time_point(Clock::duration(ticks)); }

}  // namespace

// At the start of a slot. All zeros is an empty one.
struct Slot::Control {
  std::atomic<SlotStatus> status;
  std::atomic<uint64_t> finding;  // From the top: 32 bits of serial, 2 of Weights, 30 of name.
  std::atomic<uint32_t> pulse;
  std::atomic<int64_t> header_offset;
  std::atomic<int64_t> header_size;
  std::atomic<uint64_t> header_digest;
  std::atomic<int64_t> began;
  std::atomic<int64_t> decided;
  std::atomic<Fault> fault;
  std::array<std::atomic<char>, 2048> message;
  std::atomic<size_t> file_count;
  std::array<std::atomic<uint64_t>, kMostFiles> frozen_ids;  // By position; 0 for none.

  static_assert(std::atomic<SlotStatus>::is_always_lock_free && sizeof(SlotStatus) == 8);
};

SlotMap::SlotMap(const SlotHeader& described) {
  int64_t at = kControlSize;
  int64_t blocks = 0;
  for (const native::DataRecord& file : described.files) {
    files.push_back(at);
    if (!is_held_apart(file)) at += round_up(file.size, kBlockSize);
    blocks += ceil_div(file.size, kBlockSize);
  }
  checksums = at;
  values = checksums + (blocks * int64_t{sizeof(uint64_t)});
  index = values + described.values.size;
  header = index + described.index.size;
}

Slot::Slot(std::unique_ptr<SharedFile> file, std::shared_ptr<FrozenFiles> frozen)
    : file_(std::move(file)), memory_(file_->map()), frozen_(std::move(frozen)) {
  if (memory_.size() < kControlSize) fail(Fault::kDamaged, "{} is no slot", quote(file_->name()));
}

int64_t Slot::size_for(const SlotHeader& header) {
  return round_up(SlotMap(header).header + std::ssize(encode_slot_header(header)), kBlockSize);
}

Slot::Control& Slot::control() const { return *reinterpret_cast<Control*>(memory_.data()); }

SlotStatus Slot::status() const { return control().status; }

// `change` edits a copy, and returns false to leave the status as it is.
template <typename Change>
bool Slot::update(const Change& change) {
  SlotStatus seen = status();
  SlotStatus next;
  do {
    next = seen;
    if (!change(next)) return false;
  } while (!control().status.compare_exchange_weak(seen, next));
  beat();
  return true;
}

std::optional<SlotHeader> Slot::header(const SlotStatus& seen) const {
  const int64_t offset = control().header_offset;
  const int64_t size = control().header_size;
  if (seen.copy == CopyState::kNone || offset < 0 || size < 0 || size > memory_.size() - offset) {
    return std::nullopt;
  }
  const std::string bytes(reinterpret_cast<const char*>(memory_.data() + offset),
                          static_cast<size_t>(size));
  if (checksum(bytes) != control().header_digest || status().serial != seen.serial) {
    return std::nullopt;
  }
  return decode_slot_header(bytes);
}

Report Slot::report() const {
  Report report{time_of(control().began), time_of(control().decided), control().fault, {}};
  for (const char letter : control().message) {
    if (letter == '\0') break;
    report.message += letter;
  }
  return report;
}

Finding Slot::finding(uint32_t serial) const {
  const uint64_t word = control().finding;
  if (word >> 32U != serial) return {};
  return {static_cast<Weights>((word >> 30U) & 3U), static_cast<uint32_t>(word & 0x3fffffffU)};
}

void Slot::set_finding(uint32_t serial, Finding found) {
  const uint64_t word =
      (uint64_t{serial} << 32U) | (static_cast<uint64_t>(found.weights) << 30U) | found.name;
  uint64_t seen = control().finding;
  while (word > seen && !control().finding.compare_exchange_weak(seen, word)) {
  }
}

uint32_t Slot::pulse() const { return control().pulse; }

void Slot::await_pulse(uint32_t seen, Seconds most) const {
  await_change(control().pulse, seen, most);
}

void Slot::beat() { announce_change(control().pulse); }

bool Slot::try_clear() {
  return update([](SlotStatus& status) {
    if (status.is_pending()) return false;
    status = {status.serial + 1};
    return true;
  });
}

void Slot::begin(const SlotHeader& header, std::string_view values, std::string_view index,
                 std::optional<PersistFlags> flags) {
  const SlotMap map(header);
  const std::string bytes = encode_slot_header(header);
  const auto place = [&](int64_t offset, std::string_view text) {
    std::ranges::copy(std::as_bytes(std::span(text)), memory_.data() + offset);
  };
  place(map.values, values);
  place(map.index, index);
  place(map.header, bytes);
  set_message("");
  for (size_t i = 0; i < header.files.size(); ++i) control().frozen_ids.at(i) = 0;
  control().file_count = header.files.size();
  control().header_offset = map.header;
  control().header_size = std::ssize(bytes);
  control().header_digest = checksum(bytes);
  update([&](SlotStatus& status) {
    status = {status.serial, CopyState::kCopying, flags ? Stage::kQueued : Stage::kIdle,
              Outcome::kNone, flags.value_or(PersistFlags())};
    return true;
  });
}

void Slot::refer_to(size_t position, const FrozenFile& frozen) {
  control().frozen_ids.at(position) = frozen.id();
}

void Slot::set_copy_state(uint32_t serial, CopyState from, CopyState to) {
  update([&](SlotStatus& status) {
    return status.serial == serial && std::exchange(status.copy, to) == from;
  });
}

void Slot::tear(uint32_t serial, std::string_view cause) {
  if (const SlotStatus seen = status(); seen.serial != serial || seen.copy != CopyState::kCopying)
    return;
  set_message(cause);
  set_copy_state(serial, CopyState::kCopying, CopyState::kTorn);
}

bool Slot::request(uint32_t serial, PersistFlags flags) {
  return update([&](SlotStatus& status) {
    if (status.serial != serial || status.copy != CopyState::kComplete || status.is_pending())
      return false;
    status = {serial, CopyState::kComplete, Stage::kQueued, Outcome::kNone, flags};
    return true;
  });
}

void Slot::unawait(uint32_t serial) {
  update([&](SlotStatus& status) {
    if (status.serial != serial || !status.flags.awaited) return false;
    status.flags.awaited = false;
    return true;
  });
}

void Slot::hurry() {
  update([](SlotStatus& status) {
    if (!status.is_pending() || status.flags.hurried) return false;
    status.flags.hurried = true;
    return true;
  });
}

void Slot::orphan() {
  const SlotStatus seen = status();
  if (seen.copy == CopyState::kCopying)
    set_copy_state(seen.serial, CopyState::kCopying, CopyState::kTorn);
  unawait(seen.serial);
}

void Slot::set_writing() {
  update([](SlotStatus& status) {
    return std::exchange(status.stage, Stage::kWriting) == Stage::kQueued;
  });
}

void Slot::set_message(std::string_view text) {
  auto& message = control().message;
  const size_t size = std::min(text.size(), message.size() - 1);
  std::copy_n(text.begin(), size, message.begin());
  message.at(size) = '\0';
}

void Slot::set_stage(Stage stage, Outcome outcome, const Report& report) {
  Control& shared = control();
  shared.began = ticks_of(report.began);
  shared.decided = ticks_of(report.decided);
  shared.fault = report.fault;
  set_message(report.message);
  update([&](SlotStatus& status) {
    status.stage = stage;
    status.outcome = outcome;
    return true;
  });
}

std::vector<uint64_t> Slot::frozen_ids() const {
  std::vector<uint64_t> ids;
  const size_t count = status().copy == CopyState::kNone ? 0 : control().file_count.load();
  for (const uint64_t id : std::span(control().frozen_ids).first(std::min(count, kMostFiles))) {
    if (id != 0) ids.push_back(id);
  }
  return ids;
}

std::vector<std::shared_ptr<FrozenFile>> Slot::frozen_files() const {
  std::vector<std::shared_ptr<FrozenFile>> found;
  for (const uint64_t id : frozen_ids()) {
    if (auto frozen = frozen_->find(id)) found.push_back(std::move(frozen));
  }
  return found;
}

std::string_view Slot::values(const SlotHeader& header) const {
  return {reinterpret_cast<const char*>(memory_.data() + SlotMap(header).values),
          static_cast<size_t>(header.values.size)};
}

std::string_view Slot::index(const SlotHeader& header) const {
  return {reinterpret_cast<const char*>(memory_.data() + SlotMap(header).index),
          static_cast<size_t>(header.index.size)};
}

std::span<uint64_t> Slot::checksums(const SlotHeader& header, size_t position) const {
  auto* first = reinterpret_cast<uint64_t*>(memory_.data() + SlotMap(header).checksums);
  for (size_t i = 0; i < position; ++i) first += ceil_div(header.files[i].size, kBlockSize);
  return {first, static_cast<size_t>(ceil_div(header.files.at(position).size, kBlockSize))};
}

std::shared_ptr<FrozenFile> Slot::frozen_file(size_t position) const {
  return frozen_->find(control().frozen_ids.at(position));
}

std::vector<HeldFile> SlotView::files() const {
  const SlotMap map(header);
  std::vector<HeldFile> held;
  for (size_t i = 0; i < header.files.size(); ++i) {
    HeldFile& file = held.emplace_back(HeldFile{nullptr, &slot->memory(), map.files[i],
                                                header.files[i].size, slot->checksums(header, i)});
    if (!is_held_apart(header.files[i])) continue;
    file.frozen = slot->frozen_file(i);
    if (!file.frozen || !file.frozen->holds(file.size)) {
      slot->set_copy_state(status.serial, CopyState::kComplete, CopyState::kDamaged);
      fail(Fault::kDamaged, "the frozen weights of step {} in memory are gone or damaged",
           header.target.step);
    }
    file.memory = &file.frozen->memory();
    file.offset = FrozenFile::kDataOffset;
  }
  return held;
}

native::Payload SlotView::payload() const {
  native::Payload payload{header.rank, {}, slot->values(header), slot->index(header)};
  for (const HeldFile& held : files()) {
    const native::DataRecord& file = header.files[payload.files.size()];
    payload.files.push_back({file.number, file.size, file.header_size,
                             native::InMemory{held.data().data(), held.checksums, held.frozen}});
  }
  return payload;
}

std::set<uint64_t> frozen_ids_in(const Slots& slots) {
  std::set<uint64_t> ids;
  for (const std::shared_ptr<Slot>& slot : slots) {
    for (const uint64_t id : slot->frozen_ids()) ids.insert(id);
  }
  return ids;
}

std::vector<int64_t> memory_sizes(const Slots& slots) {
  std::set<uint64_t> counted;
  std::vector<int64_t> sizes;
  for (const std::shared_ptr<Slot>& slot : slots) {
    sizes.push_back(slot->memory().size());
    for (const std::shared_ptr<FrozenFile>& frozen : slot->frozen_files()) {
      if (counted.insert(frozen->id()).second) sizes.back() += frozen->memory().size();
    }
  }
  return sizes;
}

std::vector<SlotView> look_at(const Slots& slots, Replicas replicas) {
  std::vector<SlotView> views;
  for (const std::shared_ptr<Slot>& slot : slots) {
    const SlotStatus status = slot->status();
    auto header = slot->header(status);
    if (header && (!header->is_replica || replicas == Replicas::kYes))
      views.push_back({slot, status, std::move(*header)});
  }
  std::ranges::sort(views, std::greater(), [](const SlotView& view) { return view.header.taken; });
  return views;
}

bool is_among(const SharedFile& file, const Slots& slots) {
  return std::ranges::any_of(slots, [&](const std::shared_ptr<Slot>& slot) {
    return slot->file() != nullptr && slot->file()->name() == file.name();
  });
}

Seconds Heartbeat::silence(const Slots& slots) {
  uint64_t pulses = 0;
  for (const std::shared_ptr<Slot>& slot : slots) pulses += slot->pulse();
  if (std::exchange(pulses_, pulses) != pulses) heard_ = Clock::now();
  return Clock::now() - heard_;
}

}  // namespace shardkeep
