// shardkeep status and shardkeep clean: what runs have in this machine's shared memory.
#include "agent/clean.h"
#include "agent/status.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/table.h"
#include "store/url.h"

namespace shardkeep::cli {
namespace {

// Returns false if any could not be examined.
bool for_each_node(Store& store, const NodeArguments& arguments,
                   const std::function<void(Node&)>& visit) {
  const std::string& shared = arguments.shared_memory;
  if (!store.status(shared)) fail(Fault::kNotFound, "{} does not exist", quote(shared));
  std::string run = arguments.run.empty() ? "" : store.canonical(arguments.run);
  if (native::parse_step_folder_name(file_name_of(run))) run = parent_of(run);
  bool all = true;
  for (const std::string& path :
       run.empty() ? Node::all_paths(shared) : std::vector{Node::path_for(shared, run)}) {
    try {
      auto folder = SharedFolder::open(path);
      if (!folder) continue;
      Node node(std::move(folder));
      visit(node);
    } catch (const Error& error) {
      if (error.fault() == Fault::kCancelled) throw;
      fmt::print(stderr, "shardkeep: {}\n", error.what());
      all = false;
    }
  }
  return all;
}

void print_nothing(const NodeArguments& arguments) {
  fmt::print("{} has nothing of {}\n", printable(arguments.shared_memory),
             arguments.run.empty() ? "this user's runs" : quote(arguments.run));
}

std::string text_of(const std::optional<int64_t>& number, const char* otherwise = "") {
  return number ? std::to_string(*number) : otherwise;
}

// Why the run's steps in storage are not known; empty if they are.
std::string storage_problem(Store& store, const NodeStatus& node) {
  if (!is_url(node.run) || node.committed_step) return "";
  const auto error = capture_error([&] { store.status(node.run); });
  return error ? error->what() : "";
}

OrderedJson status_json(const NodeStatus& node, const std::string& problem) {
  OrderedJson slots = OrderedJson::array();
  for (const SlotSummary& slot : node.slots) {
    slots.push_back({{"rank", or_null(slot.rank)},
                     {"step", or_null(slot.step)},
                     {"state", slot.state},
                     {"bytes", slot.bytes},
                     {"orphaned", slot.orphaned},
                     {"problem", or_null(slot.problem)}});
  }
  return {{"run", node.run},
          {"path", node.path},
          {"agent_pid", or_null(node.agent)},
          {"memory_step", or_null(node.memory_step)},
          {"committed_step", or_null(node.committed_step)},
          {"storage_problem", or_null(problem)},
          {"lag_steps", or_null(problem.empty() ? node.lag_steps() : std::nullopt)},
          {"lag_seconds", node.lag_seconds},
          {"slots", std::move(slots)}};
}

void print_status(const NodeStatus& node, const std::string& problem) {
  const std::string agent =
      node.agent == 0 ? "in another container" : "process " + text_of(node.agent);
  fmt::print("run        {}\nmemory     {}\nagent      {}\n", printable(node.run),
             printable(node.path), node.agent ? agent : "none");
  fmt::print(
      "in memory  {}{}\ncommitted  {}{}\n", node.memory_step ? "step " : "",
      text_of(node.memory_step, "no complete step"), node.committed_step ? "step " : "",
      text_of(node.committed_step, problem.empty() ? "no step" : "unknown: ") + printable(problem));
  if (const auto lag = node.lag_steps(); lag && problem.empty()) {
    fmt::print("lag        {}{}\n", count_of(*lag, "step"),
               node.lag_seconds > 0
                   ? fmt::format("; a save has been waiting for {:.1f} s", node.lag_seconds)
                   : "");
  }
  Table table({">rank", ">step", "state", ">size", "trainer", ""});
  for (const SlotSummary& slot : node.slots) {
    table.add({text_of(slot.rank), text_of(slot.step), slot.state, format_bytes(slot.bytes),
               slot.orphaned ? "gone" : "live", slot.problem});
  }
  table.print();
}

}  // namespace

Status status(const NodeArguments& arguments, const Common& common) {
  const auto& store = common.store;
  OrderedJson runs = OrderedJson::array();
  const bool all = for_each_node(*store, arguments, [&](Node& node) {
    const NodeStatus found = status_of(*store, node);
    const std::string problem = storage_problem(*store, found);
    if (!common.json && !runs.empty()) fmt::print("\n");
    if (!common.json) print_status(found, problem);
    runs.push_back(status_json(found, problem));
  });
  if (common.json) print_json({{"runs", runs}});
  if (!common.json && runs.empty() && all) print_nothing(arguments);
  return all ? kSuccess : kTrouble;
}

Status clean(const NodeArguments& arguments, const Common& common) {
  using Result = Cleaning::Result;
  const auto& store = common.store;
  OrderedJson runs = OrderedJson::array();
  bool kept = false;
  const bool all = for_each_node(*store, arguments, [&](Node& node) {
    const Cleaning done =
        shardkeep::clean(store, node, {arguments.force, arguments.dry_run, common.io.poll});
    const char* result = arguments.dry_run ? "would be freed" : "freed";
    if (done.result != Result::kFreed) result = done.result == Result::kInUse ? "in use" : "kept";
    kept = kept || done.result == Result::kKept;
    runs.push_back({{"run", done.run},
                    {"result", result},
                    {"bytes", done.bytes},
                    {"problem", or_null(done.problem)}});
    if (common.json) return;
    fmt::print("{}: {} {}\n", printable(done.run.empty() ? node.path() : done.run),
               format_bytes(done.bytes), result);
    if (!done.problem.empty()) fmt::print("  {}\n", printable(done.problem));
  });
  if (common.json) print_json({{"runs", runs}});
  if (!common.json && runs.empty() && all) print_nothing(arguments);
  if (!common.json && kept && !arguments.force)
    fmt::print("Fix that and try again, or pass --force to lose it\n");
  return !all ? kTrouble : (kept ? kFinding : kSuccess);
}

}  // namespace shardkeep::cli
