// What must not grow with the ranks, on the model of the benchmark.
#include "../../bench/simulation.h"
#include "fault_store.h"
#include "native/index_file.h"
#include "open/formats.h"
#include "plan/read_plan.h"
#include "support.h"

namespace shardkeep::testing {
namespace {

constexpr int64_t kOneBuffer = INT64_MAX;

Index index_of(const simulation::Layout& layout) {
  return plan_writes(simulation::Job(layout).descriptions(), {}, layout.ranks, 0).index;
}

TEST(Scale, TheIndexAndTheDescriptionOfAMeshAreSmall) {
  const Descriptions sent = simulation::Job({16384}).descriptions();
  EXPECT_LT(sent[kEntries].at(0).bytes.size(), 300 * kKiB);
  const Index index = plan_writes(sent, {}, 16384, 0).index;
  EXPECT_LT(native::encode_index(index).size(), 400 * kKiB);
  for (const Family& family : index.families) ASSERT_LE(family.runs.size(), 2);
}

TEST(Scale, FlatRangesTravelWithoutTheirNames) {
  const Descriptions sent = simulation::Job({256, 1, 128'000'000}).descriptions();
  EXPECT_EQ(sent[kEntries].size(), simulation::kStages);
  EXPECT_EQ(sent[kFlatRanges].size(), 256);
  for (const Collapsed& message : sent[kFlatRanges]) ASSERT_LT(message.bytes.size(), 2 * kKiB);
}

TEST(Scale, WritersAreEvenWhereReplicasAllow) {
  for (const simulation::Layout layout : {simulation::Layout{16384, 16}, {1024, 1, kOneBuffer}}) {
    const simulation::Balance balance = balance_of(index_of(layout), layout);
    EXPECT_LT(balance.busiest, 1.05);
    EXPECT_LT(balance.busiest, balance.least * 1.02);
  }
}

TEST(Scale, ALoadIsPlannedFromTheManifestAndTheIndexAlone) {
  const Index index = index_of({16384});
  const std::string text = native::encode_index(index);
  const native::Manifest manifest = simulation::manifest_of(index, text, kIoAlignment);
  const auto store = std::make_shared<FaultStore>();
  make_folders(*store, "/step");
  write_text(*store, "/step/manifest.json", native::encode_manifest(manifest), Sync::kNo);
  write_text(*store, native::FileName{native::Role::kIndex, 0, manifest.attempt}.in("/step"), text,
             Sync::kNo);
  std::set<std::string> opened;
  store->set_hook([&](std::string_view operation, const std::string& path) {
    if (operation == "open") opened.insert(path);
  });
  const Checkpoint checkpoint = open_checkpoint(store, "/step");
  std::vector<int64_t> covered(checkpoint.sources.files.size());
  for (const Entry& entry : checkpoint.catalog.entries()) {
    // The rows of one rank in the middle.
    entry.item.pieces(simulation::chunk_of(entry.spec().shape, 0, 16384, 1000),
                      [&](const Piece& piece) {
                        covered[piece.source] += piece.box.volume() * size_of(entry.spec().dtype);
                      });
  }
  EXPECT_EQ(covered[1000], checkpoint.sources.files[1000].size - kIoAlignment);
  EXPECT_EQ(opened.size(), 2);
}

OnMesh random_mesh(Random& random, const Dims& shape) {
  OnMesh mesh;
  for (int64_t axes = random.between(1, 3); axes > 0; --axes) {
    mesh.mesh_shape.push_back(random.between(1, 5));
    mesh.placements.push_back({static_cast<int>(random.between(-1, std::ssize(shape) - 1)),
                               random.chance(4) ? random.between(2, 3) : 1});
  }
  std::vector<int> ranks(static_cast<size_t>(volume(mesh.mesh_shape)));
  std::iota(ranks.begin(), ranks.end(), 0);
  if (random.chance(4)) std::ranges::reverse(ranks);
  if (random.chance(4)) std::swap(ranks[0], ranks[random.below(ranks.size())]);
  mesh.ranks = ranks;
  return mesh;
}

TEST(HeldRegion, RunsStandForWhatEachRankOfAMeshHolds) {
  Random random(8);
  for (int round = 0; round < 3000; ++round) {
    const Dims shape = random.shape(3, 13);
    const OnMesh mesh = random_mesh(random, shape);
    // Now and then the ranks' descriptions differ, or some boxes are also given by hand.
    std::array<std::vector<int>, 2> senders;
    const bool differ = random.chance(3);
    std::set<std::pair<Region, int>> expected;
    std::vector<HeldRegion> held;
    for (size_t at = 0; at < mesh.ranks.size(); ++at) {
      senders.at(differ ? random.below(2) : 0).push_back(mesh.ranks[at]);
      for (const Box& box : mesh_boxes(mesh, shape, at)) {
        expected.emplace(Region::of(box), mesh.ranks[at]);
        if (!random.chance(20) || !expected.emplace(Region::of(box), 200).second) continue;
        held.push_back({Region::of(box), {200}});
      }
    }
    for (std::vector<int>& ranks : senders) {
      std::ranges::sort(ranks);
      if (!ranks.empty()) append_held(mesh, shape, ranks, held);
    }
    std::multiset<std::pair<Region, int>> found;
    for (const HeldRegion& one : tiling_of("w", shape, held)) {
      ASSERT_TRUE(std::ranges::is_sorted(one.holders));
      for (const int holder : one.holders) {
        const shardkeep::PartRun run = one.run({one.region, holder});
        for (int i = 0; i < run.count; ++i) found.emplace(run.region(i), run.rank(i));
      }
    }
    ASSERT_TRUE(std::ranges::equal(found, expected)) << round;
  }
}

TEST(HeldRegion, AGapInALongRunIsFoundAndNamed) {
  std::vector<int> present(4096);
  std::iota(present.begin(), present.end(), 0);
  const OnMesh mesh{{4096}, present, {{0}}};
  std::erase(present, 3001);
  std::vector<HeldRegion> held;
  append_held(mesh, {8192, 3}, present, held);
  EXPECT_THAT(error_of([&] { tiling_of("w", {8192, 3}, held); }),
              HasSubstr("no rank holds element [6002, 0]"));
  append_held(mesh, {8192, 3}, {3001, 3002}, held);
  EXPECT_THAT(error_of([&] { tiling_of("w", {8192, 3}, held); }),
              AllOf(HasSubstr("overlap"), HasSubstr("rank 3002")));
}

}  // namespace
}  // namespace shardkeep::testing
