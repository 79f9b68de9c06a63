// Opens a file of paddle.save, or a trainer's folder of them.
#include <set>

#include "base/json.h"
#include "catalog/spec_json.h"
#include "engine/derived.h"
#include "formats/paddle/files.h"
#include "formats/paddle/folder.h"
#include "formats/paddle/nested.h"
#include "formats/paddle/ranks.h"
#include "formats/torch/archive.h"
#include "formats/tree/naming.h"
#include "formats/tree/shards.h"

namespace shardkeep::paddle {
namespace {

constexpr const char* kMetaFile = "model_meta.json";
constexpr std::string_view kWeightsSuffix = ".pdparams";
constexpr std::string_view kOptimizerSuffix = ".pdopt";
// In the order in which they are preferred.
constexpr std::array kWeightStems = {"model_state", "lora_model_state", "prefix_model_state",
                                     "vera_model_state", "lokr_model_state"};

// The numbers of Paddle's two enumerations of types.
std::optional<DType> half_type(int64_t number) {
  if (number == 4 || number == 15) return DType::kFloat16;
  if (number == 22 || number == 16) return DType::kBFloat16;
  return std::nullopt;
}

class RankReader {
 public:
  RankReader(const std::shared_ptr<Store>& store, const std::string& folder, RankSet weights,
             RankSet optimizers)
      : builder_(store, "paddle", folder),
        folder_(folder),
        weights_(std::move(weights)),
        optimizers_(std::move(optimizers)),
        record_(read_record(builder_, folder)) {}

  // `others` are the files of weights of other kinds.
  Checkpoint read(const std::vector<std::string>& others) && {
    builder_.note_other_weights(others, weights_.names().begin()->second);
    read_meta();
    check_files();
    if (sizes_.stage * sizes_.ep * sizes_.tp == 1) {
      tree::add_state(builder_, state_of({}));
      return std::move(builder_).finish();
    }
    builder_.checkpoint().sizes[kRanksSize] = sizes_.tp;
    tree::ShardCollector collector(builder_, static_cast<int>(sizes_.tp));
    for (const auto& [at, name] : weights_.names()) {
      if (at.shard > 0) continue;
      tree::Node state = state_of(at);
      collector.add(static_cast<int>(at.tp), static_cast<int>(at.stage), static_cast<int>(at.ep),
                    std::move(state), sameness_[at]);
    }
    return std::move(collector).finish();
  }

 private:
  void read_meta() {
    const std::string path = join_path(folder_, kMetaFile);
    if (!builder_.store().status(path)) return;
    const std::string text = read_small_file(builder_.store(), path);
    interpreting(path, [&] {
      meta_ = parse_json(text);
      const Json sizes = meta_.value("parallel_config", Json::object());
      record_.tp = json_int(sizes.value("mp_degree", Json(record_.tp)), 0, kMostRanks);
      record_.pp = json_int(sizes.value("pp_degree", Json(record_.pp)), 0, kMostRanks);
      record_.sharding =
          json_int(sizes.value("sharding_degree", Json(record_.sharding)), 0, kMostRanks);
    });
  }

  // The weights may have been merged over tensor-parallel ranks, and are sharded only on request.
  void check_files() {
    const auto has = [&](const char* label) {
      return weights_.names().begin()->second.find(label) != std::string::npos;
    };
    const Place job = widest(widest(weights_.sizes(), optimizers_.sizes()),
                             {record_.pp, 1, record_.tp, record_.sharding});
    builder_.checkpoint().world_size =
        static_cast<int>(std::max(weights_.names().size(), optimizers_.names().size()));
    sizes_ = {has("pp") ? job.stage : 1, has("moe") ? job.ep : 1, has("tp") ? job.tp : 1,
              has("shard") ? job.shard : 1};
    if (record_.tp == 0 && job != Place{1, 1, 1, 1}) {
      builder_.checkpoint().unchecked.emplace_back(
          "that the last ranks' files are there, as neither model_meta.json nor training_args.bin "
          "says how many there were");
    }
    if (const auto absent = weights_.missing(sizes_); !absent.empty())
      fail(Fault::kDamaged, "{} lacks {}", quote(folder_), quote_some(absent, absent.size()));
    // A trainer saves its scheduler only with its optimizer.
    if (optimizers_.empty() && record_.companions.find("scheduler") != nullptr) {
      builder_.note_gap("optimizer", fmt::format("{} has a scheduler, but lacks optimizer{}",
                                                 quote(folder_), kOptimizerSuffix));
    }
    if (optimizers_.empty()) return;
    std::string cause;
    if (const auto absent = optimizers_.missing(job); !absent.empty())
      cause = fmt::format("{} lacks {}", quote(folder_), quote_some(absent, absent.size()));
    // With the masters, the model is lost too.
    if (!cause.empty() && sizes_.shard > 1) throw Error(Fault::kDamaged, cause);
    if (!cause.empty()) {
      builder_.note_gap("optimizer", cause + ", so the optimizer is left out");
      builder_.note("model", cause + ", so any master weights are left out");
    } else if (job.tp > sizes_.tp || job.stage > sizes_.stage || job.ep > sizes_.ep) {
      builder_.note_unread_optimizer("the weights were merged over the ranks, and it was not");
    } else {
      has_optimizer_ = true;
    }
  }

  // The files of one sharding group.
  std::vector<tree::Node> read_group(const RankSet& set, Place at, const char* role) {
    std::vector<tree::Node> dicts;
    for (at.shard = 0; set.names().contains(at); ++at.shard) {
      const std::string path = join_path(folder_, set.names().at(at));
      dicts.push_back(read_dict(builder_, builder_.add_file(path, role)));
    }
    return dicts;
  }

  // The meta file describes the weights that are stored only as their masters.
  void apply_meta(const Place& at, Training& training, Owners& owners, Shapes& shapes) const {
    interpreting(join_path(folder_, kMetaFile), [&] {
      const auto key =
          Json::json_pointer(fmt::format("/sharding_metas/tp{:02}_pp{:02}", at.tp, at.stage));
      if (!meta_.contains(key)) return;
      const Json names = meta_.at(key).value("structure_name_mapping", Json::object());
      for (const auto& [name, own] : names.items()) {
        const auto [owner, added] = owners.emplace(own.get<std::string>(), name);
        if (owner->second != name) training.aliases.emplace_back(name, owner->second);
      }
      const Json parameters = meta_.at(key).value("param_meta", Json::object());
      for (const auto& [name, facts] : parameters.items()) {
        shapes.emplace(name, dims_from_json(facts.at(0)));
        if (const auto dtype = half_type(json_int(facts.at(1)))) training.dtypes[name] = *dtype;
      }
    });
  }

  // Fails if the file is a copy of another rank's.
  void check_is_own(const Place& at, const Tensors& weights) {
    const Deriver deriver(builder_.checkpoint().sources);
    for (const auto& [other, theirs] : seen_) {
      const auto is_same = [&](const auto& weight) {
        const Item* twin = theirs.find(weight.first);
        return twin != nullptr && same_kind_dtype_shape(*twin->spec, *weight.second.spec) &&
               deriver.are_equal({*twin, weight.second});
      };
      if (other.ep != at.ep || weights.empty() || theirs.all().size() != weights.all().size() ||
          !std::ranges::all_of(weights.all(), is_same))
        continue;
      const std::string text =
          fmt::format("in {}, {} has the very weights of {}", quote(folder_),
                      quote(weights_.names().at(at)), quote(weights_.names().at(other)));
      if (other.stage != at.stage) throw Error(Fault::kDamaged, text + ", so it is a copy");
      sameness_[at] = text;  // All of its weights may be replicated.
    }
    seen_.emplace_back(at, weights);
  }

  tree::Node state_of(const Place& at) {
    Training training;
    Owners owners;
    for (const tree::Node& dict : read_group(weights_, at, "a rank's weights"))
      training.add_weights(builder_, dict, owners);
    check_is_own(at, training.weights);
    Shapes shapes;
    for (const auto& [name, item] : training.weights.all()) shapes[name] = item.spec->shape;
    apply_meta(at, training, owners, shapes);
    std::vector<Training> ranks;
    bool is_known = true;
    for (tree::Node& dict : has_optimizer_ ? read_group(optimizers_, at, "a rank's optimizer")
                                           : std::vector<tree::Node>()) {
      Training& rank = ranks.emplace_back();
      const tree::Node rest =
          reading(folder_, [&] { return rank.add_optimizer(std::move(dict), owners); });
      is_known = is_known && !rank.by_static_name && !rest.has_tensors();
    }
    if (!is_known) {
      fail(Fault::kInvalid,
           "the optimizer in {} has state that belongs to none of its weights. To read the weights "
           "alone, give a folder without the optimizer's files",
           quote(folder_));
    }
    unshard(builder_, ranks, shapes, training);
    tree::Node root;
    put_training(builder_, training, record_.counter, root);
    require_weights(root, shapes);
    merge(root, record_.companions);
    return root;
  }

  void require_weights(const tree::Node& root, const Shapes& shapes) const {
    const tree::Node* model = root.find("model");
    const Tensors weights(model != nullptr ? *model : tree::Node());
    std::vector<std::string> absent;
    for (const auto& [name, shape] : shapes) {
      if (weights.find(name) == nullptr) absent.push_back(name);
    }
    std::ranges::sort(absent);
    if (absent.empty()) return;
    fail(Fault::kDamaged, "no file in {} has {}, which {} lists", quote(folder_),
         quote_some(absent), kMetaFile);
  }

  CheckpointBuilder builder_;
  std::string folder_;
  RankSet weights_;
  RankSet optimizers_;
  Record record_;
  Json meta_ = Json::object();
  Place sizes_;
  std::vector<std::pair<Place, Tensors>> seen_;
  std::map<Place, std::string> sameness_;
  bool has_optimizer_ = false;
};

bool has_static_names(const tree::Node& node) {
  return (node.form == tree::Node::kTensor && !node.text.empty()) ||
         std::ranges::any_of(node.members, has_static_names, &tree::Member::node);
}

// An optimizer's file is opened with the weights of the same name, which tell whose its state is.
std::optional<Checkpoint> open_file(const std::shared_ptr<Store>& store, const std::string& path) {
  const std::string name = file_name_of(path);
  const size_t dot = std::min(name.rfind('.'), name.size());
  const bool is_named = name.substr(dot).starts_with(".pd");
  const auto file = store->open(path);
  if (name.ends_with(".metadata") ||
      !read_text(*file, 0, std::min<int64_t>(file->size(), 1)).starts_with('\x80') ||
      torch::Archive::is_one(*file))
    return std::nullopt;
  CheckpointBuilder builder(store, "paddle", path);
  const SourceFile part = builder.add_file(path, "the checkpoint");
  tree::Node root;
  const auto read = [&] { root = read_file(builder, part); };
  is_named ? read() : static_cast<void>(passes(read));
  if (!is_named && !has_static_names(root)) return std::nullopt;
  const bool is_optimizer =
      has_opt_states(root) || Tensors(root).all().size() == root.members.size();
  const std::string weights = join_path(parent_of(path), name.substr(0, dot) += kWeightsSuffix);
  if (name.ends_with(kOptimizerSuffix) && is_optimizer && store->status(weights)) {
    tree::Node both;
    both.add({"model"}, read_dict(builder, builder.add_file(weights, "the weights")));
    both.add({"optimizer"}, std::exchange(root, {}));
    root = std::move(both);
  }
  reading(path, [&] { add_nested(builder, std::move(root), {}); });
  return std::move(builder).finish();
}

// The optimizer's file of a folder that has just one, and its weights.
std::optional<std::string> sole_pair(const std::vector<std::string>& names) {
  std::set<std::string> stems;
  std::optional<std::string> found;
  for (const std::string& name : names) {
    if (name.ends_with(kOptimizerSuffix)) found = name;
    if (name.ends_with(kOptimizerSuffix) || name.ends_with(kWeightsSuffix))
      stems.insert(name.substr(0, name.rfind('.')));
  }
  return stems.size() == 1 ? found : std::nullopt;
}

// Whether the file can be read only together with the rest of a trainer's folder.
bool is_of_trainer(const std::string& name) {
  const auto is_ranks = [&](std::string_view stem) {
    return place_in(name, stem, kWeightsSuffix) &&
           name.size() > stem.size() + kWeightsSuffix.size();
  };
  return name == kMetaFile || name == "config.json" || name == "trainer_state.json" ||
         place_in(name, "optimizer", kOptimizerSuffix) ||
         std::ranges::any_of(kWeightStems, is_ranks);
}

}  // namespace

std::optional<Checkpoint> open_pickles(const std::shared_ptr<Store>& store, const std::string& path,
                                       const FileStatus& status) {
  const std::string given = status.is_folder ? "" : file_name_of(path);
  if (!status.is_folder && !is_of_trainer(given)) return open_file(store, path);
  const std::string folder = status.is_folder ? path : parent_of(path);
  const std::vector<std::string> names = store->list(folder);
  // A model on a hub may come in both forms.
  if (!given.ends_with(kWeightsSuffix) && !given.ends_with(kOptimizerSuffix) &&
      std::ranges::any_of(names, hf::naming_of))
    return std::nullopt;
  RankSet optimizers(names, "optimizer", std::string(kOptimizerSuffix));
  std::vector<RankSet> sets;
  for (const char* stem : kWeightStems) {
    RankSet weights(names, stem, std::string(kWeightsSuffix));
    if (given.ends_with(kWeightsSuffix) && !place_in(given, stem, kWeightsSuffix)) continue;
    if (!weights.empty()) sets.push_back(std::move(weights));
  }
  if (!sets.empty()) {
    std::vector<std::string> others;
    for (const RankSet& set : std::span(sets).subspan(1))
      others.push_back(set.names().begin()->second);
    return RankReader(store, folder, std::move(sets[0]), std::move(optimizers)).read(others);
  }
  if (optimizers.sizes() != Place{1, 1, 1, 1}) {
    fail(Fault::kDamaged, "{} has the optimizer's files of several ranks, but no model_state{}",
         quote(folder), kWeightsSuffix);
  }
  if (!status.is_folder) return open_file(store, path);
  const auto pair = sole_pair(names);
  return pair ? open_file(store, join_path(folder, *pair)) : std::nullopt;
}

}  // namespace shardkeep::paddle
