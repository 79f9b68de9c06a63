#include "doctor/agent_checks.h"

#include <cstdlib>

#include "agent/agent.h"
#include "agent/clean.h"
#include "base/text.h"
#include "checkpointer/checkpointer.h"
#include "engine/scratch.h"
#include "native/run.h"
#include "store/cgroup.h"
#include "store/machine.h"
#include "store/process.h"

namespace shardkeep::doctor {
namespace {

constexpr Seconds kAgentPatience(15);

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

// systemd then deletes a user's shared memory when their last login ends.
bool removes_memory_at_logout(Store& store) {
  constexpr int64_t kFirstOrdinaryUser = 1000;
  if (user_id() < kFirstOrdinaryUser || !store.status("/run/systemd/users")) return false;
  const char* user = std::getenv("USER");
  if (user != nullptr && store.status(join_path("/var/lib/systemd/linger", user))) return false;
  std::vector<std::string> files = {"/etc/systemd/logind.conf"};
  for (const std::string& name : store.list("/etc/systemd/logind.conf.d"))
    files.push_back(join_path("/etc/systemd/logind.conf.d", name));
  return std::ranges::none_of(files, [](const std::string& file) {
    return std::ranges::count(kernel_words(file), "RemoveIPC=no") > 0;
  });
}

// An agent leaves its job's process group and session, but not its cgroup.
void check_surroundings(Store& store, const Note& note) {
  if (is_set("SLURM_JOB_ID")) {
    note({"agent", Severity::kWarning,
          "Slurm kills the agent with the job step, so a crash that ends the step gets no rescue",
          "Restart within the step (torchrun --max-restarts), or run `shardkeep agent RUN` in a "
          "step of its own. Against the time limit, use --signal with preempt="});
  } else if (is_set("KUBERNETES_SERVICE_HOST") || store.status("/.dockerenv") ||
             store.status("/run/.containerenv")) {
    note({"agent", Severity::kWarning,
          "the agent ends with this container, so a crash that ends the container gets no rescue",
          "Restart within the container (torchrun --max-restarts), or run `shardkeep agent RUN` in "
          "a second container that has the same /dev/shm"});
  }
  if (removes_memory_at_logout(store)) {
    note({"agent", Severity::kWarning,
          "systemd deletes your snapshots from shared memory when you log out of this machine",
          "Run `loginctl enable-linger`, or have RemoveIPC=no set in /etc/systemd/logind.conf"});
  }
}

}  // namespace

void save_and_crash(const std::string& program, const std::string& run,
                    const std::string& shared_memory) {
  if (posix_store()->status(run)) fail(Fault::kInvalid, "{} exists", quote(run));
  CheckpointerOptions options{run, {{}, kAgentPatience, Seconds(0)}};
  options.shared_memory = shared_memory;
  options.start_agent = std::bind_front(start_agent, Launcher{{program}, ""});
  options.log = [](Level level, const std::string& message) {
    if (level == Level::kWarning)
      fail(Fault::kIo, "{}", message.substr(0, message.find(", and the snapshots")));
  };
  std::array<float, 256> weights{};
  State state(0);
  state.add_tensor("weights", state.add_layout({.dtype = DType::kFloat32, .shape = {256}}),
                   weights.data());
  state.finish();
  Checkpointer checkpointer(posix_store(), lone_group(), options);
  checkpointer.save(1, [&]() -> const State& { return state; }, {.persist = false});
  kill_process(process_id());
}

void check_agent(const std::string& program, const std::string& shared_memory, const IoOptions& io,
                 const Note& note) {
  const auto store = posix_store();
  // In memory too, so that a fault of the storage is not taken for the agent's.
  const std::string run = store->canonical(
      join_path(shared_memory, fmt::format("{}doctor-{}", kScratchPrefix, random_word())));
  const auto ending = capture_error([&] {
    output_of({program, "doctor", run, "--crash", "--shared-memory", shared_memory}, "",
              kAgentPatience, [&] { io.check(); });
  });
  const bool has_crashed = ending && std::string_view(ending->what()).ends_with(kNoMessage);
  const auto is_rescued = [&] {
    return native::newest_committed(native::list_steps(*store, run)).has_value();
  };
  if (has_crashed && retry_for(kAgentPatience, is_rescued)) {
    note(
        {"agent", Severity::kOk, "it outlives a process that is killed, and commits its snapshot"});
  } else {
    note({"agent", Severity::kProblem,
          has_crashed || !ending ? "it did not commit the snapshot of a process that was killed"
                                 : ending->what(),
          fmt::format("Let jobs write to {}, run {}, and leave a process in the background",
                      quote(shared_memory), quote(program))});
  }
  const std::string memory = Node::path_for(shared_memory, run);
  ignore_errors([&] {
    if (has_crashed && retry_for(Seconds(3), [&] { return !store->status(memory); })) return;
    if (auto folder = SharedFolder::open(memory)) {
      Node node(std::move(folder));
      clean(store, node, {.force = true});
    }
  });
  ignore_errors([&] { remove_tree(*store, run); });
  check_surroundings(*store, note);
}

}  // namespace shardkeep::doctor
