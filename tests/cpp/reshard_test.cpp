// Saves under one random tiling and loads under another, through the whole core.
#include <cstring>

#include "engine/read.h"
#include "fault_store.h"
#include "open/formats.h"
#include "save/save.h"
#include "support.h"
#include "tools/convert.h"
#include "tools/diff.h"
#include "tools/verify.h"

namespace shardkeep::testing {
namespace {

constexpr int32_t kPadding = -7;

// What one rank holds of a tensor whose elements are their own positions.
struct Share {
  ByHand sharding;
  Dims local_shape;
  std::vector<int32_t> expected;
};

Share share_of(const Box& box, const Dims& shape, std::optional<int64_t> start, int64_t length) {
  const std::vector<int64_t> positions = positions_of(box, shape);
  Share share{{{box}, 0, start}, start ? Dims{length} : box.shape, {}};
  for (int64_t at = start.value_or(0); at < start.value_or(0) + volume(share.local_shape); ++at) {
    share.expected.push_back(at < std::ssize(positions)
                                 ? static_cast<int32_t>(positions[static_cast<size_t>(at)])
                                 : kPadding);
  }
  return share;
}

// One share for each rank: boxes, padded flat ranges of boxes, replicas and empty shards.
std::vector<Share> random_shares(Random& random, const Dims& shape) {
  std::vector<Share> shares;
  for (const Box& box : random.tiling(Box::whole(shape), 2)) {
    const int64_t count = random.between(0, 3);
    if (count == 0) shares.push_back(share_of(box, shape, std::nullopt, 0));
    const int64_t length = count == 0 ? 0 : ceil_div(box.volume(), count) + random.between(0, 3);
    for (int64_t i = 0; i < count; ++i) shares.push_back(share_of(box, shape, i * length, length));
  }
  while (random.chance(2)) shares.push_back(shares[random.below(shares.size())]);
  if (random.chance(3)) shares.push_back(share_of(Box::whole(shape), shape, 0, 0));
  for (size_t i = 0; i < shares.size(); ++i) std::swap(shares[i], shares[random.below(i + 1)]);
  return shares;
}

void save_shares(const std::shared_ptr<Store>& store, const Dims& shape,
                 const std::vector<Share>& shares, bool with_slot) {
  run_ranks(static_cast<int>(shares.size()), [&](const std::shared_ptr<Group>& group) {
    const Share& share = shares[static_cast<size_t>(group->rank())];
    OwnedState state(group->rank());
    std::ranges::copy(share.expected,
                      state.add("w", shape, share.sharding, share.local_shape, 0).begin());
    if (with_slot) {
      Checkpointer checkpointer(store, group, {.folder = "/run", .log = ignore_log});
      checkpointer.save(1, state.source(), {});
      checkpointer.close();
    } else {
      save(store, "/run", *group, state.source(), Replace::kNo, {});
    }
  });
}

TEST(Reshard, AnyTilingLoadsUnderAnyOther) {
  Random random(7);
  for (int round = 0; round < (is_full_sweep() ? 120 : 30); ++round) {
    // Some are large enough to span blocks, and for their replicas to be cut among the holders.
    const Dims shape = round % 30 == 0
                           ? Dims{random.between(900, 1300), 7, random.between(300, 400)}
                           : random.shape(4, 7);
    const auto store = std::make_shared<FaultStore>();
    save_shares(store, shape, random_shares(random, shape), round % 4 == 0);
    const std::vector<Share> shares = random_shares(random, shape);
    run_ranks(static_cast<int>(shares.size()), [&](const std::shared_ptr<Group>& group) {
      const Share& share = shares[static_cast<size_t>(group->rank())];
      OwnedState state(group->rank());
      const auto& local = state.add("w", shape, share.sharding, share.local_shape, kPadding);
      load(store, "/run", *group, state.receiver(), {true, {}, ignore_log});
      EXPECT_TRUE(local == share.expected) << "round " << round;
    });
  }
}

TEST(Reshard, OneProcessReadsWhat128RanksSaved) {
  const Dims shape = {11, 58};
  std::vector<Share> shares;
  for (int64_t start = 0; shares.size() < 128; start += 5) {
    shares.push_back(share_of(Box::whole(shape), shape, start, 5));
  }
  const auto store = std::make_shared<FaultStore>();
  save_shares(store, shape, shares, false);
  OwnedState state(0);
  const auto& whole = state.add("w", shape, kPadding);
  const auto read = [&] {
    load(store, "/run", *lone_group(), state.receiver(), {true, {}, ignore_log});
  };
  read();
  EXPECT_EQ(whole, share_of(Box::whole(shape), shape, std::nullopt, 0).expected);
  for (const std::string& path : store->paths()) {
    if (path.starts_with("/run/rank-00100") && path.ends_with("safetensors")) store->remove(path);
  }
  EXPECT_THAT(error_of(read), HasSubstr("(the data of rank 100) is missing"));
}

class OneSave : public ::testing::Test {
 protected:
  void SetUp() override {
    save_shares(store, shape,
                {share_of({{0, 0}, {512, 1024}}, shape, std::nullopt, 0),
                 share_of({{512, 0}, {512, 1024}}, shape, std::nullopt, 0)},
                false);
  }
  std::string path_with(std::string_view a, std::string_view b = "") const {
    return *std::ranges::find_if(paths = store->paths(), [&](const std::string& path) {
      return path.find(a) != std::string::npos && path.ends_with(b);
    });
  }
  std::vector<int32_t> read(const Box& box) const {
    const Checkpoint checkpoint = open_checkpoint(store, "/run");
    std::vector<int32_t> out(static_cast<size_t>(box.volume()));
    read_box(checkpoint.sources, "w", checkpoint.catalog.find("w")->item, box, DType::kInt32,
             reinterpret_cast<std::byte*>(out.data()), {});
    return out;
  }

  std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
  Dims shape = {1024, 1024};
  mutable std::vector<std::string> paths;
};

TEST_F(OneSave, APartialReadTouchesOnlyItsBlocks) {
  const int64_t before = store->bytes_read();
  EXPECT_THAT(read({{700, 5}, {1, 2}}), ElementsAre((700 * 1024) + 5, (700 * 1024) + 6));
  EXPECT_LT(store->bytes_read() - before, kBlockSize + (4 * kKiB));
}

TEST_F(OneSave, DamageFailsTheReadsThatTouchItAndNoOthers) {
  store->content(path_with("rank-00001", "safetensors"))[kMiB] ^= 1;
  EXPECT_THAT(error_of([&] { read(Box::whole(shape)); }),
              AllOf(HasSubstr("'w'"), HasSubstr("rank 1")));
  EXPECT_THAT(error_of([&] { read({{770, 0}, {1, 1}}); }), HasSubstr("checksum"));
  EXPECT_EQ(error_of([&] { read({{0, 0}, {700, 1024}}); }), "");
}

TEST_F(OneSave, VerifyNoticesAnyFlippedBitInAnyFile) {
  Random random(8);
  const auto whole = [&] {
    bool found = false;
    ignore_errors([&] { found = verify(open_checkpoint(store, "/run"), {}).damage.empty(); });
    return found;
  };
  ASSERT_TRUE(whole());
  for (const std::string& path : store->paths()) {
    std::string& bytes = store->content(path);
    for (int round = 0; round < 30 && !bytes.empty(); ++round) {
      char& byte =
          round == 0 ? bytes.back() : bytes[random.below(std::min<size_t>(bytes.size(), 6000))];
      const char was = std::exchange(byte, static_cast<char>(byte ^ (1 << random.below(8))));
      EXPECT_FALSE(whole()) << path;
      byte = was;
    }
  }
}

TEST_F(OneSave, ConvertsToEveryFormatAndBack) {
  const Checkpoint source = open_checkpoint(store, "/run");
  for (const Format& format : formats()) {
    const bool needs_model =
        format.contents != Format::kAll || format.name == "deepspeed-universal";
    if (format.write == nullptr || needs_model) continue;
    IoOptions io;
    io.max_memory = 2 * kMiB;
    const std::string path = "/out/" + std::string(format.name);
    convert({&source, store, path, {}, Replace::kNo, io, ignore_log, [](int64_t) {}}, format.name);
    const Checkpoint result = open_checkpoint(store->after_power_cut([] { return false; }), path);
    const Comparison comparison = diff(source, result, io, [](int64_t) {});
    EXPECT_EQ(result.format, format.name);
    EXPECT_EQ(comparison.compared, 1);
    EXPECT_TRUE(comparison.differences.empty());
  }
}

// A piece as a foreign format may have it: transposed, expanded or overlapping, and unaligned.
class OnePiece : public Content {
 public:
  explicit OnePiece(Piece piece) : piece_(std::move(piece)) {}
  void pieces(int64_t /*key*/, const Box& /*wanted*/, const PieceVisitor& visit) const override {
    visit(piece_);
  }
  std::string json(int64_t /*key*/) const override { return "null"; }

 private:
  Piece piece_;
};

TEST(IoOptions, ReadsPiecesWithAnyStrides) {
  Random random(9);
  const auto store = std::make_shared<FaultStore>();
  const std::vector<std::byte> file = random.bytes(kMiB);
  write_text(*store, "/file", {reinterpret_cast<const char*>(file.data()), file.size()}, Sync::kNo);
  const Sources sources{store, {{"/file", "", kMiB, {}}}};
  const Dims shape = {300, 400};
  for (const Dims& strides :
       {Dims{1600, 4}, Dims{4, 1200}, Dims{0, 4}, Dims{8, 4}, Dims{3200, 8}}) {
    const Piece piece{Box::whole(shape), 0, 1001, strides};
    const Item item{
        std::make_shared<Spec>(Spec{Kind::kTensor, Scope::kShared, DType::kInt32, shape, ""}),
        std::make_shared<OnePiece>(piece), 0};
    for (const Box& box : {piece.box, random.box_in(shape)}) {
      std::vector<std::byte> out(static_cast<size_t>(box.volume() * 4));
      read_box(sources, "w", item, box, DType::kInt32, out.data(), {});
      for (int64_t at = 0; at < box.volume(); ++at) {
        const int64_t offset =
            piece.offset + offset_of(index_at(box, at), piece.box.offset, strides);
        ASSERT_EQ(std::memcmp(out.data() + (at * 4), file.data() + offset, 4), 0)
            << to_string(strides);
      }
    }
  }
}

}  // namespace
}  // namespace shardkeep::testing
