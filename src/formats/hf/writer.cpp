// Writes the weights of a checkpoint as save_pretrained does.
#include "base/json.h"
#include "catalog/refusals.h"
#include "export/atomic_output.h"
#include "formats/hf/companions.h"
#include "formats/hf/export.h"
#include "formats/safetensors/file.h"
#include "tensor/subclasses.h"

namespace shardkeep::hf {
namespace {

constexpr int64_t kUsualShardSize = 5'000'000'000;

// What is to be written. It has a source of its own, which gets the tensors that are computed.
struct Export {
  explicit Export(const Conversion& given) : source(*given.source), conversion(given) {
    conversion.source = &source;
  }
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  // The set for the top of the folder is the last.
  std::vector<WeightSet> sets() {
    Deriver deriver(source.sources);
    const Catalog given = source.catalog;
    const auto need_plain_weights = [&] {
      refuse_subclasses(given, std::array{std::string("model")}, "--to hf");
    };
    if (!leave_out_subclasses()) need_plain_weights();
    std::vector<Entry> weights = weights_in(conversion);
    std::optional<Record> record = take_record(source, weights);
    if (!record) need_plain_weights();
    std::vector<WeightSet> sets = export_adapters(conversion, weights, record, deriver);
    if (!sets.empty()) return sets;
    need_plain_weights();
    sets.push_back(export_model(conversion, std::move(weights), std::move(record), deriver));
    return sets;
  }

  // They may be the base of a recorded adapter. Returns whether the model has any other tensor.
  bool leave_out_subclasses() {
    std::vector<Entry> entries = source.catalog.entries();
    if (take_subclasses(entries).empty()) return true;
    source.catalog = Catalog(std::move(entries));
    return std::ranges::any_of(source.catalog.entries(), [](const Entry& entry) {
      return entry.name.starts_with(kModel) && entry.spec().kind == Kind::kTensor;
    });
  }

  Checkpoint source;
  Conversion conversion;
};

struct Shard {
  std::vector<safetensors::TensorToWrite> tensors;
  safetensors::Metadata metadata{{"format", "pt"}};
  int64_t bytes = 0;
};

class SetWriter {
 public:
  SetWriter(const Conversion& conversion, const WeightSet& set)
      : conversion_(conversion), set_(set) {
    plan_shards();
  }

  void add_to(FolderOutput& output) const {
    for (const auto& [name, text] : set_.files) output.add(path_of(name), text);
    for (size_t i = 0; i < shards_.size(); ++i) {
      output.add(safetensors::file_of(path_of(file_of(i)), shards_[i].tensors, shards_[i].metadata,
                                      conversion_.sources()));
    }
    if (shards_.size() > 1) output.add(path_of(set_.naming->index()), index());
  }

 private:
  // The names of adapters and of attached files come from the checkpoint.
  std::string path_of(const std::string& file) const {
    const std::string path = name_below(set_.folder, file);
    path_within(conversion_.path, path, conversion_.source->path);
    return path;
  }

  void plan_shards() {
    const int64_t most =
        set_.has_shards ? conversion_.max_shard_size.value_or(kUsualShardSize) : INT64_MAX;
    std::unordered_map<std::string_view, size_t> homes;
    for (const Entry& weight : set_.weights) {
      const DType dtype = conversion_.weight_dtype_of(weight.spec());
      const int64_t bytes = volume(weight.spec().shape) * size_of(dtype);
      if (shards_.empty() || (shards_.back().bytes > 0 && shards_.back().bytes + bytes > most))
        shards_.emplace_back();
      shards_.back().tensors.push_back({{key_in_model(weight.name), weight.item, &weight}, dtype});
      shards_.back().bytes += bytes;
      homes[weight.name] = shards_.size() - 1;
    }
    for (const auto& [alias, owner] : set_.ties)
      shards_[homes.at(owner)].metadata.emplace(key_in_model(alias), key_in_model(owner));
  }

  std::string file_of(size_t shard) const {
    return shards_.size() == 1
               ? set_.naming->single()
               : set_.naming->shard(static_cast<int64_t>(shard) + 1, std::ssize(shards_));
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
  const WeightSet& set_;
  std::vector<Shard> shards_;
};

// A Trainer would resume with the old optimizer, and from_pretrained would apply an old adapter.
void check_no_mixture(const Conversion& conversion, const Naming& written) {
  Store& store = *conversion.store;
  std::vector<std::string> old = companions_in(store, conversion.path);
  for (const std::string& name : store.list(conversion.path)) {
    const Naming* naming = naming_of(name);
    if (naming != nullptr && naming->config != written.config) old.push_back(name);
  }
  if (old.empty()) return;
  fail(Fault::kInvalid,
       "{} has {}, which would be loaded with the new weights and which --force does not replace. "
       "Remove that, or convert to another place",
       quote(conversion.path), quote_some(old));
}

}  // namespace

std::vector<Entry> plan(const Conversion& conversion) {
  Export planned(conversion);
  std::vector<Entry> entries;
  for (const WeightSet& set : planned.sets()) {
    for (Entry entry : set.weights) {
      if (!set.folder.empty()) entry.name.insert(kModel.size(), set.folder + "/");
      entries.push_back(std::move(entry));
    }
  }
  find_ties(entries);
  return entries;
}

void write(const Conversion& conversion) {
  Export planned(conversion);
  const Conversion& own = planned.conversion;
  FolderOutput output(own);
  const std::vector<WeightSet> sets = planned.sets();
  const Naming& written = *sets.back().naming;
  if (own.rendezvous->leads()) check_no_mixture(own, written);
  for (const WeightSet& set : sets) SetWriter(own, set).add_to(output);
  const auto is_rival = [&](const std::string& name) {
    const Naming* naming = naming_of(name);
    return naming != nullptr && naming->config == written.config;
  };
  output.publish(
      [&](const std::string& name) { return is_rival(name) && !naming_of(name)->numbers_of(name); },
      is_rival);
}

}  // namespace shardkeep::hf
