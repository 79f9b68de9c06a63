#include "load/match.h"

#include <unordered_map>

#include "base/text.h"

namespace shardkeep {
namespace {

void check_suits(const LiveEntry& entry, const Spec& wanted, const Spec& stored, bool grows) {
  if (wanted.kind != stored.kind) {
    fail(Fault::kInvalid, "{} is {} in the checkpoint, but {} in the state{}", quote(entry.name),
         to_string(stored), to_string(wanted),
         wanted.kind == Kind::kValue ? "; put None there to get whatever is stored" : "");
  }
  if (wanted.shape != stored.shape && !grows) {
    fail(Fault::kInvalid, "{} has shape {} in the checkpoint, but {} in the state{}",
         quote(entry.name), to_string(stored.shape), to_string(wanted.shape),
         extends(wanted.shape, stored.shape)
             ? ". If it has grown at its end, as a vocabulary does, name it in sk.load's grow="
             : "");
  }
  if (wanted.dtype != stored.dtype && !(is_float(wanted.dtype) && is_float(stored.dtype))) {
    fail(Fault::kInvalid,
         "{} is {} in the checkpoint, but {} in the state; only floating-point types are cast",
         quote(entry.name), name_of(stored.dtype), name_of(wanted.dtype));
  }
}

// Elements of an expanded tensor share their memory, and so cannot take different values.
void check_fillable(const LiveEntry& entry, const LocalRegion& local) {
  for (size_t d = 0; d < local.strides.size(); ++d) {
    if (local.strides[d] == 0 && local.region.box.shape[d] > 1) {
      fail(Fault::kInvalid, "{} is an expanded view, which cannot be filled; give a copy of it",
           quote(entry.name));
    }
  }
}

bool is_held_in_full(const LocalLayout& form) {
  int64_t held = 0;
  for (const LocalRegion& local : form.local_regions) held += local.region.size();
  return form.spec.kind != Kind::kTensor || held == volume(form.spec.shape);
}

class Matcher {
 public:
  Matcher(const Checkpoint& checkpoint, const Request& request, int world_size,
          const LoadOptions& options)
      : checkpoint_(checkpoint),
        state_(*request.state),
        optional_(request.optional),
        world_size_(world_size),
        strict_(options.strict),
        selection_(options.selection),
        growing_{options.grow, {}} {
    match_.uses = uses_under(checkpoint.catalog, request.keys);
    match_.tensors.reserve(state_.entries().size());
  }

  Match run() && {
    for (const LiveEntry& entry : state_.entries()) {
      if (entry.tied_to != LiveEntry::kUntied) filled_[owner_of(entry)];
    }
    std::vector<const LiveEntry*> absent;
    for (const LiveEntry& entry : state_.entries()) {
      const auto item = find(entry);
      item ? add(entry, *item) : absent.push_back(&entry);
    }
    for (const LiveEntry* entry : absent) {
      const auto tie = checkpoint_.drops_ties ? filled_.find(owner_of(*entry)) : filled_.end();
      const bool filled = tie != filled_.end() && tie->second.first != nullptr;
      if (!filled && selection_.wants(entry->name) && !is_dropped(entry->name) &&
          !optional_.contains(entry->name))
        match_.missing.push_back(entry->name);
    }
    if (strict_ && !match_.missing.empty()) fail_missing();
    return std::move(match_);
  }

 private:
  const LiveEntry* owner_of(const LiveEntry& entry) const {
    return entry.tied_to == LiveEntry::kUntied
               ? &entry
               : &state_.entries()[static_cast<size_t>(entry.tied_to)];
  }

  // A glob is for a name below its top-level key, so that optimizer state follows its parameter.
  bool may_grow(const LiveEntry& entry) const {
    const auto is_named = [&](const LiveEntry& one) {
      return growing_.chooses(one.name) ||
             growing_.chooses(one.name.substr(one.name.find('/') + 1));
    };
    return std::ranges::any_of(state_.entries(), [&](const LiveEntry& other) {
      return owner_of(other) == owner_of(entry) && is_named(other);
    });
  }

  bool is_dropped(std::string_view name) const {
    return checkpoint_.guide &&
           checkpoint_.guide->find({Verb::kDrop}, name.substr(name.find('/') + 1));
  }

  std::optional<Item> find(const LiveEntry& entry) {
    std::string_view name = entry.name;
    if (name.ends_with(kRoundedSuffix)) name.remove_suffix(kRoundedSuffix.size());
    const Entry* stored = checkpoint_.catalog.find(name);
    std::optional<Item> item;
    if (stored != nullptr) {
      match_.uses[checkpoint_.catalog.position(*stored)] = Match::kAsked;
      item = item_for(checkpoint_, *stored, state_.rank(), world_size_);
      if (stored->copies) match_.copies.emplace_back(&entry, stored);
      // Shards that came from different ranks' buffers would make a tensor that no rank had.
      if (stored->spec().scope == Scope::kBuffer && !is_held_in_full(state_.layout_of(entry)))
        item = stored->item;
      if (!item && strict_ && world_size_ != checkpoint_.world_size) {
        fail(Fault::kInvalid,
             "{} was saved by each of {} for itself (sk.PerRank), and cannot be mapped to {}. "
             "Leave it out of the state, pass strict=False to keep its present value, or read "
             "every rank's with sk.open. For a position in the data that holds on any ranks, use "
             "sk.Sampler",
             quote(entry.name), count_of(checkpoint_.world_size, "rank"), world_size_);
      }
    }
    return item;
  }

  void add(const LiveEntry& entry, const Item& item) {
    const LocalLayout& form = state_.layout_of(entry);
    const bool grows =
        !growing_.only.empty() && extends(form.spec.shape, item.spec->shape) && may_grow(entry);
    check_suits(entry, form.spec, *item.spec, grows);
    if (grows && !entry.name.ends_with(kRoundedSuffix)) match_.grown.push_back(entry.name);
    if (form.spec.kind == Kind::kValue) match_.values.emplace_back(entry.name, item);
    if (form.spec.kind != Kind::kTensor) return;
    if (item.spec->scope == Scope::kPerRank && !std::holds_alternative<Whole>(form.sharding)) {
      fail(Fault::kInvalid,
           "{} was saved by each rank for itself (sk.PerRank), but is sharded in the state",
           quote(entry.name));
    }
    if (const auto tie = filled_.find(owner_of(entry)); tie != filled_.end()) {
      auto& [first, first_item] = tie->second;
      if (first != nullptr) {
        if (item.spec->shape != first_item.spec->shape) {
          fail(Fault::kInvalid,
               "{} and {} are one tensor in the state, but differ in shape in the checkpoint",
               quote(first->name), quote(entry.name));
        }
        if (!item.same_as(first_item)) match_.twins.push_back({&entry, first, item, first_item});
        return;
      }
      tie->second = {&entry, item};
    }
    // Dequantizing gives float32, though the model was never that precise.
    const DType precision = checkpoint_.is_dequantized
                                ? item.spec->training_dtype.value_or(item.spec->dtype)
                                : item.spec->dtype;
    if (narrows(precision, form.spec.dtype) && item.spec->dtype != form.spec.dtype &&
        !entry.name.ends_with(kRoundedSuffix)) {
      match_.narrowed.push_back(fmt::format("{} ({} to {})", quote(entry.name),
                                            name_of(item.spec->dtype), name_of(form.spec.dtype)));
    }
    for (const LocalRegion& local : form.local_regions) check_fillable(entry, local);
    match_.tensors.push_back({&entry, item});
  }

  [[noreturn]] void fail_missing() const {
    for (const Note& note : checkpoint_.notes) {
      if (note.is_gap && !note.names.empty() && note.key == top_level_key(match_.missing[0]))
        fail(Fault::kInvalid, "cannot load {}: {}", quote(match_.missing[0]), note.text);
    }
    std::vector<std::string_view> others;
    for (const Entry& entry : checkpoint_.catalog.entries()) {
      if (match_.uses[checkpoint_.catalog.position(entry)] != Match::kAsked &&
          entry.spec().kind != Kind::kContainer) {
        others.push_back(entry.name);
      }
    }
    const auto near = near_match(match_.missing[0], others);
    fail(Fault::kInvalid, "the checkpoint {} lacks {}.{} To load the rest, pass strict=False",
         quote(checkpoint_.path), quote_some(match_.missing),
         near ? fmt::format(" It has {}: did you mean that?", quote(*near)) : "");
  }

  const Checkpoint& checkpoint_;
  const State& state_;
  const std::unordered_set<std::string>& optional_;
  int world_size_;
  bool strict_;
  const Selection& selection_;
  Selection growing_;
  Match match_;
  // For each tie, by its owner: the entry that fills it, and from what.
  std::unordered_map<const LiveEntry*, std::pair<const LiveEntry*, Item>> filled_;
};

}  // namespace

bool extends(const Dims& wanted, const Dims& stored) {
  if (wanted.size() != stored.size()) return false;
  int longer = 0;
  for (size_t d = 0; d < wanted.size(); ++d) {
    if (wanted[d] < stored[d]) return false;
    longer += wanted[d] > stored[d] ? 1 : 0;
  }
  return longer == 1;
}

std::string uses_under(const Catalog& catalog, const std::vector<std::string>& keys) {
  IdTable table(keys.size());
  for (uint32_t id = 0; id < keys.size(); ++id)
    table.insert(hash_of(keys[id]), id, [](uint32_t) { return false; });
  std::string uses;
  for (const Entry& entry : catalog.entries()) {
    const std::string_view key = top_level_key(entry.name);
    const bool under =
        entry.spec().kind != Kind::kContainer &&
        table.find(hash_of(key), [&](uint32_t id) { return keys[id] == key; }).has_value();
    uses.push_back(under ? Match::kUnderKey : Match::kIgnored);
  }
  return uses;
}

Match match(const Checkpoint& checkpoint, const Request& request, int world_size,
            const LoadOptions& options) {
  return Matcher(checkpoint, request, world_size, options).run();
}

std::vector<std::string> unused_names(const Catalog& catalog, const std::vector<Collapsed>& uses) {
  std::vector<std::string> unused;
  for (size_t i = 0; i < catalog.entries().size(); ++i) {
    char most = Match::kIgnored;
    for (const Collapsed& rank : uses) most = std::max(most, rank.bytes.at(i));
    if (most == Match::kUnderKey) unused.push_back(catalog.entries()[i].name);
  }
  return unused;
}

}  // namespace shardkeep
