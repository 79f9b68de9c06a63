#include "catalog/refusals.h"

#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/text.h"
#include "catalog/quantization.h"
#include "tensor/names.h"
#include "tensor/subclasses.h"

namespace shardkeep {
namespace {

bool is_about(const Note& note, std::span<const std::string> keys) {
  return note.key.empty() || std::ranges::count(keys, note.key) > 0;
}

[[noreturn]] void refuse_for(const Note& note, Caller caller) {
  std::string text = note.text;
  if (note.risk) {
    text += ". " + how_to_allow(*note.risk, caller);
  } else if (!note.names.empty()) {
    text += ". To go on without that, pass " + how_to_leave_out(note.names, caller);
  }
  throw Error(note.is_damage ? Fault::kDamaged : Fault::kInvalid, text);
}

void refuse_descriptions(const Checkpoint& checkpoint, const State& state) {
  std::unordered_map<std::string, DescribedEntry> by_name;
  for (const Entry& entry : checkpoint.catalog.entries()) {
    const auto description = description_in(entry);
    if (!description) continue;
    by_name.emplace(entry.name, *description);
    by_name.emplace(description->name, *description);
  }
  if (by_name.empty()) return;
  for (const LiveEntry& entry : state.entries()) {
    const auto found = by_name.find(entry.name);
    if (found == by_name.end()) continue;
    fail(Fault::kInvalid,
         "in {}, {}, which cannot be rebuilt, as no code from a checkpoint is run. To load the "
         "rest, pass {}; sk.open shows what is stored of it",
         quote(checkpoint.path), found->second.text,
         how_to_leave_out({&found->second.name, 1}, Caller::kLibrary));
  }
}

void refuse_plain_for_subclass(const Checkpoint& checkpoint, const State& state) {
  if (std::ranges::none_of(checkpoint.catalog.entries(), is_subclass, &Entry::spec)) return;
  for (const LiveEntry& live : state.entries()) {
    const Entry* stored = checkpoint.catalog.find(live.name);
    if (stored == nullptr || !is_subclass(stored->spec())) continue;
    fail(Fault::kInvalid,
         "in {}, {}, so it loads only into a tensor of that class. Set the state up as it was "
         "saved, or pass {}",
         quote(checkpoint.path), describe_subclass(stored->name, stored->spec()),
         how_to_leave_out({&live.name, 1}, Caller::kLibrary));
  }
}

// Refuses square matrices that need transposing. Any other such matrix is refused for its shape.
void refuse_untransposed(const Checkpoint& checkpoint, const State& state) {
  if (checkpoint.is_translated || checkpoint.allowed.contains(Risk::kNoGuide)) return;
  for (const LiveEntry& live : state.entries()) {
    const Spec& wanted = state.layout_of(live).spec;
    const Dims& shape = wanted.shape;
    if (shape.size() != 2 || shape[0] != shape[1] || shape[0] < 2 ||
        top_level_key(live.name) != "model")
      continue;
    const Entry* stored = checkpoint.catalog.find(live.name);
    if (stored == nullptr) continue;
    const std::string& type = stored->spec().type;
    const bool crosses = type.starts_with("paddle")
                             ? wanted.type.starts_with("torch")
                             : wanted.type.starts_with("paddle") &&
                                   (type.starts_with("torch") || checkpoint.format == "hf");
    if (!crosses) continue;
    fail(Fault::kInvalid,
         "{} is square, so its shape does not show whether it must be transposed: the weight of a "
         "linear layer is [in, out] in Paddle and [out, in] in PyTorch. Pass a guide that says. {}",
         quote(live.name), how_to_allow(Risk::kNoGuide, Caller::kLibrary));
  }
}

// A stored tensor that is named as scales are, and that is not taken.
std::optional<std::string> unused_scale(const Checkpoint& checkpoint, const TakenAs& taken_as) {
  for (const LeftOut& one : checkpoint.left_out) {
    if (is_named_as_scale(one.name)) return one.name;
  }
  for (const Entry& entry : checkpoint.catalog.entries()) {
    if (is_scale(entry) && !taken_as(entry.name)) return entry.name;
  }
  return std::nullopt;
}

// The first of the scales that a weight's value depends on, and that is not taken.
const Entry* lost_scale(const QuantizedWeight& weight, const TakenAs& taken_as) {
  const size_t needed = weight.scheme == QuantizedWeight::kOther ? weight.scales.size() : 1;
  for (const Entry* scale : std::span(weight.scales).first(needed)) {
    if (!taken_as(scale->name)) return scale;
  }
  return nullptr;
}

void refuse_unscaled(const Checkpoint& checkpoint, const State& state) {
  if (!checkpoint.is_dequantized && !may_be_quantized(checkpoint.catalog)) return;
  std::unordered_map<std::string_view, DType> wanted;
  for (const LiveEntry& live : state.entries()) {
    const Spec& spec = state.layout_of(live).spec;
    if (spec.kind != Kind::kTensor) continue;
    wanted.emplace(live.name, spec.dtype);
    if (!checkpoint.is_dequantized || !is_8_bit_float(spec)) continue;
    const Entry* stored = checkpoint.catalog.find(live.name);
    if (stored == nullptr || stored->spec().dtype == spec.dtype) continue;
    fail(Fault::kInvalid,
         "{} is of 8-bit floats, but its scales do not follow it into this state, so it loads only "
         "into wider floats",
         quote(live.name));
  }
  if (checkpoint.allowed.contains(Risk::kUnscaledCast)) return;
  const auto taken_as = [&](const std::string& name) {
    const auto found = wanted.find(name);
    return found == wanted.end() ? std::nullopt : std::optional(found->second);
  };
  if (const auto problem = find_unscaled_cast(checkpoint, taken_as, Caller::kLibrary))
    fail(Fault::kInvalid, "{}. {}", *problem, how_to_allow(Risk::kUnscaledCast, Caller::kLibrary));
}

}  // namespace

std::optional<DescribedEntry> description_in(const Entry& entry) {
  const Spec& spec = entry.spec();
  if (spec.kind != Kind::kValue || !spec.type.starts_with(kDescriptionType)) return std::nullopt;
  const size_t slash = entry.name.rfind('/');
  const bool is_mark = slash != std::string::npos && entry.name.substr(slash + 1) == kClassKey;
  const std::string name = is_mark ? entry.name.substr(0, slash) : entry.name;
  return DescribedEntry{name, fmt::format("{} is or holds {}", quote(name),
                                          printable(spec.type.substr(kDescriptionType.size())))};
}

void refuse_subclasses(const Catalog& catalog, std::span<const std::string> keys,
                       std::string_view what) {
  for (const Entry& entry : catalog.entries()) {
    if (!is_subclass(entry.spec())) continue;
    const std::string key(top_level_key(entry.name));
    if (std::ranges::count(keys, key) == 0) continue;
    fail(Fault::kInvalid,
         "{}, and {} needs the values. Load it into its model or optimizer, and save it from there "
         "as a plain tensor{}",
         describe_subclass(entry.name, entry.spec()), what,
         key == "model" ? "" : ", or pass " + how_to_leave_out({&key, 1}, Caller::kProgram));
  }
}

std::string how_to_leave_out(std::span<const std::string> names, Caller caller) {
  constexpr size_t kMostListed = 8;
  const bool is_program = caller == Caller::kProgram;
  std::string text;
  for (const std::string& name : names.first(std::min(names.size(), kMostListed))) {
    if (!text.empty()) text += is_program ? " " : ", ";
    text += (is_program ? "--only " : "") + quote("!" + name);
  }
  if (!is_program) text = fmt::format("only=[{}]", text);
  return names.size() > kMostListed ? text + " and so on, or a glob for them all" : text;
}

std::optional<std::string> find_unscaled_cast(const Checkpoint& checkpoint, const TakenAs& taken_as,
                                              Caller caller, bool wants_floats) {
  const std::vector<QuantizedWeight> weights = quantized_weights(checkpoint);
  std::string obstacle;
  std::unordered_set<const Entry*> known;
  for (const QuantizedWeight& weight : weights) {
    known.insert(weight.codes);
    known.insert(weight.scales.begin(), weight.scales.end());
    if (weight.obstacle.empty() || !obstacle.empty()) continue;
    obstacle =
        fmt::format("{} cannot be dequantized, as {}", quote(weight.codes->name), weight.obstacle);
  }
  for (const QuantizedWeight& weight : weights) {
    const auto taken = taken_as(weight.codes->name);
    const auto wanted =
        checkpoint.catalog.find(weight.name) != nullptr ? taken : taken_as(weight.name);
    const bool is_cast = (taken && wants_floats) ||
                         (wanted && is_float(*wanted) && *wanted != weight.codes->spec().dtype);
    const Entry* lost = lost_scale(weight, taken_as);
    const bool is_applied = caller == Caller::kLibrary && lost == nullptr && !weight.scales.empty();
    const bool is_bare = taken && lost != nullptr && weight.scheme != QuantizedWeight::kOther;
    if (is_cast ? is_applied : !is_bare) continue;
    const Entry* example = lost != nullptr || weight.scales.empty() ? lost : weight.scales[0];
    return fmt::format("{} is quantized, and would be {} without scales{}. {}",
                       quote(weight.codes->name), is_cast ? "cast" : "taken",
                       example != nullptr ? " such as " + quote(example->name) : "",
                       is_cast && !obstacle.empty()
                           ? obstacle
                           : "Take all quantized weights as floats, or all with their scales");
  }
  // Any other 8-bit floats may have scales under names that tell nothing.
  const auto cast = std::ranges::find_if(checkpoint.catalog.entries(), [&](const Entry& entry) {
    return is_8_bit_float(entry.spec()) && !known.contains(&entry) &&
           taken_as(entry.name).value_or(entry.spec().dtype) != entry.spec().dtype;
  });
  if (cast == checkpoint.catalog.entries().end()) return std::nullopt;
  const auto scale = unused_scale(checkpoint, taken_as);
  if (!scale && caller == Caller::kLibrary) return std::nullopt;
  return fmt::format("{} is stored as 8-bit floats, and would be cast {}", quote(cast->name),
                     scale ? "without scales such as " + quote(*scale) : "with no scale applied");
}

void check_loadable(const Checkpoint& checkpoint, const State& state,
                    std::span<const std::string> keys, bool strict) {
  for (const Note& note : checkpoint.notes) {
    // A load that is not strict lists the weights that it misses. An optimizer asks for none.
    const bool is_listed = !strict && note.key == "model" && !note.names.empty();
    if (note.is_gap && !is_listed && is_about(note, keys)) refuse_for(note, Caller::kLibrary);
  }
  refuse_descriptions(checkpoint, state);
  refuse_plain_for_subclass(checkpoint, state);
  refuse_untransposed(checkpoint, state);
  refuse_unscaled(checkpoint, state);
}

void check_readable(const Checkpoint& checkpoint, std::string_view name) {
  const std::string key(top_level_key(name));
  for (const Note& note : checkpoint.notes) {
    if (note.is_gap && note.names.empty() && is_about(note, {&key, 1}))
      refuse_for(note, Caller::kLibrary);
  }
}

void check_convertible(const Checkpoint& checkpoint, std::span<const std::string> keys) {
  for (const Note& note : checkpoint.notes) {
    if (note.is_gap && is_about(note, keys)) refuse_for(note, Caller::kProgram);
  }
  for (const Note& note : checkpoint.notes) {
    if (note.risk && is_about(note, keys)) refuse_for(note, Caller::kProgram);
  }
}

}  // namespace shardkeep
