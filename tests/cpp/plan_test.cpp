// The planner, on simulated ranks.
#include <numeric>

#include "native/index_file.h"
#include "support.h"

namespace shardkeep::testing {
namespace {

// A state with no memory behind it.
class Sketch {
 public:
  explicit Sketch(int rank) : state_(rank) {}
  void add(const std::string& name, const Dims& shape, const Sharding& sharding, const Dims& local,
           int count = 1) {
    const uint32_t form =
        state_.add_layout(name, {Kind::kTensor, Scope::kShared, DType::kFloat32, shape, ""},
                          sharding, local, dense_strides(local, 4));
    for (int i = 0; i < count; ++i) {
      state_.add_tensor(name + std::to_string(i), form, &addresses_.emplace_back());
    }
  }
  Description description() {
    state_.finish();
    return describe(state_);
  }

 private:
  State state_;
  std::deque<char> addresses_;
};

Descriptions simulate(int size, const std::function<void(int, Sketch&)>& fill) {
  Descriptions all;
  for (int rank = 0; rank < size; ++rank) {
    Sketch sketch(rank);
    fill(rank, sketch);
    const Description description = sketch.description();
    for (size_t s = 0; s < kSections; ++s) {
      auto found = std::ranges::find(all.at(s), description.at(s), &Collapsed::bytes);
      if (found == all.at(s).end()) found = all.at(s).insert(found, {description.at(s), {}});
      found->ranks.push_back(rank);
    }
  }
  return all;
}

Index plan(int size, const std::function<void(int, Sketch&)>& fill, const PlanLimits& limits = {}) {
  const Index index = plan_writes(simulate(size, fill), {}, size, 0, limits).index;
  return native::decode_index(native::encode_index(index), size, "index");  // Checks the tiling.
}

OnMesh mesh_of(const Dims& shape, std::vector<Placement> placements) {
  std::vector<int> ranks(static_cast<size_t>(volume(shape)));
  std::iota(ranks.begin(), ranks.end(), 0);
  return {shape, ranks, std::move(placements)};
}

std::vector<int64_t> loads_of(const Index& index) {
  return native::Offsets(index).data_sizes().at(0);
}

double imbalance(const Index& index) {
  const std::vector<int64_t> loads = loads_of(index);
  return static_cast<double>(std::ranges::max(loads) * std::ssize(loads)) /
         static_cast<double>(std::accumulate(loads.begin(), loads.end(), int64_t{0}));
}

TEST(Plan, DescriptionsOfOneMeshCollapse) {
  const Descriptions all = simulate(4, [](int rank, Sketch& sketch) {
    sketch.add("w", {7, 2}, mesh_of({4}, {{0}}), {rank < 3 ? 2 : 1, 2});
  });
  for (const auto& section : all) EXPECT_EQ(section.size(), 1);
}

TEST(Plan, TheIndexOfRegularShardingDoesNotGrowWithTheRanks) {
  const auto index_size = [](int size) {
    const OnMesh mesh = mesh_of({size / 4, 4}, {{0}, {1}});
    return native::encode_index(
               plan(size,
                    [&](int rank, Sketch& sketch) {
                      sketch.add("mesh", {4096, 64}, mesh, {4096 * 4 / size, 16}, 50);
                      const int64_t chunk = 1000 * 512 / size;
                      sketch.add("flat", {1000, 512},
                                 ByHand{{Box::whole({1000, 512})}, 0, rank * chunk}, {chunk}, 50);
                    }))
        .size();
  };
  EXPECT_LT(index_size(512), index_size(16) + 64);
}

TEST(Plan, AThousandTensorsOnThousandsOfRanksTakeOneRun) {
  constexpr int kRanks = 4096;
  const OnMesh mesh = mesh_of({kRanks}, {{0}});
  Descriptions all =
      simulate(1, [&](int, Sketch& sketch) { sketch.add("w", {8192, 64}, mesh, {2, 64}, 1000); });
  for (auto& section : all) section[0].ranks.assign(mesh.ranks.begin(), mesh.ranks.end());
  const Index index = plan_writes(all, {}, kRanks, 0).index;
  ASSERT_EQ(index.families.size(), 1);
  EXPECT_EQ(index.families[0].runs.size(), 1);
  EXPECT_THAT(loads_of(index), ::testing::Each(1000 * 2 * 64 * 4));
}

TEST(Plan, SpreadsReplicasEvenlyEvenWithFewerTensorsThanRanks) {
  const Index index = plan(16, [](int, Sketch& sketch) {
    sketch.add("embedding", {50257, 768}, Whole{}, {50257, 768});
    sketch.add("layer", {768, 3072}, Whole{}, {768, 3072}, 5);
    sketch.add("bias", {768}, Whole{}, {768}, 9);
  });
  EXPECT_LT(imbalance(index), 1.1);
}

TEST(Plan, SpreadsShardedReplicasOverTheirHolders) {
  const Index index = plan(12, [](int, Sketch& sketch) {
    sketch.add("w", {4096, 1024}, mesh_of({3, 4}, {{}, {0}}), {1024, 1024}, 31);
  });
  EXPECT_LT(imbalance(index), 1.05);
}

TEST(Plan, GivesReplicasToRanksThatHaveLittleOfTheirOwn) {
  const Index index = plan(2, [](int rank, Sketch& sketch) {
    if (rank == 0) sketch.add("own", {4 * kMiB}, Whole{}, {4 * kMiB});
    sketch.add("both", {kMiB}, Whole{}, {kMiB}, 4);
  });
  EXPECT_THAT(loads_of(index), ElementsAre(16 * kMiB, 16 * kMiB));
}

TEST(Plan, StartsAnotherFileBeforeAHeaderGrowsTooLarge) {
  const Index index =
      plan(1, [](int, Sketch& sketch) { sketch.add("w", {3}, Whole{}, {3}, 500); }, {kMiB, 8000});
  const native::RankLayout layout = native::layout_of(index, native::Offsets(index), 0);
  EXPECT_GT(layout.files.size(), 1);
  size_t boxes = 0;
  for (const auto& file : layout.files) {
    EXPECT_LE(file.image.header.size(), 8192);
    EXPECT_EQ(file.image.boxes[0].offset, 0);
    boxes += file.image.boxes.size();
  }
  EXPECT_EQ(boxes, 500);
}

TEST(Plan, NamesGapsOverlapsAndDisagreements) {
  const auto rows = [](int64_t first, int64_t count, int64_t total) {
    return error_of([&] {
      plan(2, [&](int rank, Sketch& sketch) {
        const Box box = rank == 0 ? Box{{0}, {4}} : Box{{first}, {count}};
        sketch.add("w", {rank == 0 ? 8 : total}, ByHand{{box}}, box.shape);
      });
    });
  };
  EXPECT_EQ(rows(4, 4, 8), "");
  EXPECT_THAT(rows(5, 3, 8), AllOf(HasSubstr("'w0' leave a gap"), HasSubstr("element [4]")));
  EXPECT_THAT(rows(3, 5, 8), AllOf(HasSubstr("overlap"), HasSubstr("rank 0"), HasSubstr("rank 1")));
  EXPECT_THAT(rows(4, 5, 9), AllOf(HasSubstr("[8] on rank 0"), HasSubstr("[9] on rank 1")));
}

TEST(Runs, StandForTheirPartsAndFindAllThatABoxMeets) {
  Random random(6);
  for (int round = 0; round < 1000; ++round) {
    const Dims shape = random.shape(3, 8);
    std::vector<Part> parts;
    for (const Box& box : random.tiling(Box::whole(shape), 3)) {
      const int64_t chunk = random.between(1, box.volume());
      for (int64_t at = 0; at < box.volume(); at += chunk) {
        parts.push_back({{box, at, std::min(at + chunk, box.volume())},
                         random.chance(8) ? 0 : static_cast<int>(parts.size())});
      }
    }
    const Box wanted = random.box_in(shape);
    std::vector<std::pair<Region, int>> found;
    for (const shardkeep::PartRun& run : compress(parts)) {
      const auto [first, last] = run.touching(wanted);
      for (int i = 0; i < run.count; ++i) {
        found.emplace_back(run.region(i), run.rank(i));
        for (const Box& box : boxes_of(run.region(i))) {
          ASSERT_TRUE(!intersect(box, wanted) || (first <= i && i < last));
        }
      }
    }
    ASSERT_EQ(found.size(), parts.size());
    for (const Part& part : parts) {
      ASSERT_EQ(std::ranges::count(found, std::pair(part.region, part.rank)), 1);
    }
  }
}

}  // namespace
}  // namespace shardkeep::testing
