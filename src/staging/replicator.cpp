#include "staging/replicator.h"

#include "base/text.h"
#include "kernels/checksum.h"
#include "node/slot_store.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

constexpr const char* kCopying = "the copy of a snapshot to other machines";

template <typename Number>
std::span<std::byte> bytes_in(Number& number) {
  return std::as_writable_bytes(std::span(&number, 1));
}

// The timeout is for each buffer.
void add_bytes(std::vector<PeerBuffer>& peer_buffers, int peer, std::span<std::byte> bytes) {
  constexpr size_t kBufferSize = 64 * kMiB;
  for (size_t at = 0; at < bytes.size(); at += kBufferSize)
    peer_buffers.push_back({peer, bytes.subspan(at, std::min(kBufferSize, bytes.size() - at))});
}

// All of a slot but its status and its header.
std::span<std::byte> content_of(const SlotView& view) {
  return view.slot->memory().span(SlotMap::kContent,
                                  SlotMap(view.header).header - SlotMap::kContent);
}

// Its header, and a digest of each file.
std::string offer_of(const SlotView& view) {
  WireWriter out;
  out.put_text(encode_slot_header(view.header));
  for (const native::DataRecord& file : record_of(view).data)
    out.put(static_cast<int64_t>(file.digest));
  return out.take();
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
    : group_(job.group),
      options_(job.options),
      place_(job.neighbours.place),
      room_(options_.shared_memory, job.neighbours.count) {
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

// Returns each sender's offer, which is empty if that has no snapshot.
std::vector<std::string> Replicator::exchange_offers(const std::optional<SlotView>& slot) {
  std::string own = slot ? offer_of(*slot) : "";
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

  std::vector<std::string> offers(shelves_.size());
  for (PeerBuffer& peer_buffer : sent) peer_buffer.bytes = std::as_writable_bytes(std::span(own));
  for (size_t i = 0; i < shelves_.size(); ++i) {
    offers[i].resize(sizes[i]);
    received[i].bytes = std::as_writable_bytes(std::span(offers[i]));
  }
  for (std::vector<PeerBuffer>* peer_buffers : {&sent, &received})
    std::erase_if(*peer_buffers,
                  [](const PeerBuffer& peer_buffer) { return peer_buffer.bytes.empty(); });
  links_->exchange(sent, received, kCopying);
  return offers;
}

void Replicator::remove_unused_frozen(Shelf& shelf) const {
  Slots slots(shelf.slots.begin(), shelf.slots.end());
  std::erase(slots, nullptr);
  const std::set<uint64_t> in_use = frozen_ids_in(slots);
  std::erase_if(shelf.frozen, [&](const std::shared_ptr<FrozenFile>& frozen) {
    if (in_use.contains(frozen->id())) return false;
    node_->frozen().remove(*frozen);
    return true;
  });
}

Replicator::Arrival Replicator::make_room(Shelf& shelf, std::string_view offer) {
  if (!node_) fail(Fault::kIo, "this rank has no shared memory");
  WireReader in(offer);
  SlotHeader header = decode_slot_header(in.get_text());
  header.is_replica = true;
  header.taken = Clock::now();  // Each machine has a clock of its own.
  const int64_t size = Slot::size_for(header);
  std::shared_ptr<Slot>& slot = shelf.slots[0];
  if (slot && (slot->memory().size() < size || slot->memory().size() > 2 * size))
    node_->remove(*std::exchange(slot, nullptr));
  if (!slot) {
    slot = node_->create(place_, size + kBlockSize, room_.backing());  // Its values vary in length.
    slot->memory().prefault(kBlockSize, size);
  }
  slot->try_clear();
  slot->begin(header, "", "", std::nullopt);
  Arrival arrival{{slot, slot->status(), header}, {header.files.size(), nullptr}};
  for (size_t i = 0; i < header.files.size(); ++i) {
    const native::DataRecord& file = header.files[i];
    const auto digest = in.get<uint64_t>();
    if (!is_held_apart(file)) continue;
    auto found = std::ranges::find_if(shelf.frozen, [&](const std::shared_ptr<FrozenFile>& one) {
      return one->holds(file.size) && checksum(std::as_bytes(one->checksums())) == digest;
    });
    if (found != shelf.frozen.end()) {
      slot->refer_to(i, **found);
    } else {
      remove_unused_frozen(shelf);
      const auto frozen = node_->frozen().create(FrozenFile::size_for(file.size), room_.backing());
      shelf.frozen.push_back(arrival.frozen[i] = frozen);
      frozen->begin(file.size);
      slot->refer_to(i, *frozen);
    }
  }
  remove_unused_frozen(shelf);
  return arrival;
}

bool Replicator::accept(const Arrival& arrival) {
  const SlotView& view = arrival.view;
  for (const std::shared_ptr<FrozenFile>& frozen : arrival.frozen) {
    if (frozen && frozen->verify({})) frozen->complete();
  }
  if (!ignore_errors([&] { verify_slot(view, {}, Verified::kSlot); })) {
    trouble_ = fmt::format("the replica of rank {} has arrived damaged", view.header.rank);
    return false;
  }
  view.slot->set_copy_state(view.status.serial, CopyState::kCopying, CopyState::kComplete);
  return true;
}

void Replicator::copy(const std::optional<SlotView>& slot) {
  const std::vector<HeldFile> files = slot ? slot->files() : std::vector<HeldFile>();
  const std::vector<std::string> offers = exchange_offers(slot);
  // Each answer has a byte for each file that is to come by itself, and one for the slot.
  using Answer = std::vector<std::byte>;
  std::vector<std::optional<Arrival>> arrivals(shelves_.size());
  std::vector<Answer> own_answers(shelves_.size());
  std::vector<Answer> answers(slot ? receivers_.size() : 0, Answer(files.size() + 1));
  std::vector<PeerBuffer> sent;
  std::vector<PeerBuffer> received;
  std::vector<PeerBuffer> wanted;
  for (size_t i = 0; i < shelves_.size(); ++i) {
    if (offers[i].empty()) continue;
    const int sender = shelves_[i].sender;
    Answer& answer = own_answers[i];
    answer.resize(decode_slot_header(WireReader(offers[i]).get_text()).files.size() + 1);
    sent.push_back({sender, answer});
    std::optional<Arrival>& arrival = arrivals[i];
    if (const auto problem = capture_error([&] { arrival = make_room(shelves_[i], offers[i]); }))
      trouble_ = fmt::format("no replica of rank {} can be kept: {}", sender, problem->what());
    for (size_t k = 0; arrival && k < answer.size(); ++k) {
      const bool is_file = k < arrival->frozen.size();
      if (is_file && !arrival->frozen[k]) continue;
      answer[k] = std::byte{1};
      add_bytes(wanted, sender,
                is_file ? arrival->frozen[k]->content() : content_of(arrival->view));
    }
  }
  received.reserve(answers.size());
  for (size_t i = 0; i < answers.size(); ++i) received.push_back({receivers_[i], answers[i]});
  links_->exchange(sent, received, kCopying);

  sent.clear();
  for (size_t i = 0; slot && i < answers.size(); ++i) {
    for (size_t k = 0; k < answers[i].size(); ++k) {
      if (answers[i][k] == std::byte{0}) continue;
      add_bytes(sent, receivers_[i],
                k < files.size() ? files[k].frozen->content() : content_of(*slot));
    }
  }
  links_->exchange(sent, wanted, kCopying);
  for (size_t i = 0; i < shelves_.size(); ++i) {
    if (const auto& arrival = arrivals[i]; arrival && accept(*arrival))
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
    remove_unused_frozen(shelf);
    shelf.frozen.clear();
    for (std::shared_ptr<Slot>& slot : shelf.slots) {
      if (slot) slots.push_back(std::exchange(slot, nullptr));
    }
  }
  return slots;
}

void Replicator::free_all() {
  for (const std::shared_ptr<Slot>& slot : hand_over()) {
    node_->remove(*slot);
    for (const auto& frozen : slot->frozen_files()) node_->frozen().remove(*frozen);
  }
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
    for (const auto& frozen : slot->frozen_files()) frozen->file()->disown();
  }
  node_ = nullptr;
  links_ = nullptr;
}

}  // namespace shardkeep
