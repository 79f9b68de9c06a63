#include "agent/agent.h"

#include "agent/rescue_watch.h"
#include "base/text.h"
#include "node/persister.h"
#include "node/rescue.h"
#include "run/events.h"
#include "store/process.h"

namespace shardkeep {
namespace {

constexpr Seconds kTick(0.1);
constexpr Seconds kBetweenPokes(0.5);
constexpr std::chrono::seconds kBetweenRetries(15);
constexpr std::string_view kPermitPrefix = "permit-";

std::string permit_name(uint64_t access) { return fmt::format("{}{:016x}", kPermitPrefix, access); }

// A file whose removal ends an agent that has its credentials from a job. Null for any other.
std::unique_ptr<SharedFile> take_permit(const Node& node, uint64_t access) {
  const auto folder = access == 0 ? nullptr : SharedFolder::open(node.path());
  if (!folder) return nullptr;
  auto permit = folder->touch(permit_name(access));
  permit->try_own();
  return permit;
}

class Agent {
 public:
  Agent(const std::shared_ptr<Store>& store, const AgentOptions& options, Node& node,
        std::unique_ptr<SharedFile> lock)
      : store_(store),
        options_(options),
        node_(node),
        permit_(take_permit(node, options.resident ? 0 : store->access_digest())),
        lock_(std::move(lock)),
        listener_(node.listen()),
        watch_(std::make_shared<RescueWatch>(store, options.run)),
        persister_(store, [this] { return is_replaced() ? Slots() : node_.slots(); }, lock_) {}

  // Returns the state of the last rescue.
  Rescue serve(const std::atomic<bool>& stop) {
    if (options_.ready) options_.ready();
    while (!is_replaced()) {
      if (stop && !stopped_) stopped_ = Clock::now();
      bool over = false;
      // What fails now, for want of descriptors or of storage, may work at the next tick.
      ignore_errors([&] { over = tick(); });
      if (over) break;
      send_heartbeat();
      persister_.poke();
      listener_.wait(stopped_ || leaving_ ? kTick / 50 : kTick);
      persister_.poke();
    }
    return rescue_;
  }

 private:
  // Trainers replace an agent that sends no heartbeat.
  void send_heartbeat() {
    if (Clock::now() - poked_ < kBetweenPokes) return;
    poked_ = Clock::now();
    listener_.poke_peers();
  }

  void tell(Level level, const std::string& message) const {
    options_.log(level, message);
    record_event_briefly(store_, options_.run, {EventKind::kAgent, {}, message});
  }

  // Whether its lock file or its permit has been removed. Another agent may then start.
  bool is_replaced() const {
    return (lock_->is_removed() || (permit_ && permit_->is_removed())) && !node_.is_removed();
  }

  // Returns whether the agent's work is over.
  bool tick() {
    node_.remove_leftovers();
    const Slots slots = node_.slots();
    if (slots.empty()) {
      orphaned_.reset();
      rescue_ = Rescue::kSafe;
      if (stopped_ || node_.is_removed()) return true;
      leaving_ = !options_.resident && !listener_.has_peers();
      return leaving_ && node_.dissolve();
    }
    leaving_ = false;
    const size_t orphans = notice_orphans(slots);
    const std::vector<SlotView> views = look_at(slots);
    if (orphans == 0) {
      orphaned_.reset();
    } else if (!orphaned_) {
      orphaned_ = Clock::now();
      tell(Level::kWarning, "a trainer has ended without closing its Checkpointer");
    }
    if (!orphaned_) watch_->look(views);
    if (!orphaned_ && !stopped_) return false;
    for (const std::shared_ptr<Slot>& slot : slots) slot->hurry();
    advance_rescue(views);
    if (rescue_ == Rescue::kUnderWay) return false;
    if (orphans == slots.size() && may_free(views)) {
      const int64_t freed = node_.remove_orphans(slots);
      tell(Level::kInfo, fmt::format("freed {} of shared memory", format_bytes(freed)));
    }
    return stopped_.has_value();
  }

  void advance_rescue(std::vector<SlotView> views) {
    // Live trainers go on saving, which must not keep an agent that is to stop.
    if (!orphaned_)
      std::erase_if(views, [&](const SlotView& s) { return s.header.taken > stopped_; });
    const Clock::time_point retry_before =
        std::max({Clock::now() - kBetweenRetries, orphaned_.value_or(Clock::time_point()),
                  stopped_.value_or(Clock::time_point())});
    const Rescue before = std::exchange(rescue_, rescue(views, retry_before));
    if (before != Rescue::kUnderWay || rescue_ == before) return;
    if (rescue_ == Rescue::kSafe) {
      options_.log(Level::kInfo, "storage has the newest complete step of this machine's ranks");
    } else {
      options_.log(Level::kWarning, newest_failure(views));
    }
  }

  bool may_free(const std::vector<SlotView>& views) const {
    if (listener_.has_peers() && !stopped_) return false;  // A new job is about to take them over.
    if (views.empty()) return true;
    const bool lingered = orphaned_ && Clock::now() - *orphaned_ >= views[0].header.policy.linger;
    return rescue_ == Rescue::kSafe && (stopped_ || lingered);
  }

  std::shared_ptr<Store> store_;
  const AgentOptions& options_;
  Node& node_;
  std::unique_ptr<SharedFile> permit_;
  std::shared_ptr<SharedFile> lock_;
  Listener listener_;
  std::shared_ptr<RescueWatch> watch_;
  Clock::time_point poked_;
  std::optional<Clock::time_point> orphaned_;
  std::optional<Clock::time_point> stopped_;
  bool leaving_ = false;  // It ends as soon as the last trainer has left the node.
  Rescue rescue_ = Rescue::kSafe;
  Persister persister_;
};

}  // namespace

bool run_agent(const std::shared_ptr<Store>& store, const AgentOptions& options,
               const std::atomic<bool>& stop) {
  const std::string path = Node::path_for(options.shared_memory, options.run);
  Rescue last = Rescue::kSafe;
  do {
    auto folder = options.resident ? SharedFolder::join(path) : SharedFolder::open(path);
    if (!folder) break;
    Node node(std::move(folder));
    auto lock = node.try_become_agent(options.run);
    if (!lock && options.resident) {
      options.log(Level::kInfo, "another agent serves this run; standing by");
    }
    while (!lock && options.resident && !stop && !node.is_removed()) {
      std::this_thread::sleep_for(kTick);
      ignore_errors([&] { lock = node.try_become_agent(options.run); });
    }
    const bool serves = lock != nullptr;
    if (serves) {
      options.log(Level::kInfo, fmt::format("serving {} from {}", quote(options.run), quote(path)));
      notice_orphans(node.slots());  // Before a dead job's save could be taken for a live one's.
      last = Agent(store, options, node, std::move(lock)).serve(stop);
    }
    if (serves || options.resident) node.dissolve();
  } while (options.resident && !stop);
  return last != Rescue::kFailed;
}

void start_agent(const Launcher& launcher, const std::string& run,
                 const std::string& shared_memory) {
  std::vector<std::string> arguments = launcher.command;
  arguments.insert(arguments.end(), {"agent", run, "--shared-memory", shared_memory, "--detach"});
  start_daemon(arguments, launcher.input, Seconds(60));
}

void renew_agent(const Launcher& launcher, uint64_t access, const std::string& run,
                 const std::string& shared_memory) {
  auto folder = SharedFolder::open(Node::path_for(shared_memory, run));
  if (!folder) return;
  std::vector<std::unique_ptr<SharedFile>> revoked;
  for (const std::string& name : folder->list()) {
    if (!name.starts_with(kPermitPrefix) || name == permit_name(access)) continue;
    if (auto permit = folder->open_file(name)) revoked.push_back(std::move(permit));
    folder->remove(name);
  }
  if (revoked.empty()) return;
  retry_for(Seconds(10), [&] {
    return std::ranges::all_of(revoked, [](const auto& permit) { return permit->if_unowned(); });
  });
  start_agent(launcher, run, shared_memory);
}

}  // namespace shardkeep
