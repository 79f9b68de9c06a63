// Weights plus a product of two thin matrices, computed as they are read.
#pragma once

#include "engine/derived.h"

namespace shardkeep {

// The change of a matrix [m, n] by `scale` times `left` [m, rank] times `right` [rank, n].
struct LowRank {
  Item left;
  Item right;
  float scale = 1;
  // If it is set, each row of the sum, or each column, is then scaled to the length that it gives.
  std::optional<Item> lengths;
  bool scales_columns = false;
};

// All arithmetic is in float32 and in a fixed order, and the result is rounded once. So an element
// does not depend on which others are read with it. Memory grows with the rank and with n only.
class LowRankAdder {
 public:
  explicit LowRankAdder(Deriver& deriver);

  // `weight` has the matrix's elements, in any shape. The result has that shape, and `dtype`.
  Item add(const std::string& name, const Item& weight, const LowRank& change, DType dtype);

 private:
  class Panels;
  class Sum;

  Deriver& deriver_;
  std::shared_ptr<Panels> panels_;
};

}  // namespace shardkeep
