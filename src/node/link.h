// A trainer's connection to the agent of its node. It starts an agent if there is none, and another
// whenever that one ends or stops answering.
#pragma once

#include <condition_variable>
#include <thread>

#include "base/mutex.h"
#include "node/node.h"

namespace shardkeep {

class AgentLink {
 public:
  // `start` starts an agent, or fails. This fails if no agent answers within `timeout`.
  // An agent that gives no sign of life for `silence` is killed, and `killed` is told its process.
  AgentLink(std::shared_ptr<const Node> node, std::function<void()> start, Seconds timeout,
            Seconds silence, std::function<void(int process)> killed);
  ~AgentLink();
  AgentLink(const AgentLink&) = delete;
  AgentLink& operator=(const AgentLink&) = delete;

  // Has the agent look at the slots now.
  void poke();
  // Why the last attempt to replace the agent failed. Empty if it did not.
  std::string trouble();

 private:
  std::shared_ptr<const Connection> connect() const;
  void await_end(const Connection& connection) const;
  void watch();

  std::shared_ptr<const Node> node_;
  std::function<void()> start_;
  Seconds timeout_;
  Seconds silence_;
  std::function<void(int)> killed_;
  Mutex mutex_;
  std::condition_variable stopped_;
  std::atomic<bool> stopping_ = false;
  std::shared_ptr<const Connection> connection_ SK_GUARDED_BY(mutex_);
  std::string trouble_ SK_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace shardkeep
