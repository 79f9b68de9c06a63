// The public interface, through the shared library and with only its headers.
#include <gmock/gmock.h>

#include <barrier>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <numeric>
#include <thread>

#include "shardkeep/checkpoint.h"
#include "shardkeep/checkpointer.h"

// Not inside namespace shardkeep, so that names are found as a user's code finds them.
namespace {

namespace fs = std::filesystem;
namespace sk = shardkeep;
using sk::DType;
using Kind = sk::Error::Kind;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

auto fails(Kind kind, const std::string& text) {
  return testing::Throws<sk::Error>(AllOf(testing::Property(&sk::Error::kind, kind),
                                          testing::Property(&sk::Error::what, HasSubstr(text))));
}

struct Meeting {
  explicit Meeting(int size) : size(size), barrier(size) {}
  int size;
  std::barrier<> barrier;
  std::mutex mutex;
  std::vector<uint64_t> sums;
};

class ThreadGroup : public sk::Group {
 public:
  ThreadGroup(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}
  int rank() const override { return rank_; }
  int size() const override { return meeting_.size; }
  void sum(std::span<uint64_t> words) override {
    EXPECT_EQ(std::this_thread::get_id(), thread_);
    if (rank_ == 0) meeting_.sums.assign(words.size(), 0);
    meeting_.barrier.arrive_and_wait();
    {
      const std::scoped_lock lock(meeting_.mutex);
      for (size_t i = 0; i < words.size(); ++i) meeting_.sums.at(i) += words[i];
    }
    meeting_.barrier.arrive_and_wait();
    std::ranges::copy(meeting_.sums, words.begin());
    meeting_.barrier.arrive_and_wait();
  }

 private:
  Meeting& meeting_;
  int rank_;
  std::thread::id thread_ = std::this_thread::get_id();
};

void on_ranks(int size, const std::function<void(sk::Group&)>& work) {
  Meeting meeting(size);
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadGroup group(meeting, rank);
      work(group);
    });
  }
}

std::vector<float> counting(size_t count, float first = 0) {
  std::vector<float> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

sk::State state_of(const std::string& name, std::vector<float>& numbers) {
  sk::State state;
  state.add_tensor(name, DType::kFloat32, {std::ssize(numbers)}, numbers.data());
  return state;
}

class Api : public testing::Test {
 protected:
  static fs::path make_folder(const fs::path& parent) {
    std::string name = parent / "api-test-XXXXXX";
    EXPECT_NE(::mkdtemp(name.data()), nullptr);
    return name;
  }
  void TearDown() override {
    std::error_code ignored;  // An agent may be removing its own files.
    fs::remove_all(folder, ignored);
    fs::remove_all(memory, ignored);
  }

  sk::CheckpointerOptions options(sk::Group* group = nullptr) const {
    return {.group = group,
            .shared_memory = memory,
            .program = fs::canonical("/proc/self/exe").replace_filename("run-shardkeep"),
            .warn = [](const std::string& message) {
              EXPECT_THAT(message, HasSubstr("for a free slot"));
            }};
  }

  fs::path folder = make_folder(fs::temp_directory_path());
  fs::path memory = make_folder("/dev/shm");
  std::string path = folder / "checkpoint";
};

TEST_F(Api, SavesListsAndReadsABox) {
  std::vector<float> weight = counting(12);
  int64_t count = 7;
  std::string config = R"({"lr":0.5,"seed":123456789012345678901234567890})";
  sk::State state;
  state.add_tensor("model/w", DType::kFloat32, {3, 4}, weight.data());
  state.add_tensor("count", DType::kInt64, {}, &count);
  state.add_value("config", &config);
  sk::save(path, state);

  const sk::Checkpoint checkpoint(path);
  EXPECT_EQ(checkpoint.format(), "shardkeep");
  EXPECT_EQ(checkpoint.step(), std::nullopt);
  const auto named = [](const char* name) { return testing::Field(&sk::TensorInfo::name, name); };
  EXPECT_THAT(checkpoint.tensors(), UnorderedElementsAre(named("model/w"), named("count")));
  EXPECT_THAT(checkpoint.tensor("model/w").shape, ElementsAre(3, 4));
  EXPECT_EQ(checkpoint.tensor("count").dtype, DType::kInt64);
  EXPECT_THAT(checkpoint.value_names(), ElementsAre("config"));
  EXPECT_EQ(checkpoint.value("config"), config);

  std::vector<double> part(4);
  const auto to = std::as_writable_bytes(std::span(part));
  const auto reading = [&](const char* name, const sk::Box& box, DType dtype) {
    return [=] { checkpoint.read(name, box, dtype, to); };
  };
  reading("model/w", {{1, 2}, {2, 2}}, DType::kFloat64)();
  EXPECT_THAT(part, ElementsAre(6, 7, 10, 11));
  EXPECT_THAT(reading("model/w", {{2, 2}, {2, 2}}, DType::kFloat64),
              fails(Kind::kInvalid, "does not lie within 'model/w'"));
  EXPECT_THAT(reading("model/w", {{0}, {2, 2}}, DType::kFloat64), fails(Kind::kInvalid, "at [0]"));
  EXPECT_THAT(reading("model/w", {{0, 0}, {2, 2}}, DType::kInt64),
              fails(Kind::kInvalid, "only floating-point"));
  EXPECT_THAT(reading("model/w", {{0, 0}, {2, 3}}, DType::kFloat64),
              fails(Kind::kInvalid, "takes 48 bytes as float64, but the buffer has 32"));
  EXPECT_THAT(reading("config", {}, DType::kUInt8), fails(Kind::kNotFound, "is a plain value"));
  EXPECT_THAT([&] { checkpoint.value("none"); }, fails(Kind::kNotFound, "has no value 'none'"));
}

TEST_F(Api, OpensAnotherFormatThroughAGuideAndKnowsEveryDType) {
  const std::vector<std::pair<std::string, DType>> dtypes = {
      {"BOOL", DType::kBool},
      {"U8", DType::kUInt8},
      {"I8", DType::kInt8},
      {"U16", DType::kUInt16},
      {"I16", DType::kInt16},
      {"U32", DType::kUInt32},
      {"I32", DType::kInt32},
      {"U64", DType::kUInt64},
      {"I64", DType::kInt64},
      {"F8_E4M3", DType::kFloat8E4M3},
      {"F8_E5M2", DType::kFloat8E5M2},
      {"F8_E4M3FNUZ", DType::kFloat8E4M3Fnuz},
      {"F8_E8M0", DType::kFloat8E8M0},
      {"F8_E5M2FNUZ", DType::kFloat8E5M2Fnuz},
      {"F16", DType::kFloat16},
      {"BF16", DType::kBFloat16},
      {"F32", DType::kFloat32},
      {"F64", DType::kFloat64},
      {"C64", DType::kComplex64}};
  std::ostringstream header;
  int64_t end = 0;
  for (const auto& [name, dtype] : dtypes) {
    header << (end == 0 ? "{\"" : ",\"") << name << R"(":{"dtype":")" << name
           << R"(","shape":[1],"data_offsets":[)" << end << ',' << end + sk::size_of(dtype) << "]}";
    end += sk::size_of(dtype);
  }
  const std::string text = header.str() + "}";
  const uint64_t size = text.size();
  std::ofstream(path).write(reinterpret_cast<const char*>(&size), 8)
      << text << std::string(static_cast<size_t>(end), '\1');
  const sk::Checkpoint checkpoint(path);
  EXPECT_EQ(checkpoint.format(), "safetensors");
  for (const auto& [name, dtype] : dtypes)
    EXPECT_EQ(checkpoint.tensor("model/" + name).dtype, dtype);

  const std::string guide = folder / "my.guide";
  std::ofstream(guide) << "rename I16 -> short\n";
  EXPECT_EQ(sk::Checkpoint(path, {.guide = guide}).tensor("model/short").dtype, DType::kInt16);
  int16_t number = 0;
  sk::State state;
  state.add_tensor("model/short", DType::kInt16, {1}, &number);
  sk::load(path, state, {.strict = false, .guide = guide, .warn = [](const std::string&) {}});
  EXPECT_EQ(number, 0x101);
}

TEST_F(Api, LoadsUnderAnotherLayout) {
  // Rows on three ranks, of which the last has none, and a second name for the same memory.
  on_ranks(3, [&](sk::Group& group) {
    const int64_t rows = group.rank() < 2 ? 2 : 0;
    std::vector<float> part = counting(8, static_cast<float>(8 * group.rank()));
    std::string seed = std::to_string(group.rank());
    std::string name = "\"run\"";
    sk::State state;
    for (const char* weight : {"w", "tied"}) {
      state.add_shard(weight, DType::kFloat32, {4, 4}, {{2L * group.rank(), 0}, {rows, 4}},
                      part.data());
    }
    state.add_value("seed", &seed, sk::Scope::kPerRank);
    state.add_value("name", &name);
    sk::save(path, state, {.group = &group});
    seed = name = "";
    sk::load(path, state, {.group = &group});
    EXPECT_EQ(seed, std::to_string(group.rank()));
    EXPECT_EQ(name, "\"run\"");
  });
  EXPECT_EQ(sk::Checkpoint(path).value("seed/@2"), "2");
  on_ranks(4, [&](sk::Group& group) {
    const int rank = group.rank();
    std::vector<double> column(4);
    sk::State state;
    state.add_shard("tied", DType::kFloat64, {4, 4}, {{0, rank}, {4, 1}}, column.data());
    sk::load(path, state, {.group = &group});
    EXPECT_THAT(column, ElementsAre(rank, rank + 4, rank + 8, rank + 12));
  });
}

TEST_F(Api, ALoadIsExactOrLoud) {
  std::vector<float> stored = counting(1000);
  sk::save(path, state_of("model/a", stored));
  std::vector<float> other(1000, -1);
  const sk::State state = state_of("model/b", other);
  EXPECT_THAT([&] { sk::load(path, state); }, fails(Kind::kInvalid, "lacks 'model/b'"));
  std::vector<std::string> warnings;
  const sk::Warn warn = [&](const std::string& message) { warnings.push_back(message); };
  const sk::Loaded loaded = sk::load(path, state, {.strict = false, .warn = warn});
  EXPECT_THAT(loaded.missing, ElementsAre("model/b"));
  EXPECT_THAT(loaded.unused, ElementsAre("model/a"));
  EXPECT_THAT(other, testing::Each(-1));

  sk::State narrow;
  narrow.add_tensor("model/a", DType::kBFloat16, {1000}, other.data());
  warnings.clear();
  sk::load(path, narrow, {.warn = warn});
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("float32 to bfloat16")));

  EXPECT_THAT([&] { sk::save(path, state); }, fails(Kind::kInvalid, "overwrite"));
  sk::save(path, state, {.overwrite = true});
  for (const auto& file : fs::directory_iterator(path)) {
    if (file.path().extension() == ".safetensors")
      std::fstream(file.path()).seekp(-1, std::ios::end).put('x');
  }
  EXPECT_THAT([&] { sk::load(path, state); }, fails(Kind::kDamaged, "model/b"));
  EXPECT_THAT([&] { sk::load(folder / "none", state); }, fails(Kind::kNotFound, "none"));
  EXPECT_THAT([&] { sk::load("s3://bucket/run", state); }, fails(Kind::kInvalid, "is a URL"));
  EXPECT_THAT([&] { sk::save("", state); }, fails(Kind::kInvalid, "is empty"));
}

TEST_F(Api, OneRanksMistakeFailsAll) {
  float number = 0;
  std::string broken = "{";
  std::string cut("1\0 2", 4);
  const auto tensor = [&](const char* name, DType dtype, const sk::Dims& shape, float* data) {
    return [=](sk::State& state) { state.add_tensor(name, dtype, shape, data); };
  };
  const auto shard = [&](const sk::Box& box) {
    return [&, box](sk::State& state) { state.add_shard("x", DType::kUInt8, {4}, box, &number); };
  };
  const auto value = [](std::string* json) {
    return [=](sk::State& state) { state.add_value("x", json); };
  };
  const std::vector<std::pair<std::string, std::function<void(sk::State&)>>> mistakes = {
      {"'a//b' is no name", tensor("a//b", DType::kFloat32, {}, &number)},
      {"'a/@0' is no name", tensor("a/@0", DType::kFloat32, {}, &number)},
      {"is no name", tensor("\xff", DType::kFloat32, {}, &number)},
      {"two entries", tensor("good", DType::kFloat32, {}, &number)},
      {"'x' has no memory", tensor("x", DType::kFloat32, {}, nullptr)},
      {"'x': the shape [-1]", tensor("x", DType::kFloat32, {-1}, &number)},
      // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): that is the mistake.
      {"'x': there is no DType", tensor("x", DType{99}, {}, &number)},
      {"'x'", shard({{3}, {2}})},
      {"'x'", shard({{0, 0}, {4}})},
      {"'x'", shard({{0}, {3}})},
      {"'x' is not JSON", value(&broken)},
      {"'x' is not JSON", value(&cut)},
      {"'x' has a null pointer", value(nullptr)}};
  on_ranks(2, [&](sk::Group& group) {
    for (const auto& mistake : mistakes) {
      sk::State state;
      state.add_tensor("good", DType::kFloat32, {}, &number);
      if (group.rank() == 1) mistake.second(state);
      EXPECT_THAT([&] { sk::save(path, state, {.group = &group}); },
                  fails(Kind::kInvalid, mistake.first));
    }
    sk::CheckpointerOptions wrong = options(&group);
    if (group.rank() == 1) wrong.timeout = {};
    EXPECT_THAT([&] { sk::Checkpointer(path, wrong); }, fails(Kind::kInvalid, "timeout"));
  });
}

TEST_F(Api, AGroupsFailureIsAnError) {
  struct Broken : sk::Group {
    int rank() const override { return own; }
    int size() const override { return 2; }
    void sum(std::span<uint64_t> /*words*/) override { throw std::runtime_error("1 is gone"); }
    int own = 0;
  } group;
  const auto saving = [&] { sk::save(path, {}, {.group = &group}); };
  EXPECT_THAT(saving, fails(Kind::kTimeout, "on rank 0 in save: 1 is gone"));
  group.own = 2;
  EXPECT_THAT(saving, fails(Kind::kInvalid, "cannot have a rank 2"));
}

TEST_F(Api, ARunKeepsTheValuesOfEachSaveAndResumesOnOtherRanks) {
  on_ranks(2, [&](sk::Group& group) {
    float half = -1;
    std::string text;
    sk::State state;
    state.add_shard("w", DType::kFloat32, {2}, {{group.rank()}, {1}}, &half);
    state.add_value("text", &text);
    sk::CheckpointerOptions keeping = options(&group);
    keeping.keep = 1;
    keeping.keep_every = 2;
    sk::Checkpointer run(path, keeping);
    EXPECT_EQ(run.restore(state), std::nullopt);
    for (int step = 1; step <= 5; ++step) {
      half = static_cast<float>((10 * step) + group.rank());
      text = std::to_string(step);
      run.save(step, state, step <= 3 ? sk::Persist::kYes : sk::Persist::kNo);
    }
    half = -1;
    run.wait();
    EXPECT_EQ(sk::Checkpoint(path).step(), 3);
    run.close();
    run.close();
    EXPECT_THAT([&] { run.save(6, state); }, fails(Kind::kInvalid, "is closed"));
  });
  std::vector<std::string> steps;
  for (const auto& entry : fs::directory_iterator(path)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("step-")) steps.push_back(name);
  }
  EXPECT_THAT(steps, UnorderedElementsAre("step-000000002", "step-000000005"));

  std::vector<float> whole(2);
  std::string text;
  sk::State state = state_of("w", whole);
  state.add_value("text", &text);
  sk::Checkpointer run(path, options());
  EXPECT_EQ(run.restore(state), 5);
  EXPECT_THAT(whole, ElementsAre(50, 51));
  EXPECT_EQ(text, "5");
  run.close();
}

TEST_F(Api, ARunThatIsNotClosedLosesNoSave) {
  std::vector<float> numbers = {1};
  const sk::State state = state_of("w", numbers);
  {
    sk::Checkpointer run(path, options());
    run.save(1, state);
    numbers[0] = 2;
    run.save(2, state, sk::Persist::kNo);
  }
  EXPECT_EQ(sk::load(path + "/step-000000001", state).step, 1);
  EXPECT_THAT(numbers, ElementsAre(1));
  sk::Checkpointer run(path, options());
  EXPECT_EQ(run.restore(state), 2);
  EXPECT_THAT(numbers, ElementsAre(2));
  run.save(3, state);
  run.close();
}

TEST_F(Api, WithNoAgentItWarnsAndSaves) {
  std::vector<std::string> warnings;
  sk::CheckpointerOptions alone = options();
  alone.program = folder / "no-program";
  alone.warn = [&](const std::string& message) { warnings.push_back(message); };
  std::vector<float> numbers = {1};
  sk::Checkpointer run(path, alone);
  run.save(1, state_of("w", numbers));
  run.close();
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("no-program")));
  EXPECT_EQ(sk::Checkpoint(path).step(), 1);
}

}  // namespace
