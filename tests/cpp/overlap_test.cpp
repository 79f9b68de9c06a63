// Copies beside training, copies from a device, and how much of the machine they take.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

#include <cstring>
#include <fstream>
#include <ranges>

#include "engine/capture.h"
#include "engine/digest.h"
#include "engine/unchanged.h"
#include "job.h"
#include "job/setup.h"
#include "kernels/checksum.h"
#include "late_store.h"
#include "save/save.h"
#include "store/cores.h"
#include "store/descriptor.h"

namespace shardkeep::testing {
namespace {

// Its memory is a vector. A copy is made when it is waited for, and then as late as can be.
class SlowDevice : public Device {
 public:
  explicit SlowDevice(std::vector<std::byte> bytes) : memory(std::move(bytes)) {}
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a made-up address.
  static std::byte* base() { return reinterpret_cast<std::byte*>(kDeviceAddresses); }

  Landing start(Way way, std::span<const Batch> given) override {
    return [this, way, batches = std::vector(given.begin(), given.end())] {
      for (const Batch& batch : batches) {
        const bool is_direct = batch.views.size() == 1 && batch.views[0].is_dense();
        EXPECT_TRUE(is_direct || batch.bytes <= kStagingBytes);
        if (way == Way::kDigest) {
          digest(batch);
          continue;
        }
        const auto first = reinterpret_cast<intptr_t>(batch.host);
        EXPECT_EQ(first / kPinnedChunk, (first + batch.bytes - 1) / kPinnedChunk);
        std::byte* host = batch.host;
        for (const StridedView& strip : batch.views) host = move(way, strip, host);
        EXPECT_EQ(host - batch.host, batch.bytes);
      }
    };
  }
  std::shared_ptr<std::byte> allocate(int64_t size) override {
    const auto owner = std::make_shared<std::vector<std::byte>>(size);
    return {owner, owner->data()};
  }
  Pinner pinner() override {
    return [](std::span<std::byte>, const std::shared_ptr<void>&) { return [] {}; };
  }

  std::vector<std::byte> memory;

 private:
  void digest(const Batch& batch) {
    std::vector<int32_t> words(static_cast<size_t>(batch.bytes) / sizeof(int32_t));
    auto* end = reinterpret_cast<std::byte*>(words.data());
    for (const StridedView& strip : batch.views) end = move(Way::kDown, strip, end);
    const std::span weights = digest_weights();
    const std::span sums(reinterpret_cast<uint64_t*>(batch.host), words.size() / weights.size());
    EXPECT_EQ(std::ssize(sums) * kDigestRow, batch.bytes);
    std::ranges::fill(sums, 0);
    for (size_t i = 0; i < words.size(); ++i)
      sums[i / weights.size()] += static_cast<uint64_t>(words[i]) * weights[i % weights.size()];
  }

  std::byte* move(Way way, const StridedView& strip, std::byte* host) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(host) % static_cast<uintptr_t>(strip.item), 0);
    const Box box = Box::whole(strip.shape);
    const int64_t run = strip.is_dense() ? strip.bytes() : strip.item;
    for (int64_t at = 0; at < strip.bytes(); at += run, host += run) {
      std::byte* const own = memory.data() + (strip.data - base()) +
                             offset_of(index_at(box, at / strip.item), box.offset, strip.strides);
      way == Way::kUp ? std::memcpy(own, host, static_cast<size_t>(run))
                      : std::memcpy(host, own, static_cast<size_t>(run));
    }
    return host;
  }
};

// An image of int32 tensors, some strided, each in memory of its own on the host or the device.
struct Scene {
  explicit Scene(Random& random) : device({}) {
    image.header.assign(4096, ' ');
    expected.assign(4096, std::byte{' '});
    for (uint32_t id = 0; id < 8; ++id) {
      const bool is_strided = random.chance(3);
      const Dims shape = {random.between(1, is_strided ? 60 : 700), random.between(1, 600)};
      const Tensor tensor{host.size(), is_strided ? Dims{4, shape[0] * 4} : Dims{shape[1] * 4, 4},
                          random.chance(2), !random.chance(3)};
      const std::vector<std::byte> bytes = random.bytes(volume(shape) * 4);
      host.insert(host.end(), bytes.begin(), bytes.end());
      image.boxes.push_back({id, Box::whole(shape), DType::kInt32, std::ssize(expected) - 4096});
      expected.resize(expected.size() + bytes.size());
      copy_densely({&host[tensor.start], shape, tensor.strides, 4},
                   &expected[expected.size() - bytes.size()]);
      tensors.push_back(tensor);
    }
    device.memory = host;
    slot = Memory::allocate(image.size());
    checksums.resize(static_cast<size_t>(ceil_div(image.size(), kBlockSize)));
  }

  Capture capture() {
    const auto locate = [&](const ImageBox& box) {
      const Tensor& tensor = tensors[box.id];
      std::byte* const memory = tensor.is_distant ? SlowDevice::base() : host.data();
      return View{memory + tensor.start, &tensor.strides, tensor.is_deferrable};
    };
    return {{{LiveFill(image, &device, locate), slot.data(), checksums.data()}}, &device};
  }

  void invert(uint32_t id) {
    std::vector<std::byte>& memory = tensors[id].is_distant ? device.memory : host;
    const auto size = static_cast<size_t>(image.boxes[id].bytes());
    for (std::byte& byte : std::span(memory).subspan(tensors[id].start, size)) byte = ~byte;
  }

  struct Tensor {
    size_t start;
    Dims strides;
    bool is_distant;
    bool is_deferrable;
  };
  Image image;
  std::vector<Tensor> tensors;
  std::vector<std::byte> host;
  SlowDevice device;
  std::vector<std::byte> expected;
  Memory slot;
  std::vector<uint64_t> checksums;
};

TEST(Capture, HoldsWhatIsNotDeferrableAsItWasAtTheStart) {
  Random random(1);
  for (int round = 0; round < 6; ++round) {
    Scene scene(random);
    Capture capture = scene.capture();
    capture.copy_undeferrable(2);
    for (uint32_t id = 0; id < scene.tensors.size(); ++id) {
      if (!scene.tensors[id].is_deferrable) scene.invert(id);
    }
    capture.copy_rest(3);
    EXPECT_EQ(capture.find_changed(), std::nullopt);
    ASSERT_EQ(std::memcmp(scene.slot.data(), scene.expected.data(), scene.expected.size()), 0);
    for (int64_t at = 0; at < scene.image.size(); at += kBlockSize) {
      ASSERT_EQ(scene.checksums[static_cast<size_t>(at / kBlockSize)],
                checksum(scene.slot.span(at, std::min(kBlockSize, scene.image.size() - at))));
    }
  }
}

TEST(Capture, SeesAWriteToADeferrableTensorEvenIfItIsUndone) {
  Random random(2);
  for (int round = 0; round < 8; ++round) {
    Scene scene(random);
    const auto largest = std::ranges::max(scene.image.boxes, {}, &ImageBox::bytes).id;
    scene.tensors[largest].is_deferrable = true;
    Capture capture = scene.capture();
    ASSERT_TRUE(capture.copy_undeferrable(1));
    const bool is_undone = round % 2 == 0;
    if (is_undone) scene.invert(largest);
    capture.copy_rest(1);
    scene.invert(largest);
    EXPECT_EQ(capture.find_changed(), largest);
  }
}

TEST(Unchanged, AnyBitShowsOnTheHostAndOnADevice) {
  Random random(4);
  for (int round = 0; round < 3; ++round) {
    Scene scene(random);
    Capture capture = scene.capture();
    capture.copy_rest(2);
    KnownDigests known;
    const auto is_same = [&] {
      return is_unchanged(capture.fill(), scene.slot.span(0, scene.image.size()), scene.checksums,
                          known, 2);
    };
    for (const Scene::Tensor& tensor : scene.tensors | std::views::take(6)) {
      EXPECT_TRUE(is_same());
      std::byte& byte = (tensor.is_distant ? scene.device.memory : scene.host)[tensor.start + 3];
      byte ^= std::byte{0x80};
      EXPECT_FALSE(is_same());
      byte ^= std::byte{0x80};
    }
  }
}

TEST(Overlap, ASaveFromADeviceGoesOnInTheBackgroundAndComesBack) {
  const auto store = posix_store();
  const TemporaryFolder folder;
  Random random(3);
  const auto device = std::make_shared<SlowDevice>(random.bytes(6 * kMiB));
  const std::vector<std::byte> saved = device->memory;
  State state(0);
  const uint32_t form =
      state.add_layout({Kind::kTensor, Scope::kShared, DType::kInt32, {768, 1024}});
  state.add_tensor("deferrable", form, SlowDevice::base(), false, true);
  state.add_tensor("buffer", form, SlowDevice::base() + (3 * kMiB));
  state.set_device(device);
  state.finish();
  const StateSource source = [&]() -> const State& { return state; };
  const Receiver receiver{
      [&](const Checkpoint&) { return Request{&state, {"deferrable", "buffer"}}; },
      [](const Loaded&) {}};
  CheckpointerOptions options{folder / "run"};
  options.log = ignore_log;
  options.io = {2, 2 * kMiB};
  Checkpointer checkpointer(store, lone_group(), options);
  EXPECT_FALSE(checkpointer.restore(receiver, {}, source));

  Gate gate;
  const Saved first = checkpointer.save(1, source, {.overlap = [&] {
                                          gate.pass();
                                          return std::nullopt;
                                        }});
  std::fill(device->memory.begin() + (3 * kMiB), device->memory.end(), std::byte{0});
  EXPECT_FALSE(first.overlap->is_over() || first.future->result());
  gate.open();
  checkpointer.save(2, source, {.overlap = [] { return "deferrable"; }});
  EXPECT_THAT(error_of([&] { checkpointer.wait(); }),
              AllOf(HasSubstr("step 2 was not saved"), HasSubstr("'deferrable' was changed")));

  std::ranges::fill(device->memory, std::byte{0});
  EXPECT_EQ(checkpointer.restore(receiver, {}, source).value_or(Restored()).loaded.step, 1);
  EXPECT_TRUE(device->memory == saved);
  checkpointer.close();
}

TEST(Upload, RanksPassOnWhatTheyHaveInCommonBetweenDevicesAndHosts) {
  constexpr int64_t kSize = 70 * kMiB;  // A share takes more than one trip.
  LateFileSystem files(1, Seconds(0));
  const Memory numbers = Memory::allocate(kSize);
  for (int64_t at = 0; at < kSize; at += 997) numbers.data()[at] = static_cast<std::byte>(at % 251);
  const auto state_at = [](int rank, std::byte* data) {
    State state(rank);
    state.add_tensor("w", state.add_layout({Kind::kTensor, Scope::kShared, DType::kUInt8, {kSize}}),
                     data);
    state.finish();
    return state;
  };
  const State saved = state_at(0, numbers.data());
  save(files.server, "/one", *lone_group(), [&]() -> const State& { return saved; }, Replace::kNo,
       {});
  const int64_t before = files.server->bytes_read();
  run_ranks(2, [&](const std::shared_ptr<Group>& group) {
    const auto device = std::make_shared<SlowDevice>(std::vector<std::byte>(kSize));
    const bool is_distant = group->rank() == 0;
    State state = state_at(group->rank(), is_distant ? SlowDevice::base() : device->memory.data());
    if (is_distant) state.set_device(device);
    load(files.mount(0), "/one", *group,
         {[&](const Checkpoint&) { return Request{&state, {"w"}}; }, [](const Loaded&) {}},
         {.log = ignore_log});
    EXPECT_EQ(std::memcmp(device->memory.data(), numbers.data(), kSize), 0);
  });
  EXPECT_LT(files.server->bytes_read() - before, kSize * 11 / 10);
}

TEST(Cores, TheTightestQuotaCounts) {
  const auto quota = [](const std::map<std::string, std::string>& files) {
    const TemporaryFolder root;
    for (const auto& [path, text] : files) {
      make_folders(*posix_store(), parent_of(root / path));
      std::ofstream(root / path) << text;
    }
    return quota_limit(root / "").value_or(CoreLimit()).cores;
  };
  EXPECT_EQ(quota({{"proc/self/cgroup", "0::/job/task\n"},
                   {"sys/fs/cgroup/job/task/cpu.max", "max 100000\n"},
                   {"sys/fs/cgroup/job/cpu.max", "250000 100000\n"},
                   {"sys/fs/cgroup/cpu.max", "800000 100000\n"}}),
            2.5);
  // A container of version 1 is told its group's path on the host, and sees that group at the top.
  EXPECT_EQ(quota({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n"},
                   {"sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "1000\n"},
                   {"sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            3);
  EXPECT_EQ(quota({{"proc/self/cgroup", "1:cpu:/\n0::/\n"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            0);
}

TEST(Cores, RanksShareThemOnlyIfTheyMayRunOnTheSame) {
  const auto cores = static_cast<int>(affinity_limit().cores);
  run_ranks(3, [&](const std::shared_ptr<Group>& group) {
    const bool is_bound = group->rank() == 0;
    if (is_bound) {
      cpu_set_t one{};
      CPU_SET(static_cast<size_t>(::sched_getcpu()), &one);
      ASSERT_EQ(::sched_setaffinity(0, sizeof(one), &one), 0);
    }
    IoOptions io{0};
    const Neighbours neighbours = share_cores(*group, "test", io);
    EXPECT_EQ(neighbours.on_cores, cores == 1 ? 3 : (is_bound ? 1 : 2));
    EXPECT_EQ(neighbours.in_quota, 3);
    EXPECT_GE(io.threads, 1);
    EXPECT_LE(io.threads, is_bound ? 1 : std::max(1, cores / 2));
    EXPECT_LE(default_threads(), is_bound ? 1 : cores);
  });
}

TEST(Store, WritesThatCannotBeDirectLeaveNothingInThePageCache) {
  const TemporaryFolder folder("/var/tmp");
  constexpr int64_t kSize = 8 * kMiB;
  const Memory memory = Memory::allocate(kSize + kIoAlignment);
  const auto file = posix_store()->create(folder / "file", kSize, FileUse::kBulk);
  file->write(0, memory.span(1, kSize));  // Direct I/O refuses that address.
  const Descriptor fd(::open((folder / "file").c_str(), O_RDONLY));
  void* const view = ::mmap(nullptr, kSize, PROT_READ, MAP_SHARED, fd.get(), 0);
  std::vector<unsigned char> pages(static_cast<size_t>(kSize / ::getpagesize()));
  ASSERT_EQ(::mincore(view, kSize, pages.data()), 0);
  ::munmap(view, kSize);
  EXPECT_LT(std::ranges::count_if(pages, [](unsigned page) { return (page & 1U) != 0; }),
            std::ssize(pages) / 8);
}

}  // namespace
}  // namespace shardkeep::testing
