#include "cli/program.h"

#include <CLI/CLI.hpp>

#include <atomic>
#include <csignal>

#include "base/text.h"
#include "cli/commands.h"
#include "open/formats.h"

namespace shardkeep::cli {
namespace {

std::atomic<bool> interrupted = false;

// The first signal lets the work stop and tidy up. A second ends the program.
extern "C" void on_signal(int number) {
  interrupted = true;
  static_cast<void>(std::signal(number, SIG_DFL));
}

void stop_on_signals() {
  for (const int number : {SIGINT, SIGTERM}) static_cast<void>(std::signal(number, on_signal));
}

IoOptions make_io_options(const std::string& max_memory) {
  constexpr int64_t kLeastMemory = 2 * kMiB;
  IoOptions io;
  io.threads = default_threads();
  if (!max_memory.empty()) io.max_memory = parse_bytes(max_memory);
  if (io.max_memory < kLeastMemory) {
    fail(Fault::kInvalid, "--max-memory must be at least {}, not {}", format_bytes(kLeastMemory),
         format_bytes(io.max_memory));
  }
  io.poll = [] {
    if (interrupted) fail(Fault::kCancelled, "interrupted");
  };
  return io;
}

// Declares the commands, and holds what is given for them.
class Program {
 public:
  Program(std::shared_ptr<Store> store, std::string program) {
    common_.program = std::move(program);
    common_.store = std::move(store);
    app_.footer(
        "A checkpoint is a run's folder (for its newest step), a step's folder, or a file in it.\n"
        "Exit status: 0 success; 1 damage, a difference, a step that could not be persisted,\n"
        "or a problem that doctor has found; 2 wrong usage or unreadable input.");
    app_.set_version_flag("--version", "shardkeep " SHARDKEEP_VERSION);
    app_.require_subcommand(0, 1);
    add_readers();
    add_convert();
    add_prune();
    add_node_commands();
    add_doctor();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kSuccess : kTrouble;
    }
    common_.io = make_io_options(max_memory_);
    if (chosen_) return chosen_();
    fmt::print(stderr, "{}", app_.help());
    return kTrouble;
  }

 private:
  CLI::App* command(const char* name, const char* help, const std::function<Status()>& work) {
    return app_.add_subcommand(name, help)->callback([this, work] { chosen_ = work; });
  }

  // Each use of an option takes one argument, which the help shows as `type`.
  template <typename Value>
  static CLI::Option* option(CLI::App* to, const char* name, const char* type, Value& value,
                             const char* help) {
    return to->add_option(name, value, help)->allow_extra_args(false)->type_name(type);
  }

  CLI::App* with_json(CLI::App* to) {
    to->add_flag("--json", common_.json, "Print the result as JSON");
    return to;
  }

  CLI::App* reading_data(CLI::App* to) {
    option(to, "--max-memory", "SIZE", max_memory_, "Bound on the buffers (default: 128MiB)");
    return with_json(to);
  }

  static std::string is_given(const std::string& text) { return text.empty() ? "it is empty" : ""; }

  CLI::App* with_guide(CLI::App* to) {
    GuideArguments& own = common_.guide;
    option(to, "--guide", "G", own.guide,
           "How shards fit and names translate: a file, or a built-in guide")
        ->check(is_given);
    option(to, "--config", "PATH", own.config, "The model's config.json, or its folder");
    option(to, "--set", "NAME=N", own.settings, "A size for the guide; may be repeated");
    to->add_flag("--reverse", own.reverse, "Apply the guide's renames from right to left");
    return to;
  }

  // The number is parsed from text, because CLI11 would read "010" as octal.
  template <typename Number>
  static CLI::Option* count(CLI::App* to, const char* name, const char* help, Number& value,
                            int64_t most = INT64_MAX) {
    const auto read = [&value, name, most](const std::string& text) {
      const int64_t number = parse_digits(text).value_or(0);
      if (number < 1) throw CLI::ValidationError(name, "give a whole number of at least 1");
      if (number > most) throw CLI::ValidationError(name, fmt::format("give at most {}", most));
      value = number;
    };
    return to->add_option_function<std::string>(name, read, help)->type_name("N");
  }

  static void path(CLI::App* to, const char* name, std::string& value, const char* help) {
    option(to, name, "", value, help)->required()->check(is_given);
  }

  CLI::Option* with_split(CLI::App* to) {
    SplitArguments& own = common_.split;
    CLI::Option* split =
        to->add_flag("--split", own.is_on, "Share the work among the ranks of torchrun or srun");
    option(to, "--meet", "DIR", own.meeting,
           "A folder that all ranks can write to (default: the one that holds the last path)")
        ->check(is_given)
        ->needs(split);
    count(to, "--timeout", "Seconds to wait for a silent rank (default: 600)", own.timeout)
        ->needs(split);
    return split;
  }

  void add_readers() {
    CLI::App* added = with_json(command("inspect", "Show a checkpoint's tensors, or a run's steps",
                                        [this] { return inspect(first_, html_, common_); }));
    path(with_guide(added), "PATH", first_, "The checkpoint or run");
    added->add_flag("--html", html_, "Print a page with pictures of how the tensors are cut")
        ->excludes("--json");
    added = reading_data(command("verify", "Check every byte, and name what is damaged", [this] {
      if (common_.split.is_on) stop_on_signals();
      return (all_ ? verify_run : verify)(first_, finite_, common_);
    }));
    with_split(added);
    path(with_guide(added), "PATH", first_, "The checkpoint");
    added->add_flag("--finite", finite_, "Also find NaN and Inf");
    added->add_flag("--all", all_, "Check every step of a run, not only the newest");
    added = reading_data(command("diff", "Compare by value, whatever the formats and layouts",
                                 [this] { return diff(first_, second_, common_); }));
    path(with_guide(added), "A", first_, "One checkpoint, whose names a guide translates");
    path(added, "B", second_, "The other");
    added = command("guide", "Print a checkpoint's guide, and suggest the rules that it lacks",
                    [this] { return guide(first_, common_); });
    option(with_guide(added), "PATH", "", first_,
           "The checkpoint, or a built-in guide (default: list those)");
  }

  void add_convert() {
    CLI::App* added =
        reading_data(command("convert", "Write a checkpoint in another format", [this] {
          stop_on_signals();
          return convert(conversion_, common_);
        }));
    std::vector<std::string> format_names;
    for (const Format& format : formats()) {
      if (format.write != nullptr) format_names.emplace_back(format.name);
    }
    path(added, "SRC", conversion_.source, "The checkpoint");
    path(added, "DST", conversion_.destination, "The folder or file to write");
    option(added, "--to", "FORMAT", conversion_.format,
           "Default: by DST's ending (.safetensors, .pt, .pth), else shardkeep")
        ->check(CLI::IsMember(format_names));
    option(added, "--dtype", "D", conversion_.dtype, "Cast floating-point tensors, as to bf16");
    option(added, "--only", "GLOB", conversion_.only,
           "Only these names, as 'model/*', or not these, as '!rng'; may be repeated");
    option(added, "--rename", "OLD=NEW", conversion_.renames,
           "Change names, as ema=model; may be repeated");
    option(added, "--copies", "[GLOB=]N", conversion_.copies,
           "Where ranks' copies differ, take copy N (0: the lowest rank's); may be repeated");
    option(added, "--max-shard-size", "SIZE", conversion_.max_shard_size,
           "For hf (default: 5GB), paddle-dist (2GB) and paddle-unified (none)");
    option(added, "--names-from", "PATH", conversion_.names_from,
           "For paddle-dist: write for the AutoTrainer that has saved this checkpoint");
    CLI::Option* merging = added->add_flag("--merge-adapter", conversion_.merge_adapter,
                                           "Write the base model with SRC's LoRA merged into it");
    option(added, "--base", "PATH", conversion_.base,
           "The base model (default: the one that the adapter names)")
        ->needs(merging);
    constexpr int64_t kMostOnAxis = 4096;
    count(added, "--tp", "For megatron: tensor-parallel ranks (default: 1)", conversion_.tp,
          kMostOnAxis);
    count(added, "--pp", "For megatron: pipeline stages (default: 1)", conversion_.pp, kMostOnAxis);
    option(added, "--stage-layers", "N,N,...", conversion_.stage_layers,
           "For megatron: the layers of each stage (default: as many in all)")
        ->delimiter(',');
    count(added, "--ep", "For megatron: expert-parallel ranks (default: 1)", conversion_.ep,
          kMostOnAxis);
    with_guide(added)->add_flag("--dry-run", conversion_.dry_run,
                                "Only show what becomes of each tensor");
    added->add_flag("--force", conversion_.force,
                    "Delete the checkpoint at DST, and write in its place");
    option(added, "--allow", "RISK", common_.guide.allowed,
           "Accept the risk that an error has named; may be repeated");
    with_split(added)->excludes("--dry-run");
  }

  void add_prune() {
    CLI::App* added =
        with_json(command("prune", "Delete the steps of a run that no rule keeps", [this] {
          best_.highest = mode_ == "max";
          if (!best_.metric.empty()) pruning_.retention.best = best_;
          return prune(first_, pruning_, common_);
        }));
    path(added, "RUN", first_, "The run's folder");
    count(added, "--keep", "Keep the newest N (default: 1 beside another rule, else all)",
          pruning_.retention.keep);
    count(added, "--keep-every", "Keep the multiples of N", pruning_.retention.keep_every);
    CLI::Option* best =
        count(added, "--keep-best", "Keep the best N by --metric (default: 1)", best_.count);
    CLI::Option* metric =
        option(added, "--metric", "NAME", best_.metric, "The metric that says which are best");
    best->needs(metric);
    option(added, "--mode", "", mode_, "Whether the lowest or the highest is best (default: min)")
        ->check(CLI::IsMember({"min", "max"}))
        ->needs(metric);
    added->add_flag("--delete-quarantined", pruning_.delete_quarantined,
                    "Also delete quarantined (damaged) and superseded steps");
    added->add_flag("--dry-run", pruning_.dry_run, "Only show what would be deleted");
  }

  void add_node_commands() {
    path(with_json(command("log", "Show what jobs and agents have done to a run",
                           [this] { return log(first_, common_); })),
         "RUN", first_, "The run's folder");
    CLI::App* showing =
        with_json(command("status", "Show this machine's agents, slots, steps and lag",
                          [this] { return status(node_, common_); }));
    CLI::App* cleaning = with_json(
        command("clean", "Persist, then delete, the snapshots that dead jobs left in memory",
                [this] { return clean(node_, common_); }));
    CLI::App* serving = command("agent", "Serve a run on this machine, until SIGTERM",
                                [this] { return agent(node_, common_); });
    for (CLI::App* added : {showing, cleaning}) {
      option(added, "RUN", "", node_.run, "The run's folder (default: all of yours)");
    }
    path(serving, "RUN", node_.run, "The run's folder, at the path that its trainers see");
    for (CLI::App* added : {showing, cleaning, serving}) {
      option(added, "--shared-memory", "DIR", node_.shared_memory,
             "Where the slots are (default: /dev/shm)");
    }
    cleaning->add_flag("--force", node_.force,
                       "Delete them even if a step cannot be persisted, and so lose it");
    cleaning->add_flag("--dry-run", node_.dry_run, "Only show what would be deleted");
    serving->add_flag("--detach", node_.detach)->group("");  // As a Checkpointer starts it.
  }

  void add_doctor() {
    CLI::App* added = with_json(
        command("doctor", "Check that this machine and a storage are fit for a job", [this] {
          stop_on_signals();
          return examine(doctor_, common_);
        }));
    option(added, "PATH", "", doctor_.path, "Where the run is to lie (default: the current folder)")
        ->check(is_given);
    option(added, "--shared-memory", "DIR", doctor_.shared_memory,
           "Where the slots are to be (default: /dev/shm)")
        ->check(is_given);
    added->add_flag("--crash", doctor_.crashes)->group("");  // As its check of the agent runs it.
  }

  CLI::App app_{"Inspects, verifies, compares, converts and looks after checkpoints.", "shardkeep"};
  std::function<Status()> chosen_;
  Common common_;
  std::string max_memory_;
  std::string first_;
  std::string second_;
  bool html_ = false;
  bool finite_ = false;
  bool all_ = false;
  ConvertArguments conversion_;
  PruneOptions pruning_;
  Best best_;
  std::string mode_;
  NodeArguments node_;
  DoctorArguments doctor_;
};

}  // namespace

int run_program(std::shared_ptr<Store> store, std::string program, int argc, char** argv) {
  try {
    const int status = Program(std::move(store), std::move(program)).run(argc, argv);
    if (std::fflush(stdout) != 0) fail(Fault::kIo, "cannot write the output");
    return status;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "shardkeep: %s\n", error.what()));
    return interrupted ? kInterrupted : kTrouble;
  }
}

}  // namespace shardkeep::cli
