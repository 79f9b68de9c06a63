// Opens a Hugging Face folder.
#include <set>

#include "base/json.h"
#include "catalog/attachments.h"
#include "catalog/quantization.h"
#include "formats/common/file_names.h"
#include "formats/hf/companions.h"
#include "formats/hf/folder.h"
#include "formats/hf/quantization.h"
#include "formats/safetensors/file.h"
#include "formats/torch/file.h"
#include "formats/tree/naming.h"
#include "tensor/items.h"

namespace shardkeep::hf {
namespace {

using tree::Node;

class FolderReader {
 public:
  FolderReader(const std::shared_ptr<Store>& store, const std::string& folder,
               const std::vector<std::string>& names, const Naming& naming)
      : store_(store),
        builder_(store, "hf", folder),
        folder_(folder),
        names_(names.begin(), names.end()),
        naming_(naming) {}

  Checkpoint read(bool sharded, bool with_companions) && {
    Node root;
    const Node& weights = root.add({"model"}, read_set(sharded));
    const bool has_codes = std::ranges::any_of(weights.members, [](const auto& member) {
      const auto& [key, node] = member;
      return node.form == Node::kTensor && may_hold_codes(*node.item.spec);
    });
    if (with_companions) {
      builder_.note_other_weights(other_sets(weights, sharded), file_of(naming_, sharded));
      add_companions(builder_, folder_, root);
      note_further_files();
    }
    tree::add_state(builder_, std::move(root));
    attach_config(has_codes);
    builder_.checkpoint().drops_ties = true;
    return std::move(builder_).finish();
  }

 private:
  // The config goes with weights that it gives their meaning: an adapter's has the alpha, which a
  // load compares with the model's, and a quantized model's has the size of the blocks.
  void attach_config(bool has_codes) {
    const std::string name(naming_.config);
    const bool is_adapter = name == kAdapter.config;
    if ((!is_adapter && !has_codes) || !names_.contains(name)) return;
    const std::string text = read_small_file(*store_, join_path(folder_, name));
    if (!is_adapter && quantization_in(text).empty()) return;
    builder_.add(attachment_name("model/", name),
                 builder_.add_in_memory(tensor_spec(DType::kUInt8, {std::ssize(text)}), {1}, text));
  }

  Node read_set(bool sharded) {
    return sharded ? read_shards() : read_weights(naming_.single(), "the weights");
  }

  // The file that stands for a set of weights; empty if the folder has no such set.
  std::string file_of(const Naming& naming, bool sharded) const {
    std::string name = sharded ? naming.index() : naming.single();
    if (names_.contains(name)) return name;
    const auto is_shard = [&](const std::string& one) {
      return naming.numbers_of(one).has_value();
    };
    const auto shard = sharded ? std::ranges::find_if(names_, is_shard) : names_.end();
    return shard == names_.end() ? "" : *shard;
  }

  // Lists the other weights in the folder: an adapter beside the model, and any complete set whose
  // values are not those of `weights`. Many folders have one model in two forms.
  std::vector<std::string> other_sets(const Node& weights, bool is_sharded) {
    std::vector<std::string> others;
    for (const Naming& naming : kNamings) {
      for (const bool sharded : {false, true}) {
        const std::string file = file_of(naming, sharded);
        if (file.empty() || (&naming == &naming_ && sharded == is_sharded)) continue;
        FolderReader other(store_, folder_, {names_.begin(), names_.end()}, naming);
        Node theirs;
        if (!passes([&] { theirs = other.read_set(sharded); })) {
          builder_.note(
              "", fmt::format("{} also has {}, which is damaged or incomplete, and is not read",
                              quote(folder_), quote(file)));
        } else if (naming.config != naming_.config || !agree(weights, other, theirs)) {
          others.push_back(file);
        }
      }
    }
    return others;
  }

  // Compares samples of the tensors that both have, in the narrower dtype. A form may leave out
  // ties and constant buffers, so the names need only mostly agree.
  bool agree(const Node& weights, FolderReader& other, const Node& theirs) {
    constexpr int64_t kSample = 4096;
    std::unordered_map<std::string_view, const Item*> items;
    for (const auto& [key, node] : weights.members) {
      if (node.form == Node::kTensor) items[key.text] = &node.item;
    }
    size_t common = 0;
    for (const auto& [key, node] : theirs.members) {
      const auto own = items.find(key.text);
      if (own == items.end() || node.form != Node::kTensor) continue;
      const Spec& a = *own->second->spec;
      const Spec& b = *node.item.spec;
      if (a.shape != b.shape || (a.dtype != b.dtype && !(is_float(a.dtype) && is_float(b.dtype))))
        return false;
      const DType dtype = size_of(a.dtype) <= size_of(b.dtype) ? a.dtype : b.dtype;
      const int64_t last = std::max<int64_t>(0, volume(a.shape) - kSample);
      for (const int64_t at : std::set<int64_t>{0, last / 2, last}) {
        if (builder_.sample(*own->second, at, kSample, dtype) !=
            other.builder_.sample(node.item, at, kSample, dtype))
          return false;
      }
      ++common;
    }
    return 2 * common > std::max(items.size(), theirs.members.size());
  }

  // Notes Accelerate's further models and optimizers.
  void note_further_files() {
    constexpr std::array kFurther = {"model_#.safetensors", "pytorch_model_#.bin",
                                     "optimizer_#.bin", "scheduler_#.bin"};
    for (const std::string& name : names_) {
      const auto is_name = [&](const char* pattern) {
        return numbers_in(name, pattern).has_value();
      };
      if (std::ranges::none_of(kFurther, is_name)) continue;
      builder_.note_unread(name.substr(0, name.rfind('.')),
                           fmt::format("{} also has {}, which is read only if it is given itself",
                                       quote(folder_), quote(name)));
    }
  }

  Node read_weights(const std::string& name, std::string role) {
    const SourceFile part = builder_.add_file(
        path_within(folder_, name, join_path(folder_, naming_.index())), std::move(role));
    if (!name.ends_with(".bin")) return safetensors::weights_of(part, safetensors::header_of(part));
    Node weights = torch::read_state(builder_, part);
    if (weights.form != Node::kDict)
      fail(Fault::kDamaged, "{} holds no state_dict", quote(part.path()));
    return weights;
  }

  // With no index, the names say how many there are.
  std::set<std::string> shards_by_name() const {
    std::set<int64_t> counts;
    std::set<std::string> files;
    for (const std::string& name : names_) {
      const auto numbers = naming_.numbers_of(name);
      if (!numbers) continue;
      counts.insert(std::max(numbers->at(0), numbers->at(1)));
      if (numbers->at(0) == 0) files.insert(name);  // Some programs count from 0.
    }
    if (counts.size() != 1 || *counts.begin() > kMostShards) {
      fail(Fault::kDamaged, "{} has shards of several saves, and no {} to tell which count",
           quote(folder_), naming_.index());
    }
    for (int64_t number = 1; number <= *counts.begin(); ++number) {
      files.insert(naming_.shard(number, *counts.begin()));
    }
    return files;
  }

  Node read_shards() {
    const bool indexed = names_.contains(naming_.index());
    std::map<std::string, std::string> owed;
    if (indexed)
      std::ranges::move(read_weight_map(*store_, join_path(folder_, naming_.index())),
                        std::inserter(owed, owed.end()));
    std::set<std::string> files = indexed ? std::set<std::string>() : shards_by_name();
    for (const auto& [key, file] : owed) files.insert(file);
    std::vector<std::string> absent;
    std::ranges::copy_if(files, std::back_inserter(absent), [&](const std::string& file) {
      return !builder_.store().status(
          path_within(folder_, file, join_path(folder_, naming_.index())));
    });
    if (!absent.empty()) {
      fail(Fault::kDamaged, "in {}, {} of {} missing: {}", quote(folder_), absent.size(),
           count_of(std::ssize(files), "shard") + (absent.size() == 1 ? " is" : " are"),
           quote_some(absent));
    }
    Node weights;
    std::unordered_map<std::string, Item> seen;
    std::vector<std::pair<std::string, Item>> repeated;
    const auto homes = owed;
    for (const std::string& file : files) {
      for (auto& [key, node] : read_weights(file, "a shard of the weights").members) {
        const auto home = homes.find(key.text);
        if ((home != homes.end() && home->second != file) ||
            !seen.emplace(key.text, node.item).second) {
          repeated.emplace_back(key.text, node.item);
          continue;
        }
        owed.erase(key.text);
        weights.add(key, std::move(node));
      }
    }
    if (!owed.empty()) {
      fail(Fault::kDamaged, "{} lacks {}, which the index puts there",
           quote(join_path(folder_, owed.begin()->second)), quote(owed.begin()->first));
    }
    for (const auto& [key, copy] : repeated) {
      if (!homes.contains(key)) {
        fail(Fault::kDamaged, "in {}, several shards have {}", quote(folder_), quote(key));
      }
      if (copy.spec && seen[key].spec)
        builder_.checkpoint().second_copies.push_back({key, seen[key], copy});
    }
    return weights;
  }

  static constexpr int64_t kMostShards = 99'999;

  std::shared_ptr<Store> store_;
  CheckpointBuilder builder_;
  std::string folder_;
  std::set<std::string> names_;
  const Naming& naming_;
};

// Whether it is Shardkeep's own safetensors export, which a user may have given this name.
bool is_export(Store& store, const std::string& path) {
  const auto header = safetensors::read_header(*store.open(path), path);
  return header && header->metadata.contains(safetensors::kRoleKey);
}

const Naming* preferred_among(const std::vector<std::string>& names) {
  const auto* found = std::ranges::find_if(kNamings, [&](const Naming& naming) {
    return std::ranges::any_of(names, [&](const std::string& name) { return naming.has(name); });
  });
  return found == kNamings.end() ? nullptr : found;
}

// The naming of any "<stem>-<i>-of-<n>", such as a variant's "model.fp16". It refers to `name`.
std::optional<Naming> naming_of_shard(const std::string& name) {
  const size_t of = name.rfind("-of-");
  if (of == std::string::npos || of == 0) return std::nullopt;
  const std::string_view stem = std::string_view(name).substr(0, name.rfind('-', of - 1));
  for (const std::string_view suffix : {".safetensors", ".bin"}) {
    if (const Naming naming{stem, suffix, kNamings[0].config}; naming.numbers_of(name))
      return naming;
  }
  return std::nullopt;
}

}  // namespace

std::string Naming::shard(int64_t number, int64_t count) const {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, number, count, suffix);
}

std::optional<std::vector<int64_t>> Naming::numbers_of(const std::string& name) const {
  return name.starts_with(stem) ? numbers_in(name, fmt::format("{}-#-of-#{}", stem, suffix))
                                : std::nullopt;
}

const Naming* naming_of(const std::string& name) {
  const auto* found = std::ranges::find_if(kNamings, [&](const Naming& n) { return n.has(name); });
  return found == kNamings.end() ? nullptr : found;
}

std::vector<std::pair<std::string, std::string>> read_weight_map(Store& store,
                                                                 const std::string& path) {
  const std::string text = read_small_file(store, path);
  std::vector<std::pair<std::string, std::string>> files;
  interpreting(path, [&] {
    const auto json = parse_json<OrderedJson>(text);
    for (const auto& [key, file] : json.at("weight_map").get_ref<const OrderedJson::object_t&>())
      files.emplace_back(key, file.get<std::string>());
  });
  return files;
}

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status) {
  const std::string given = status.is_folder ? "" : file_name_of(path);
  const Naming* naming = naming_of(given);
  const std::optional<Naming> own = naming_of_shard(given);
  if (naming == nullptr && own) naming = &*own;
  const bool all = status.is_folder || given == kTrainerState ||
                   std::ranges::count(kNamings, given, &Naming::config) > 0;
  if (naming == nullptr ? !all : given == naming->single()) return std::nullopt;
  const std::string folder = status.is_folder ? path : parent_of(path);
  const std::vector<std::string> names = store->list(folder);
  if (naming == nullptr) naming = preferred_among(names);
  if (naming == nullptr) return std::nullopt;
  const bool sharded = !all || std::ranges::count(names, naming->single()) == 0;
  const std::string single = join_path(folder, naming->single());
  if (!sharded && store->status(single) && is_export(*store, single)) {
    if (std::ranges::count_if(names, naming_of) > 1) {
      fail(Fault::kInvalid,
           "{} has other weights beside {}. Give the file that you mean in place of the folder",
           quote(folder), quote(naming->single()));
    }
    return safetensors::open(store, single, {});
  }
  return FolderReader(store, folder, names, *naming).read(sharded, all);
}

}  // namespace shardkeep::hf
