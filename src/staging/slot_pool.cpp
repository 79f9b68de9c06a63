#include "staging/slot_pool.h"

#include "base/text.h"

namespace shardkeep {

Needs Needs::of(const SlotHeader& header) {
  Needs needs{Slot::size_for(header)};
  std::ranges::copy_if(header.files, std::back_inserter(needs.frozen), is_held_apart);
  return needs;
}

int64_t Needs::frozen_bytes() const {
  int64_t bytes = 0;
  for (const native::DataRecord& file : frozen) bytes += FrozenFile::size_for(file.size);
  return bytes;
}

Slots SlotPool::own() const {
  Slots slots;
  for (const Place& place : places_) slots.push_back(place.slot);
  return slots;
}

Slots SlotPool::visible() const {
  Slots slots = own();
  for (std::shared_ptr<Slot>& other : source_.others(slots)) slots.push_back(std::move(other));
  return slots;
}

Slots SlotPool::adopt() {
  Slots adopted = source_.adopt(own());
  for (const std::shared_ptr<Slot>& slot : adopted) {
    const auto header = slot->header(slot->status());
    places_.push_back({slot, nullptr, false, header && header->is_replica});
  }
  frozen_.take_in(adopted);
  source_.poke();
  return adopted;
}

void SlotPool::take_in(const Slots& replicas) {
  for (const std::shared_ptr<Slot>& slot : replicas) places_.push_back({slot, nullptr, true, true});
  frozen_.take_in(replicas);
}

bool SlotPool::is_in_use(const Place& place) {
  return (place.future && !place.future->is_settled()) || place.slot->status().is_pending();
}

bool SlotPool::is_kept(const Place& place) const {
  const auto header = place.slot->header(place.slot->status());
  return header && header->target.attempt == kept_;
}

bool SlotPool::is_free(const Place& place) const {
  return !is_in_use(place) && (most_slots() == 1 || !is_kept(place));
}

// Adopted slots of one attempt, which more ranks had, count as one.
size_t SlotPool::busy_count() const {
  std::set<std::string> attempts;
  for (const Place& place : places_) {
    if (is_free(place)) continue;
    const auto header = place.slot->header(place.slot->status());
    attempts.insert(header ? header->target.attempt.text() : "");
  }
  return attempts.size();
}

size_t SlotPool::most_slots() const {
  return std::min(static_cast<size_t>(options_.slots.value_or(3)), limit_);
}

bool SlotPool::may_grow() const {
  const size_t busy = busy_count();
  if (busy >= most_slots()) return false;
  return busy < 2 || options_.slots || source_.has_plenty(places_.back().slot->memory().size());
}

bool SlotPool::has_room() {
  return std::ranges::any_of(places_, [&](const Place& place) { return is_free(place); }) ||
         may_grow();
}

void SlotPool::await_room() {
  const auto problem =
      capture_error([&] { await_slots(own(), [&] { return has_room(); }, wait_options()); });
  if (problem) fail(problem->fault(), "no slot is free: {}", problem->what());
}

void SlotPool::await_idle() {
  const auto is_idle = [](const Place& place) {
    return (!place.future || place.future->is_settled()) && !place.slot->status().is_moving();
  };
  await_slots(own(), [&] { return std::ranges::all_of(places_, is_idle); }, wait_options());
}

void SlotPool::release_if(const std::function<bool(const Place&)>& unwanted) {
  for (Place& place : places_) {
    if (!unwanted(place)) continue;
    place.pin = nullptr;
    source_.release(std::exchange(place.slot, nullptr));
  }
  std::erase_if(places_, [](const Place& place) { return !place.slot; });
}

void SlotPool::forget_others(bool release) {
  crowded_ = release && kept_;
  for (Place& place : places_) place.misfit = place.misfit || release;
  release_if([&](const Place& place) {
    return !is_in_use(place) && !is_kept(place) && place.slot->try_clear() && place.misfit;
  });
  frozen_.begin(own(), {});
}

// Null if there is none. `size` becomes the size that a new slot should have.
SlotPool::Place* SlotPool::reuse(int64_t& size) {
  constexpr int64_t kSlack = 64 * kMiB;
  const int64_t needed = size;
  const auto suits = [&](const Place& place) {
    const int64_t has = place.slot->memory().size();
    const bool removed = place.slot->file() != nullptr && place.slot->file()->is_removed();
    return !removed && !place.misfit && has >= needed && has <= (2 * needed) + kSlack;
  };
  // The older a snapshot is, the less it is of use.
  const auto taken = [](const Place& place) {
    const auto header = place.slot->header(place.slot->status());
    return header ? header->taken : Clock::time_point::min();
  };
  std::ranges::sort(places_, {}, taken);
  size_t spare = most_slots() - std::min(most_slots(), busy_count());
  release_if([&](const Place& place) {
    if (!is_free(place)) return false;
    if (suits(place) && spare > 0) {
      --spare;
      return false;
    }
    if (!place.slot->try_clear()) return false;
    // A state that has grown once is likely to grow again.
    if (!place.misfit && place.slot->memory().size() < needed)
      size = needed + round_up(needed / 16, kBlockSize);
    return true;
  });
  for (Place& place : places_) {
    if (!is_free(place) || !suits(place) || !place.slot->try_clear()) continue;
    place.future = nullptr;
    return &place;
  }
  return nullptr;
}

void SlotPool::use_device(Device& device) {
  pin_ = device.pinner();
  frozen_.pin_with(pin_);
  source_.room().use_device(device.numa_node());
}

void SlotPool::make_ready(Place& place) const {
  const Memory& memory = place.slot->memory();
  if (!std::exchange(place.mapped, true)) source_.fault_in(memory, false);
  if (pin_ && !place.pin && !memory.is_on_disk())
    place.pin = pin_(memory.span(0, memory.size()), place.slot);
}

void SlotPool::await_pinning() const {
  for (const Place& place : places_) {
    if (place.pin) place.pin();
  }
  frozen_.await_pinning();
}

std::optional<int64_t> SlotPool::fitting_size() const {
  const auto fitting = std::ranges::find(places_, false, &Place::misfit);
  return fitting == places_.end() ? std::nullopt : std::optional(fitting->slot->memory().size());
}

int64_t SlotPool::room_to_preallocate() {
  return std::min(source_.share(), source_.room().memory() / 2 / local_ranks_);
}

void SlotPool::preallocate(Background& background, int64_t room, std::function<Needs()> needs) {
  const int64_t misfits = std::ranges::count(places_, true, &Place::misfit);
  const auto most = static_cast<int64_t>(most_slots());
  const int64_t wanted = std::min<int64_t>(2, most - std::min<int64_t>(misfits, 1));
  const int64_t missing = wanted - (std::ssize(places_) - misfits);
  gives_up_ = false;
  preallocation_ = background.run([=, this, needs = std::move(needs)] {
    // An error here is dropped. The first save meets it again, and reports it.
    for (Place& place : places_) {
      if (!place.misfit && !gives_up_) make_ready(place);
    }
    if (missing <= 0 || gives_up_) return;
    const Needs each = needs();
    if ((missing * each.slot) + each.frozen_bytes() > room) return;
    for (int64_t i = 0; i < missing && !gives_up_; ++i) {
      places_.push_back({source_.allocate(each.slot), nullptr});
      make_ready(places_.back());
    }
    for (const native::DataRecord& file : each.frozen) {
      if (!gives_up_) frozen_.preallocate(file);
    }
  });
}

void SlotPool::end_preallocation(bool give_up, const IoOptions& io) {
  if (!preallocation_.valid()) return;
  if (give_up) gives_up_ = true;
  while (preallocation_.wait_for(Seconds(0.05)) != std::future_status::ready) io.check();
  preallocation_ = {};
}

void SlotPool::grow(int64_t size, const Needs& needs) {
  // The first save pays for both slots, so that the second is as fast as any. But no rank's second
  // slot may take the memory for another's first.
  const bool is_tight = source_.room().memory() / local_ranks_ < (2 * size) + needs.frozen_bytes();
  const size_t count = most_slots() == 1 || std::exchange(crowded_, false) || is_tight ? 1 : 2;
  // Slots that this rank or another has just freed take a moment to give their room back.
  std::optional<Error> problem;
  retry_for(Seconds(source_.has_joined() ? 1 : 0), [&] {
    problem = capture_error([&] {
      do {
        places_.push_back({source_.allocate(size), nullptr});
      } while (places_.size() < count);
    });
    return !problem;
  });
  if (!problem) return;
  if (const size_t busy = busy_count(); busy >= 2) {
    limit_ = busy;
  } else {
    make_do(needs, *problem);
  }
}

// Goes on with less. A single slot takes less memory, and the process's own takes no tmpfs.
void SlotPool::make_do(const Needs& needs, const Error& cause) {
  if (!source_.is_shared()) throw Error(cause);
  shortage_ = cause.what();
  lacks_memory_ = source_.room().was_short_of_memory();
  if (lacks_memory_ && most_slots() > 1 && !places_.empty()) {
    limit_ = 1;
    return;
  }
  await_idle();
  free_all();
  source_.set_sharing(false);
  refused_ = needs.slot + needs.frozen_bytes();
  limit_ = SIZE_MAX;
}

void SlotPool::warn_of_shortage(const Needs& needs) {
  const std::string disk = source_.disk_in_use();
  if (shortage_.empty() && disk.empty()) return;
  const std::string outcome =
      source_.is_shared()
          ? "Saves still work, with one slot, but a crash during a save leaves only the last commit"
          : fmt::format("Saves still work, from {}, but a crash loses those that are not committed",
                        disk.empty() ? "the process's own memory" : "a file in " + quote(disk));
  if (!warnings_.insert(outcome).second) return;
  const int64_t count = options_.slots == 1 ? 1 : 2;
  const int64_t frozen = needs.frozen_bytes();
  options_.log(
      Level::kWarning,
      fmt::format(
          "{}, and the snapshots of this machine need about {} of shared memory ({} of {}{} for "
          "each of {}) and an agent. {}. {}{}",
          shortage_.empty() ? "the job has too little memory" : shortage_,
          format_bytes(((count * needs.slot) + frozen) * local_ranks_), count_of(count, "slot"),
          format_bytes(needs.slot),
          frozen > 0 ? fmt::format(" and {} of frozen weights", format_bytes(frozen)) : "",
          count_of(local_ranks_, "rank"), outcome,
          lacks_memory_ || !disk.empty() ? "Give the job more memory"
                                         : "In a container, raise --shm-size",
          count > 1 ? "; or pass slots=1" : ""));
}

std::shared_ptr<Slot> SlotPool::take_slot(const Needs& needs, double& waited) {
  for (int64_t wanted = needs.slot;;) {
    int64_t suggested = needs.slot;
    if (Place* const place = reuse(suggested)) {
      make_ready(*place);
      return place->slot;
    }
    wanted = std::max(wanted, suggested);
    if (may_grow()) {
      frozen_.begin(own(), needs.frozen);
      grow(wanted, needs);
    } else {
      const auto start = Clock::now();
      await_room();
      waited += seconds_since(start);
    }
  }
}

std::shared_ptr<Slot> SlotPool::take(const Needs& needs, double& waited,
                                     const std::function<void()>& take_frozen) {
  const bool may_fit_again =
      !source_.is_shared() && needs.slot + needs.frozen_bytes() < refused_ / 4 * 3;
  if (source_.is_cut_off() || may_fit_again) {
    await_idle();
    free_all();
    source_.set_sharing(true);
    shortage_.clear();
  }
  while (true) {
    const std::shared_ptr<Slot> slot = take_slot(needs, waited);
    frozen_.begin(own(), needs.frozen);
    try {
      take_frozen();
    } catch (const FrozenPool::NoRoom& error) {
      make_do(needs, error);
      continue;
    }
    warn_of_shortage(needs);
    return slot;
  }
}

std::shared_ptr<PersistFuture> SlotPool::track(const SlotView& slot, Clock::time_point asked) {
  source_.poke();
  const auto place = std::ranges::find(places_, slot.slot, &Place::slot);
  return place->future = std::make_shared<PersistFuture>(slot, asked);
}

void SlotPool::hurry() const {
  for (const Place& place : places_) place.slot->hurry();
}

void SlotPool::free_all() {
  release_if([](const Place&) { return true; });
  frozen_.begin({}, {});
  source_.leave();
}

void SlotPool::disown() {
  for (const Place& place : places_) {
    place.slot->orphan();
    if (place.slot->file() != nullptr) place.slot->file()->disown();
  }
  frozen_.disown();
  source_.poke();
}

void SlotPool::leave() {
  places_.clear();
  frozen_.leave();
  source_.leave();
}

}  // namespace shardkeep
