#include "engine/copies.h"

#include <numeric>
#include <set>

#include "base/text.h"
#include "engine/rounding.h"
#include "engine/scan.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

class AgreedContent : public Content {
 public:
  explicit AgreedContent(std::shared_ptr<const Copies> copies) : copies_(std::move(copies)) {}

  void pieces(int64_t /*key*/, const Box& wanted, const PieceVisitor& visit) const override {
    checked().pieces(wanted, visit);
  }
  void boxes(int64_t /*key*/, const Box& /*whole*/, const BoxVisitor& visit) const override {
    first().boxes(visit);
  }
  std::string json(int64_t /*key*/) const override { return checked().json(); }

 private:
  const Item& first() const {
    std::call_once(once_, [&] { first_ = copies_->numbered(0); });
    return first_;
  }
  const Item& checked() const {
    copies_->check_agreement({1, 4 * kMiB, {}, {}});
    return first();
  }

  std::shared_ptr<const Copies> copies_;
  mutable std::once_flag once_;
  mutable Item first_;
};

int holder_at(const HeldRegion& held, size_t number) {
  return held.holders[std::min(number, held.holders.size() - 1)];
}

}  // namespace

Copies::Copies(std::string name, std::shared_ptr<const std::vector<HeldRegion>> regions,
               StoredBy stored_by, std::shared_ptr<const Sources> sources)
    : name_(std::move(name)),
      regions_(std::move(regions)),
      stored_by_(std::move(stored_by)),
      sources_(std::move(sources)) {}

Copies::Copies(std::vector<std::string> names, std::vector<Item> items,
               std::shared_ptr<const Sources> sources)
    : name_(names.at(0)), tied_names_(std::move(names)), sources_(std::move(sources)) {
  HeldRegion all{Region::of(Box::whole(items.at(0).spec->shape)), std::vector<int>(items.size())};
  std::iota(all.holders.begin(), all.holders.end(), 0);
  regions_ = std::make_shared<std::vector<HeldRegion>>(1, std::move(all));
  stored_by_ = [items = std::move(items)](int number) {
    return items[static_cast<size_t>(number)];
  };
}

std::string Copies::describe_holder(int holder) const {
  return tied_names_.empty() ? fmt::format("rank {}", holder)
                             : quote(tied_names_[static_cast<size_t>(holder)]);
}

std::shared_ptr<const Spec> Copies::spec() const {
  return in_scope(stored_by_(regions_->front().holders[0]), Scope::kShared).spec;
}

int Copies::count() const {
  size_t most = 0;
  for (const HeldRegion& held : *regions_) most = std::max(most, held.holders.size());
  return static_cast<int>(most);
}

int Copies::count_holders() const {
  std::set<int> ranks;
  for (const HeldRegion& held : *regions_) ranks.insert(held.holders.begin(), held.holders.end());
  return static_cast<int>(ranks.size());
}

std::vector<Region> Copies::regions_of(int rank) const {
  std::vector<Region> regions;
  for (const HeldRegion& held : *regions_) {
    if (!std::ranges::binary_search(held.holders, rank)) continue;
    regions.push_back(regions_->size() > 1 ? held.region
                                           : Region::of(Box::whole(stored_by_(rank).spec->shape)));
  }
  return regions;
}

Item Copies::assemble(const std::function<int(const HeldRegion&)>& holder_of) const {
  const Item first = stored_by_(holder_of(regions_->front()));
  if (regions_->size() == 1) return in_scope(first, Scope::kShared);
  std::vector<Patch> patches;
  for (const HeldRegion& held : *regions_) {
    const Item stored = stored_by_(holder_of(held));
    for_each_box(held.region,
                 [&](const Box& box) { patches.push_back({stored, box, box.offset}); });
  }
  return patchwork(first, first.spec->shape, std::move(patches));
}

Item Copies::numbered(int number) const {
  return assemble(
      [&](const HeldRegion& held) { return holder_at(held, static_cast<size_t>(number)); });
}

std::optional<Item> Copies::of_rank(int rank) const {
  const auto has_it = [&](const HeldRegion& held) {
    return std::ranges::binary_search(held.holders, rank);
  };
  const auto own = std::ranges::find_if(*regions_, has_it);
  if (own == regions_->end()) return std::nullopt;
  const auto number =
      static_cast<size_t>(std::ranges::find(own->holders, rank) - own->holders.begin());
  return assemble(
      [&](const HeldRegion& held) { return has_it(held) ? rank : holder_at(held, number); });
}

std::optional<std::pair<int, int>> Copies::find_disagreement(const IoOptions& io) const {
  for (const HeldRegion& held : *regions_) {
    const Item first = stored_by_(held.holders[0]);
    const Spec& spec = *first.spec;
    for (const int rank : std::span(held.holders).subspan(1)) {
      const Item other = stored_by_(rank);
      const std::pair ranks(held.holders[0], rank);
      if (!same_kind_dtype_shape(spec, *other.spec)) return ranks;
      if (spec.kind == Kind::kValue && !values_are_close(first.json(), other.json())) return ranks;
      if (spec.kind != Kind::kTensor) continue;
      Closeness closeness(spec.dtype, rounding_of(spec.dtype));
      Mutex mutex;
      const Scanned both{
          name_, {{sources_.get(), &first}, {sources_.get(), &other}}, held.region, spec.dtype};
      scan({&both, 1}, io, [&](size_t, const Region& part, auto data) {
        const auto size = static_cast<size_t>(part.size() * size_of(spec.dtype));
        const MutexLock lock(mutex);
        closeness.add({data[0], size}, {data[1], size});
      });
      if (!closeness.is_close()) return ranks;
    }
  }
  return std::nullopt;
}

void Copies::check_agreement(const IoOptions& io) const {
  const MutexLock lock(mutex_);
  if (!is_checked_) disagreement_ = find_disagreement(io);
  is_checked_ = true;
  if (!disagreement_) return;
  fail(
      Fault::kInvalid,
      "{0} was saved in {1} copies, and those of {2} and {3} differ by more than "
      "rounding. Only the layout that saved it gets each rank's own back. Here, choose a copy by "
      "its number, from 0 for the lowest rank's to {4}: pass copies={{{0}: 0}} to sk.load, sk.open "
      "or sk.Checkpointer, or --copies {5} to shardkeep convert. With copies=0 or --copies 0, the "
      "choice is for all names",
      quote(name_), count(), describe_holder(disagreement_->first),
      describe_holder(disagreement_->second), count() - 1, quote(name_ + "=0"));
}

Item agreed_copy(const std::shared_ptr<const Copies>& copies) {
  return {copies->spec(), std::make_shared<AgreedContent>(copies), 0};
}

}  // namespace shardkeep
