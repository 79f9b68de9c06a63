// Tensors that take more than moving boxes: averages, zeros, and copies that must be equal.
#pragma once

#include "engine/source.h"
#include "tensor/catalog.h"

namespace shardkeep {

// Adds to `sources`, from which the items that it gives must then be read. The work is done when
// they are read, and only for the part that is.
class Deriver {
 public:
  explicit Deriver(Sources& sources) : sources_(sources) {}

  // Averages float tensors of one shape and dtype, adding them in order, in 32 bits or more.
  Item average(const std::string& name, const std::vector<Item>& items);
  Item zeros(const Spec& spec);
  // Casts a tensor of floats, so that it can be joined with others of `dtype`.
  Item in_dtype(const std::string& name, const Item& item, DType dtype);
  // `bytes` are dense, in row-major order.
  Item constant(const Spec& spec, std::string bytes);
  // Writes the elements of `region`, a flat range of the whole tensor, to `out`, which is aligned
  // for them and holds anything. Thread-safe.
  using Compute =
      std::function<void(const Sources& sources, const Region& region, std::span<std::byte> out)>;
  // `compute` is asked for ranges that are cut at multiples of `step` bytes. By default, its work
  // then stays in the cache.
  Item computed(const Spec& spec, const Compute& compute, int64_t step = 256 * kKiB);
  // Returns the first of several tensors of one shape and dtype. Reading it fails with `complaint`
  // where another differs from it.
  Item checked(const std::vector<Item>& copies, const std::string& complaint);

  // Whether all are equal. It reads on past their first elements only if those are equal.
  bool are_equal(const std::vector<Item>& items) const;

 private:
  Item add_source(const Spec& spec, Source::Computation computation);

  Sources& sources_;
  std::shared_ptr<Sources> shared_;  // A copy that lives as long as the items.
  std::optional<bool> is_remote_;
};

}  // namespace shardkeep
