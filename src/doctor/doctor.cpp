#include "doctor/doctor.h"

#include <future>

#include "base/json.h"
#include "base/mutex.h"
#include "base/text.h"
#include "doctor/agent_checks.h"
#include "doctor/machine_checks.h"
#include "doctor/storage_checks.h"
#include "store/process.h"

namespace shardkeep::doctor {
namespace {

constexpr Seconds kPythonPatience(50);
constexpr Seconds kPatience(55);

// Only a framework can reach the ranks' network and a GPU.
void ask_framework(const std::string& check, const Options& options, const Note& note) {
  const Launch launch = options.launch.value_or(Launch());
  const Json question = {{"check", check},
                         {"path", std::vector<uint8_t>(options.path.begin(), options.path.end())},
                         {"shared_memory", valid_utf8(options.shared_memory)},
                         {"rank", launch.rank},
                         {"size", launch.size},
                         {"local_rank", launch.local_rank}};
  const auto problem = capture_error([&] {
    const std::string answer =
        output_of_python("from shardkeep._doctor.ask import main\nmain()", dump_json(question),
                         kPythonPatience, [&] { options.io.check(); });
    interpreting("the answer of Python", [&] {
      for (const Json& one : parse_json(answer))
        note({one.at(0), one.at(1).get<Severity>(), one.at(2), one.at(3)});
    });
  });
  if (!problem) return;
  const bool is_missing =
      problem->fault() == Fault::kNotFound ||
      std::string_view(problem->what()).find("No module named") != std::string::npos;
  if (!is_missing) {
    return note({check, Severity::kProblem, problem->what(),
                 "Run it again, in case the first import of PyTorch was slow. Otherwise check the "
                 "driver with nvidia-smi, and that all ranks were started"});
  }
  note({check, check == "network" ? Severity::kWarning : Severity::kSkipped, problem->what(),
        "To check it, set SHARDKEEP_PYTHON to a Python that has Shardkeep and PyTorch"});
}

// A group of checks on a thread of its own, which may never end.
class Errand {
 public:
  Errand(std::string check, std::function<void(const Note&)> work) : check_(std::move(check)) {
    std::packaged_task task([found = found_, work = std::move(work)] {
      work([&](Finding finding) {
        const MutexLock lock(found->mutex);
        found->findings.push_back(std::move(finding));
      });
    });
    done_ = task.get_future();
    std::thread(std::move(task)).detach();
  }

  void report(Clock::time_point start, Examination& examination) {
    const bool is_done = done_.wait_until(start + kPatience) == std::future_status::ready;
    const auto problem = is_done ? capture_any_error([&] { done_.get(); }) : std::nullopt;
    const MutexLock lock(found_->mutex);
    std::ranges::copy(found_->findings, std::back_inserter(examination.findings));
    if (is_done && !problem) return;
    examination.is_stuck = examination.is_stuck || !is_done;
    examination.findings.push_back(
        {check_, Severity::kProblem,
         problem ? problem->what()
                 : fmt::format("it has not answered in {:g} s", kPatience.count()),
         "Check that the mounts and their servers respond"});
  }

 private:
  struct Found {
    Mutex mutex;
    std::vector<Finding> findings SK_GUARDED_BY(mutex);
  };
  std::string check_;
  std::shared_ptr<Found> found_ = std::make_shared<Found>();
  std::future<void> done_;
};

}  // namespace

Examination examine(const std::shared_ptr<Store>& store, const Options& options) {
  const auto start = Clock::now();
  const Launch launch = options.launch.value_or(Launch());
  std::vector<Errand> errands;
  if (launch.local_rank == 0) {
    errands.emplace_back("machine", [options, launch](const Note& note) {
      const bool can_share = check_machine(options.shared_memory, launch.size, note);
      if (can_share) return check_agent(options.program, options.shared_memory, options.io, note);
      note({"agent", Severity::kSkipped, "it needs shared memory"});
    });
    errands.emplace_back("storage", [store, options](const Note& note) {
      check_storage(*store, options.path, options.io, note);
    });
  }
  errands.emplace_back("network", [options, launch](const Note& note) {
    if (launch.size > 1) return ask_framework("network", options, note);
    note({"network", Severity::kSkipped, "this is the only rank",
          "To check it, start `shardkeep doctor` with `torchrun --no-python` or with `srun`"});
  });
  errands.emplace_back("GPU", [options](const Note& note) { ask_framework("GPU", options, note); });
  Examination examination;
  for (Errand& errand : errands) errand.report(start, examination);
  options.io.check();
  return examination;
}

}  // namespace shardkeep::doctor
