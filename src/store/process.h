// Starts daemons: processes that outlive the one that starts them.
#pragma once

#include <string>
#include <vector>

#include "base/clock.h"

namespace shardkeep {

// Runs a program that calls `detach`, and returns once it has called `report_ready` or has ended.
// Fails with whatever it wrote to its standard error until then. `input` is its standard input,
// which other users cannot see as they can its arguments.
void start_daemon(const std::vector<std::string>& arguments, std::string_view input,
                  Seconds timeout);

// Replaces this process by a program, which is looked for in PATH.
[[noreturn]] void become(const std::vector<std::string>& arguments);

// Returns in a new process, while the old one ends. So it is in no group, session or tree of
// processes that a launcher kills, and holds none of its starter's files but the standard error.
void detach();
// Closes the standard error too, which tells `start_daemon` that the daemon is ready.
void report_ready();

}  // namespace shardkeep
