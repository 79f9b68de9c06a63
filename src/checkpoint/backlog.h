// A rank's saves that are unfinished, or that have failed without the user hearing of it.
#pragma once

#include "base/log.h"
#include "checkpoint/ticket.h"

namespace shardkeep {

class Backlog {
 public:
  explicit Backlog(Log log) : log_(std::move(log)) {}

  void add(std::shared_ptr<Ticket> ticket) { entries_.push_back({std::move(ticket), false}); }
  // One of an earlier job. It is waited for, but its failure is only a warning.
  void add_inherited(std::shared_ptr<Ticket> ticket) {
    entries_.push_back({std::move(ticket), true});
  }

  // Logs and forgets those that are over. Returns whether a failure is still to be raised.
  bool review();
  // Waits for all, and raises the failures.
  void drain(const Patience& patience);

 private:
  struct Entry {
    std::shared_ptr<Ticket> ticket;
    bool inherited;
  };
  void report(const Entry& entry, const Ticket::Result& result);

  Log log_;
  std::vector<Entry> entries_;
  std::string last_notice_;  // One that lasts is given once.
};

// "1.39 GiB in 0.092 s (15.1 GiB/s)".
std::string format_transfer(int64_t bytes, double seconds);

}  // namespace shardkeep
