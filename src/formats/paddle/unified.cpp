// Opens PaddleNLP's Unified Checkpoint, and the folders of its save_pretrained.
#include <fmt/ranges.h>

#include <set>

#include "base/json.h"
#include "encoding/safetensors_header.h"
#include "engine/derived.h"
#include "formats/common/optimizer_names.h"
#include "formats/hf/config.h"
#include "formats/paddle/files.h"
#include "formats/paddle/folder.h"
#include "formats/paddle/ranks.h"
#include "formats/tree/naming.h"
#include "formats/tree/shards.h"
#include "tensor/items.h"

namespace shardkeep::paddle {
namespace {

constexpr hf::Naming kPickledWeights{"model_state", ".pdparams", "config.json"};

using Lacks = std::vector<std::string>;

class UnifiedReader {
 public:
  UnifiedReader(const std::shared_ptr<Store>& store, const std::string& folder,
                std::vector<std::string> names, const hf::Naming& naming)
      : builder_(store, naming.suffix == kWeights.suffix ? "paddle-unified" : "paddle", folder),
        folder_(folder),
        names_(std::move(names)),
        naming_(naming),
        config_(*store, builder_.checkpoint(), "") {}

  Checkpoint read(bool all) && {
    training_.weights = read_stem(naming_, "the weights", fatal_);
    if (all) {
      if (&naming_ != &kAdapter && has_any(kAdapter))
        builder_.note_other_weights({file_of(kAdapter)}, file_of(naming_));
      record_ = read_record(builder_, folder_);
      read_optimizer();
    }
    if (!fatal_.empty()) {
      fatal_.insert(fatal_.end(), lacks_.begin(), lacks_.end());
      fail(Fault::kDamaged, "{} is incomplete:\n  {}", quote(folder_), fmt::join(fatal_, "\n  "));
    }
    for (const std::string& lack : lacks_)
      builder_.note_gap("optimizer", fmt::format("in {}, {}", quote(folder_), lack));
    if (!lacks_.empty()) training_.opt_states = {};
    builder_.checkpoint().drops_ties = true;
    if (by_tp_.size() > 1) return join_ranks();
    tie_to_trained();
    tree::add_state(builder_, state_of(training_));
    return std::move(builder_).finish();
  }

 private:
  bool has(const std::string& name) const { return std::ranges::count(names_, name) > 0; }

  bool has_any(const hf::Naming& naming) const {
    return std::ranges::any_of(names_, [&](const std::string& name) { return naming.has(name); });
  }

  std::string file_of(const hf::Naming& naming) const {
    return has(naming.index()) ? naming.index() : naming.single();
  }

  Json read_index(const hf::Naming& naming) {
    const std::string path = join_path(folder_, naming.index());
    if (!has(naming.index())) return Json::object();
    const std::string text = read_small_file(builder_.store(), path);
    return interpreting(path, [&] { return Json(parse_json(text).get<Json::object_t>()); });
  }

  Tensors read_part(const std::string& path, const std::string& role) {
    return Tensors(read_dict(builder_, builder_.add_file(path, role)));
  }

  // What the index lists, from the files where it puts it.
  Tensors read_stem(const hf::Naming& naming, const std::string& role, Lacks& lacks) {
    const std::string index = join_path(folder_, naming.index());
    if (!has(naming.index()) && has(naming.single()))
      return read_part(join_path(folder_, naming.single()), role);
    Tensors found;
    if (!has(naming.index())) {
      lacks.push_back(fmt::format("{}, the index of {}, is missing", quote(naming.index()), role));
      return found;
    }
    const auto homes = hf::read_weight_map(builder_.store(), index);
    std::map<std::string, std::vector<std::string>> keys;
    for (const auto& [key, file] : homes) keys[file].push_back(key);
    std::map<std::string, Tensors> files;
    for (const auto& [file, owed] : keys) {
      const std::string path = path_within(folder_, file, index);
      if (!builder_.store().status(path)) {
        lacks.push_back(fmt::format("{} is missing, with {}", quote(file), quote_some(owed, 3)));
        continue;
      }
      try {
        const Tensors& stored = files[file] = read_part(path, "a shard of " + role);
        for (const std::string& key : owed) {
          if (stored.find(key) == nullptr)
            lacks.push_back(fmt::format("{} lacks {}", quote(file), quote(key)));
        }
      } catch (const Error& error) {
        if (error.fault() != Fault::kDamaged) throw;
        lacks.emplace_back(error.what());
      }
    }
    for (const auto& [key, file] : homes) {
      if (const Item* item = files[file].find(key)) found.add(key, *item);
    }
    return found;
  }

  void read_optimizer() {
    Json index = Json::object();
    try {
      index = read_index(kOptStates);
    } catch (const Error& error) {
      if (error.fault() != Fault::kDamaged) throw;
      lacks_.emplace_back(error.what());
    }
    const RankSet opt_states(names_, std::string(kOptStates.stem), std::string(kOptStates.suffix));
    if (!index.contains("weight_map") && lacks_.empty() &&
        (!opt_states.empty() || has(kOptStates.index())))
      return read_ranks(opt_states);
    // A trainer saves its scheduler only with its optimizer.
    if (lacks_.empty() && (has_any(kOptStates) || has_any(kMasters) || has(kSchedulerFile)))
      training_.opt_states = read_stem(kOptStates, "the optimizer", lacks_);
    const bool has_masters = index.value("master_weights", Json()) == true;
    const auto is_16_bit = [](const auto& weight) { return is_half(weight.second.spec->dtype); };
    if (has_any(kMasters) ||
        (has_masters && std::ranges::any_of(training_.weights.all(), is_16_bit))) {
      training_.masters = read_stem(kMasters, "the master weights", fatal_);
    } else if (has_masters) {
      mark_as_masters();
    }
    if (lacks_.empty() && fatal_.empty()) check_opt_states();
  }

  // Under skip_save_model_weight, the masters stand in the place of the weights.
  void mark_as_masters() {
    const auto dtype = config_.dtype();
    const Tensors stored = std::exchange(training_.weights, {});
    for (const auto& [name, item] : stored.all())
      training_.weights.add(name, trained_in(item, dtype.value_or(item.spec->dtype)));
    builder_.checkpoint().unchecked.emplace_back(
        "that no frozen weight or buffer is lost, as only the master weights were saved");
  }

  // A key may be missing from its index as well.
  void check_opt_states() {
    std::map<std::string, std::set<std::string>> opt_states;
    std::set<std::string> kinds;
    for (const auto& [key, item] : training_.opt_states.all()) {
      const size_t slash = std::min(key.rfind('/'), key.size());
      kinds.insert(*opt_states[key.substr(0, slash)].insert(key.substr(slash)).first);
    }
    for (const auto& [name, own] : opt_states) {
      for (const std::string& kind : kinds) {
        if (!own.contains(kind))
          lacks_.push_back(fmt::format("no file has {}", quote(name + kind)));
      }
      if (!training_.masters.empty() && training_.masters.find(name) == nullptr) {
        fatal_.push_back(fmt::format("no file has the master weight of {}", quote(name)));
      } else if (training_.weights.find(name) == nullptr && training_.masters.empty()) {
        fatal_.push_back(fmt::format("no file has the weight {}", quote(name)));
      }
    }
  }

  // Under ignore_merge_optimizer each rank writes its own.
  void read_ranks(const RankSet& opt_states) {
    const RankSet masters(names_, std::string(kMasters.stem), std::string(kMasters.suffix));
    const Place sizes = widest(widest(opt_states.sizes(), masters.sizes()),
                               {record_.pp, 1, record_.tp, record_.sharding});
    for (const std::string& name : opt_states.missing(sizes))
      lacks_.push_back(quote(name) + " is missing");
    if (!masters.empty()) {
      for (const std::string& name : masters.missing(sizes))
        fatal_.push_back(quote(name) + " is missing");
    }
    if (!lacks_.empty() && !masters.empty())
      std::ranges::move(std::exchange(lacks_, {}), std::back_inserter(fatal_));
    if (!lacks_.empty() || !fatal_.empty()) return;
    builder_.checkpoint().world_size = static_cast<int>(opt_states.names().size());
    by_tp_.resize(static_cast<size_t>(sizes.tp));
    for (const auto& [at, name] : opt_states.names()) {
      Training& rank = by_tp_[static_cast<size_t>(at.tp)].emplace_back();
      rank.opt_states = read_part(join_path(folder_, name), "a rank's optimizer");
      if (masters.empty()) continue;
      rank.masters =
          read_part(join_path(folder_, masters.names().at(at)), "a rank's master weights");
    }
    if (sizes.ep > 1) return leave_ranks_out("was saved by each rank under expert parallelism");
    if (sizes.tp > 1 && has_flat_pieces())
      leave_ranks_out("was saved by each rank under both split_param and tensor parallelism");
    if (by_tp_.size() != 1) return;
    unshard(builder_, by_tp_[0], shapes(), training_);
    check_opt_states();
  }

  bool has_flat_pieces() const {
    return std::ranges::any_of(by_tp_[0], [&](const Training& rank) {
      return std::ranges::any_of(rank.opt_states.all(), [&](const auto& opt_state) {
        const Item* weight = training_.weights.find(split_opt_state_key(opt_state.first).first);
        return weight != nullptr && weight->spec->shape.size() > 1 &&
               opt_state.second.spec->shape.size() == 1 && opt_state.second.spec->shape[0] > 1;
      });
    });
  }

  void leave_ranks_out(const std::string& why) {
    by_tp_.clear();
    builder_.note_unread_optimizer("it " + why);
  }

  Shapes shapes() const {
    Shapes all;
    for (const auto& [name, item] : training_.weights.all()) all[name] = item.spec->shape;
    return all;
  }

  // The weights are whole, so each rank's optimizer state stands in for its shards of them.
  Checkpoint join_ranks() {
    builder_.checkpoint().sizes[kRanksSize] = std::ssize(by_tp_);
    tree::ShardCollector collector(builder_, static_cast<int>(by_tp_.size()));
    Tensors masters;
    for (size_t tp = 0; tp < by_tp_.size(); ++tp) {
      Training rank;
      for (const Training& part : by_tp_[tp]) {
        for (const auto& [name, item] : part.masters.all()) rank.masters.add(name, item);
        for (const auto& [key, item] : part.opt_states.all()) rank.opt_states.add(key, item);
      }
      for (const auto& [key, item] : rank.opt_states.all()) {
        const auto [name, accumulator] = split_opt_state_key(key);
        if (!is_power_state(accumulator) && rank.masters.find(name) == nullptr)
          rank.weights.add(name, untied(item));
      }
      for (const auto& [name, item] : training_.weights.all()) rank.dtypes[name] = item.spec->dtype;
      masters = rank.masters;
      collector.add(static_cast<int>(tp), 0, 0, state_of(rank));
    }
    for (const auto& [name, item] : training_.weights.all()) {
      if (masters.find(name) == nullptr)
        collector.add_whole(name_below("model", escape_key(name)), item);
    }
    return std::move(collector).finish();
  }

  // One process stores a tied weight's master and optimizer state under just one of its names.
  void tie_to_trained() {
    std::set<std::string> trained;
    for (const auto& [name, item] : training_.masters.all()) trained.insert(name);
    for (const auto& [key, item] : training_.opt_states.all())
      trained.insert(split_opt_state_key(key).first);
    if (config_.forbids_ties()) return;
    const Deriver deriver(builder_.checkpoint().sources);
    const Tensors stored = std::exchange(training_.weights, {});
    const auto is_table = [&](const Item& item) {
      return item.spec->shape.size() == 2 && item.spec->shape[0] == config_.vocabulary();
    };
    for (auto [name, item] : stored.all()) {
      if (is_table(item) && !trained.contains(name)) {
        for (const std::string& other : trained) {
          const Item* twin = stored.find(other);
          if (twin != nullptr && is_table(*twin) && deriver.are_equal({*twin, item})) item = *twin;
        }
      }
      training_.weights.add(name, item);
    }
  }

  tree::Node state_of(const Training& training) {
    tree::Node root;
    put_training(builder_, training, record_.counter, root);
    merge(root, record_.companions);
    return root;
  }

  CheckpointBuilder builder_;
  std::string folder_;
  std::vector<std::string> names_;
  const hf::Naming& naming_;
  hf::Config config_;
  Record record_;
  Training training_;
  std::vector<std::vector<Training>> by_tp_;  // Of an optimizer that was not merged.
  Lacks fatal_;                               // What is missing from the model itself.
  Lacks lacks_;
};

// The "format" in the first file of weights that has one; `kOwnMark` if that has it.
std::string maker_of(Store& store, const std::string& folder,
                     const std::vector<std::string>& names) {
  std::string maker;
  for (const std::string& name : names) {
    if (!maker.empty() || !kWeights.has(name) || name == kWeights.index()) continue;
    const std::string path = join_path(folder, name);
    passes([&] {
      if (auto header = safetensors::read_header(*store.open(path), path))
        maker = header->metadata.contains(kOwnMark) ? kOwnMark : header->metadata["format"];
    });
  }
  return maker;
}

}  // namespace

std::optional<Checkpoint> open_unified(const std::shared_ptr<Store>& store, const std::string& path,
                                       const FileStatus& status) {
  const auto is_state = [](const std::string& name) {
    return std::ranges::any_of(std::array{kOptStates, kMasters}, [&](const hf::Naming& naming) {
      return naming.has(name) || place_in(name, naming.stem, naming.suffix);
    });
  };
  const auto is_pickled = [](const std::string& name) {
    return kPickledWeights.has(name) && name != kPickledWeights.single();
  };
  const std::string given = status.is_folder ? "" : file_name_of(path);
  const bool all = status.is_folder || is_state(given) || given == kWeights.config ||
                   given == "trainer_state.json";
  if (!all && !kWeights.has(given) && !kAdapter.has(given) && !is_pickled(given))
    return std::nullopt;
  const std::string folder = status.is_folder ? path : parent_of(path);
  std::vector<std::string> names = store->list(folder);
  const auto has = [&](const auto& suits) {
    return all ? std::ranges::any_of(names, suits) : suits(given);
  };
  const hf::Naming* naming = &kWeights;
  if (!has([](const std::string& name) { return kWeights.has(name); })) {
    if (has(is_pickled)) naming = &kPickledWeights;
    if (has([](const std::string& name) { return kAdapter.has(name); })) naming = &kAdapter;
  }
  if (naming == &kWeights) {
    const std::string maker = maker_of(*store, folder, names);
    const bool is_marked = maker == kOwnMark || std::ranges::count(names, kOptStates.index()) > 0 ||
                           std::ranges::count(names, kMasters.index()) > 0;
    // Other programs write safetensors through numpy too.
    const bool is_paddles = is_marked || std::ranges::count(names, kSchedulerFile) > 0 ||
                            hf::Config(*store, {.format = "hf", .path = folder}, "").is_paddles();
    if (maker.empty() ? !is_marked : maker == "pt" || !is_paddles) return std::nullopt;
  }
  return UnifiedReader(store, folder, std::move(names), *naming).read(all);
}

}  // namespace shardkeep::paddle
