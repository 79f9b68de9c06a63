// A run's log: what jobs, agents and the program have done to it. Nothing relies on it.
#pragma once

#include "store/store.h"

namespace shardkeep {

enum class EventKind : uint8_t {
  kStart,  // A job has opened the run.
  kCommit,
  kRescue,  // A commit of a step that was saved to memory only.
  kDelete,
  kFallback,  // A restore has not given the newest step, or has quarantined a step.
  kNonFinite,
  kFailure,
  kAgent,
  kClose,
};

struct Event {
  EventKind kind = EventKind::kFailure;
  std::optional<int64_t> step;
  std::string message;
};

// These never fail. They write only while a job has the run, or has left it unclosed, so nothing
// is created where a run has gone.
void record_event(Store& store, const std::string& run, const Event& event);
// For a thread that must not hang with storage. It waits only a moment.
void record_event_briefly(std::shared_ptr<Store> store, const std::string& run, Event event);

// Writes even if no job has the run: for a command that has just changed it.
void append_event(Store& store, const std::string& run, const Event& event);

// Removes the log if the run's folder has nothing else.
void remove_lone_log(Store& store, const std::string& run);

// An event as it is stored.
struct LoggedEvent {
  std::string time;  // As "2026-01-31T09:30:00.125Z".
  std::string host;
  int64_t process = 0;
  std::string kind;
  std::optional<int64_t> step;
  std::string message;
};

// Oldest first. Lines that a crash has cut short are left out.
std::vector<LoggedEvent> read_events(Store& store, const std::string& run);

}  // namespace shardkeep
