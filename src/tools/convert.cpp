#include "tools/convert.h"

#include <unordered_set>

#include "base/text.h"
#include "catalog/dequantize.h"
#include "catalog/quantization.h"
#include "catalog/refusals.h"
#include "engine/copies.h"
#include "engine/crc_verifier.h"
#include "formats/hf/config.h"
#include "tensor/items.h"
#include "tools/destination.h"

namespace shardkeep {
namespace {

// Before anything is written. Only the native format can hold each rank's copy.
void check_copies(const Conversion& conversion, const Format& format,
                  std::span<const std::string> keys) {
  for (const Entry& entry : conversion.source->catalog.entries()) {
    if (!entry.copies || entry.is_chosen || (format.keeps_copies && keeps_copies(entry))) continue;
    const bool is_written = std::ranges::count(keys, top_level_key(entry.name)) > 0 &&
                            (entry.spec().kind == Kind::kTensor || format.contents == Format::kAll);
    if (is_written) entry.copies->check_agreement(conversion.io);
  }
}

DType written_dtype(const Conversion& conversion, const Format& format, const Entry& entry) {
  const Spec& spec = entry.spec();
  if (format.contents == Format::kAll) return conversion.dtype_of(spec);
  if (top_level_key(entry.name) == "model") return conversion.weight_dtype_of(spec);
  return is_float(spec.dtype) && size_of(spec.dtype) < 4 ? DType::kFloat32 : spec.dtype;
}

bool is_under(const Entry& entry, std::span<const std::string> keys) {
  return std::ranges::count(keys, top_level_key(entry.name)) > 0;
}

// Weights that stay quantized must lie in the output as their scales and its config say.
void check_quantized_copy(const Conversion& conversion, const Format& format,
                          const QuantizedWeight& weight) {
  if (std::max(conversion.tp, conversion.ep) > 1) {
    fail(Fault::kInvalid, "{} is quantized, and its scales cannot follow it among ranks{}",
         quote(weight.codes->name),
         weight.obstacle.empty() ? ". To dequantize it, pass --dtype, as in --dtype bf16" : "");
  }
  const Checkpoint& source = *conversion.source;
  if (format.target_naming != GuideOptions::kHuggingFace || !source.quantization.empty() ||
      weight.scheme == QuantizedWeight::kOther)
    return;
  const hf::Config config(*conversion.store, source, conversion.config);
  if (!config.is_found()) return;
  conversion.require_allowed(
      Risk::kUnscaledCast,
      fmt::format("{} is quantized, but {} has no quantization_config, so transformers would not "
                  "apply its scales. Pass the quantized model's config with --config",
                  quote(weight.codes->name), quote(config.path())));
}

void check_quantization(const Conversion& conversion, const Format& format,
                        std::span<const std::string> keys) {
  const Checkpoint& source = *conversion.source;
  // Hugging Face's writer checks for itself, since an adapter's export needs no base.
  if (format.name != "hf" && (format.name != "shardkeep" || conversion.dtype)) {
    refuse_subclasses(source.catalog, keys,
                      conversion.dtype ? "--dtype" : fmt::format("--to {}", format.name));
  }
  const bool is_narrow = conversion.dtype && size_of(*conversion.dtype) == 1;
  if (source.is_dequantized && is_narrow)
    fail(Fault::kInvalid, "{} is quantized, and a cast to 8-bit floats would lose its scales",
         quote(source.path));
  if (source.is_dequantized && !conversion.dtype && !source.merge) {
    fail(Fault::kInvalid,
         "{} is quantized, and its scales cannot follow the weights through the guide, --only or "
         "--rename. To dequantize the weights, pass --dtype, as in --dtype bf16",
         quote(source.path));
  }
  const auto taken_as = [&](const std::string& name) -> std::optional<DType> {
    const Entry* entry = source.catalog.find(name);
    if (entry == nullptr || !is_under(*entry, keys)) return std::nullopt;
    return written_dtype(conversion, format, *entry);
  };
  if (const auto problem =
          find_unscaled_cast(source, taken_as, Caller::kProgram, conversion.dtype.has_value()))
    conversion.require_allowed(Risk::kUnscaledCast, *problem);
  for (const QuantizedWeight& weight : quantized_weights(source)) {
    if (is_under(*weight.codes, keys)) return check_quantized_copy(conversion, format, weight);
  }
}

void log_casts(const Conversion& conversion, const Format& format,
               std::span<const std::string> keys) {
  if (!conversion.dtype) return;
  const Checkpoint& source = *conversion.source;
  if (source.is_dequantized) {
    conversion.log(Level::kInfo, fmt::format("the quantized weights are dequantized to {}",
                                             name_of(*conversion.dtype)));
  }
  const int64_t count = std::ranges::count_if(source.catalog.entries(), [&](const Entry& entry) {
    return is_under(entry, keys) &&
           narrows(entry.spec().dtype, written_dtype(conversion, format, entry));
  });
  if (count == 0) return;
  conversion.log(Level::kInfo, fmt::format("{} narrowed to {}", count_of(count, "tensor"),
                                           name_of(*conversion.dtype)));
}

// Exempts from --dtype all that a quantized model has besides 8-bit floats and plain weights.
void keep_scales_exact(Checkpoint& source) {
  const std::vector<QuantizedWeight> weights = quantized_weights(source);
  if (weights.empty()) return;
  std::vector<Entry> entries = source.catalog.entries();
  const auto keep = [&](const Entry& entry) {
    entries[source.catalog.position(entry)].item = keeping_dtype(entry.item);
  };
  for (const Entry& entry : source.catalog.entries()) {
    if (is_scale(entry)) keep(entry);
  }
  for (const QuantizedWeight& weight : weights) {
    if (!is_8_bit_float(weight.codes->spec())) keep(*weight.codes);
  }
  source.catalog = Catalog(std::move(entries));
}

Checkpoint source_for(const Conversion& conversion, const Format& format) {
  Checkpoint source = *conversion.source;
  const bool keeps_padding = source.guide && format.keeps_padding;
  const bool is_megatrons = format.target_naming == GuideOptions::kMegatron;
  const auto is_of_padding = [](const Note& note) { return note.risk == Risk::kPadding; };
  if (keeps_padding && is_megatrons && !format.has_ranks)
    std::erase_if(source.notes, is_of_padding);
  for (Note& note : source.notes) {
    if (keeps_padding && is_of_padding(note)) note.risk.reset();
  }
  if (!conversion.dtype) return source;
  source = dequantized(std::move(source), *conversion.dtype);
  keep_scales_exact(source);
  return source;
}

std::string formats_with(bool Format::* trait) {
  std::string names;
  for (const Format& format : formats()) {
    if (format.*trait) names.append(names.empty() ? "" : ", ").append(format.name);
  }
  return names;
}

void check_request(const Conversion& conversion, const Format& format) {
  if (conversion.dtype && !is_float(*conversion.dtype)) {
    fail(Fault::kInvalid, "tensors can be cast only to a floating-point type, not to {}",
         name_of(*conversion.dtype));
  }
  if (!format.has_shards && conversion.max_shard_size)
    fail(Fault::kInvalid, "--max-shard-size is only for --to {}",
         formats_with(&Format::has_shards));
  if (!format.has_ranks && std::max({conversion.tp, conversion.pp, conversion.ep}) > 1)
    fail(Fault::kInvalid, "--tp, --pp and --ep are only for --to {}",
         formats_with(&Format::has_ranks));
  if (!format.has_ranks && !conversion.stage_layers.empty())
    fail(Fault::kInvalid, "--stage-layers is only for --to {}", formats_with(&Format::has_ranks));
  if (!conversion.rendezvous->leads()) return;
  check_destination(conversion, format);
}

// Whether a large matrix is stored column by column.
bool transposes(const Catalog& catalog) {
  constexpr int64_t kLarge = 64 * kMiB;
  bool found = false;
  for (const Entry& entry : catalog.entries()) {
    const Dims& shape = entry.spec().shape;
    if (entry.spec().kind != Kind::kTensor || entry.spec().bytes() < kLarge || shape.size() != 2 ||
        std::ranges::min(shape) < 2 || entry.copies)
      continue;
    entry.item.pieces({{0, 0}, {2, 2}}, [&](const Piece& piece) {
      found =
          found || (std::ranges::min(piece.box.shape) > 1 && piece.strides[0] < piece.strides[1]);
    });
  }
  return found;
}

std::vector<std::string> keys_for(const Checkpoint& source, const Format& format) {
  if (format.contents == Format::kWeights) return {"model"};
  std::vector<std::string> keys = top_level_keys(source.catalog);
  // A key may have lost all of its names.
  for (const Note& note : source.notes) {
    if (note.is_gap && !note.names.empty()) keys.push_back(note.key);
  }
  return keys;
}

}  // namespace

const Format& writable_format(std::string_view name) {
  const Format& format = format_named(name);
  if (format.write == nullptr)
    fail(Fault::kInvalid, "{} is not a format that can be written", quote(name));
  return format;
}

std::vector<DryRunRow> dry_run(Conversion conversion, std::string_view name) {
  const Format& format = writable_format(name);
  check_request(conversion, format);
  const Checkpoint source = source_for(conversion, format);
  conversion.source = &source;
  const std::vector<std::string> keys = keys_for(source, format);
  source.log_notes(keys, conversion.log);
  const auto is_wanted = [&](std::string_view own) {
    return std::ranges::count(keys, top_level_key(own)) > 0;
  };
  std::unordered_set<std::string_view> gaps;
  for (const Note& note : source.notes) {
    if (note.is_gap && is_wanted(note.key)) gaps.insert(note.names.begin(), note.names.end());
  }
  // What a guide has left out is listed. Anything else stops a dry run as it does a conversion.
  if (std::ranges::none_of(source.left_out,
                           [&](const LeftOut& out) { return gaps.contains(out.name); })) {
    check_convertible(source, keys);
    check_quantization(conversion, format, keys);
  }
  check_copies(conversion, format, keys);
  std::vector<DryRunRow> rows;
  const bool plans = format.plan != nullptr && gaps.empty();
  for (Entry entry : plans ? format.plan(conversion) : source.catalog.entries()) {
    if (entry.spec().kind != Kind::kTensor || !is_wanted(entry.name)) continue;
    Spec spec = entry.spec();
    spec.dtype = written_dtype(conversion, format, entry);
    if (spec.dtype != entry.spec().dtype)
      entry.add_history(fmt::format("cast from {}", name_of(entry.spec().dtype)));
    if (!entry.tied_to.empty()) entry.add_history("tied to " + entry.tied_to);
    rows.push_back({entry.name, spec, entry.history.empty() ? "as it is" : entry.history});
  }
  for (const Entry& entry : source.catalog.entries()) {
    if (entry.spec().kind == Kind::kTensor && !is_wanted(entry.name))
      rows.push_back({entry.name, std::nullopt, fmt::format("{} holds only the weights", name)});
  }
  for (const LeftOut& out : source.left_out)
    rows.push_back({out.name, std::nullopt, out.why, gaps.contains(out.name)});
  return rows;
}

void convert(Conversion conversion, std::string_view name) {
  const Format& format = writable_format(name);
  check_request(conversion, format);
  Checkpoint source = source_for(conversion, format);
  source.sources = CrcVerifier::of(source.sources);
  conversion.source = &source;
  conversion.recipe += name;
  const std::vector<std::string> keys = keys_for(source, format);
  check_convertible(source, keys);
  check_quantization(conversion, format, keys);
  check_copies(conversion, format, keys);
  source.log_notes(keys, conversion.log);
  conversion.io.transposes = transposes(source.catalog);
  format.write(conversion);
  log_casts(conversion, format, keys);
}

}  // namespace shardkeep
