// The sets of vector kernels, one per instruction set, and the choice among them at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardkeep {

// Converts `count` adjacent elements. Neither side needs any alignment.
using CastKernel = void (*)(std::byte* to, const std::byte* from, int64_t count);

constexpr int64_t kRoundBytes = 1024;
constexpr int64_t kBlocksAtOnce = 4;
// A product of matrices is computed for a band of this many rows, in panels of this many columns.
constexpr int64_t kBandRows = 8;
constexpr int64_t kPanelColumns = 32;

// Every set gives the same results, bit for bit.
struct Kernels {
  const char* name;
  // XXH3, 64 bits, seed 0.
  uint64_t (*checksum)(const std::byte* data, int64_t size);
  // The same, and faster for one of many blocks that lie end to end, and not in the cache.
  uint64_t (*checksum_in_sequence)(const std::byte* data, int64_t size);
  // Copies `count` blocks of `size` bytes past the cache. Each gets the checksum of the very bytes
  // that were stored, even if `from` changes meanwhile. Fastest for whole KiB, with `to` aligned
  // to 64 bytes, and for a multiple of kBlocksAtOnce.
  void (*copy_and_checksum)(std::byte* to, const std::byte* from, int64_t size, int64_t count,
                            uint64_t* checksums);
  // The same, from pieces of kRoundBytes that lie anywhere. `to` and `size` are multiples of that.
  void (*gather_and_checksum)(std::byte* to, const std::byte* const* from, int64_t size,
                              int64_t count, uint64_t* checksums);
  CastKernel float32_to_bfloat16;
  CastKernel bfloat16_to_float32;
  CastKernel float32_to_float16;
  CastKernel float16_to_float32;
  // Multiplies `count` numbers of float8_e4m3fn by `scale`.
  void (*scale_e4m3)(float* to, const std::byte* from, int64_t count, float scale);
  // Adds `scale` times a product to `band`, whose rows lie `stride` floats apart. `left` is
  // [kBandRows, rank], and `right` is [panels, rank, kPanelColumns]. Each sum is a chain of fused
  // multiply-adds in the order of the rank. Scaling it and adding it are rounded separately.
  void (*add_product)(float* band, int64_t stride, const float* left, const float* right,
                      int64_t rank, int64_t panels, float scale);
  // Of `panels` times kPanelColumns floats.
  double (*sum_of_squares)(const float* values, int64_t panels);
};

// The sets that this processor can run, from the portable one to the fastest.
std::span<const Kernels* const> supported_kernels();

// The fastest, or the one that the environment variable SHARDKEEP_KERNELS names.
const Kernels& kernels();

// isa.cpp chooses among these. The vector sets use the portable one for their last few elements.
extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kSkylakeKernels;
extern const Kernels kNeonKernels;

}  // namespace shardkeep
