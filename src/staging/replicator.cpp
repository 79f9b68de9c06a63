#include "staging/replicator.h"

#include "base/text.h"
#include "node/slot_store.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

constexpr const char* kCopying = "the copy of a snapshot to other machines";

template <typename Number>
std::span<std::byte> bytes_in(Number& number) {
  return std::as_writable_bytes(std::span(&number, 1));
}

// Adds all of a slot but its status and its header. The timeout is for each buffer.
void add_content(std::vector<PeerBuffer>& peer_buffers, int peer, const SlotView& slot) {
  constexpr int64_t kBufferSize = 64 * kMiB;
  const SlotMap map(slot.header);
  for (int64_t at = map.files.empty() ? map.checksums : map.files[0]; at < map.header;
       at += kBufferSize)
    peer_buffers.push_back(
        {peer, slot.slot->memory().span(at, std::min(kBufferSize, map.header - at))});
}

// Nothing if it ends torn.
std::optional<SlotView> once_complete(const std::optional<SlotView>& view) {
  while (view) {
    const uint32_t pulse = view->slot->pulse();
    const CopyState copy = view->slot->status().copy;
    if (copy != CopyState::kCopying) return copy == CopyState::kComplete ? view : std::nullopt;
    view->slot->await_pulse(pulse, Seconds(1));
  }
  return std::nullopt;
}

}  // namespace

Replicator::Replicator(const JobContext& job)
    : group_(job.group), options_(job.options), place_(job.neighbours.place) {
  if (options_.replicas == 0) return;
  const Phase phase = start_phase(options_);
  const std::vector<Collapsed> machines =
      gather_distinct(group_, identity_of_local(options_.shared_memory), phase);
  const size_t count = std::min(static_cast<size_t>(options_.replicas), machines.size() - 1);
  if (std::cmp_less(count, options_.replicas)) {
    job.warn(fmt::format("replicas={}, but the job has {}, so each snapshot gets {}",
                         options_.replicas, count_of(std::ssize(machines), "machine"),
                         count_of(static_cast<int64_t>(count), "replica")));
  }
  for (size_t machine = 0; machine < machines.size(); ++machine) {
    for (size_t ahead = 1; ahead <= count; ++ahead) {
      const std::vector<int>& from = machines[machine].ranks;
      const std::vector<int>& to = machines[(machine + ahead) % machines.size()].ranks;
      for (size_t i = 0; i < from.size(); ++i) {
        if (from[i] == group_.rank()) receivers_.push_back(to[i % to.size()]);
        if (to[i % to.size()] == group_.rank()) shelves_.push_back({from[i]});
      }
    }
  }
  if (count > 0) links_ = group_.twin(phase.text);
}

// Returns the header of each sender's snapshot, which is empty if that has none.
std::vector<std::string> Replicator::exchange_headers(const std::optional<SlotView>& slot) {
  std::string own = slot ? encode_slot_header(slot->header) : "";
  size_t own_size = own.size();
  std::vector<size_t> sizes(shelves_.size());
  std::vector<PeerBuffer> sent;
  sent.reserve(receivers_.size());
  for (const int receiver : receivers_) sent.push_back({receiver, bytes_in(own_size)});
  std::vector<PeerBuffer> received;
  received.reserve(shelves_.size());
  for (size_t i = 0; i < shelves_.size(); ++i)
    received.push_back({shelves_[i].sender, bytes_in(sizes[i])});
  links_->exchange(sent, received, kCopying);

  std::vector<std::string> headers(shelves_.size());
  for (PeerBuffer& peer_buffer : sent) peer_buffer.bytes = std::as_writable_bytes(std::span(own));
  for (size_t i = 0; i < shelves_.size(); ++i) {
    headers[i].resize(sizes[i]);
    received[i].bytes = std::as_writable_bytes(std::span(headers[i]));
  }
  for (std::vector<PeerBuffer>* peer_buffers : {&sent, &received})
    std::erase_if(*peer_buffers,
                  [](const PeerBuffer& peer_buffer) { return peer_buffer.bytes.empty(); });
  links_->exchange(sent, received, kCopying);
  return headers;
}

SlotView Replicator::make_room(Shelf& shelf, SlotHeader header) const {
  if (!node_) fail(Fault::kIo, "this rank has no shared memory");
  header.is_replica = true;
  header.taken = Clock::now();  // Each machine has a clock of its own.
  const int64_t size = Slot::size_for(header);
  std::shared_ptr<Slot>& slot = shelf.slots[0];
  if (slot && (slot->memory().size() < size || slot->memory().size() > 2 * size))
    node_->remove(*std::exchange(slot, nullptr));
  if (!slot) {
    slot = node_->create(place_, size + kBlockSize);  // Its values vary in length.
    slot->memory().prefault(kBlockSize, size);
  }
  slot->try_clear();
  slot->begin(header, "", "", std::nullopt);
  return {slot, slot->status(), std::move(header)};
}

void Replicator::copy(const std::optional<SlotView>& slot) {
  const std::vector<std::string> headers = exchange_headers(slot);
  std::vector<std::optional<SlotView>> arriving(shelves_.size());
  std::vector<uint8_t> takes(shelves_.size());
  std::vector<uint8_t> is_taken(receivers_.size());
  std::vector<PeerBuffer> sent;
  std::vector<PeerBuffer> received;
  for (size_t i = 0; i < shelves_.size(); ++i) {
    const auto problem = capture_error([&] {
      if (!headers[i].empty()) arriving[i] = make_room(shelves_[i], decode_slot_header(headers[i]));
    });
    if (problem)
      trouble_ =
          fmt::format("no replica of rank {} can be kept: {}", shelves_[i].sender, problem->what());
    takes[i] = arriving[i] ? 1 : 0;
    sent.push_back({shelves_[i].sender, bytes_in(takes[i])});
  }
  received.reserve(receivers_.size());
  for (size_t i = 0; i < receivers_.size(); ++i)
    received.push_back({receivers_[i], bytes_in(is_taken[i])});
  links_->exchange(sent, received, kCopying);

  sent.clear();
  received.clear();
  for (size_t i = 0; i < receivers_.size(); ++i) {
    if (slot && is_taken[i] != 0) add_content(sent, receivers_[i], *slot);
  }
  for (size_t i = 0; i < shelves_.size(); ++i) {
    if (const auto& replica = arriving[i]) add_content(received, shelves_[i].sender, *replica);
  }
  links_->exchange(sent, received, kCopying);
  for (size_t i = 0; i < shelves_.size(); ++i) {
    const auto& replica = arriving[i];
    if (!replica) continue;
    if (!ignore_errors([&] { verify_slot(*replica, {}); })) {
      trouble_ = fmt::format("the replica of rank {} has arrived damaged", shelves_[i].sender);
      continue;
    }
    replica->slot->set_copy_state(replica->status.serial, CopyState::kCopying,
                                  CopyState::kComplete);
    std::swap(shelves_[i].slots[0], shelves_[i].slots[1]);
  }
}

void Replicator::start(std::optional<SlotView> slot, std::shared_ptr<Node> node) {
  if (!links_) return;
  if (node != node_) free_all();
  node_ = std::move(node);
  work_ = std::async(std::launch::async, [this, slot = std::move(slot)] {
    yield_to_training();
    try {
      copy(once_complete(slot));
    } catch (const std::exception& error) {
      trouble_ = error.what();
      is_broken_ = true;
      try_sever();  // So that its peers do not wait for it.
    }
  });
}

bool Replicator::is_copying() const {
  return work_.valid() && work_.wait_for(Seconds(0)) != std::future_status::ready;
}

void Replicator::await() {
  if (!work_.valid()) return;
  while (work_.wait_for(Seconds(0.05)) != std::future_status::ready) options_.io.check();
  work_ = {};
  const std::string trouble = std::exchange(trouble_, "");
  const bool is_news = !std::exchange(has_warned_, !trouble.empty());
  if (!trouble.empty() && is_news)
    options_.log(
        Level::kWarning,
        trouble +
            ". Until that changes, the loss of a machine may lose the steps since the last commit");
}

bool Replicator::is_behind() {
  if (is_copying()) return true;
  await();
  return is_broken_;
}

void Replicator::catch_up(const Phase& phase) {
  await();
  if (!on_any_rank(group_, phase, is_broken_)) return;
  is_broken_ = true;
  links_ = group_.twin(phase.text);
  is_broken_ = false;
}

// An interrupt may come out of it, and is dropped: the callers are giving up already.
bool Replicator::try_sever() noexcept {
  try {
    links_->sever();
    return true;
  } catch (...) {
    return false;
  }
}

void Replicator::sit_out() {
  if (!links_ || is_copying()) return;  // No rank goes on before that copy has ended.
  is_broken_ = true;
  try_sever();
}

Slots Replicator::hand_over() {
  Slots slots;
  for (Shelf& shelf : shelves_) {
    for (std::shared_ptr<Slot>& slot : shelf.slots) {
      if (slot) slots.push_back(std::exchange(slot, nullptr));
    }
  }
  return slots;
}

void Replicator::free_all() {
  for (const std::shared_ptr<Slot>& slot : hand_over()) node_->remove(*slot);
  node_ = nullptr;
}

void Replicator::disown() {
  for (Seconds grace = grace_within(options_.policy.timeout);
       work_.valid() && work_.wait_for(grace) != std::future_status::ready && !try_sever();)
    grace = Seconds(0.05);
  work_ = {};
  for (const std::shared_ptr<Slot>& slot : hand_over()) {
    slot->orphan();
    slot->file()->disown();
  }
  node_ = nullptr;
  links_ = nullptr;
}

}  // namespace shardkeep
