// Writes a Unified Checkpoint, and what paddle.distributed.load_state_dict reads.
#include <fmt/ranges.h>

#include <set>

#include "base/json.h"
#include "formats/paddle/files.h"
#include "formats/paddle/folder.h"
#include "formats/paddle/outline.h"
#include "formats/paddle/pickler.h"
#include "formats/paddle/ranks.h"
#include "formats/safetensors/file.h"

namespace shardkeep::paddle {
namespace {

// Runs of whole tensors, of up to `most` bytes.
template <typename Tensor>
std::vector<std::span<Tensor>> runs_of(std::vector<Tensor>& tensors, int64_t most) {
  std::vector<std::span<Tensor>> runs;
  int64_t bytes = 0;
  for (Tensor& tensor : tensors) {
    if (runs.empty() || (bytes > 0 && tensor.bytes() > most - bytes)) {
      runs.emplace_back(&tensor, 0);
      bytes = 0;
    }
    runs.back() = {runs.back().data(), runs.back().size() + 1};
    bytes += tensor.bytes();
  }
  return runs;
}

std::string unified_key(const Outline::Tensor& tensor) {
  return tensor.accumulator.empty() ? tensor.parameter
                                    : tensor.parameter + "/" + tensor.accumulator;
}

// The shards, and then their index, which also gets what `index` has.
void add_stem(const Conversion& conversion, const Outline& outline, const hf::Naming& naming,
              Outline::Group tensors, OrderedJson index, std::vector<Output>& files) {
  if (tensors.empty()) return;
  const auto runs = runs_of(tensors, conversion.max_shard_size.value_or(INT64_MAX));
  if (runs.size() > 1 && !outline.opt_states.empty()) {
    conversion.require_allowed(
        Risk::kSeveralShards, fmt::format("{} has several shards, and a trainer on one card "
                                          "resumes only from the first. Leave out --max-shard-size",
                                          quote(naming.stem)));
  }
  OrderedJson::object_t homes;
  int64_t bytes = 0;
  for (size_t i = 0; i < runs.size(); ++i) {
    const std::string name = naming.shard(static_cast<int64_t>(i) + 1, std::ssize(runs));
    std::vector<safetensors::TensorToWrite> written;
    for (const Outline::Tensor& tensor : runs[i]) {
      homes.emplace_back(unified_key(tensor), name);
      written.push_back({{unified_key(tensor), tensor.item}, tensor.dtype, tag_of(tensor.dtype)});
      bytes += tensor.bytes();
    }
    files.push_back(safetensors::file_of(name, std::move(written),
                                         {{"format", "np"}, {kOwnMark, "1"}}, outline.sources));
  }
  index["metadata"] = {{"total_size", bytes}};
  index["weight_map"] = std::move(homes);
  files.push_back(text_file(naming.index(), index.dump(2) + "\n"));
}

// PaddleNLP would take the folder for a plain model's, and find none of its weights there.
void refuse_adapter_with_base(const Conversion& conversion, const Outline& outline) {
  for (const Outline::Tensor& weight : outline.weights) {
    const std::string& name = weight.parameter;
    if (!name.ends_with(".lora_A") && !name.ends_with(".lokr_w1") &&
        !name.starts_with("prefix_encoder."))
      continue;
    fail(
        Fault::kInvalid,
        "{} has an adapter's weights, such as {}, but not the adapter's config. To get PaddleNLP's "
        "files of a run, resume it and call save_model",
        quote(conversion.source->path), quote(name));
  }
}

struct Keyed : Outline::Tensor {
  std::vector<std::string> path;  // The keys of the nested state.
  std::string key = fmt::format("{}", fmt::join(path, "."));
};

// The masters of the weights that have fewer bits.
Outline::Group wider_masters(const Outline& outline) {
  std::unordered_map<std::string, DType> dtypes;
  for (const Outline::Tensor& t : outline.weights) dtypes[t.parameter] = t.dtype;
  Outline::Group masters = outline.masters;
  std::erase_if(masters, [&](const auto& t) { return dtypes.at(t.parameter) == t.dtype; });
  return masters;
}

// The keys are those of a layer's and an optimizer's sharded_state_dict, in one flat dict: the
// load_state_dict of Paddle 3.3 fails on a nested one.
std::vector<Keyed> flat_tensors(const Outline& outline) {
  std::vector<Keyed> all;
  for (const Outline::Tensor& t : outline.weights) all.push_back({t, {t.parameter}});
  for (const Outline::Tensor& t : outline.opt_states)
    all.push_back({t, {t.parameter + "." + t.accumulator}});
  for (const Outline::Tensor& t : wider_masters(outline))
    all.push_back({t, {t.parameter + kMasterSuffix}});
  return all;
}

// AutoTrainer only warns of a key that it does not find, and trains on with what it had.
void check_same_weights(const Outline& outline, const StaticNames& names) {
  std::map<std::string, std::string> unmatched = names.parameters;
  std::vector<std::string> unknown;
  for (const Outline::Tensor& t : outline.weights) {
    if (unmatched.erase(t.parameter) == 0) unknown.push_back(t.parameter);
  }
  if (!unknown.empty()) {
    fail(Fault::kInvalid, "the static names are of another model, which lacks {}",
         quote_some(unknown));
  }
  for (const auto& [name, unused] : unmatched) unknown.push_back(name);
  if (!unknown.empty()) {
    fail(Fault::kInvalid, "the static names are of another model, which also has {}",
         quote_some(unknown));
  }
}

// The keys are those of AutoTrainer: a layer's and an optimizer's state_dict, under two keys.
std::vector<Keyed> nested_tensors(const Outline& outline, const StaticNames& names) {
  check_same_weights(outline, names);
  std::vector<Keyed> all;
  std::set<std::string> keys;  // Tied weights have one static name.
  const auto add = [&](Keyed tensor) {
    if (keys.insert(tensor.key).second) all.push_back(std::move(tensor));
  };
  for (const Outline::Tensor& t : outline.weights) add({t, {"model", t.parameter}});
  std::map<std::string, std::string> owners = names.parameters;
  for (const Outline::Tensor& t : wider_masters(outline)) {
    add({t, {"optimizer", "master_weights", names.parameters.at(t.parameter)}});
    owners.at(t.parameter) += "_fp32_master_0";
  }
  for (const Outline::Tensor& t : outline.opt_states)
    add({t, {"optimizer", owners.at(t.parameter) + "_" + t.accumulator}});
  return all;
}

std::string data_name(size_t number) { return fmt::format("{}_0.distcp", number); }

Output data_file(std::string name, std::span<const Keyed> tensors, const Outline& outline) {
  Pickler pickler(outline.sources);
  pickle::Writer& out = pickler.out();
  out.dict([&] {
    for (const Keyed& tensor : tensors) {
      out.string(tensor.key);
      pickler.array(tensor.key, tensor.item, tensor.dtype);
    }
    if (!outline.static_names) return;
    out.string(kNameTable);  // paddle.load makes tensors only of the arrays that are listed here.
    out.dict([&] {
      for (const Keyed& tensor : tensors) {
        out.string(tensor.key);
        out.string(tensor.path[0] == "model" ? outline.static_names->parameters.at(tensor.parameter)
                                             : tensor.path.back());
      }
    });
  });
  return std::move(pickler).finish(std::move(name));
}

class MetadataWriter {
 public:
  MetadataWriter(const std::vector<std::span<Keyed>>& runs, bool flex_checkpoint)
      : runs_(runs),
        module_(flex_checkpoint ? "paddle.distributed.flex_checkpoint.dcp.metadata"
                                : "paddle.distributed.checkpoint.metadata") {}

  std::string finish() && {
    object("Metadata", [&] {
      table("state_dict_metadata", [&](const Keyed& tensor, size_t) {
        out_.string(tensor.key);
        out_.list([&] { object("LocalTensorMetadata", [&] { chunk(tensor, true); }); });
      });
      table("storage_metadata", [&](const Keyed& tensor, size_t file) {
        object("LocalTensorIndex", [&] { chunk(tensor, false); });
        out_.string(data_name(file));
      });
      table("flat_mapping", [&](const Keyed& tensor, size_t) {
        out_.string(tensor.key);
        out_.tuple([&] {
          for (const std::string& part : tensor.path) out_.string(part);
        });
      });
    });
    return std::move(out_).finish();
  }

 private:
  void object(std::string_view name, const pickle::Writer::Contents& fields) {
    out_.instance(module_, name, [&] { out_.dict(fields); });
  }

  void table(std::string_view field, const std::function<void(const Keyed&, size_t file)>& row) {
    out_.string(field);
    out_.dict([&] {
      for (size_t file = 0; file < runs_.size(); ++file) {
        for (const Keyed& tensor : runs_[file]) row(tensor, file);
      }
    });
  }

  void chunk(const Keyed& tensor, bool with_type) {
    const Dims& shape = tensor.item.spec->shape;
    out_.string(with_type ? "dtype" : "tensor_key");
    out_.string(with_type ? std::string(name_of(tensor.dtype)) : tensor.key);
    out_.string("global_offset");
    out_.numbers(Box::whole(shape).offset);
    out_.string("local_shape");
    out_.numbers(shape);
    out_.string("is_flattened");
    out_.boolean(false);
    out_.string("flattened_range");
    out_.none();
    out_.string(with_type ? "global_shape" : "replica_id");
    with_type ? out_.numbers(shape) : out_.none();
  }

  const std::vector<std::span<Keyed>>& runs_;
  std::string_view module_;
  pickle::Writer out_{4};
};

}  // namespace

void write_unified(const Conversion& conversion) {
  FolderOutput folder_output(conversion);
  Outline outline = outline_of(conversion);
  OrderedJson index = OrderedJson::object();
  // An adapter is written as an adapter.
  for (const auto& [config, type] :
       {std::pair{"lora_config.json", "lora"}, {"prefix_config.json", "ptuning"}}) {
    const std::string path = join_path(conversion.source->path, config);
    if (!conversion.store->status(path)) continue;
    index["type"] = type;
    outline.companions.push_back(text_file(config, read_small_file(*conversion.store, path)));
  }
  if (index.empty()) refuse_adapter_with_base(conversion, outline);
  std::vector<Output> files;
  add_stem(conversion, outline, kMasters, outline.masters, OrderedJson::object(), files);
  add_stem(conversion, outline, kOptStates, outline.opt_states,
           {{"master_weights", !outline.masters.empty()}}, files);
  add_stem(conversion, outline, index.empty() ? kWeights : kAdapter, outline.weights, index, files);
  publish(folder_output, outline, files, [](const std::string& name) {
    return name.starts_with("rng_state") ||
           std::ranges::any_of(
               std::array{kWeights, kAdapter, kOptStates, kMasters}, [&](const hf::Naming& naming) {
                 return naming.has(name) || place_in(name, naming.stem, naming.suffix);
               });
  });
}

void write_distributed(const Conversion& conversion) {
  // Paddle reads a file whole, into memory.
  constexpr int64_t kUsualFileSize = 2'000'000'000;
  FolderOutput folder_output(conversion);
  const Outline outline = outline_of(conversion);
  const std::optional<StaticNames>& names = outline.static_names;
  std::vector<Keyed> tensors = names ? nested_tensors(outline, *names) : flat_tensors(outline);
  const std::string inner = names ? fmt::format("{}/", kTrainerFolder) : "";
  const auto runs = runs_of(tensors, conversion.max_shard_size.value_or(kUsualFileSize));
  std::vector<Output> files;
  files.reserve(runs.size());
  for (const std::span<Keyed> run : runs)
    files.push_back(data_file(inner + data_name(files.size()), run, outline));
  files.push_back(text_file(inner + "0.metadata",
                            MetadataWriter(runs, !names || names->flex_checkpoint).finish()));
  // The trainer would take up the random state of the checkpoint that this one replaces.
  publish(folder_output, outline, files, [&](const std::string& name) {
    return is_distributed_name(name) || (names && name.starts_with("rng_state"));
  });
}

}  // namespace shardkeep::paddle
