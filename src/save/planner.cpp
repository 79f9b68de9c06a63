#include "save/planner.h"

#include <numeric>

#include "base/id_table.h"
#include "native/index_file.h"

namespace shardkeep {
namespace {

uint64_t total(const std::vector<uint64_t>& terms) {
  return std::accumulate(terms.begin(), terms.end(), uint64_t{0});
}

BoundPlan bind(WritePlan plan, const State& state) {
  const std::vector<LiveEntry>& entries = state.entries();
  IdTable table(entries.size());
  for (uint32_t id = 0; id < entries.size(); ++id) {
    table.insert(hash_of(entries[id].name), id, [](uint32_t) { return false; });
  }
  BoundPlan bound{std::move(plan), {}};
  for (const std::string& name : bound.plan.index.names) {
    const auto same = [&](uint32_t id) { return entries[id].name == name; };
    bound.entry_of.push_back(table.find(hash_of(name), same).value_or(BoundPlan::kAbsent));
  }
  return bound;
}

// The holding that has `box`, one of the boxes of some region of the entry.
const LocalRegion& holding_of(const LocalLayout& form, const Box& box) {
  if (form.local_regions.size() == 1) return form.local_regions[0];
  return *std::ranges::find_if(form.local_regions, [&](const LocalRegion& holding) {
    return intersect(holding.region.box, box) == box;
  });
}

}  // namespace

LiveFill LocalSavePlan::fill_of(const Image& image, const State& state) const {
  return {image, state.device().get(), [&](const ImageBox& part) {
            const LiveEntry& entry = state.entries()[bound.entry_of[part.id]];
            const LocalRegion& holding = holding_of(state.layout_of(entry), part.box);
            const int64_t offset =
                offset_of(part.box.offset, holding.region.box.offset, holding.strides);
            return View{entry.data + (holding.offset + offset), &holding.strides,
                        entry.is_deferrable};
          }};
}

std::string LocalSavePlan::values_of(const State& state) const {
  std::string lines;
  for (const uint32_t id : layout.values) {
    const LiveEntry& entry = state.entries()[bound.entry_of[id]];
    native::append_value(lines, entry.name, state.json_of(entry));
  }
  return lines;
}

Descriptions gather_descriptions(Group& group, const Description& own, const std::string& phase) {
  Descriptions descriptions;
  for (const Section section : {kEntries, kBoxes, kFlatRanges})
    descriptions.at(section) = gather_distinct(group, own.at(section), phase);
  return descriptions;
}

SavePlanner::Result SavePlanner::reach(Group& group, const std::string& phase,
                                       const StateSource& source, const IoOptions& io,
                                       const SaveFlags& flags, std::string_view history) {
  const State* state = nullptr;
  Description description;
  std::vector<uint64_t> terms;
  bool changed = true;
  const auto problem = capture_error([&] {
    state = &source();
    description = describe(*state);
    changed = !local_plan_ || description != description_;
    if (!changed) terms = copy_terms(local_plan_->bound, *state, {flags.persist, round_}, io);
  });
  const uint64_t sameness = sameness_vote(group, fmt::format("{} {}", round_, history));
  const auto [changes, replica_sum, apart, objections, busy, stops, copying, unsealed, diverged,
              persisting] =
      agree(group, phase, problem,
            {changed, total(terms), sameness, flags.objection, flags.busy, flags.stop,
             flags.copying, flags.unsealed, flags.diverged, flags.persist});
  const SaveFlags said{objections != 0, busy != 0,       stops != 0,   copying != 0,
                       unsealed != 0,   persisting != 0, diverged != 0};
  if (said.objection || (said.busy && !said.stop)) return {nullptr, nullptr, apart != 0, said};

  if (changes != 0 || apart != 0 ||
      review_copies(group, phase, *state, std::move(terms), replica_sum, persisting, io)) {
    local_plan_ = nullptr;
    local_plan_ = plan(group, phase, *state, description, io);
    description_ = std::move(description);
  }
  // Only now, so that a window in which replicas differ is compared again at the next save.
  ++round_;
  is_first_save_ = false;
  return {state, local_plan_, apart != 0, said};
}

// Returns whether the names that differ have changed. The ranks' `terms` add up to `sum`, and
// `persisting` ranks have taken theirs in full.
bool SavePlanner::review_copies(Group& group, const std::string& phase, const State& state,
                                std::vector<uint64_t> terms, uint64_t sum, uint64_t persisting,
                                const IoOptions& io) {
  const BoundPlan& bound = local_plan_->bound;
  if (persisting != 0 && std::cmp_less(persisting, group.size())) {
    // Some ranks have only now heard that the job is to stop, and had taken samples.
    const auto problem = capture_error([&] { terms = copy_terms(bound, state, {}, io); });
    sum = agree(group, phase, problem, {total(terms)})[0];
  }
  // A failure from here on may leave the ranks with different names, which `plan` puts right.
  const auto local_plan = std::exchange(local_plan_, nullptr);
  if (sum != 0)
    differing_.merge(find_differing(group, bound, state, std::move(terms), false, phase));
  const bool are_equal_again =
      persisting != 0 && forget_equal(group, bound, state, differing_, io, phase);
  local_plan_ = local_plan;
  return sum != 0 || are_equal_again;
}

std::shared_ptr<const LocalSavePlan> SavePlanner::plan(Group& group, const std::string& phase,
                                                       const State& state,
                                                       const Description& description,
                                                       const IoOptions& io) {
  round_ = 0;
  // After a collective that failed on only some ranks, they may remember different things.
  std::string remembered;
  for (const std::string& name : differing_) remembered += name + '\0';
  if (gather_distinct(group, remembered, phase).size() > 1) differing_.clear();

  const Descriptions descriptions = gather_descriptions(group, description, phase);
  while (true) {
    const auto local_plan = std::make_shared<LocalSavePlan>();
    std::vector<uint64_t> terms;
    const auto problem = capture_error([&] {
      local_plan->bound =
          bind(plan_writes(descriptions, differing_, group.size(), group.rank()), state);
      const Index& index = local_plan->bound.plan.index;
      local_plan->layout = native::layout_of(index, native::Offsets(index), group.rank());
      local_plan->index = native::encode_index(index);
      terms = copy_terms(local_plan->bound, state, {}, io);
    });
    if (agree(group, phase, problem, {total(terms), 0, 0})[0] == 0) return local_plan;
    differing_.merge(
        find_differing(group, local_plan->bound, state, std::move(terms), is_first_save_, phase));
  }
}

}  // namespace shardkeep
