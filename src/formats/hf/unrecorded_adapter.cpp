#include "formats/hf/unrecorded_adapter.h"

#include "catalog/ingredient.h"
#include "formats/hf/base_model.h"
#include "formats/hf/config.h"
#include "tensor/views.h"

namespace shardkeep::hf {
namespace {

std::optional<Checkpoint> open_named_base(const Conversion& conversion, const Adapter& adapter) {
  const std::string folder = folder_of_base(*conversion.store, adapter.config, conversion.io);
  std::optional<Checkpoint> base;
  // The hub's cache may have only some of a model's files.
  if (!folder.empty())
    capture_error([&] { base = open(conversion.store, folder, {.is_folder = true}); });
  return base;
}

// The last two parts of a name, which files and state_dicts have in common.
std::string_view ending_of(std::string_view name) {
  name.remove_prefix(kModel.size());
  return name.substr(name.rfind('.', name.rfind('.') - 1) + 1);
}

// The size of the vocabulary in `trained`, or 0 if it is the base's. Returns nothing if that cannot
// be told.
std::optional<int64_t> resized_vocabulary(Store& store, const Checkpoint& base,
                                          const std::vector<Entry>& trained) {
  const Config config(store, base, "");
  if (!config.is_found()) return std::nullopt;
  const int64_t vocabulary = config.vocabulary();
  std::optional<int64_t> size;
  if (vocabulary == 0) size = 0;  // It has none, or names it otherwise. So any table counts.
  for (const Entry& table : base.catalog.entries()) {
    if (!table.name.starts_with(kModel) || !is_table(table)) continue;
    const int64_t rows = table.spec().shape[0];
    if (vocabulary > 0 && rows != vocabulary) continue;
    for (const Entry& own : trained) {
      if (!is_table(own) || ending_of(own.name) != ending_of(table.name)) continue;
      if (own.spec().shape[0] != rows) return own.spec().shape[0];
      size = 0;
    }
  }
  return size;
}

// A config that names no base is that of a model which began from random weights.
void add_resized_embeddings(const Conversion& conversion, const std::optional<Checkpoint>& base,
                            const std::vector<Entry>& weights, AdaptedModel& model) {
  Adapter& adapter = model.adapters[0];
  const std::string name = base_named_in(adapter.config);
  if (name.empty()) return;
  const auto tokens =
      base ? resized_vocabulary(*conversion.store, *base, model.base) : std::nullopt;
  if (tokens) {
    if (*tokens > 0) add_embeddings(adapter, weights, *tokens);
    return;
  }
  const size_t count = adapter.weights.size();
  for (const Entry& weight : model.base) {
    if (is_table(weight)) add_embeddings(adapter, weights, weight.spec().shape[0]);
  }
  if (adapter.weights.size() == count) return;
  conversion.log(Level::kInfo, fmt::format("{} is not at hand, so the adapter has the embeddings "
                                           "too, and any head, in case they were resized",
                                           quote(name)));
}

// Whether `own` is what loading `stored` gives, in any dtype. A step of training changes all rows
// of a layer's matrix, so a few will do. It need not change all of an embedding.
bool is_loaded_from(const Entry& own, const Entry& stored, Deriver& deriver) {
  constexpr int64_t kRows = 8;
  const Dims& shape = own.spec().shape;
  const auto part_of = [&](const Item& item) {
    if (shape.size() != 2 || !is_in_numbered_layer(own.name)) return item;
    return joined({{item, 0, std::min(kRows, shape[0])}}, 0);
  };
  const std::array dtypes = {own.spec().dtype, DType::kBFloat16, DType::kFloat16};
  return std::ranges::any_of(dtypes, [&](DType dtype) {
    const Item loaded = deriver.in_dtype(own.name, part_of(stored.item), dtype);
    return deriver.are_equal({part_of(own.item), deriver.in_dtype(own.name, loaded, dtypes[0])});
  });
}

// Those of `others` that the base's files have with other values.
std::vector<std::string> changed_among(const std::vector<Entry>& others, const AdaptedModel& model,
                                       Checkpoint source, const Checkpoint& base) {
  std::set<Identity> compared;
  for (const Entry& weight : others) {
    // PiSSA and its like change an adapted weight anew at each load, and a module that the adapter
    // replaces may have been new.
    if (!weight.name.ends_with(".base_layer.weight") &&
        weight.name.find(".original_module.") == std::string::npos)
      compared.insert(identity_of(weight.item));
  }
  const Catalog files(add_ingredient(source, base));
  Deriver deriver(source.sources);
  const auto is_plain = [](const Spec& spec) {
    return spec.kind == Kind::kTensor && is_float(spec.dtype) && size_of(spec.dtype) > 1;
  };
  std::vector<std::string> changed;
  for (const Entry& own : model.base) {
    const Entry* stored = files.find(own.name);
    if (stored == nullptr)  // The files may be those of the model without its head.
      stored = files.find(std::string(kModel) + own.name.substr(own.name.find('.') + 1));
    if (stored != nullptr && compared.contains(identity_of(own.item)) && is_plain(own.spec()) &&
        is_plain(stored->spec()) && stored->spec().shape == own.spec().shape &&
        !is_loaded_from(own, *stored, deriver))
      changed.push_back(own.name);
  }
  return changed;
}

// Those of `others` for which the optimizer has a tensor of the same shape. Where it does not name
// its parameters, a shape that no weight of the adapter accounts for stands for all that have it.
std::vector<std::string> trained_among(const std::vector<Entry>& others, const Adapter& adapter,
                                       const Catalog& source) {
  constexpr std::string_view kOptimizer = "optimizer/";
  std::map<std::string, std::set<std::string>> shapes;  // Of each parameter's state.
  for (const Entry& state : source.entries()) {
    if (!state.name.starts_with(kOptimizer) || state.spec().kind != Kind::kTensor) continue;
    const std::string key(top_level_key(std::string_view(state.name).substr(kOptimizer.size())));
    if (!state.spec().shape.empty()) shapes[key].insert(to_string(state.spec().shape));
  }
  std::map<std::string, int64_t> unnamed;
  for (const auto& [key, own] : shapes) {
    // Factored state, as Adafactor's, does not show the parameter's shape.
    if (key.starts_with('@') && own.size() == 1) ++unnamed[*own.begin()];
  }
  for (const Entry& weight : adapter.weights) --unnamed[to_string(weight.spec().shape)];
  std::vector<std::string> names;
  for (const Entry& weight : others) {
    const std::string shape = to_string(weight.spec().shape);
    if (shapes[weight.name.substr(kModel.size())].contains(shape) || unnamed[shape] > 0)
      names.push_back(weight.name);
  }
  return names;
}

}  // namespace

std::vector<std::string> complete_unrecorded(const Conversion& conversion,
                                             const std::vector<Entry>& weights,
                                             AdaptedModel& model) {
  const auto base = open_named_base(conversion, model.adapters[0]);
  add_resized_embeddings(conversion, base, weights, model);
  const std::vector<Entry> others = weights_outside(model.adapters[0], weights);
  std::vector<std::string> names;
  if (base) {
    names = changed_among(others, model, *conversion.source, *base);
  } else {
    conversion.log(Level::kWarning,
                   "the adapter's config names no base model that is at hand, so nothing shows "
                   "whether other weights were trained or resized. If any were, put the base's "
                   "folder into its base_model_name_or_path, or pass --merge-adapter");
  }
  return names.empty() ? trained_among(others, model.adapters[0], conversion.source->catalog)
                       : names;
}

}  // namespace shardkeep::hf
