// The kernels of each instruction set beside memcpy, on one core and on data that no cache holds.
#include <benchmark/benchmark.h>

#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "engine/source.h"
#include "kernels/isa.h"
#include "kernels/strided.h"
#include "store/memory.h"

namespace shardkeep {
namespace {

constexpr int64_t kBytes = 256 * kMiB;

// `work` reads kBytes.
void add(const std::string& name, const std::function<void(std::byte*, const std::byte*)>& work) {
  benchmark::RegisterBenchmark(name.c_str(), [work](benchmark::State& state) {
    const Memory from = Memory::allocate(kBytes);
    const Memory to = Memory::allocate(2 * kBytes);
    std::memset(from.data(), 0x3c, kBytes);
    to.prefault(0, to.size());
    while (state.KeepRunning()) work(to.data(), from.data());
    state.SetBytesProcessed(state.iterations() * kBytes);
  })->Unit(benchmark::kMillisecond);
}

void add_set(const Kernels* set) {
  const std::string suffix = std::string("/") + set->name;
  add("copy_and_checksum" + suffix, [set](std::byte* to, const std::byte* from) {
    std::vector<uint64_t> checksums(kBytes / kBlockSize);
    set->copy_and_checksum(to, from, kBlockSize, std::ssize(checksums), checksums.data());
  });
  const auto add_cast = [&](const char* name, CastKernel kernel, int64_t from_size) {
    add(name + suffix,
        [=](std::byte* to, const std::byte* from) { kernel(to, from, kBytes / from_size); });
  };
  add_cast("float32_to_bfloat16", set->float32_to_bfloat16, 4);
  add_cast("float32_to_float16", set->float32_to_float16, 4);
  add_cast("bfloat16_to_float32", set->bfloat16_to_float32, 2);
  add_cast("float16_to_float32", set->float16_to_float32, 2);
}

void add_all() {
  add("memcpy", [](std::byte* to, const std::byte* from) { std::memcpy(to, from, kBytes); });
  for (const Kernels* set : supported_kernels()) add_set(set);
  add("transpose", [](std::byte* to, const std::byte* from) {
    constexpr int64_t kSide = 8192;
    const Walk walk({kSide, kSide}, {kSide * 4, 4}, DType::kFloat32, {4, kSide * 4},
                    DType::kFloat32);
    walk.copy(to, from, 0, walk.size());
  });
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  shardkeep::add_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
