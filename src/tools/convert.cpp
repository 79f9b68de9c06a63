#include "tools/convert.h"

#include <unordered_set>

#include "base/text.h"
#include "catalog/refusals.h"
#include "engine/copies.h"
#include "engine/crc_verifier.h"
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

// The floating-point tensors under `keys` whose dtypes, as stored and as written, suit `counts`.
int64_t count_casts(const Conversion& conversion, const Format& format,
                    std::span<const std::string> keys, bool (*counts)(DType from, DType to)) {
  return std::ranges::count_if(conversion.source->catalog.entries(), [&](const Entry& entry) {
    const DType from = entry.spec().dtype;
    const DType to = written_dtype(conversion, format, entry);
    return from != to && std::ranges::count(keys, top_level_key(entry.name)) > 0 &&
           counts(from, to);
  });
}

void check_casts(const Conversion& conversion, const Format& format,
                 std::span<const std::string> keys) {
  const int64_t count =
      count_casts(conversion, format, keys, [](DType from, DType) { return size_of(from) == 1; });
  if (count == 0) return;
  conversion.require_allowed(
      Risk::kUnscaledCast,
      fmt::format("{} of 8-bit floats cast as stored: no scale of a quantized model is applied",
                  count_of(count, "tensor")));
}

void log_casts(const Conversion& conversion, const Format& format,
               std::span<const std::string> keys) {
  if (!conversion.dtype) return;
  const int64_t count = count_casts(conversion, format, keys, narrows);
  if (count == 0) return;
  conversion.log(Level::kInfo, fmt::format("{} narrowed to {}", count_of(count, "tensor"),
                                           name_of(*conversion.dtype)));
}

// A format that stores the guide can still drop the padding once the size is known.
Checkpoint as_source_for(Checkpoint source, const Format& format) {
  const bool stores_guide = source.guide && format.keeps_guide;
  for (Note& note : source.notes) {
    if (stores_guide && note.risk == Risk::kPadding) note.risk.reset();
  }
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

std::vector<DryRunRow> dry_run(const Conversion& conversion, std::string_view name) {
  const Format& format = writable_format(name);
  const Checkpoint source = as_source_for(*conversion.source, format);
  check_request(conversion, format);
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
    check_casts(conversion, format, keys);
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
  Checkpoint source = as_source_for(*conversion.source, format);
  source.sources = CrcVerifier::of(source.sources);
  conversion.source = &source;
  conversion.recipe += name;
  const std::vector<std::string> keys = keys_for(source, format);
  check_convertible(source, keys);
  check_casts(conversion, format, keys);
  check_copies(conversion, format, keys);
  source.log_notes(keys, conversion.log);
  conversion.io.transposes = transposes(source.catalog);
  format.write(conversion);
  log_casts(conversion, format, keys);
}

}  // namespace shardkeep
