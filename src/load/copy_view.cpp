#include "load/copy_view.h"

#include "catalog/copy_choice.h"
#include "engine/copies.h"
#include "tensor/items.h"

namespace shardkeep {
namespace {

// Whether the local regions are made of just the `held` elements that the rank has stored.
bool is_all_its_own(const Sources& sources, const Item& item, const LocalLayout& form, int rank,
                    int64_t held) {
  bool is_own = true;
  for (const LocalRegion& local : form.local_regions) {
    for_each_box(local.region, [&](const Box& box) {
      const auto stored = intersect(box, Box::whole(item.spec->shape));
      if (!stored) return;
      item.pieces(*stored, [&](const Piece& piece) {
        const auto part = intersect(piece.box, *stored);
        if (!part) return;
        held -= part->volume();
        is_own = is_own && sources.files.at(piece.source).rank == rank;
      });
    });
  }
  return is_own && held == 0;
}

}  // namespace

// What a rank asks of one tensor's copies. Summed, each is a number of ranks.
struct CopyView::Demand {
  uint64_t own = 0;      // It asks for what it has saved.
  uint64_t other = 0;    // It asks for something else.
  uint64_t strict = 0;   // Another rank's copy serves it only if the copies agree.
  uint64_t borrows = 0;  // As `strict`, and it makes a 16-bit weight of a master that others have.
};

CopyView::CopyView(const Checkpoint& opened, Group& group, bool has_stages)
    : opened_(opened), group_(group) {
  for (const Entry& entry : opened.catalog.entries()) {
    if (!entry.copies || !numbers_.try_emplace(entry.copies.get(), numbers_.size()).second)
      continue;
    const std::vector<std::string>& tied = entry.copies->tied_names();
    const auto is_there = [&](const std::string& name) {
      const Entry* found = opened.catalog.find(name);
      return found != nullptr && found->copies == entry.copies;
    };
    if (has_stages && !tied.empty() && std::ranges::all_of(tied, is_there))
      by_stage_.insert(entry.copies.get());
    sees_own_.push_back(tied.empty() && group.size() == opened.world_size &&
                        !entry.copies->regions_of(group.rank()).empty());
  }
  if (has_copies()) build_view();
}

void CopyView::build_view() {
  replace_copies(view_.emplace(opened_), [&](const Entry& entry) -> std::optional<Item> {
    const Copies& copies = *entry.copies;
    const std::vector<std::string>& tied = copies.tied_names();
    if (const auto name = std::ranges::find(tied, entry.name);
        name != tied.end() && by_stage_.contains(&copies))
      return copies.numbered(static_cast<int>(name - tied.begin()));
    const auto own = sees_own_[numbers_.at(&copies)] ? copies.of_rank(group_.rank()) : std::nullopt;
    if (own) return in_scope(*own, Scope::kCopies);
    return entry.is_chosen ? std::nullopt : std::optional(copies.numbered(0));
  });
}

std::vector<CopyView::Demand> CopyView::demands_of(const Checkpoint& named, const State& state,
                                                   const Match& match) {
  std::vector<Demand> demands(numbers_.size());
  for (const auto& [live, stored] : match.copies) {
    const Copies& copies = *stored->copies;
    if (by_stage_.contains(&copies)) continue;
    const size_t number = numbers_.at(&copies);
    const LocalLayout& form = state.layout_of(*live);
    const bool is_tensor = form.spec.kind == Kind::kTensor;
    if (copies.tied_names().empty())
      loaded_names_.insert(loaded_names_.end(), {live->name, copies.name()});
    if (is_tensor && form.local_regions.empty() && volume(form.spec.shape) > 0) continue;
    Demand& demand = demands[number];
    const bool is_strict = !stored->is_chosen && form.spec.scope != Scope::kBuffer;
    if (is_strict) demand.strict = 1;
    if (live->name.ends_with(kRoundedSuffix)) {
      if (is_strict && !sees_own_[number]) demand.borrows = 1;
      continue;
    }
    int64_t held = 0;
    for (const Region& region : copies.regions_of(state.rank())) held += region.size();
    const bool is_own =
        sees_own_[number] &&
        (!is_tensor || is_all_its_own(named.sources, stored->item, form, state.rank(), held));
    (is_own ? demand.own : demand.other) = 1;
  }
  return demands;
}

bool CopyView::choose(const Checkpoint& named, const State& state, const Match& match,
                      const IoOptions& io, const Phase& phase) {
  std::vector<uint64_t> words;
  run_collectively(group_, phase, [&] {
    for (const Demand& demand : demands_of(named, state, match))
      words.insert(words.end(), {demand.own, demand.other, demand.strict, demand.borrows});
  });
  group_.sum(words, phase.text);

  bool has_changed = false;
  std::map<size_t, const Copies*> to_check;
  for (const auto& [copies, number] : numbers_) {
    const uint64_t* sums = &words[4 * number];
    const Demand all{sums[0], sums[1], sums[2], sums[3]};
    const bool is_same_layout = all.other == 0 && std::cmp_equal(all.own, copies->count_holders());
    if ((is_same_layout ? all.borrows : all.strict) > 0) to_check[number] = copies;
    if (is_same_layout || !sees_own_[number]) continue;
    sees_own_[number] = false;
    has_changed = true;
  }
  // The ranks share the comparisons, so that the job reads each copy for them only once.
  run_collectively(group_, phase, [&] {
    int turn = 0;
    for (const auto& [number, copies] : to_check) {
      if (turn++ % group_.size() == group_.rank()) copies->check_agreement(io);
    }
  });
  if (has_changed) build_view();
  return has_changed;
}

}  // namespace shardkeep
