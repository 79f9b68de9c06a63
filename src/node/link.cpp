#include "node/link.h"

#include "base/text.h"
#include "store/machine.h"

namespace shardkeep {

AgentLink::AgentLink(std::shared_ptr<const Node> node, std::function<void()> start, Seconds timeout,
                     Seconds silence, std::function<void(int)> killed)
    : node_(std::move(node)),
      start_(std::move(start)),
      timeout_(timeout),
      silence_(silence),
      killed_(std::move(killed)),
      connection_(connect()),
      thread_([this] { watch(); }) {}

AgentLink::~AgentLink() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    connection_->hang_up();
  }
  stopped_.notify_all();
  thread_.join();
}

// Several ranks may each start an agent. All but one of those end at once.
std::shared_ptr<const Connection> AgentLink::connect() const {
  std::optional<Connection> connection;
  retry_for(timeout_, [&] {
    if (stopping_ || node_->is_removed()) return true;
    connection = node_->connect();
    if (connection) return true;
    start_();
    return (connection = node_->connect()).has_value();
  });
  if (!connection) fail(Fault::kIo, "no agent answers in {}", quote(node_->path()));
  return std::make_shared<const Connection>(std::move(*connection));
}

// A silent agent must be dead before another begins, or it could wake and write beside that one.
// So one in another container, which is out of reach, is waited for.
void AgentLink::await_end(const Connection& connection) const {
  const int process = connection.peer_process();
  bool may_kill = process > 0 && process != process_id();
  while (!connection.await_end(silence_)) {
    if (!std::exchange(may_kill, false)) continue;
    kill_process(process);
    killed_(process);
  }
}

void AgentLink::watch() {
  MutexLock lock(mutex_);
  for (Seconds rest(0); !stopping_;) {
    auto connection = connection_;
    lock.unlock();
    const auto start = Clock::now();
    await_end(*connection);
    // Agents that keep dying at once are replaced ever more slowly.
    rest =
        seconds_since(start) > 1 ? Seconds(0) : std::min((rest * 2) + Seconds(0.002), Seconds(1));
    lock.lock();
    if (stopped_.wait_for(lock, rest, [&] { return stopping_.load(); })) return;
    lock.unlock();
    std::string trouble;
    try {
      connection = connect();
    } catch (const std::exception& error) {
      trouble = error.what();
    }
    lock.lock();
    connection_ = std::move(connection);
    trouble_ = std::move(trouble);
  }
}

void AgentLink::poke() {
  const MutexLock lock(mutex_);
  connection_->poke();
}

std::string AgentLink::trouble() {
  const MutexLock lock(mutex_);
  return trouble_;
}

}  // namespace shardkeep
