#include "catalog/refusals.h"

#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/text.h"
#include "tensor/names.h"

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

bool is_8_bit_float(const Spec& spec) {
  return spec.kind == Kind::kTensor && is_float(spec.dtype) && size_of(spec.dtype) == 1;
}

// A stored tensor that is named as scales are, and that the state does not take.
std::optional<std::string> unused_scale(const Checkpoint& checkpoint, const State& state) {
  const auto is_scale = [](std::string_view name) {
    return name.find("scale", name.find_last_of("/.") + 1) != std::string_view::npos;
  };
  for (const LeftOut& one : checkpoint.left_out) {
    if (is_scale(one.name)) return one.name;
  }
  std::unordered_set<std::string_view> taken;
  for (const LiveEntry& live : state.entries()) taken.insert(live.name);
  for (const Entry& entry : checkpoint.catalog.entries()) {
    if (entry.spec().kind == Kind::kTensor && is_scale(entry.name) && !taken.contains(entry.name))
      return entry.name;
  }
  return std::nullopt;
}

void refuse_unscaled(const Checkpoint& checkpoint, const State& state) {
  if (checkpoint.allowed.contains(Risk::kUnscaledCast) ||
      std::ranges::none_of(checkpoint.catalog.entries(), is_8_bit_float, &Entry::spec))
    return;
  const auto cast = std::ranges::find_if(state.entries(), [&](const LiveEntry& live) {
    const Entry* stored = checkpoint.catalog.find(live.name);
    const Spec& wanted = state.layout_of(live).spec;
    return stored != nullptr && is_8_bit_float(stored->spec()) && wanted.kind == Kind::kTensor &&
           wanted.dtype != stored->spec().dtype;
  });
  if (cast == state.entries().end()) return;
  const auto scale = unused_scale(checkpoint, state);
  if (!scale) return;
  fail(Fault::kInvalid,
       "{} is stored as 8-bit floats, and would be cast without scales such as {}. Load the "
       "checkpoint into a model that is quantized in the same way. {}",
       quote(cast->name), quote(*scale), how_to_allow(Risk::kUnscaledCast, Caller::kLibrary));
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

void check_loadable(const Checkpoint& checkpoint, const State& state,
                    std::span<const std::string> keys, bool strict) {
  for (const Note& note : checkpoint.notes) {
    // A load that is not strict lists the weights that it misses. An optimizer asks for none.
    const bool is_listed = !strict && note.key == "model" && !note.names.empty();
    if (note.is_gap && !is_listed && is_about(note, keys)) refuse_for(note, Caller::kLibrary);
  }
  refuse_descriptions(checkpoint, state);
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
