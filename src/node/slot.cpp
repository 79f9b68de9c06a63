#include "node/slot.h"

#include <array>
#include <cstring>

#include "base/text.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

// So that the files' blocks are counted from the start of the slot.
constexpr int64_t kControlSize = kBlockSize;

int64_t ticks_of(Clock::time_point time) { return time.time_since_epoch().count(); }
Clock::time_point time_of(int64_t ticks) { return Clock::time_point(Clock::duration(ticks)); }

}  // namespace

// At the start of a slot. All zeros is an empty one.
struct Slot::Control {
  std::atomic<SlotStatus> status;
  std::atomic<uint64_t> finding;  // From the top: 32 bits of serial, 2 of Weights, 30 of name.
  std::atomic<uint32_t> pulse;
  std::atomic<int64_t> label_offset;
  std::atomic<int64_t> label_size;
  std::atomic<uint64_t> label_digest;
  std::atomic<int64_t> began;
  std::atomic<int64_t> decided;
  std::atomic<Fault> fault;
  std::array<std::atomic<char>, 2048> message;

  static_assert(std::atomic<SlotStatus>::is_always_lock_free && sizeof(SlotStatus) == 8);
};

SlotMap::SlotMap(const Label& described) {
  int64_t at = kControlSize;
  for (const native::DataRecord& file : described.files) {
    files.push_back(at);
    at += round_up(file.size, kBlockSize);
  }
  checksums = at;
  values = checksums + ((at - kControlSize) / kBlockSize * int64_t{sizeof(uint64_t)});
  index = values + described.values.size;
  label = index + described.index.size;
}

Slot::Slot(std::unique_ptr<SharedFile> file) : file_(std::move(file)), memory_(file_->map()) {
  if (memory_.size() < kControlSize) fail(Fault::kDamaged, "{} is no slot", quote(file_->name()));
}

int64_t Slot::size_for(const Label& label) {
  return round_up(SlotMap(label).label + std::ssize(encode_label(label)), kBlockSize);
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

std::optional<Label> Slot::label(const SlotStatus& seen) const {
  const int64_t offset = control().label_offset;
  const int64_t size = control().label_size;
  if (seen.snap == Snap::kNone || offset < 0 || size < 0 || size > memory_.size() - offset) {
    return std::nullopt;
  }
  const std::string bytes(reinterpret_cast<const char*>(memory_.data() + offset),
                          static_cast<size_t>(size));
  if (checksum(bytes) != control().label_digest || status().serial != seen.serial) {
    return std::nullopt;
  }
  return decode_label(bytes);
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

void Slot::begin(const Label& label, std::string_view values, std::string_view index,
                 std::optional<Plea> plea) {
  const SlotMap map(label);
  const std::string bytes = encode_label(label);
  const auto place = [&](int64_t offset, std::string_view text) {
    std::ranges::copy(std::as_bytes(std::span(text)), memory_.data() + offset);
  };
  place(map.values, values);
  place(map.index, index);
  place(map.label, bytes);
  set_message("");
  control().label_offset = map.label;
  control().label_size = std::ssize(bytes);
  control().label_digest = checksum(bytes);
  update([&](SlotStatus& status) {
    status = {status.serial, Snap::kCopying, plea ? Stage::kQueued : Stage::kIdle, Outcome::kNone,
              plea.value_or(Plea())};
    return true;
  });
}

void Slot::set_snap(uint32_t serial, Snap from, Snap to) {
  update([&](SlotStatus& status) {
    return status.serial == serial && std::exchange(status.snap, to) == from;
  });
}

void Slot::tear(uint32_t serial, std::string_view cause) {
  if (const SlotStatus seen = status(); seen.serial != serial || seen.snap != Snap::kCopying)
    return;
  set_message(cause);
  set_snap(serial, Snap::kCopying, Snap::kTorn);
}

bool Slot::request(uint32_t serial, Plea plea) {
  return update([&](SlotStatus& status) {
    if (status.serial != serial || status.snap != Snap::kWhole || status.is_pending()) return false;
    status = {serial, Snap::kWhole, Stage::kQueued, Outcome::kNone, plea};
    return true;
  });
}

void Slot::unawait(uint32_t serial) {
  update([&](SlotStatus& status) {
    if (status.serial != serial || !status.plea.awaited) return false;
    status.plea.awaited = false;
    return true;
  });
}

void Slot::hurry() {
  update([](SlotStatus& status) {
    if (!status.is_pending() || status.plea.hurried) return false;
    status.plea.hurried = true;
    return true;
  });
}

void Slot::orphan() {
  const SlotStatus seen = status();
  if (seen.snap == Snap::kCopying) set_snap(seen.serial, Snap::kCopying, Snap::kTorn);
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

native::Payload Slot::payload(const Label& label) const {
  const SlotMap map(label);
  const auto text = [&](int64_t offset, int64_t size) {
    return std::string_view(reinterpret_cast<const char*>(memory_.data() + offset),
                            static_cast<size_t>(size));
  };
  native::Payload payload{
      label.rank, {}, text(map.values, label.values.size), text(map.index, label.index.size)};
  const auto* checksums = reinterpret_cast<const uint64_t*>(memory_.data() + map.checksums);
  for (size_t i = 0; i < label.files.size(); ++i) {
    const native::DataRecord& file = label.files[i];
    const auto blocks = static_cast<size_t>(ceil_div(file.size, kBlockSize));
    const native::Snapped snapped{memory_.data() + map.files[i], {checksums, blocks}};
    payload.files.push_back({file.number, file.size, file.header_size, snapped});
    checksums += blocks;
  }
  return payload;
}

std::vector<Sight> look_at(const Slots& slots, Replicas replicas) {
  std::vector<Sight> sights;
  for (const std::shared_ptr<Slot>& slot : slots) {
    const SlotStatus status = slot->status();
    auto label = slot->label(status);
    if (label && (!label->is_replica || replicas == Replicas::kYes))
      sights.push_back({slot, status, std::move(*label)});
  }
  std::ranges::sort(sights, std::greater(), [](const Sight& sight) { return sight.label.taken; });
  return sights;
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
