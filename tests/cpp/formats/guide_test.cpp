// Guides, where the sanitizers see them. The Python tests hold them against numpy and Megatron.
#include "../fault_store.h"
#include "../small_megatron.h"
#include "../support.h"
#include "engine/read.h"
#include "guide/place.h"
#include "tools/diff.h"
#include "tools/verify.h"

namespace shardkeep::testing {
namespace {

class Guides : public ::testing::Test {
 protected:
  Guides() { write_small_megatron(store); }

  Checkpoint guided(const std::string& path, const std::string& text) const {
    return open_checkpoint(store, path, {GuideText{text, "the guide"}});
  }

  static std::vector<float> read(const Checkpoint& checkpoint, const std::string& name,
                                 const Box& box) {
    std::vector<float> found(static_cast<size_t>(box.volume()));
    read_box(checkpoint.sources, name, checkpoint.catalog.find(name)->item, box, DType::kFloat32,
             reinterpret_cast<std::byte*>(found.data()), IoOptions::serial());
    return found;
  }

  std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
};

TEST_F(Guides, GiveTheSameTensorsUnderEveryLayout) {
  const Checkpoint whole = open_checkpoint(store, "/whole");
  std::string path = "/shards";
  for (const auto& [tp, pp] : {std::pair(3, 1), {6, 2}, {1, 2}, {2, 1}}) {
    const Checkpoint before = open_checkpoint(store, path);
    path += "+";
    write_as_megatron(before, store, path, tp, pp);
    const Checkpoint after = open_checkpoint(store, path);
    EXPECT_THAT(verify(after, {}).damage, IsEmpty());
    EXPECT_TRUE(diff(whole, after, {}, [](int64_t) {}).differences.empty());
  }
}

TEST_F(Guides, ReadAnyBoxOfATranslatedTensor) {
  const Checkpoint whole = open_checkpoint(store, "/whole");
  const Checkpoint translated = guided("/shards", kSmallGuide);
  EXPECT_EQ(read(translated, "model/k.1", {{2, 0}, {1, 2}}),
            read(whole, "model/h.1.qkv", {{12, 2}, {2, 1}}));
  EXPECT_EQ(read(translated, "model/ups", {{1, 6, 0}, {1, 2, 3}}),
            read(whole, "model/h.1.up", {{2, 0}, {2, 3}}));
  Random random(1);
  for (const Entry& entry : translated.catalog.entries()) {
    if (entry.spec().kind != Kind::kTensor) continue;
    const std::vector<float> all = read(translated, entry.name, Box::whole(entry.spec().shape));
    for (int round = 0; round < 20; ++round) {
      const Box box = random.box_in(entry.spec().shape);
      std::vector<float> expected;
      for (const int64_t position : positions_of(box, entry.spec().shape))
        expected.push_back(all[static_cast<size_t>(position)]);
      ASSERT_EQ(read(translated, entry.name, box), expected) << entry.name;
    }
  }
}

TEST_F(Guides, WithATypingErrorAreRefusedOrApplied) {
  Random random(2);
  int refused = 0;
  constexpr int kRounds = 400;
  for (int round = 0; round < kRounds; ++round) {
    constexpr std::string_view kTyped = " ,=*{}n.0129-#\n";
    std::string text = kSmallGuide;
    text.replace(random.below(text.size()), random.below(3), 1,
                 kTyped[random.below(kTyped.size())]);
    const std::string error = error_of([&] { verify(guided("/shards", text), {}); });
    refused += error.empty() ? 0 : 1;
  }
  EXPECT_GT(refused, kRounds / 4);
  EXPECT_LT(refused, kRounds);
}

TEST_F(Guides, PlaceTheLiveTensorsOfRanks) {
  const std::string text = "split w sections=1,1\n";
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    OwnedState state(group->rank());
    state.add("model/w", {2}, 0) = {group->rank(), group->rank() + 2};
    const State placed = place(state.finished(), Guide({text, "the guide"}), {{group->rank(), 2}});
    save(store, "/live", *group, [&]() -> const State& { return placed; }, Replace::kNo, {}, text);
  });
  OwnedState whole(0);
  const std::vector<int32_t>& values = whole.add("model/w", {4}, -1);
  load(store, "/live", *lone_group(), whole.receiver(), {true, {}, ignore_log});
  EXPECT_THAT(values, ElementsAre(0, 1, 2, 3));
}

}  // namespace
}  // namespace shardkeep::testing
