#include "tensor/device.h"

namespace shardkeep {

bool StridedView::is_dense() const {
  int64_t inner = item;
  for (size_t d = shape.size(); d-- > 0; inner *= shape[d]) {
    if (shape[d] != 1 && strides[d] != inner) return false;
  }
  return true;
}

StridedView StridedView::merged() const {
  if (is_dense()) return of_bytes(data, bytes());
  StridedView fewest{data, {}, {}, item};
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    if (!fewest.shape.empty() && fewest.strides.back() == strides[d] * shape[d]) {
      fewest.shape.back() *= shape[d];
      fewest.strides.back() = strides[d];
    } else {
      fewest.shape.push_back(shape[d]);
      fewest.strides.push_back(strides[d]);
    }
  }
  return fewest;
}

}  // namespace shardkeep
