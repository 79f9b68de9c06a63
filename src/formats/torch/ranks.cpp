#include "formats/torch/ranks.h"

#include <set>

#include "base/json.h"
#include "catalog/limits.h"
#include "formats/common/file_names.h"
#include "formats/common/search.h"
#include "formats/torch/file.h"
#include "formats/torch/gather.h"
#include "formats/tree/naming.h"
#include "formats/tree/optimizer.h"

namespace shardkeep::torch {
namespace {

using tree::Node;

constexpr std::string_view kStepFolder = "global_step_#";
// These files of verl and of SkyRL have the number of a run's newest step.
constexpr std::array kStepPointers = {"latest_checkpointed_iteration.txt",
                                      "latest_ckpt_global_step.txt"};

enum FileKind : uint8_t { kModelFile, kOptimizerFile, kExtraFile };
constexpr std::array<std::string_view, 3> kFilePrefixes = {"model", "optim", "extra_state"};
constexpr std::array kFileRoles = {"model file", "optimizer file", "extra state file"};

struct TrainerFile {
  FileKind kind;
  int64_t world_size;
  int64_t rank;
};

std::optional<TrainerFile> trainer_file(std::string_view name) {
  for (const FileKind kind : {kModelFile, kOptimizerFile, kExtraFile}) {
    const std::string_view prefix = kFilePrefixes.at(kind);
    if (!name.starts_with(prefix)) continue;
    if (const auto numbers = numbers_in(name.substr(prefix.size()), "_world_size_#_rank_#.pt"))
      return TrainerFile{kind, numbers->at(0), numbers->at(1)};
  }
  return std::nullopt;
}

bool has_trainer_files(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [](const auto& name) { return !!trainer_file(name); });
}

std::vector<SourceFile> add_rank_files(CheckpointBuilder& builder, const RankFiles& files,
                                       int64_t count, std::string_view role) {
  files.check(count);
  std::vector<SourceFile> parts;
  for (const auto& [rank, name] : files.names())
    parts.push_back(
        builder.add_file(files.path(rank), fmt::format("the {} of rank {}", role, rank), rank));
  return parts;
}

Checkpoint finish_ranks(CheckpointBuilder builder, Node root, int64_t world_size,
                        const DifferingCopies& copies) {
  Checkpoint& begun = builder.checkpoint();
  begun.world_size = static_cast<int>(world_size);
  begun.unchecked.emplace_back(
      "that the ranks' weights are from one step, which only a count of steps in their files "
      "shows");
  reading(begun.path, [&] { tree::add_state(builder, std::move(root)); });
  Checkpoint checkpoint = std::move(builder).finish();
  copies.apply_to(checkpoint);
  return checkpoint;
}

bool has_shards(const RankState& state) {
  return !std::ranges::all_of(state.tensors, &LocalTensor::is_whole);
}

// FSDP1 joins the parameters of each unit into one, and its optimizer has a flat part of that.
bool is_flat(const RankState& optimizer) {
  return std::ranges::all_of(optimizer.tensors, &std::string::empty, &LocalTensor::sharding) &&
         std::ranges::any_of(optimizer.tensors,
                             [](const auto& t) { return !t.spec.shape.empty(); });
}

// These trainers give model.parameters() to the optimizer as one group. Those are the distributed
// tensors of the model's state, in its order, with each tied one once. The positions stay unless
// the count and all shapes bear that out.
void name_parameters(Node& optimizer, const std::vector<tree::Member>& parameters) {
  if (!tree::Optimizer::is_one(optimizer)) return;
  tree::Optimizer parsed = tree::Optimizer::from_state_dict(optimizer);
  if (parsed.groups.size() != 1 || parsed.groups[0].parameters.size() != parameters.size()) return;
  for (size_t i = 0; i < parameters.size(); ++i) {
    auto& [key, opt_states] = parsed.groups[0].parameters[i];
    const auto fits = [&](const tree::Member& member) {
      const auto& spec = member.node.item.spec;
      return !spec || spec->shape.empty() || spec->shape == parameters[i].node.item.spec->shape;
    };
    if (key.is_text || !std::ranges::all_of(opt_states.members, fits)) return;
    key = parameters[i].key;
  }
  optimizer = std::move(parsed).state_dict();
}

class TrainerReader {
 public:
  // Takes the files of `world_size`, if that is given.
  TrainerReader(const std::shared_ptr<Store>& store, const std::string& folder,
                std::optional<int64_t> world_size)
      : builder_(store, kRanksFormat, folder), folder_(folder) {
    for (const char* role : kFileRoles) files_.emplace_back(folder, role);
    std::map<int64_t, std::string> examples;
    std::vector<std::string> names = store->list(folder);
    std::ranges::sort(names);
    for (const std::string& name : names) {
      const auto file = trainer_file(name);
      if (!file || file->world_size != world_size.value_or(file->world_size)) continue;
      examples.emplace(file->world_size, name);
      if (examples.size() > 1) {
        fail(Fault::kDamaged,
             "{} has the files of jobs of different sizes, such as {} and {}. Give a file of the "
             "save that you mean in place of the folder",
             quote(folder), quote(examples.begin()->second), quote(examples.rbegin()->second));
      }
      if (file->world_size < 1 || file->world_size > kMostRanks)
        fail(Fault::kDamaged, "the number in {} is out of range", quote(join_path(folder, name)));
      world_size_ = file->world_size;
      files_[file->kind].add(file->rank, name);
    }
  }

  Checkpoint read() && {
    read_model();
    if (!files_[kOptimizerFile].empty()) read_optimizer();
    if (!files_[kExtraFile].empty()) read_extra_state();
    // A step's folder has one folder for each model, or else the files themselves.
    const std::string real = builder_.store().canonical(folder_);
    for (const std::string& folder : {parent_of(real), real}) {
      if (const auto numbers = numbers_in(file_name_of(folder), kStepFolder))
        builder_.checkpoint().step = numbers->at(0);
    }
    return finish_ranks(std::move(builder_), std::move(root_), world_size_, copies_);
  }

 private:
  std::vector<SourceFile> parts_of(FileKind kind) {
    return add_rank_files(builder_, files_[kind], world_size_, kFileRoles.at(kind));
  }

  // The weights can be used without the other files. Returns whether `read` succeeded.
  bool try_reading(std::initializer_list<const char*> keys, const std::function<void()>& read) {
    const auto error = capture_error(read);
    if (!error) return true;
    if (error->is_inconclusive()) throw Error(*error);
    for (const char* key : keys) {
      error->fault() == Fault::kInvalid ? builder_.note_unread(key, error->what())
                                        : builder_.note_gap(key, error->what());
    }
    return false;
  }

  void read_model() {
    Gatherer gatherer(builder_, parts_of(kModelFile));
    gatherer.read_others();
    is_sharded_ = has_shards(gatherer.first());
    std::vector<bool> is_distributed;
    for (const auto& [key, node] : gatherer.first().root.members) {
      is_distributed.push_back(
          node.form == Node::kTensor &&
          !gatherer.first().tensors[static_cast<size_t>(node.item.key)].sharding.empty());
    }
    const Node& model = root_.add({"model"}, std::move(gatherer).finish(copies_));
    std::set<const Content*> seen;
    for (size_t i = 0; i < model.members.size(); ++i) {
      if (is_distributed[i] && seen.insert(model.members[i].node.item.content.get()).second)
        parameters_.push_back(model.members[i]);
    }
  }

  void read_optimizer() {
    std::optional<Gatherer> gatherer;
    const auto read = [&] {
      gatherer.emplace(builder_, parts_of(kOptimizerFile));
      if (is_sharded_ && is_flat(gatherer->first())) {
        fail(Fault::kInvalid,
             "the optimizer's state in {} is left out, as it consists of flat parts, such as "
             "FSDP1's, and the files do not say which parameters are in them",
             quote(folder_));
      }
      gatherer->read_others();
    };
    if (!try_reading({"optimizer"}, read) || !gatherer) return;
    Node optimizer = std::move(*gatherer).finish(copies_);
    name_parameters(optimizer, parameters_);
    if (!optimizer.members.empty()) root_.add({"optimizer"}, std::move(optimizer));
  }

  // What the ranks have alike is there once. Anything else is there for each rank, by its number.
  void read_extra_state() {
    std::vector<Node> states;
    const auto read = [&] {
      for (const SourceFile& part : parts_of(kExtraFile))
        states.push_back(read_state(builder_, part));
    };
    if (!try_reading({"scheduler", "rng"}, read)) return;
    for (const auto& [key, first] : states[0].members) {
      if (key.text == "rank" || root_.find(key.text) != nullptr) continue;
      const std::string json = to_json(first);
      const bool is_scheduler = key.text == "lr_scheduler";
      bool is_shared = is_scheduler || !first.has_tensors();
      Node by_rank;
      for (int64_t rank = 0; rank < world_size_; ++rank) {
        const Node* own = states[static_cast<size_t>(rank)].find(key.text);
        const bool is_alike = own != nullptr && to_json(*own) == json;
        if (own == nullptr || (is_scheduler && !is_alike)) {
          fail(Fault::kDamaged, "{} is not from the same save as {}: its {} differs",
               quote(files_[kExtraFile].path(rank)), quote(files_[kExtraFile].names().at(0)),
               quote(key.text));
        }
        is_shared = is_shared && is_alike;
        by_rank.add(tree::Key::number(rank), *own);
      }
      if (!is_scheduler || !first.members.empty()) root_.add(key, is_shared ? first : by_rank);
    }
  }

  CheckpointBuilder builder_;
  std::string folder_;
  std::vector<RankFiles> files_;  // By FileKind.
  int64_t world_size_ = 1;
  Node root_;
  DifferingCopies copies_;
  bool is_sharded_ = false;
  std::vector<tree::Member> parameters_;
};

// From a run's folder to that of its newest step, and from there to the one model's.
std::optional<std::string> find_trainer_folder(Store& store, std::string folder,
                                               std::vector<std::string> names) {
  for (const char* pointer : kStepPointers) {
    if (std::ranges::count(names, pointer) == 0) continue;
    const std::string step =
        "global_step_" + trimmed(read_small_file(store, join_path(folder, pointer)));
    if (std::ranges::count(names, step) == 0) continue;
    folder = join_path(folder, step);
    names = store.list(folder);
    break;
  }
  if (has_trainer_files(names)) return folder;
  if (!numbers_in(file_name_of(store.canonical(folder)), kStepFolder)) return std::nullopt;
  std::erase_if(names, [&](const std::string& name) {
    return !has_trainer_files(store.list(join_path(folder, name)));
  });
  if (names.size() > 1) {
    std::ranges::sort(names);
    fail(Fault::kInvalid, "{} has the checkpoints of several models: {}. Give one of them",
         quote(folder), quote_some(names));
  }
  return names.empty() ? std::nullopt : std::optional(join_path(folder, names[0]));
}

// The pattern of a name such as "rank0.pt" or "model_rank_0.pt", for `numbers_in`.
std::optional<std::string> rank_pattern(const std::string& name) {
  const size_t word = name.rfind("rank");
  if (word == std::string::npos || !has_checkpoint_suffix(name) ||
      name.find('#') != std::string::npos)
    return std::nullopt;
  const size_t begin = name.find_first_not_of("-_", word + 4);
  const size_t end = name.find_first_not_of("0123456789", begin);
  if (begin == end || end == std::string::npos) return std::nullopt;
  return name.substr(0, begin) + "#" + name.substr(end);
}

// Files with a rank in their names are one checkpoint only if they have shards of tensors.
std::optional<Checkpoint> open_series(const std::shared_ptr<Store>& store, const std::string& path,
                                      const std::string& pattern) {
  const std::string folder = parent_of(path);
  int64_t world_size = 0;
  // The reader of single files reports what is wrong with this one.
  passes([&] {
    if (!Archive::is_one(*store->open(path))) return;
    CheckpointBuilder trial(store, kRanksFormat, path);
    const RankState state(Archive::open(trial.add_file(path, "the checkpoint")), trial);
    if (has_shards(state)) world_size = state.least_ranks;
  });
  if (world_size == 0) return std::nullopt;
  RankFiles files(folder, "file");
  for (const std::string& name : store->list(folder)) {
    if (const auto numbers = numbers_in(name, pattern)) files.add(numbers->at(0), name);
  }
  if (!files.empty()) world_size = std::max(world_size, files.names().rbegin()->first + 1);
  CheckpointBuilder builder(store, kRanksFormat, folder);
  Gatherer gatherer(builder, add_rank_files(builder, files, world_size, "file"));
  gatherer.read_others();
  DifferingCopies copies;
  Node root = std::move(gatherer).finish(copies);
  return finish_ranks(std::move(builder), std::move(root), world_size, copies);
}

}  // namespace

std::optional<Checkpoint> open_ranks(const std::shared_ptr<Store>& store, const std::string& path,
                                     const FileStatus& status) {
  if (!status.is_folder) {
    const std::string name = file_name_of(path);
    if (const auto file = trainer_file(name))
      return TrainerReader(store, parent_of(path), file->world_size).read();
    const auto pattern = rank_pattern(name);
    return pattern ? open_series(store, path, *pattern) : std::nullopt;
  }
  std::vector<std::string> names = store->list(path);
  if (const auto folder = find_trainer_folder(*store, path, names))
    return TrainerReader(store, *folder, std::nullopt).read();
  std::erase_if(names, std::not_fn(has_checkpoint_suffix));
  const auto pattern = names.empty() ? std::nullopt : rank_pattern(names[0]);
  if (!pattern ||
      !std::ranges::all_of(names, [&](auto& name) { return !!numbers_in(name, *pattern); }))
    return std::nullopt;
  return open_series(store, join_path(path, std::ranges::min(names)), *pattern);
}

std::pair<std::string, std::string> lora_config(Store& store, const Checkpoint& checkpoint) {
  constexpr std::string_view kPrefix = "model/base_model.model.";
  const std::string path = join_path(checkpoint.path, "lora_train_meta.json");
  if (!store.status(path)) return {};
  std::set<std::string> modules;
  for (const Entry& entry : checkpoint.catalog.entries()) {
    const size_t end = entry.name.find(".lora_");
    if (entry.name.starts_with(kPrefix) && end != std::string::npos && end > kPrefix.size())
      modules.insert(entry.name.substr(kPrefix.size(), end - kPrefix.size()));
  }
  const std::string text = read_small_file(store, path);
  return interpreting(path, [&] {
    const Json record = parse_json(text);
    const Json config = {{"peft_type", "LORA"},
                         {"task_type", record.at("task_type")},
                         {"r", record.at("r")},
                         {"lora_alpha", record.at("lora_alpha")},
                         {"target_modules", modules}};
    return std::pair(path, dump_json(config, 2) + "\n");
  });
}

}  // namespace shardkeep::torch
