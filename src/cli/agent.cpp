// shardkeep agent: the agent of a run on this machine.
#include "agent/agent.h"

#include <csignal>

#include "base/text.h"
#include "cli/commands.h"
#include "store/process.h"

namespace shardkeep::cli {
namespace {

std::atomic<bool> stop = false;

extern "C" void ask_to_stop(int /*number*/) { stop = true; }

}  // namespace

Status agent(const NodeArguments& arguments, const Common& common) {
  if (arguments.detach) detach();
  for (const int number : {SIGTERM, SIGINT}) static_cast<void>(std::signal(number, ask_to_stop));
  // A scheduler may send the signal that warns of preemption to every process of a job.
  for (const int number : {SIGHUP, SIGPIPE, SIGXFSZ, SIGUSR1, SIGUSR2}) {
    static_cast<void>(std::signal(number, SIG_IGN));
  }
  const auto& store = common.store;
  AgentOptions options{arguments.run, store->canonical(arguments.shared_memory)};
  // A job gives the canonical path, and its agent must start even while storage is away.
  if (!arguments.detach) {
    options.run = store->canonical(arguments.run);
    if (const auto status = store->status(options.run); status && !status->is_folder)
      fail(Fault::kInvalid, "{} is a file, and a run is a folder", quote(options.run));
  }
  options.resident = !arguments.detach;
  if (arguments.detach) options.ready = report_ready;
  options.log = [&](Level, const std::string& message) {
    if (options.resident)
      static_cast<void>(std::fprintf(stderr, "shardkeep: %s\n", message.c_str()));
  };
  // A thread may be stuck in storage, and must not see the program's statics destroyed.
  std::_Exit(run_agent(store, options, stop) ? kSuccess : kFinding);
}

}  // namespace shardkeep::cli
