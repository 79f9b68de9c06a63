#include "formats/hf/lora.h"

#include "base/text.h"
#include "engine/low_rank.h"
#include "formats/hf/lora_targets.h"
#include "formats/hf/names.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep::hf {
namespace {

constexpr const char* kFromAdapter = "from the adapter";

class LoraMerger : LoraTargets {
 public:
  LoraMerger(std::vector<Entry> base, const std::vector<Entry>& adapter, std::string_view config,
             Deriver& deriver, std::optional<DType> wanted)
      : LoraTargets(base, adapter, config),
        entries_(std::move(base)),
        deriver_(deriver),
        adder_(deriver),
        wanted_(wanted) {
    std::map<Identity, std::vector<std::string>> groups;
    for (const auto& [key, place] : places_)
      groups[identity_of(entries_[place].item)].push_back(key);
    for (auto& [content, keys] : groups) {
      if (keys.size() == 1) continue;
      std::ranges::sort(keys, {}, [&](const std::string& key) { return places_.at(key); });
      for (const std::string& key : keys) ties_[key] = keys;
    }
  }

  std::vector<Entry> run(bool base_is_original) && {
    if (base_is_original) config_.check_base_is_unchanged();
    // The model that was trained may have all but the saved modules merged into it already.
    if (base_is_original && tensors_.layers.empty())
      fail(Fault::kInvalid, "the adapter has no lora_A or lora_B to merge");
    check_targets();
    check_saved_modules();
    replace_whole_tensors();
    if (config_.has_tokens() && tensors_.tokens.empty() && !tensors_.layers.empty())
      fail(Fault::kInvalid, "the adapter lacks the rows that its trainable_token_indices name");
    std::erase_if(tensors_.tokens, [&](const auto& own) { return repeats_tokens(own.first); });
    for (const auto& [module, rows] : tensors_.tokens) replace_tokens(module, rows);
    for (auto layer = tensors_.layers.begin(); layer != tensors_.layers.end();
         layer = tensors_.layers.upper_bound(layer->first)) {
      const std::vector<std::string> parameters = parameters_of(layer->first);
      parameters.empty() ? merge_layer(layer->second) : merge_parameters(layer->first, parameters);
    }
    update_ties();
    return std::move(entries_);
  }

 private:
  Entry& entry_of(const std::string& key) { return entries_[places_.at(key)]; }
  const Dims& shape_of(const std::string& key) const {
    return entries_[places_.at(key)].spec().shape;
  }
  // The keys that were one tensor with `key` in the base, itself included.
  std::vector<std::string> ties_of(const std::string& key) const {
    return ties_.contains(key) ? ties_.at(key) : std::vector{key};
  }

  void check_targets() const {
    const std::vector<std::string> keys = missing();
    if (keys.empty()) return;
    if (const std::string module = parent_module(keys[0]); has(module + ".in_proj_weight"))
      fail(Fault::kInvalid, "{} is a MultiheadAttention, whose LoRA is not merged", quote(module));
    fail(Fault::kInvalid, "the adapter changes {}, which the base lacks. Is it the adapter's base?",
         quote_some(keys));
  }

  // A head that is tied to a saved embedding need not be there itself.
  void check_saved_modules() const {
    for (const auto& [key, place] : places_) {
      const std::string module(config_.saved_module_of(key));
      if (!config_.surely_saves(module) || (config_.ensures_ties() && ties_.contains(key)))
        continue;
      const auto saved = tensors_.whole.lower_bound(module + '.');
      if (saved == tensors_.whole.end() || !saved->first.starts_with(module + '.'))
        fail(Fault::kInvalid, "the adapter lacks {}, which its modules_to_save name",
             quote(module));
    }
  }

  // The dtype of the tensor once it is changed.
  DType dtype_for(const std::string& key) {
    const Spec& spec = entry_of(key).spec();
    if (!is_half(spec.dtype) && spec.dtype != DType::kFloat32) {
      fail(Fault::kInvalid,
           "the base's {} is {}, and an adapter is merged only into float32, bfloat16 or float16. "
           "If the base is quantized, give the one that is not",
           quote(key), to_string(spec));
    }
    return wanted_.value_or(spec.dtype) == spec.dtype ? spec.dtype : DType::kFloat32;
  }

  // Nothing that the entry knew of its old content holds any longer.
  void change(const std::string& key, Item item, const std::string& event) {
    Entry& entry = entry_of(key);
    Spec spec = entry.spec();
    spec.scope = Scope::kShared;
    spec.dtype = item.spec->dtype;
    spec.shape = item.spec->shape;
    item.spec = std::make_shared<const Spec>(std::move(spec));
    entry.item = std::move(item);
    entry.of_rank = nullptr;
    entry.as_saved.reset();
    entry.copies = nullptr;
    entry.add_history(event);
  }

  // Only the rows may differ, or the length of a single row, as for a vocabulary that has grown.
  Item as_replacement(const std::string& key, const Item& item) {
    const Spec& old = entry_of(key).spec();
    Dims shape = item.spec->shape;
    if (!shape.empty() && shape.size() == old.shape.size() && volume(shape) > 0) {
      const bool is_bias = shape.size() == 2 && shape[0] == 1 && key.ends_with("bias");
      shape[is_bias ? 1 : 0] = old.shape[is_bias ? 1 : 0];
    }
    const bool are_floats = is_float(old.dtype) && is_float(item.spec->dtype);
    if (shape != old.shape || (!are_floats && old.dtype != item.spec->dtype)) {
      fail(Fault::kInvalid, "the adapter's {} is {}, but the base's is {}", quote(key),
           to_string(*item.spec), to_string(old));
    }
    return are_floats ? deriver_.in_dtype(key, item, dtype_for(key)) : item;
  }

  // PEFT loads a tensor into the base's own, and so into all that are tied to it. A module that it
  // saves is a copy instead, which is tied to nothing.
  void replace_whole_tensors() {
    const std::string event = kFromAdapter;
    const auto load_ties = [&](const std::string& key, const Item& item) {
      for (const std::string& tied : ties_of(key)) {
        if (!tensors_.whole.contains(tied)) change(tied, item, event);
      }
    };
    for (const auto& [key, item] : tensors_.originals) {
      if (ties_.contains(key)) load_ties(key, as_replacement(key, item));
    }
    for (const auto& [key, stored] : tensors_.whole) {
      if (!has(key)) {
        const auto attachments = entries_[places_.begin()->second].attachments;
        entries_.push_back({.name = name_in_model(key), .item = stored, .history = event});
        entries_.back().attachments = attachments;
        continue;
      }
      const Item item = as_replacement(key, stored);
      change(key, item, event);
      if (config_.saved_module_of(key).empty() ||
          (config_.ensures_ties() && ties_of(key)[0] == key))
        load_ties(key, item);
    }
    // A file holds a tied tensor once for each name.
    for (const auto& [key, keys] : ties_) {
      const auto first = tensors_.whole.find(keys[0]);
      const auto own = tensors_.whole.find(key);
      if (first != own && first != tensors_.whole.end() && own != tensors_.whole.end() &&
          deriver_.are_equal({first->second, own->second}))
        entry_of(key).item = entry_of(keys[0]).item;
    }
  }

  // A head that is saved as an embedding layer has the tokens of the input embedding once more.
  bool repeats_tokens(const std::string& module) const {
    const std::string first = parent_module(ties_of(module + ".weight")[0]);
    if (first == module || !tensors_.tokens.contains(first)) return false;
    const std::vector<int64_t>* own = config_.tokens_of(module);
    const std::vector<int64_t>* shared = config_.tokens_of(first);
    return (own == nullptr || (shared != nullptr && *own == *shared)) &&
           deriver_.are_equal({tensors_.tokens.at(first), tensors_.tokens.at(module)});
  }

  void replace_tokens(const std::string& module, const Item& rows) {
    const std::string key = module + ".weight";
    const Item old = entry_of(key).item;
    const Dims& shape = old.spec->shape;
    const std::vector<int64_t>* tokens = config_.tokens_of(module);
    if (tokens == nullptr || shape.size() != 2 ||
        rows.spec->shape != Dims{std::ssize(*tokens), shape[1]} ||
        std::ranges::any_of(*tokens, [&](int64_t row) { return row < 0 || row >= shape[0]; })) {
      fail(Fault::kInvalid,
           "the adapter's trained tokens of {}, {}, do not fit its trainable_token_indices and the "
           "weight, {}",
           quote(module), to_string(rows.spec->shape), to_string(shape));
    }
    const Item kept = deriver_.in_dtype(key, old, dtype_for(key));
    const Item trained = deriver_.in_dtype(key, rows, dtype_for(key));
    std::map<int64_t, int64_t> by_token;
    for (size_t i = 0; i < tokens->size(); ++i) by_token[(*tokens)[i]] = static_cast<int64_t>(i);
    std::vector<Slab> slabs;
    int64_t next = 0;
    for (const auto& [token, row] : by_token) {
      slabs.insert(slabs.end(), {{kept, next, token - next}, {trained, row, 1}});
      next = token + 1;
    }
    slabs.push_back({kept, next, shape[0] - next});
    const Item item = joined(slabs, 0);
    // A head that is tied to the input embedding shares its tokens, unless it has its own.
    for (const std::string& tied : ties_of(key)[0] == key ? ties_of(key) : std::vector{key}) {
      const std::string other = parent_module(tied);
      if (tied != key && tensors_.tokens.contains(other)) continue;
      if (tensors_.layers.contains(other) || !entry_of(tied).item.same_as(old)) {
        fail(Fault::kInvalid,
             "the adapter trains single tokens of {}, and changes it otherwise too", quote(other));
      }
      change(tied, item, count_of(std::ssize(by_token), "token") + " from the adapter");
    }
  }

  [[noreturn]] void refuse_shapes(const LoraLayer& layer, const std::string& key,
                                  int64_t rank) const {
    const Dims& shape = shape_of(key);
    fail(Fault::kInvalid,
         "the adapter's lora_A {} and lora_B {} do not fit {} {} at the config's rank of {}. Is it "
         "the adapter's base?{}",
         to_string(layer.a.spec->shape), to_string(layer.b.spec->shape), quote(key),
         to_string(shape), rank,
         layer.a.spec->shape.size() > 2 ? " A convolution in groups cannot be merged." : "");
  }

  void check_parts(const LoraLayer& layer) const {
    const auto check = [&](bool is_there, bool is_set, const char* part, const char* setting) {
      if (is_there == is_set) return;
      fail(Fault::kInvalid, "the adapter {} {} for {}, but its config has {} {}",
           is_there ? "has a" : "has no", part, quote(layer.module), setting, is_set);
    };
    check(layer.magnitude.spec != nullptr, config_.uses_dora(), "magnitude vector", "use_dora");
    check(layer.bias.spec != nullptr, config_.has_lora_bias(), "bias of lora_B", "lora_bias");
  }

  // PEFT's lora_A is [rank, inputs], and its lora_B [outputs, rank].
  static LowRank product_of(const Item& a, const Item& b, bool is_transposed, float scale) {
    return is_transposed ? LowRank{transposed(a), transposed(b), scale} : LowRank{b, a, scale};
  }

  static std::string event_of(const LowRank& change) {
    return fmt::format("merged with {} of rank {}, scaled by {}", change.lengths ? "DoRA" : "LoRA",
                       change.right.spec->shape[0], change.scale);
  }

  // A linear layer, an embedding or a convolution.
  void merge_layer(const LoraLayer& layer) {
    const std::string key = layer.module + ".weight";
    const DType dtype = dtype_for(key);
    const Dims shape = shape_of(key);
    const int64_t rank = config_.rank_of(layer.module);
    const auto fits = [&](Dims as_linear) {
      Dims b = Dims::filled(as_linear.size(), 1);
      b[0] = std::exchange(as_linear[0], rank);
      b[1] = rank;
      return layer.a.spec->shape == as_linear && layer.b.spec->shape == b;
    };
    const bool fits_plain = shape.size() >= 2 && !layer.is_embedding && fits(shape);
    const bool fits_transposed = shape.size() == 2 && fits({shape[1], shape[0]});
    if (!fits_plain && !fits_transposed) refuse_shapes(layer, key, rank);
    check_parts(layer);
    const bool is_transposed = fits_transposed && (!fits_plain || is_conv1d(layer.module));
    const int64_t outputs = layer.b.spec->shape[0];
    // A layer that the base has the other way round is not the adapter's.
    if (const std::string bias = layer.module + ".bias";
        !layer.is_embedding && (has(bias) ? shape_of(bias) != Dims{outputs} : is_transposed))
      refuse_shapes(layer, key, rank);
    for (const auto& vector : {layer.magnitude, layer.bias}) {
      if (vector.spec && volume(vector.spec->shape) != outputs) refuse_shapes(layer, key, rank);
    }
    LowRank product = product_of(reshaped(layer.a, {rank, volume(layer.a.spec->shape) / rank}),
                                 reshaped(layer.b, {outputs, rank}), is_transposed,
                                 config_.scale_of(layer.module));
    if (layer.magnitude.spec) product.lengths = layer.magnitude;
    product.scales_columns = is_transposed;
    change(key, sum_of(key, product, dtype), event_of(product));
    if (layer.bias.spec) merge_bias(layer, product.scale);
  }

  // Tied weights stay tied if their adapters are the same, as with `ensure_weight_tying`.
  Item sum_of(const std::string& key, const LowRank& product, DType dtype) {
    const Item weight = entry_of(key).item;
    if (!ties_.contains(key) || product.lengths) return adder_.add(key, weight, product, dtype);
    for (const auto& [before, earlier, sum] : tied_sums_) {
      if (before.same_as(weight) && earlier.scale == product.scale &&
          deriver_.are_equal({earlier.left, product.left}) &&
          deriver_.are_equal({earlier.right, product.right}))
        return sum;
    }
    tied_sums_.push_back({weight, product, adder_.add(key, weight, product, dtype)});
    return tied_sums_.back().sum;
  }

  void merge_bias(const LoraLayer& layer, float scale) {
    const std::string key = layer.module + ".bias";
    if (!has(key)) {
      fail(Fault::kInvalid, "the adapter has lora_bias, but {} has no bias to merge that into",
           quote(layer.module));
    }
    constexpr float kOne = 1;
    const Item one = deriver_.constant(tensor_spec(DType::kFloat32, {1, 1}),
                                       {reinterpret_cast<const char*>(&kOne), sizeof kOne});
    const LowRank product{one, reshaped(layer.bias, {1, shape_of(key)[0]}), scale};
    change(key, adder_.add(key, entry_of(key).item, product, dtype_for(key)),
           fmt::format("merged with the bias of lora_B, scaled by {}", scale));
  }

  // Whether `layer` fits a matrix or a stack of them, taken as [outputs, inputs] or the other way.
  bool fits_parameter(const LoraLayer& layer, const std::string& key, bool is_transposed) const {
    const Dims& shape = shape_of(key);
    if (shape.size() != 3 && (shape.size() != 2 || is_transposed)) return false;
    const int64_t ranks = checked_mul(config_.rank_of(key), shape.size() == 3 ? shape[0] : 1);
    int64_t outputs = shape[shape.size() - 2];
    int64_t inputs = shape.back();
    if (is_transposed) std::swap(outputs, inputs);
    return ranks > 0 && layer.a.spec->shape == Dims{ranks, inputs} &&
           layer.b.spec->shape == Dims{outputs, ranks};
  }

  // PEFT nests one wrapper for each parameter, and names none of them. Which way round it takes a
  // stack of experts depends on its version and on the module's class. The shapes tell both.
  void merge_parameters(const std::string& module, const std::vector<std::string>& keys) {
    const auto [first, last] = tensors_.layers.equal_range(module);
    std::vector<std::map<std::string, const LoraLayer*>> readings;
    bool is_transposed = false;
    for (const bool transposes : {false, true}) {
      std::map<std::string, const LoraLayer*> reading;
      size_t fitting = 0;
      for (const auto& [name, layer] : std::ranges::subrange(first, last)) {
        for (const std::string& key : keys) {
          if (!fits_parameter(layer, key, transposes && shape_of(key).size() == 3)) continue;
          reading[key] = &layer;
          ++fitting;
        }
      }
      if (reading.size() != keys.size()) continue;
      const bool has_stacks =
          std::ranges::any_of(keys, [&](const auto& key) { return shape_of(key).size() == 3; });
      if (transposes && !has_stacks) continue;
      readings.insert(readings.end(), fitting > keys.size() ? 2 : 1, reading);
      is_transposed = transposes;
    }
    if (readings.empty()) refuse_shapes(first->second, keys[0], config_.rank_of(keys[0]));
    if (readings.size() > 1) {
      fail(Fault::kInvalid,
           "the adapter's shapes fit {} in more than one way, and its files do not say which is "
           "meant. Merge it with PEFT",
           quote_some(keys));
    }
    for (const auto& [key, layer] : readings[0]) merge_parameter(key, *layer, is_transposed);
  }

  void merge_parameter(const std::string& key, const LoraLayer& layer, bool is_transposed) {
    check_parts(layer);
    const Item weight = entry_of(key).item;
    LowRank product{layer.b, layer.a, config_.scale_of(key)};
    if (weight.spec->shape.size() == 2)
      return change(key, sum_of(key, product, dtype_for(key)), event_of(product));
    // The experts follow each other in the rows of lora_A, and alternate in the columns of lora_B.
    const int64_t count = weight.spec->shape[0];
    const int64_t rank = config_.rank_of(key);
    const int64_t outputs = layer.b.spec->shape[0];
    const Item all_b = transposed(reshaped(layer.b, {outputs * rank, count}));
    std::vector<Item> experts;
    for (int64_t expert = 0; expert < count; ++expert) {
      product = product_of(joined({{layer.a, expert * rank, rank}}, 0),
                           reshaped(unstacked(all_b, expert), {outputs, rank}), is_transposed,
                           product.scale);
      experts.push_back(adder_.add(key, unstacked(weight, expert), product, dtype_for(key)));
    }
    change(key, stacked(experts), event_of(product));
  }

  void update_ties() {
    for (const auto& [key, keys] : ties_) {
      Entry& entry = entry_of(key);
      const auto first = std::ranges::find_if(
          keys, [&](const std::string& other) { return entry_of(other).item.same_as(entry.item); });
      entry.tied_to = *first == key ? "" : entry_of(*first).name;
      if (*first == key && key != keys[0]) entry.add_history("no longer tied to " + keys[0]);
    }
  }

  struct TiedSum {
    Item weight;
    LowRank product;
    Item sum;
  };

  std::vector<Entry> entries_;
  Deriver& deriver_;
  LowRankAdder adder_;
  std::optional<DType> wanted_;
  std::map<std::string, std::vector<std::string>> ties_;  // Only of keys that have any.
  std::vector<TiedSum> tied_sums_;
};

}  // namespace

std::vector<Entry> merge_lora(std::vector<Entry> base, const std::vector<Entry>& adapter,
                              std::string_view adapter_config, bool base_is_original,
                              Deriver& deriver, std::optional<DType> wanted) {
  return LoraMerger(std::move(base), adapter, adapter_config, deriver, wanted)
      .run(base_is_original);
}

bool adapter_fits(const std::vector<Entry>& base, const std::vector<Entry>& adapter,
                  std::string_view adapter_config) {
  return LoraTargets(base, adapter, adapter_config).missing().empty();
}

bool is_from_adapter(const Entry& entry) { return entry.history.ends_with(kFromAdapter); }

}  // namespace shardkeep::hf
