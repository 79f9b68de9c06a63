// The collectives that every operation is built on.
#include "../support.h"

namespace shardkeep::testing {
namespace {

TEST(Collectives, RanksCompareTheTagOfAPhaseAndNotItsWords) {
  run_ranks(2, [](const std::shared_ptr<Group>& group) {
    const std::string own = std::to_string(group->rank());
    EXPECT_EQ(error_of([&] { agree(*group, Phase("save 1", "wording " + own), {}); }), "");
    EXPECT_THAT(error_of([&] { agree(*group, Phase("save " + own, "step " + own), {}); }),
                HasSubstr("rank 0 in step 0; rank 1 in step 1"));
    EXPECT_NE(error_of([&] { agree(*group, Phase("save " + own, "one wording"), {}); }), "");
  });
}

TEST(Collectives, EachVoteIsSummedUnderItsOwnName) {
  struct Votes {
    Vote none, one, ranks;
  };
  run_ranks(3, [](const std::shared_ptr<Group>& group) {
    const auto rank = static_cast<uint64_t>(group->rank());
    const Votes all = agree(*group, "test", {}, Votes{.one = rank == 1, .ranks = rank});
    EXPECT_EQ(std::tuple(all.none.sum, all.one.sum, all.ranks.sum), std::tuple(0U, 1U, 3U));
    EXPECT_TRUE(same_on_all_ranks(*group, "test", "alike"));
    EXPECT_FALSE(same_on_all_ranks(*group, "test", rank == 2 ? "odd" : "alike"));
  });
}

TEST(Collectives, ADecisionOfAnyLengthReachesEveryRank) {
  run_ranks(3, [](const std::shared_ptr<Group>& group) {
    std::string decision;
    for (int size = 0; size < 100; ++size) {
      EXPECT_EQ(run_on_root(*group, "test", [&] { return decision; }), decision);
      decision.push_back(static_cast<char>(255 - (size * 3)));
    }
  });
}

}  // namespace
}  // namespace shardkeep::testing
