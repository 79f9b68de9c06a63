// The strided copy against a plain loop.
#include "kernels/cast.h"
#include "kernels/strided.h"
#include "support.h"

namespace shardkeep::testing {
namespace {

// Strides with the dimensions in any order and with gaps. Returns the bytes that they span.
int64_t random_strides(Random& random, const Dims& shape, int64_t item, Dims& strides) {
  strides = Dims::filled(shape.size(), 0);
  const bool shuffled = random.chance(2);
  for (size_t done = 0; done < shape.size(); ++done) {
    size_t d = shuffled ? random.below(shape.size()) : shape.size() - 1 - done;
    while (strides[d] != 0) d = (d + 1) % shape.size();
    strides[d] = item * (random.chance(4) ? 2 : 1);
    item = strides[d] * shape[d];
  }
  return item;
}

TEST(Walk, CopiesAnyRangeBetweenAnyStrides) {
  Random random(5);
  const std::vector<DType> floats = {DType::kFloat32, DType::kBFloat16, DType::kFloat16,
                                     DType::kFloat64, DType::kFloat8E4M3};
  for (int round = 0; round < 1500; ++round) {
    const Dims shape =
        random.chance(5) ? Dims{random.between(1, 9), random.between(1, 300)} : random.shape(5, 5);
    const bool casts = random.chance(3);
    const DType from_type = casts ? floats[random.below(5)] : all_dtypes()[random.below(20)].dtype;
    const DType to_type = casts ? floats[random.below(5)] : from_type;
    Dims from_strides;
    Dims to_strides;
    const auto from = random.bytes(random_strides(random, shape, size_of(from_type), from_strides));
    auto to = random.bytes(random_strides(random, shape, size_of(to_type), to_strides));
    auto expected = to;
    const Box all = Box::whole(shape);
    const int64_t begin = random.between(0, all.volume() - 1);
    const int64_t end = random.between(begin, all.volume());
    for (int64_t at = begin; at < end; ++at) {
      const Dims index = index_at(all, at);
      cast(expected.data() + offset_of(index, all.offset, to_strides), to_type,
           from.data() + offset_of(index, all.offset, from_strides), from_type, 1);
    }
    const Walk walk(shape, to_strides, to_type, from_strides, from_type);
    walk.copy(to.data() + walk.to_offset(begin), from.data() + walk.from_offset(begin), begin, end);
    ASSERT_TRUE(to == expected) << "round " << round;
  }
}

}  // namespace
}  // namespace shardkeep::testing
