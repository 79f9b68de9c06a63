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

// The local region that has `box`, one of the boxes of some region of the entry.
const LocalRegion& local_region_of(const LocalLayout& form, const Box& box) {
  if (form.local_regions.size() == 1) return form.local_regions[0];
  return *std::ranges::find_if(form.local_regions, [&](const LocalRegion& local) {
    return intersect(local.region.box, box) == box;
  });
}

}  // namespace

LiveFill LocalSavePlan::fill_of(const Image& image, const State& state) const {
  return {image, state.device().get(), [&](const ImageBox& part) {
            const LiveEntry& entry = state.entries()[bound.entry_of[part.id]];
            const LocalRegion& local = local_region_of(state.layout_of(entry), part.box);
            const int64_t offset =
                offset_of(part.box.offset, local.region.box.offset, local.strides);
            return View{entry.data + (local.offset + offset), &local.strides, entry.is_deferrable};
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

Descriptions gather_descriptions(Group& group, const Description& own, const Phase& phase) {
  Descriptions descriptions;
  for (const Section section : {kEntries, kBoxes, kFlatRanges})
    descriptions.at(section) = gather_distinct(group, own.at(section), phase);
  return descriptions;
}

SavePlanner::Result SavePlanner::agree_on(const SaveProposal& own, Group& group, const Phase& phase,
                                          const IoOptions& io) {
  Description description;
  std::vector<uint64_t> terms;
  bool changed = true;
  const auto problem = own.problem ? own.problem : capture_error([&] {
    description = describe(*own.state);
    changed = !local_plan_ || description != description_ ||
              (own.state->device() && !local_plan_->bound.has_device);
    const Sampling sampling{.full = static_cast<bool>(own.flags.persists), .round = round_};
    if (!changed) terms = copy_terms(local_plan_->bound, *own.state, sampling, io);
  });
  struct Votes {
    Vote layout_changed, copies_differ, fingerprints_differ;
    SaveFlags flags;
  };
  const Votes any = agree(group, phase, problem,
                          Votes{.layout_changed = changed,
                                .copies_differ = total(terms),
                                .fingerprints_differ = difference_vote(
                                    group, fmt::format("{} {}", round_, own.fingerprint)),
                                .flags = own.flags});
  Result result{.fingerprints_differ = static_cast<bool>(any.fingerprints_differ),
                .flags = any.flags};
  if (any.flags.has_failure || (any.flags.wants_to_skip && !any.flags.stops)) return result;

  if (any.layout_changed || any.fingerprints_differ ||
      review_copies(group, phase, *own.state, std::move(terms), any.copies_differ.sum,
                    any.flags.persists.sum, io)) {
    local_plan_ = nullptr;
    local_plan_ = plan(group, phase, *own.state, description, io);
    description_ = std::move(description);
  }
  // Only now, so that a sample in which copies differ is compared again at the next save.
  ++round_;
  is_first_save_ = false;
  result.state = own.state;
  result.local_plan = local_plan_;
  return result;
}

// Returns whether the names that differ have changed. The ranks' `terms` add up to `sum`, and
// `persisting` ranks have taken theirs in full.
bool SavePlanner::review_copies(Group& group, const Phase& phase, const State& state,
                                std::vector<uint64_t> terms, uint64_t sum, uint64_t persisting,
                                const IoOptions& io) {
  const BoundPlan& bound = local_plan_->bound;
  if (persisting != 0 && std::cmp_less(persisting, group.size())) {
    // Some ranks have only now heard that the job is to stop, and had taken samples.
    const auto problem = capture_error([&] { terms = copy_terms(bound, state, {}, io); });
    sum = agree<Vote>(group, phase, problem, total(terms)).sum;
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

std::shared_ptr<const LocalSavePlan> SavePlanner::plan(Group& group, const Phase& phase,
                                                       const State& state,
                                                       const Description& description,
                                                       const IoOptions& io) {
  round_ = 0;
  // After a collective that failed on only some ranks, they may remember different things.
  std::string remembered;
  for (const std::string& name : differing_) remembered += name + '\0';
  struct Votes {
    Vote memories_differ, has_device;
  };
  const Votes any =
      agree(group, phase, {}, Votes{difference_vote(group, remembered), state.device() != nullptr});
  if (any.memories_differ) differing_.clear();

  const Descriptions descriptions = gather_descriptions(group, description, phase);
  while (true) {
    const auto local_plan = std::make_shared<LocalSavePlan>();
    std::vector<uint64_t> terms;
    const auto problem = capture_error([&] {
      local_plan->bound =
          bind(plan_writes(descriptions, differing_, group.size(), group.rank()), state);
      local_plan->bound.has_device = static_cast<bool>(any.has_device);
      const Index& index = local_plan->bound.plan.index;
      local_plan->layout = native::layout_of(index, native::Offsets(index), group.rank());
      local_plan->index = native::encode_index(index);
      terms = copy_terms(local_plan->bound, state, {}, io);
    });
    if (!agree<Vote>(group, phase, problem, total(terms))) return local_plan;
    differing_.merge(
        find_differing(group, local_plan->bound, state, std::move(terms), is_first_save_, phase));
  }
}

}  // namespace shardkeep
