// shardkeep log: what jobs and agents have done to a run.
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/table.h"
#include "native/run.h"
#include "run/events.h"

namespace shardkeep::cli {

Status log(const std::string& path, const Common& common) {
  Store& store = *common.store;
  const auto found = store.status(path);
  if (!found) fail(Fault::kNotFound, "{} does not exist", quote(path));
  const std::string run =
      native::parse_step_folder_name(file_name_of(path)) ? parent_of(path) : path;
  const std::vector<LoggedEvent> events = read_events(store, run);
  if (events.empty() && native::list_steps(store, run).empty()) {
    fail(Fault::kInvalid, "{} is not the folder of a run: it has no log and no step-* folders",
         quote(path));
  }
  OrderedJson json = OrderedJson::array();
  Table table({"time (UTC)", "by", "event", ">step", ""});
  for (const auto& [time, host, process, kind, step, message] : events) {
    json.push_back({{"time", time},
                    {"host", host},
                    {"process", process},
                    {"event", kind},
                    {"step", or_null(step)},
                    {"message", message}});
    table.add({time, fmt::format("{}:{}", host, process), kind, step ? std::to_string(*step) : "",
               message});
  }
  if (common.json) {
    print_json({{"run", run}, {"events", std::move(json)}});
  } else if (events.empty()) {
    fmt::print("{} has no log\n", printable(run));
  } else {
    table.print();
  }
  return kSuccess;
}

}  // namespace shardkeep::cli
