#include "catalog/quantization.h"

#include <unordered_map>

#include "base/json.h"

namespace shardkeep {
namespace {

constexpr int64_t kMxBlock = 32;
constexpr std::string_view kWeightLeaf = "weight";
constexpr std::string_view kBlocksSuffix = "_blocks";

// The last word of a name, and what comes before it, with the separator.
std::string_view leaf_of(std::string_view name) { return name.substr(name.find_last_of("/.") + 1); }
std::string module_of(std::string_view name) {
  return std::string(name.substr(0, name.size() - leaf_of(name).size()));
}

// What a `quantization_config` says.
struct Method {
  explicit Method(const std::string& quantization) {
    const auto json = json_object_in(quantization);
    if (!json) return;
    const OrderedJson given = json->value("quant_method", OrderedJson());
    name = given.is_string() ? given.get<std::string>() : "unnamed";
    // The default is that of transformers.
    const OrderedJson size = json->value("weight_block_size", OrderedJson{128, 128});
    is_undivided = size.is_null();
    const auto is_count = [](const OrderedJson& number) {
      return number.is_number_integer() && number.get<int64_t>() > 0;
    };
    if (size.is_array() && size.size() == 2 && std::ranges::all_of(size, is_count))
      block = {size[0].get<int64_t>(), size[1].get<int64_t>()};
  }

  bool is_fp8() const { return name == "fp8" || name == "mxfp8"; }
  bool is_known() const { return is_fp8() || name == "mxfp4"; }

  std::string name;           // Empty without a config.
  Dims block;                 // Rows and columns. Empty if it gives none.
  bool is_undivided = false;  // It says that there are no blocks, and so no partial ones.
};

// The block that `count` scales of `size` numbers must have. Nothing if several sizes would do.
std::optional<int64_t> only_block(int64_t size, int64_t count, bool is_undivided) {
  if (count < 1 || count > size) return std::nullopt;
  const int64_t least = ceil_div(size, count);
  if (count == 1 || (is_undivided && size % count == 0)) return least;
  const bool is_only = ceil_div(size, least) == count && ceil_div(size, least + 1) < count;
  return is_only ? std::optional(least) : std::nullopt;
}

// How many numbers share a scale, in each dimension. Nothing unless that is certain.
std::optional<Dims> block_of(const Spec& codes, const Dims& grid, const Method& method) {
  const bool is_4_bit = !is_float(codes.dtype);
  Dims shape = codes.shape;
  if (is_4_bit) shape.back() *= 2;
  if (volume(grid) == 1 && !is_4_bit) return shape;
  const size_t rows = shape.size() - 2;
  const size_t columns = rows + 1;
  if (grid.size() < rows || !std::equal(grid.begin(), grid.begin() + rows, shape.begin()))
    return std::nullopt;
  Dims block = Dims::filled(shape.size(), 1);
  const auto with = [&](int64_t height, int64_t width) {
    block[rows] = height;
    block[columns] = width;
    return block;
  };
  const auto fits = [&](int64_t height, int64_t width) {
    return grid.size() == shape.size() && ceil_div(shape[rows], height) == grid[rows] &&
           ceil_div(shape[columns], width) == grid[columns];
  };
  if (is_4_bit) return fits(1, kMxBlock) ? std::optional(with(1, kMxBlock)) : std::nullopt;
  if (grid.size() == rows) return with(shape[rows], shape[columns]);
  if (grid.size() != shape.size()) return std::nullopt;
  if (!method.block.empty() && fits(method.block[0], method.block[1]))
    return with(method.block[0], method.block[1]);
  const auto height = only_block(shape[rows], grid[rows], method.is_undivided);
  const auto width = only_block(shape[columns], grid[columns], method.is_undivided);
  return height && width ? std::optional(with(*height, *width)) : std::nullopt;
}

class WeightFinder {
 public:
  explicit WeightFinder(const Checkpoint& checkpoint)
      : catalog_(checkpoint.catalog), method_(checkpoint.quantization) {
    for (const Entry& entry : catalog_.entries()) {
      if (!is_scale(entry)) continue;
      std::string module = module_of(entry.name);
      if (module.ends_with(kStateWord)) module.resize(module.size() - kStateWord.size());
      scales_[module].push_back(&entry);
    }
  }

  std::optional<QuantizedWeight> find(const Entry& entry) const {
    // bitsandbytes names a weight's scales below it, and may store its codes under any dtype.
    const bool has_scales_below = !method_.name.empty() && scales_.contains(entry.name + ".");
    if ((!may_hold_codes(entry.spec()) && !has_scales_below) || is_scale(entry))
      return std::nullopt;
    std::optional<QuantizedWeight> weight = in_blocks(entry);
    if (!weight) weight = in_mxfp4(entry);
    if (!weight) return in_other_scheme(entry);
    const auto differs = [](const Entry* one) {
      return (one->copies || one->of_rank) && !one->is_chosen;
    };
    if (differs(&entry) || differs(weight->scales[0]))
      weight->obstacle = "it or its scales differ among ranks";
    return weight;
  }

 private:
  static constexpr std::string_view kStateWord = "quant_state.";

  const Entry* factors_named(const std::string& name) const {
    const Entry* entry = catalog_.find(name);
    if (entry == nullptr || entry->spec().kind != Kind::kTensor) return nullptr;
    return is_float(entry->spec().dtype) || entry->spec().dtype == DType::kUInt8 ? entry : nullptr;
  }

  std::optional<QuantizedWeight> in_blocks(const Entry& entry) const {
    const Spec& spec = entry.spec();
    const bool is_4_bit = spec.dtype == DType::kFloat4E2M1Packed || spec.dtype == DType::kInt8;
    // Only the config tells pairs of 4-bit floats from integers.
    const bool suits = method_.is_fp8() ? is_8_bit_float(spec) || is_4_bit
                                        : is_8_bit_float(spec) && method_.name.empty();
    if (!suits || spec.shape.size() < 2 || volume(spec.shape) == 0) return std::nullopt;
    const bool is_weight = leaf_of(entry.name) == kWeightLeaf;
    const std::string stem = is_weight ? module_of(entry.name) : entry.name + "_";
    const Entry* factors = factors_named(entry.name + "_scale_inv");
    if (method_.is_fp8() && is_weight) {
      for (const char* leaf : {"scale", "qscale_weight", "weight_scale"}) {
        if (factors == nullptr) factors = factors_named(stem + leaf);
      }
    }
    if (factors == nullptr) return std::nullopt;
    QuantizedWeight weight{&entry, {factors}, entry.name, QuantizedWeight::kBlocks};
    for (const char* leaf : {"activation_scale", "input_scale", "qscale_act"}) {
      if (const Entry* other = factors_named(stem + leaf)) weight.scales.push_back(other);
    }
    const Dims& grid = factors->spec().shape;
    if (const auto block = block_of(spec, grid, method_)) {
      weight.block = *block;
    } else if (method_.name.empty()) {
      weight.obstacle = fmt::format(
          "the shapes {} and {} do not tell the size of its blocks, and no config.json does. Give "
          "the model's config",
          to_string(spec.shape), to_string(grid));
    } else {
      weight.obstacle = fmt::format(
          "scales of shape {} do not suit its shape {} and the config's weight_block_size",
          to_string(grid), to_string(spec.shape));
    }
    return weight;
  }

  std::optional<QuantizedWeight> in_mxfp4(const Entry& entry) const {
    const Dims& shape = entry.spec().shape;
    if ((!method_.name.empty() && method_.name != "mxfp4") ||
        !entry.name.ends_with(kBlocksSuffix) || entry.spec().dtype != DType::kUInt8 ||
        shape.size() != 4 || shape[3] != kMxBlock / 2)
      return std::nullopt;
    const std::string name = entry.name.substr(0, entry.name.size() - kBlocksSuffix.size());
    const Entry* factors = factors_named(name + "_scales");
    if (factors == nullptr) return std::nullopt;
    QuantizedWeight weight{&entry, {factors}, name, QuantizedWeight::kMxfp4, {1, 1, kMxBlock}};
    const Spec& spec = factors->spec();
    if (spec.shape != Dims{shape[0], shape[1], shape[2]} ||
        (spec.dtype != DType::kUInt8 && spec.dtype != DType::kFloat8E8M0)) {
      weight.obstacle =
          fmt::format("its scales are {}, and not an exponent for each block", to_string(spec));
    } else if (catalog_.find(name) != nullptr) {
      weight.obstacle = fmt::format("{} is stored too", quote(name));
    }
    return weight;
  }

  std::optional<QuantizedWeight> in_other_scheme(const Entry& entry) const {
    const std::string_view leaf = leaf_of(entry.name);
    const std::string module = module_of(entry.name);
    const bool is_declared = !method_.name.empty() && top_level_key(entry.name) != "optimizer";
    const bool is_weight = leaf.find(kWeightLeaf) != std::string_view::npos;
    const bool is_blocks = leaf.ends_with(kBlocksSuffix.substr(1));
    QuantizedWeight weight{&entry, {}, is_weight ? module + std::string(kWeightLeaf) : entry.name};
    if (leaf.ends_with(kBlocksSuffix))
      weight.name.resize(weight.name.size() - kBlocksSuffix.size());
    for (const std::string& place : {module, entry.name + "."}) {
      const auto found = scales_.find(place);
      if (found == scales_.end()) continue;
      std::ranges::copy_if(found->second, std::back_inserter(weight.scales), [&](const Entry* one) {
        return is_weight || is_blocks || is_declared || one->name.starts_with(entry.name + "_");
      });
    }
    const bool lacks_scales =
        is_declared && (is_weight || is_blocks || is_float(entry.spec().dtype));
    if (weight.scales.empty() && !lacks_scales) return std::nullopt;
    if (!method_.name.empty() && !method_.is_known()) {
      weight.obstacle = fmt::format("the config's quant_method is {}", quote(method_.name));
    } else if (weight.scales.empty()) {
      weight.obstacle = "its scales are missing";
    } else {
      weight.obstacle = "it is stored neither as block FP8 nor as MXFP4";
    }
    return weight;
  }

  const Catalog& catalog_;
  Method method_;
  std::unordered_map<std::string, std::vector<const Entry*>> scales_;  // By module.
};

}  // namespace

bool is_named_as_scale(std::string_view name) {
  constexpr std::array kWords = {"scale",    "zero_point",   "qzeros",       "absmax",
                                 "SCB",      "g_idx",        "quant_map",    "bitsandbytes__",
                                 "codebook", "weight_shape", "weight_format"};
  return std::ranges::any_of(kWords, [leaf = leaf_of(name)](const char* word) {
    return leaf.find(word) != std::string_view::npos;
  });
}

bool is_scale(const Entry& entry) {
  return entry.spec().kind == Kind::kTensor && is_named_as_scale(entry.name);
}

bool may_hold_codes(const Spec& spec) {
  if (spec.kind != Kind::kTensor || spec.dtype == DType::kFloat8E8M0) return false;
  if (is_float(spec.dtype)) return size_of(spec.dtype) == 1;
  return spec.dtype != DType::kBool && size_of(spec.dtype) <= 4 && spec.shape.size() >= 2;
}

bool may_be_quantized(const Catalog& catalog) {
  return std::ranges::any_of(catalog.entries(), may_hold_codes, &Entry::spec);
}

bool is_known_method(const std::string& quantization) { return Method(quantization).is_known(); }

std::vector<QuantizedWeight> quantized_weights(const Checkpoint& checkpoint) {
  std::vector<QuantizedWeight> weights;
  if (checkpoint.quantization.empty() && !may_be_quantized(checkpoint.catalog)) return weights;
  const WeightFinder finder(checkpoint);
  for (const Entry& entry : checkpoint.catalog.entries()) {
    if (auto weight = finder.find(entry)) weights.push_back(std::move(*weight));
  }
  return weights;
}

bool can_dequantize(std::span<const QuantizedWeight> weights) {
  return !weights.empty() && std::ranges::all_of(weights, [](const QuantizedWeight& weight) {
    return weight.obstacle.empty();
  });
}

}  // namespace shardkeep
