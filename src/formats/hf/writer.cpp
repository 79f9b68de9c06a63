// Writes the weights of a checkpoint as save_pretrained does.
#include <set>

#include "base/json.h"
#include "encoding/safetensors_header.h"
#include "export/atomic_output.h"
#include "formats/hf/companions.h"
#include "formats/hf/config.h"
#include "formats/hf/spelling.h"
#include "formats/safetensors/file.h"

namespace shardkeep::hf {
namespace {

constexpr int64_t kUsualShardSize = 5'000'000'000;
constexpr std::string_view kModel = "model/";

// The output is an adapter if the source is one, or if --config leads to an adapter's config.
const Naming& naming_for(const Conversion& conversion) {
  const auto is_config = [&](const Naming& naming) {
    return file_name_of(conversion.config) == naming.config ||
           conversion.store->status(join_path(conversion.config, naming.config));
  };
  const auto& files = conversion.source->sources.files;
  const std::string first = file_name_of(files.empty() ? "" : files[0].path);
  const auto* found = std::ranges::find_if(kNamings, [&](const Naming& naming) {
    return naming.stem != kNamings[0].stem && naming.suffix == kNamings[0].suffix &&
           first.starts_with(naming.stem);
  });
  if (found != kNamings.end()) return *found;
  if (!conversion.config.empty()) found = std::ranges::find_if(kNamings, is_config);
  return found == kNamings.end() ? kNamings[0] : *found;
}

// Returns the model's tensors, named without "model/".
std::vector<Entry> weights_in(const Conversion& conversion) {
  const Checkpoint& source = *conversion.source;
  std::vector<Entry> weights;
  std::vector<std::string> others;
  std::set<std::string> groups;
  for (const Entry& entry : source.catalog.entries()) {
    if (entry.spec().kind == Kind::kContainer) continue;
    if (!entry.name.starts_with(kModel)) {
      if (entry.spec().kind == Kind::kTensor) groups.emplace(top_level_key(entry.name));
      continue;
    }
    const std::string part = entry.name.substr(kModel.size());
    const bool extra = top_level_key(part).ends_with("_extra_state");
    if (entry.spec().kind == Kind::kValue || (extra && part.find('/') != std::string::npos)) {
      if (entry.spec().kind != Kind::kValue || entry.item.json() != "null")
        others.push_back(entry.name);
    } else if (part.find('/') != std::string::npos || entry.spec().scope == Scope::kPerRank ||
               part == safetensors::kMetadataKey || entry.spec().dtype == DType::kComplex128) {
      fail(Fault::kInvalid,
           "{} is not a weight that Hugging Face's format can hold; choose with --only, or change "
           "the name with --rename",
           quote(entry.name));
    } else {
      weights.push_back(entry);
      weights.back().name = unescape_key(part);
    }
  }
  if (weights.empty()) conversion.refuse_lack_of_weights(std::vector(groups.begin(), groups.end()));
  if (!others.empty())
    Conversion::refuse_names(
        "Hugging Face's format holds only weights, and so not " + quote_some(others), others);
  conversion.warn_of_buffers(weights);
  find_ties(weights);
  return weights;
}

bool is_in_numbered_layer(std::string_view name) {
  return std::ranges::any_of(split_text(name, "."), [](auto word) { return !!parse_digits(word); });
}

struct Shard {
  std::vector<safetensors::TensorToWrite> tensors;
  safetensors::Metadata metadata{{"format", "pt"}};
  int64_t bytes = 0;
};

class Exporter {
 public:
  explicit Exporter(const Conversion& conversion)
      : conversion_(conversion),
        naming_(naming_for(conversion)),
        folder_output_(conversion),
        config_(*conversion.store, *conversion.source, conversion.config, naming_),
        weights_(weights_in(conversion)) {}

  void run() {
    if (conversion_.rendezvous->leads()) check_no_mixture();
    plan_shards();
    spell_for_transformers(config_, conversion_);
    const auto small_files = config_.files(main_dtype());

    for (const auto& [name, text] : small_files) folder_output_.add(name, text);
    for (size_t i = 0; i < shards_.size(); ++i) {
      folder_output_.add(safetensors::file_of(file_of(i), shards_[i].tensors, shards_[i].metadata,
                                              conversion_.sources()));
    }
    if (shards_.size() > 1) folder_output_.add(naming_.index(), index());
    const auto is_rival = [&](const std::string& name) {
      const Naming* naming = naming_of(name);
      return naming != nullptr && naming->config == naming_.config;
    };
    folder_output_.publish(
        [&](const std::string& name) {
          return is_rival(name) && !naming_of(name)->numbers_of(name);
        },
        is_rival);

    if (config_.is_found()) {
      conversion_.log(Level::kInfo, fmt::format("the config is from {}", quote(config_.path())));
    } else {
      conversion_.log(
          Level::kWarning,
          fmt::format("the source has no {0}. from_pretrained needs one: pass --config, "
                      "or put the model's {0} into {1}",
                      naming_.config, quote(conversion_.path)));
    }
  }

 private:
  // A Trainer would resume with the old optimizer, and from_pretrained would apply an old adapter.
  void check_no_mixture() const {
    Store& store = *conversion_.store;
    std::vector<std::string> old = companions_in(store, conversion_.path);
    for (const std::string& name : store.list(conversion_.path)) {
      const Naming* naming = naming_of(name);
      if (naming != nullptr && naming->config != naming_.config) old.push_back(name);
    }
    if (old.empty()) return;
    fail(
        Fault::kInvalid,
        "{} has {}, which would be loaded with the new weights and which --force does not replace. "
        "Remove that, or convert to another place",
        quote(conversion_.path), quote_some(old));
  }

  DType dtype_of(const Spec& spec) const { return conversion_.weight_dtype_of(spec); }

  // The dtype that most elements have; nothing if any weight is an 8-bit float.
  std::optional<DType> main_dtype() const {
    std::map<DType, int64_t> counts;
    for (const Entry& weight : weights_) {
      const DType dtype = dtype_of(weight.spec());
      if (is_float(dtype) && size_of(dtype) == 1) return std::nullopt;
      if (is_float(dtype)) counts[dtype] += volume(weight.spec().shape);
    }
    if (counts.empty()) return std::nullopt;
    return std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })
        ->first;
  }

  // transformers ties the head to the embeddings itself, and expects only the first name. It may
  // know nothing of other ties, so those get every name.
  void plan_shards() {
    const bool is_adapter = naming_.config != kNamings[0].config;  // PEFT reads no shards.
    const int64_t most =
        is_adapter ? INT64_MAX : conversion_.max_shard_size.value_or(kUsualShardSize);
    std::unordered_map<std::string_view, int> aliases;
    for (const Entry& weight : weights_) ++aliases[weight.tied_to];
    const bool tying = !config_.forbids_ties();
    std::unordered_map<std::string_view, size_t> homes;
    std::vector<std::string> dropped;
    for (const Entry& weight : weights_) {
      if (tying && !weight.tied_to.empty() && aliases[weight.tied_to] == 1 &&
          !is_in_numbered_layer(weight.name)) {
        dropped.push_back(weight.name);
        shards_[homes.at(weight.tied_to)].metadata.emplace(weight.name, weight.tied_to);
        continue;
      }
      const int64_t bytes = volume(weight.spec().shape) * size_of(dtype_of(weight.spec()));
      if (shards_.empty() || (shards_.back().bytes > 0 && shards_.back().bytes + bytes > most)) {
        shards_.emplace_back();
      }
      shards_.back().tensors.push_back(
          {{weight.name, weight.item, &weight}, dtype_of(weight.spec())});
      shards_.back().bytes += bytes;
      homes[weight.name] = shards_.size() - 1;
    }
    if (dropped.empty()) return;
    conversion_.log(Level::kInfo,
                    "tied, and so left for transformers to tie again: " + quote_some(dropped));
  }

  std::string file_of(size_t shard) const {
    return shards_.size() == 1
               ? naming_.single()
               : naming_.shard(static_cast<int64_t>(shard) + 1, std::ssize(shards_));
  }

  std::string index() const {
    Json files = Json::object();
    int64_t bytes = 0;
    for (size_t i = 0; i < shards_.size(); ++i) {
      for (const auto& written : shards_[i].tensors) files[written.tensor.name] = file_of(i);
      bytes += shards_[i].bytes;
    }
    return Json{{"metadata", {{"total_size", bytes}}}, {"weight_map", files}}.dump(2) + "\n";
  }

  const Conversion& conversion_;
  const Naming& naming_;
  FolderOutput folder_output_;
  Config config_;
  std::vector<Entry> weights_;
  std::vector<Shard> shards_;
};

}  // namespace

void write(const Conversion& conversion) { Exporter(conversion).run(); }

}  // namespace shardkeep::hf
