// What lies beneath the readers and writers of other systems' formats. The Python tests hold these
// against the systems themselves.
#include "../fault_store.h"
#include "../support.h"
#include "engine/crc_verifier.h"
#include "engine/read.h"
#include "formats/deepspeed/flat.h"
#include "kernels/crc32.h"
#include "open/formats.h"
#include "save/save.h"
#include "tools/convert.h"
#include "tools/diff.h"
#include "tools/verify.h"

namespace shardkeep::testing {
namespace {

TEST(Crc32, IsZipsAndAddsUpFromPartsInAnyOrder) {
  const std::string_view check = "123456789";
  EXPECT_EQ(crc32_of(std::as_bytes(std::span(check))), 0xCBF43926U);
  Random random(1);
  const std::vector<std::byte> bytes = random.bytes(300'000);
  for (int round = 0; round < 20; ++round) {
    uint32_t sum = 0;
    for (size_t at = 0; at < bytes.size();) {
      const size_t count = std::min(random.below(70'000), bytes.size() - at);
      at += count;
      sum ^= crc32_share(crc32_of(std::span(bytes).subspan(at - count, count)),
                         static_cast<int64_t>(bytes.size() - at));
    }
    EXPECT_EQ(sum, crc32_of(bytes));
  }
}

TEST(CrcVerifier, FindsAFlippedBitWhicheverPartsWereReadAndReadsNoneOfThemAgain) {
  constexpr int64_t kSize = 100'000;
  Random random(2);
  for (int round = 0; round < 50; ++round) {
    std::vector<std::byte> bytes = random.bytes(kSize);
    const auto crc_ranges = std::make_shared<CrcRanges>();
    crc_ranges->add({0, kSize, crc32_of(bytes)});
    const bool damaged = round % 2 == 0;
    if (damaged) bytes[random.below(kSize)] ^= std::byte{1};
    const auto store = std::make_shared<FaultStore>();
    write_text(*store, "/f", {reinterpret_cast<const char*>(bytes.data()), bytes.size()},
               Sync::kNo);
    const Sources sources = CrcVerifier::of({store, {{"/f", "data", kSize, {}, crc_ranges}}});
    std::vector<bool> seen(kSize);
    const std::string error = error_of([&] {
      for (int read = 0; read < 6; ++read) {
        const int64_t begin = random.between(0, kSize - 1);
        const int64_t count = random.between(1, std::min<int64_t>(30'000, kSize - begin));
        std::fill_n(seen.begin() + begin, count, true);
        sources.verifier->take(sources, 0, begin,
                               {bytes.data() + begin, static_cast<size_t>(count)}, "w");
      }
      sources.verifier->complete(sources, {});
    });
    EXPECT_EQ(error.find("cannot read 'w'") == 0, damaged) << error;
    EXPECT_EQ(store->bytes_read(), std::ranges::count(seen, false));
  }
}

// Each element is its position among all of the parameters' elements, and padding is -1.
std::vector<std::vector<int32_t>> partitions_of(const std::vector<deepspeed::Shaped>& parameters,
                                                size_t ranks, bool sliced) {
  std::vector<std::vector<int32_t>> partitions(ranks);
  std::vector<int32_t> flat;
  const auto deal = [&](size_t unit) {
    while (flat.size() % unit != 0) flat.push_back(-1);
    for (size_t i = 0; i < flat.size(); ++i)
      partitions[i / (flat.size() / ranks)].push_back(flat[i]);
    flat.clear();
  };
  int32_t next = 0;
  for (const deepspeed::Shaped& parameter : parameters) {
    for (int64_t i = 0; i < volume(parameter.shape); ++i) flat.push_back(next++);
    if (sliced) deal(ranks);
  }
  deal(2 * ranks);
  return partitions;
}

TEST(FlatLayout, GivesAnyBoxOfAnyParameter) {
  Random random(3);
  for (int round = 0; round < 200; ++round) {
    const bool sliced = round % 2 == 0;
    const int64_t ranks = random.chance(10) ? 128 : random.between(1, 12);
    std::vector<deepspeed::Shaped> parameters(1 + random.below(5));
    for (deepspeed::Shaped& parameter : parameters) parameter.shape = random.shape(3, 9);
    const auto store = std::make_shared<FaultStore>();
    Sources sources{store, {}};
    std::vector<torch::View> views;
    for (const auto& partition : partitions_of(parameters, static_cast<size_t>(ranks), sliced)) {
      const auto number = static_cast<uint32_t>(views.size());
      const std::string bytes = "..." + std::string(reinterpret_cast<const char*>(partition.data()),
                                                    4 * partition.size());
      sources.files.push_back({fmt::format("/{}", number), "", std::ssize(bytes)});
      write_text(*store, sources.files.back().path, bytes, Sync::kNo);
      views.push_back({DType::kInt32, {std::ssize(partition)}, {4}, number, 3, {}});
    }
    const auto layout = sliced ? deepspeed::FlatLayout::sliced(parameters, ranks)
                               : deepspeed::FlatLayout::joined(parameters, ranks, {});
    ASSERT_EQ(layout.find_misfit(views), std::nullopt);
    int64_t first = 0;
    for (const Item& item : layout.items(views)) {
      const Box box = random.box_in(item.spec->shape);
      std::vector<int32_t> found(static_cast<size_t>(box.volume()));
      read_box(sources, "w", item, box, DType::kInt32, reinterpret_cast<std::byte*>(found.data()),
               IoOptions::serial());
      std::vector<int32_t> expected;
      for (const int64_t position : positions_of(box, item.spec->shape))
        expected.push_back(static_cast<int32_t>(first + position));
      ASSERT_EQ(found, expected);
      first += volume(item.spec->shape);
    }
    ++views.back().shape[0];
    EXPECT_EQ(layout.find_misfit(views), views.size() - 1);
  }
}

class Exports : public ::testing::TestWithParam<const char*> {
 protected:
  Checkpoint saved(const std::string& path, int32_t value) const {
    OwnedState state(0);
    for (const char* name : {"model/a", "model/b", "model/c"}) state.add(name, {301, 499}, value++);
    save(store, path, *lone_group(), state.source(), Replace::kNo, {});
    return open_checkpoint(store, path);
  }

  void write(const Checkpoint& source, Replace replace) const {
    Conversion conversion{&source,    store,         "/to/out", {}, replace, {2, 4 * kMiB, {}, {}},
                          ignore_log, [](int64_t) {}};
    const std::string_view format = GetParam();
    if (format == "hf" || format.starts_with("paddle")) conversion.max_shard_size = 1;
    convert(conversion, GetParam());
  }

  // Which of `sources` the output is, whole; -1 if it does not open.
  static int output_in(const std::shared_ptr<Store>& left, const std::vector<Checkpoint>& sources) {
    Checkpoint found;
    if (!ignore_errors([&] { found = open_checkpoint(left, "/to/out"); })) return -1;
    EXPECT_THAT(verify(found, {}).damage, IsEmpty());
    for (size_t i = 0; i < sources.size(); ++i) {
      // Some formats add values of their own.
      if (std::ranges::none_of(diff(sources[i], found, {}, [](int64_t) {}).differences,
                               [](const Difference& d) { return d.name.starts_with("model/"); }))
        return static_cast<int>(i);
    }
    ADD_FAILURE() << "the output is a mixture";
    return -1;
  }

  std::shared_ptr<FaultStore> store = std::make_shared<FaultStore>();
};

TEST_P(Exports, AppearWholeOrNotAtAllWheneverThePowerIsCut) {
  const std::vector<Checkpoint> sources = {saved("/old", 10), saved("/new", 20)};
  for (const int which : {0, 1}) {
    std::mutex mutex;
    Random random(4);
    std::vector<std::shared_ptr<FaultStore>> cuts;
    store->set_hook([&](std::string_view operation, const std::string& path) {
      if (!path.starts_with("/to") || operation == "write" || operation == "status") return;
      const std::scoped_lock lock(mutex);
      cuts.push_back(store->after_power_cut([&] { return random.chance(2); }));
    });
    write(sources[static_cast<size_t>(which)], which == 0 ? Replace::kNo : Replace::kYes);
    store->set_hook({});
    EXPECT_GT(cuts.size(), 3);
    for (const auto& left : cuts) {
      const int found = output_in(left, sources);
      EXPECT_TRUE(which == 1 || found == 0 || !left->status("/to/out"));
    }
    EXPECT_EQ(output_in(store->after_power_cut([] { return false; }), sources), which);
  }
}

TEST_P(Exports, LeaveNothingAndEndWhenAnyReadOrWriteFails) {
  const Checkpoint source = saved("/old", 10);
  make_folders(*store, "/to");
  int failing = 0;
  for (;; ++failing) {
    std::atomic<int> count = 0;
    store->set_hook([&](std::string_view operation, const std::string&) {
      if ((operation == "write" || operation == "read") && count++ == failing)
        fail(Fault::kIo, "broken");
    });
    const std::string error = error_of([&] { write(source, Replace::kNo); });
    store->set_hook({});
    if (error.empty()) break;
    EXPECT_THAT(error, HasSubstr("broken"));
    ASSERT_THAT(store->list("/to"), IsEmpty());
  }
  EXPECT_GT(failing, 5);
  EXPECT_EQ(output_in(store, {source}), 0);
}

INSTANTIATE_TEST_SUITE_P(To, Exports,
                         ::testing::Values("torch", "dcp", "hf", "safetensors", "megatron",
                                           "deepspeed-universal", "paddle-unified", "paddle-dist"));

}  // namespace
}  // namespace shardkeep::testing
