// Runs other programs, and starts daemons: processes that outlive the one that starts them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace shardkeep {

// Runs a program that calls `detach`, and returns once it has called `report_ready` or has ended.
// Fails with whatever it wrote to its standard error until then. `input` is its standard input,
// which other users cannot see as they can its arguments.
void start_daemon(const std::vector<std::string>& arguments, std::string_view input,
                  Seconds timeout);

// Runs a program, which is looked for in PATH, and returns its standard output. Fails with the last
// line of its standard error unless it succeeds. Kills it at the timeout, or if `check` throws.
std::string output_of(const std::vector<std::string>& arguments, std::string_view input,
                      Seconds timeout, const std::function<void()>& check);
// How that failure ends if the program has written nothing, as when it was killed.
constexpr std::string_view kNoMessage = "it gave no message";

// The same for Python `code`, which may use the modules os and sys. Nothing is imported from the
// current folder, which may be a checkpoint's.
std::string output_of_python(const std::string& code, std::string_view input, Seconds timeout,
                             const std::function<void()>& check);

// The Python that has the package: SHARDKEEP_PYTHON, or the one beside this program, or any.
std::string find_python();

// Replaces this process by a program, which is looked for in PATH.
[[noreturn]] void become(const std::vector<std::string>& arguments);

// Returns in a new process, while the old one ends. So it is in no group, session or tree of
// processes that a launcher kills, and holds none of its starter's files but the standard error.
void detach();
// Closes the standard error too, which tells `start_daemon` that the daemon is ready.
void report_ready();

}  // namespace shardkeep
