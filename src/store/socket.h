// Unix sockets between processes of one user. They carry no messages: a peer learns that the other
// is there, that it has gone, and that it wants attention.
#pragma once

#include <optional>
#include <vector>

#include "base/clock.h"
#include "store/descriptor.h"

namespace shardkeep {

// Thread-safe.
class Connection {
 public:
  // Returns nothing if nobody listens at `address`. Fails if another user does.
  static std::optional<Connection> to(const std::string& address);

  // The peer's process id; 0 if the peer is in another container.
  int peer_process() const { return process_; }
  // Wakes the peer. It never blocks and never fails.
  void poke() const;
  // Returns true once the peer has gone, or `hang_up` has been called. Returns false once the peer
  // has sent no poke for `silence`, not counting time in which this process was itself stopped.
  bool await_end(Seconds silence) const;
  void hang_up() const;

 private:
  Connection(Descriptor fd, int process) : fd_(std::move(fd)), process_(process) {}

  Descriptor fd_;
  int process_;
};

class Listener {
 public:
  // Replaces whatever is at `address`. Other users are turned away.
  explicit Listener(const std::string& address);

  // Returns when a peer comes, pokes or goes, on a signal, or after `most`.
  void wait(Seconds most);
  // Shows each peer that this process is still at work.
  void poke_peers() const;
  bool has_peers() const { return !peers_.empty(); }

 private:
  Descriptor fd_;
  std::vector<Descriptor> peers_;
};

}  // namespace shardkeep
