#include "guide/place.h"

#include "guide/cuts.h"
#include "guide/finder.h"
#include "guide/pads_and_ties.h"
#include "tensor/subclasses.h"

namespace shardkeep {
namespace {

Subjects subjects_in(const State& state) {
  Subjects subjects;
  for (const LiveEntry& entry : state.entries())
    subjects.add(entry.name, state.layout_of(entry).spec);
  for (const LiveEntry& entry : state.entries())
    subjects.add_shape(entry.name, state.layout_of(entry).spec);
  return subjects;
}

// The result has no regions yet. Flat ranges are marked, because they differ on every rank.
LocalLayout by_hand(const LocalLayout& layout) {
  const auto* hand = std::get_if<ByHand>(&layout.sharding);
  return {layout.spec, ByHand{{}, 0, hand != nullptr ? hand->flat_start : std::nullopt}, {}};
}

LocalLayout split_layout(const LocalLayout& layout, const Rule& rule, Coordinates::Axis tp) {
  const size_t dim = rule.dim_in(layout.spec.shape);
  if (!rule.view.empty() && rule.view.size() != layout.spec.shape.size() && dim > 0)
    fail(Fault::kInvalid, "a live tensor cannot be viewed in other dimensions");
  LocalLayout placed = by_hand(layout);
  const int64_t local = layout.spec.shape[dim];
  const int64_t size = placed.spec.shape[dim] = whole_size(rule, local, tp.size);
  check_shape(placed.spec.shape);
  const Spans spans = cut_by(rule, size, tp.size).at(static_cast<size_t>(tp.rank));
  if (size_of(spans) != local) {
    fail(Fault::kInvalid, "tensor-parallel rank {} has {} along dimension {}, and should have {}",
         tp.rank, local, dim, size_of(spans));
  }
  for (const LocalRegion& local_region : layout.local_regions) {
    for_each_box(local_region.region, [&](const Box& box) {
      Box window = Box::whole(layout.spec.shape);
      for (const Span& span : spans) {
        window.shape[dim] = span.size;
        if (auto part = intersect(box, window)) {
          const int64_t offset =
              offset_of(part->offset, local_region.region.box.offset, local_region.strides);
          part->offset[dim] += span.begin - window.offset[dim];
          placed.local_regions.push_back(
              {Region::of(*part), local_region.offset + offset, local_region.strides});
        }
        window.offset[dim] += span.size;
      }
    });
  }
  return placed;
}

Dims after(int64_t first, const Dims& rest) {
  Dims dims{first};
  for (const int64_t number : rest) dims.push_back(number);
  return dims;
}

LocalLayout stacked_layout(const LocalLayout& layout, Coordinates::Axis tp) {
  if (!is_float(layout.spec.dtype)) fail(Fault::kInvalid, "it is {}", to_string(layout.spec));
  LocalLayout placed = by_hand(layout);
  placed.spec.shape = after(tp.size, layout.spec.shape);
  for (LocalRegion local_region : layout.local_regions) {
    Box& box = local_region.region.box;
    box = {after(tp.rank, box.offset), after(1, box.shape)};
    local_region.strides = after(0, local_region.strides);
    placed.local_regions.push_back(std::move(local_region));
  }
  return placed;
}

class Placer {
 public:
  Placer(const State& state, const Guide& guide, const Coordinates& place)
      : state_(state),
        guide_(guide),
        place_(place),
        subjects_(subjects_in(state)),
        numbering_(guide, place),
        layouts_(guide, RuleFinder::kLayout),
        placed_(state.rank()) {}

  State run() && {
    for (const LocalLayout& layout : state_.layouts()) placed_.adopt_layout(layout);
    for (const LiveEntry& entry : state_.entries()) {
      const Spec& spec = state_.layout_of(entry).spec;
      const auto subject =
          spec.kind == Kind::kTensor ? subjects_.of(entry.name, spec) : std::nullopt;
      if (!subject || subject->is_optimizer_state()) continue;
      const std::string& parameter = global(subject->parameter);
      layouts_.meet(parameter, {entry.data, entry.layout});
      tensors_.emplace(parameter, Identity{entry.data, entry.layout});
      const auto* hand = std::get_if<ByHand>(&state_.layout_of(entry).sharding);
      if (hand != nullptr && hand->flat_start) in_ranges_.insert(parameter);
      if (const Rule* pad = guide_.find({Verb::kPad}, parameter).rule)
        applying(*pad, entry.name, [&] { return pad->dim_in(spec.shape); });
    }
    for (const LiveEntry& entry : state_.entries()) add(entry);
    placed_.set_device(state_.device());
    placed_.finish();
    return std::move(placed_);
  }

 private:
  const std::string& global(const std::string& parameter) {
    const auto [found, added] = globals_.try_emplace(parameter);
    if (added) found->second = numbering_.global(parameter);
    return found->second;
  }

  // The name under which it is stored: a tie's second name is a copy of its first. Flat ranges end
  // elsewhere on each stage, so those keep their name, and a reader compares the two.
  std::string stored_name(const std::string& parameter) const {
    const auto owner = guide_.owner_of(parameter);
    const auto here = owner ? tensors_.find(*owner) : tensors_.end();
    if (here == tensors_.end())
      return in_ranges_.contains(parameter) ? parameter : owner.value_or(parameter);
    if (const auto own = tensors_.find(parameter);
        own != tensors_.end() && own->second != here->second) {
      fail(Fault::kInvalid, "the guide ties {} to {}, but they are two tensors", quote(parameter),
           quote(here->first));
    }
    return parameter;
  }

  void add(const LiveEntry& entry) {
    const LocalLayout& layout = state_.layout_of(entry);
    if (is_subclass(layout.spec) && layout.spec.scope != Scope::kPerRank &&
        std::max({place_.tp.size, place_.pp.size, place_.ep.size}) > 1) {
      fail(Fault::kInvalid, "{}, so a guide cannot place it. Shard it as a DTensor",
           describe_subclass(entry.name, layout.spec));
    }
    const auto subject = subjects_.of(entry.name, layout.spec);
    if (!subject || subject->is_unnamed()) return add_as(entry, entry.name, entry.layout);
    const std::string& parameter = global(subject->parameter);
    const std::string stored = stored_name(parameter);
    std::string name = subject->name_for(stored);
    const Guide::Match tie = guide_.find({Verb::kTie}, parameter);
    const bool is_spare = tie && tie.rule->right.empty() && place_.pp.rank > 0;
    const Subjects::Relation relation = subjects_.relation(*subject, layout.spec);
    if (relation == Subjects::kApart) {
      if (!is_spare) add_as(entry, std::move(name), entry.layout);
      return;
    }
    const Rule* rule = place_.tp.size > 1 ? layouts_.find(stored) : nullptr;
    if (rule == nullptr && place_.tp.size > 1) rule = layouts_.find(parameter);
    if (rule != nullptr && rule->verb == Verb::kRefuse)
      fail(Fault::kInvalid, "{} cannot be saved, as {}", quote(entry.name), refusal_by(*rule));
    if (rule != nullptr && rule->verb == Verb::kSplit && relation == Subjects::kMisfit) {
      fail(Fault::kInvalid, "{} is not shaped like its parameter, so {} cannot say where it lies",
           quote(entry.name), rule->describe());
    }
    if (rule != nullptr && rule->verb == Verb::kAverage) name += kByRankSuffix;
    const bool is_buffer =
        layout.spec.scope == Scope::kBuffer || layout.spec.scope == Scope::kCopies;
    const bool is_shared = is_buffer && !may_differ(parameter, rule);
    const auto [known, added] =
        placed_layouts_.try_emplace({entry.layout, rule, is_spare, is_shared});
    if (added) {
      LocalLayout placed = layout_for(entry, rule, is_spare);
      if (is_shared) placed.spec.scope = Scope::kShared;
      known->second = placed_.adopt_layout(std::move(placed));
    }
    add_as(entry, std::move(name), known->second);
  }

  // A buffer that differs among ranks is kept by rank, and another layout gets the first. That is
  // right only where the guide shows that they are no shards, and no other layers.
  bool may_differ(const std::string& parameter, const Rule* rule) {
    if (place_.tp.size > 1) return rule != nullptr && rule->verb == Verb::kReplicate;
    return (place_.pp.size == 1 && place_.ep.size == 1) || layouts_.find(parameter) != nullptr ||
           guide_.find({Verb::kLayers, Verb::kExperts, Verb::kFirst, Verb::kLast}, parameter);
  }

  LocalLayout layout_for(const LiveEntry& entry, const Rule* rule, bool is_spare) const {
    LocalLayout layout = state_.layout_of(entry);
    if (rule != nullptr && rule->verb != Verb::kReplicate &&
        !(rule->is_default && layout.spec.shape.empty())) {
      layout = applying(*rule, entry.name, [&] {
        return rule->verb == Verb::kSplit ? split_layout(layout, *rule, place_.tp)
                                          : stacked_layout(layout, place_.tp);
      });
    }
    // It is still named, so that it is an error if the first stage does not have it.
    return is_spare ? by_hand(layout) : layout;
  }

  void add_as(const LiveEntry& entry, std::string name, uint32_t layout) {
    if (state_.layout_of(entry).spec.kind == Kind::kTensor)
      return placed_.add_tensor(std::move(name), layout, entry.data, entry.is_frozen,
                                entry.is_deferrable);
    const std::string& json = state_.json_of(entry);
    const auto [owner, added] =
        values_.try_emplace(&json, static_cast<int32_t>(placed_.entries().size()));
    added ? placed_.add_value({&name, 1}, layout, json)
          : placed_.add_alias(std::move(name), owner->second);
  }

  const State& state_;
  const Guide& guide_;
  const Coordinates& place_;
  Subjects subjects_;
  Numbering numbering_;
  RuleFinder layouts_;
  std::unordered_map<std::string, std::string> globals_;
  std::unordered_map<std::string, Identity> tensors_;
  std::set<std::string> in_ranges_;
  std::map<std::tuple<uint32_t, const Rule*, bool, bool>, uint32_t> placed_layouts_;
  std::unordered_map<const std::string*, int32_t> values_;  // By the text that they share.
  State placed_;
};

}  // namespace

State place(const State& state, const Guide& guide, const Coordinates& place) {
  return Placer(state, guide, place).run();
}

std::vector<std::string> parameters_in(const State& state) {
  return subjects_in(state).parameters();
}

}  // namespace shardkeep
