#include "kernels/isa.h"

#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {

std::span<const Kernels* const> supported_kernels() {
  static const std::vector<const Kernels*> kSupported = [] {
    std::vector<const Kernels*> sets = {&kPortableKernels};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("f16c")) {
      sets.push_back(&kAvx2Kernels);
      if (__builtin_cpu_supports("avx512f")) {
        const bool has_skylakes_cores = __builtin_cpu_is("skylake-avx512") ||
                                        __builtin_cpu_is("cascadelake") ||
                                        __builtin_cpu_is("cooperlake");
        sets.push_back(&kAvx512Kernels);
        sets.insert(sets.end() - (has_skylakes_cores ? 0 : 1), &kSkylakeKernels);
      }
    }
#elif defined(__aarch64__)
    sets.push_back(&kNeonKernels);
#endif
    return sets;
  }();
  return kSupported;
}

const Kernels& kernels() {
  static const Kernels* const kChosen = [] {
    const char* wanted = std::getenv("SHARDKEEP_KERNELS");
    if (wanted == nullptr || *wanted == '\0') return supported_kernels().back();
    std::string names;
    for (const Kernels* set : supported_kernels()) {
      if (std::string_view(set->name) == wanted) return set;
      names += (names.empty() ? "" : ", ") + std::string(set->name);
    }
    fail(Fault::kInvalid, "SHARDKEEP_KERNELS is {}, but this processor runs only: {}",
         quote(wanted), names);
  }();
  return *kChosen;
}

}  // namespace shardkeep
