// A replicated tensor or value whose copies differed among ranks, so that each holder's was stored.
#pragma once

#include "base/mutex.h"
#include "engine/io_options.h"
#include "engine/source.h"
#include "plan/held_region.h"
#include "tensor/catalog.h"

namespace shardkeep {

// Copy number k has each region as the k-th of its holders had it, or the last where a region has
// fewer. Thread-safe.
class Copies {
 public:
  // An item that has pieces only for the regions which that rank held.
  using StoredBy = std::function<Item(int rank)>;

  // `regions` tile the tensor, and none is a run. If there is only one, each holder's copy may have
  // a shape of its own.
  Copies(std::string name, std::shared_ptr<const std::vector<HeldRegion>> regions,
         StoredBy stored_by, std::shared_ptr<const Sources> sources);

  // For a tied weight that pipeline stages have stored under these names. Its copies go by name,
  // not by rank, and may well be equal.
  Copies(std::vector<std::string> names, std::vector<Item> items,
         std::shared_ptr<const Sources> sources);

  // The names of such a tied weight, in the order of the copies; otherwise empty.
  const std::vector<std::string>& tied_names() const { return tied_names_; }
  // The name under which it was saved.
  const std::string& name() const { return name_; }
  // The spec of copy 0.
  std::shared_ptr<const Spec> spec() const;
  int count() const;
  Item numbered(int number) const;

  // These three are not for a tied weight.
  int count_holders() const;
  std::vector<Region> regions_of(int rank) const;
  // A copy that has the rank's own regions. Returns nothing if it held none.
  std::optional<Item> of_rank(int rank) const;

  // Fails, saying how to choose one, unless all copies agree within rounding. The first call reads
  // them in full.
  void check_agreement(const IoOptions& io) const;

 private:
  Item assemble(const std::function<int(const HeldRegion&)>& holder_of) const;
  std::string describe_holder(int holder) const;
  // Two holders whose copies differ by more than rounding.
  std::optional<std::pair<int, int>> find_disagreement(const IoOptions& io) const;

  std::string name_;
  std::vector<std::string> tied_names_;
  std::shared_ptr<const std::vector<HeldRegion>> regions_;
  StoredBy stored_by_;
  std::shared_ptr<const Sources> sources_;
  mutable Mutex mutex_;
  mutable bool is_checked_ SK_GUARDED_BY(mutex_) = false;
  mutable std::optional<std::pair<int, int>> disagreement_ SK_GUARDED_BY(mutex_);
};

// Returns copy 0. Reading any of it fails unless all copies agree within rounding.
Item agreed_copy(const std::shared_ptr<const Copies>& copies);

}  // namespace shardkeep
