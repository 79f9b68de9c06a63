#include "tools/convert.h"

#include <unordered_set>

#include "base/text.h"
#include "engine/audit.h"
#include "engine/copies.h"

namespace shardkeep {
namespace {

// Writing there would destroy the source, even with --force.
void check_apart(const Conversion& conversion, const Format& format) {
  Store& store = *conversion.store;
  const Checkpoint& source = *conversion.source;
  const std::string target = store.canonical(conversion.path);
  const auto status = store.status(target);
  if (!status) return;
  const std::string origin = store.canonical(source.path);
  std::unordered_set<std::string> paths = {source.path};
  for (const Source& file : source.sources.files) {
    if (file.is_file())
      paths.insert({file.path, parent_of(file.path), parent_of(store.canonical(file.path))});
  }
  const auto is_target = [&](const std::string& path) { return store.canonical(path) == target; };
  if ((parent_of(target) == origin && !status->is_folder) ||
      (format.nests && origin.starts_with(target + "/")) || std::ranges::any_of(paths, is_target)) {
    fail(Fault::kInvalid, "{} is the source, a file of it or its folder; convert to another place",
         quote(conversion.path));
  }
}

// Formats are tried in order, so the folder would go on opening as what it was.
void check_not_hidden(const Conversion& conversion, const Format& wanted) {
  const auto status = conversion.store->status(conversion.store->canonical(conversion.path));
  if (!status || !status->is_folder) return;
  // A universal folder would take the place of the tag that DeepSpeed saved.
  const bool has_tag = conversion.store->status(join_path(conversion.path, "latest")).has_value();
  for (const Format& format : std::span(formats().data(), &wanted)) {
    if (format.open == wanted.open && !has_tag) continue;
    bool hides = true;  // A damaged one does too.
    quietly([&] { hides = format.open(conversion.store, conversion.path, *status).has_value(); });
    if (!hides) continue;
    fail(Fault::kInvalid,
         "{} holds a checkpoint of another format ({}), which --force does not replace; convert to "
         "another place",
         quote(conversion.path), format.name);
  }
}

void check_no_gaps(const Checkpoint& source, std::span<const std::string> keys) {
  for (const Note& note : source.notes) {
    if (!note.is_gap || std::ranges::count(keys, note.key) == 0) continue;
    fail(note.names.empty() ? Fault::kDamaged : Fault::kInvalid,
         "{}. To convert the rest, choose it with --only", note.text);
  }
}

// Before anything is written. Only the native format can hold each rank's copy.
void check_copies(const Conversion& conversion, const Format& format,
                  std::span<const std::string> keys) {
  for (const Entry& entry : conversion.source->catalog.entries()) {
    if (!entry.copies || entry.is_chosen || (format.name == "shardkeep" && keeps_copies(entry)))
      continue;
    const bool is_written = std::ranges::count(keys, top_level_key(entry.name)) > 0 &&
                            (entry.spec().kind == Kind::kTensor || format.holds == Format::kAll);
    if (is_written) entry.copies->check_agreement(conversion.engine);
  }
}

DType written_dtype(const Conversion& conversion, const Format& format, const Entry& entry) {
  const Spec& spec = entry.spec();
  if (format.holds == Format::kAll) return conversion.dtype_of(spec);
  if (top_level_key(entry.name) == "model") return conversion.weight_dtype_of(spec);
  return is_float(spec.dtype) && size_of(spec.dtype) < 4 ? DType::kFloat32 : spec.dtype;
}

void log_casts(const Conversion& conversion, const Format& format,
               std::span<const std::string> keys) {
  if (!conversion.dtype) return;
  int64_t narrowed = 0;
  int64_t quantized = 0;
  for (const Entry& entry : conversion.source->catalog.entries()) {
    const DType from = entry.spec().dtype;
    const DType to = written_dtype(conversion, format, entry);
    if (from == to || std::ranges::count(keys, top_level_key(entry.name)) == 0) continue;
    if (narrows(from, to)) ++narrowed;
    if (size_of(from) == 1) ++quantized;
  }
  if (narrowed > 0) {
    conversion.log(Level::kInfo, fmt::format("{} narrowed to {}", count_of(narrowed, "tensor"),
                                             name_of(conversion.dtype.value_or(DType()))));
  }
  if (quantized > 0) {
    conversion.log(
        Level::kWarning,
        fmt::format("{} of 8-bit floats cast as stored: no scale of a quantized model is applied",
                    count_of(quantized, "tensor")));
  }
}

void check_request(const Conversion& conversion, const Format& format) {
  if (conversion.dtype && !is_float(*conversion.dtype)) {
    fail(Fault::kInvalid, "tensors can be cast only to a floating-point type, not to {}",
         name_of(*conversion.dtype));
  }
  if (!format.has_shards && conversion.max_shard_size)
    fail(Fault::kInvalid, "--max-shard-size is only for --to hf, paddle-unified and paddle-dist");
  if (format.aim != Guidance::kMegatron &&
      std::max({conversion.tp, conversion.pp, conversion.ep}) > 1)
    fail(Fault::kInvalid, "--tp, --pp and --ep are only for --to megatron");
  if (!conversion.crew->leads()) return;
  check_apart(conversion, format);
  check_not_hidden(conversion, format);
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
  if (format.holds == Format::kWeights) return {"model"};
  std::vector<std::string> keys = top_level_keys(source.catalog);
  // A key may have lost all of its names.
  for (const Note& note : source.notes) {
    if (note.is_gap && !note.names.empty()) keys.push_back(note.key);
  }
  return keys;
}

}  // namespace

const Format& writable_format(std::string_view name) {
  const auto found = std::ranges::find(formats(), name, &Format::name);
  if (found == formats().end() || found->write == nullptr)
    fail(Fault::kInvalid, "{} is not a format that can be written", quote(name));
  return *found;
}

std::vector<Fate> foresee(const Conversion& conversion, std::string_view name) {
  const Format& format = writable_format(name);
  const Checkpoint& source = *conversion.source;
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
  if (gaps.empty()) check_no_gaps(source, keys);
  check_copies(conversion, format, keys);
  std::vector<Fate> fates;
  const bool plans = format.plan != nullptr && gaps.empty();
  for (Entry entry : plans ? format.plan(conversion) : source.catalog.entries()) {
    if (entry.spec().kind != Kind::kTensor || !is_wanted(entry.name)) continue;
    Spec spec = entry.spec();
    spec.dtype = written_dtype(conversion, format, entry);
    if (spec.dtype != entry.spec().dtype)
      entry.tell(fmt::format("cast from {}", name_of(entry.spec().dtype)));
    if (!entry.tied_to.empty()) entry.tell("tied to " + entry.tied_to);
    fates.push_back({entry.name, spec, entry.story.empty() ? "as it is" : entry.story});
  }
  for (const Entry& entry : source.catalog.entries()) {
    if (entry.spec().kind == Kind::kTensor && !is_wanted(entry.name))
      fates.push_back({entry.name, std::nullopt, fmt::format("{} holds only the weights", name)});
  }
  for (const LeftOut& out : source.left_out)
    fates.push_back({out.name, std::nullopt, out.why, gaps.contains(out.name)});
  return fates;
}

void convert(Conversion conversion, std::string_view name) {
  const Format& format = writable_format(name);
  check_request(conversion, format);
  Checkpoint source = *conversion.source;
  source.sources = Audit::of(source.sources);
  conversion.source = &source;
  conversion.recipe += name;
  const std::vector<std::string> keys = keys_for(source, format);
  check_no_gaps(source, keys);
  check_copies(conversion, format, keys);
  source.log_notes(keys, conversion.log);
  conversion.engine.transposes = transposes(source.catalog);
  format.write(conversion);
  log_casts(conversion, format, keys);
}

}  // namespace shardkeep
