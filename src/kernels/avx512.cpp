// The kernels for x86-64 with AVX-512F.
#include <immintrin.h>

#include "kernels/vector_loops.h"

namespace shardkeep {
namespace {

__m256i load_half(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
void store_half(std::byte* to, __m256i value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value);
}

struct Avx512 {
  static constexpr int64_t kLanes = 16;

  static void copy(std::byte* to, std::byte* stage, const std::byte* from) {
    const __m512i line = _mm512_loadu_si512(from);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), line);
    _mm512_store_si512(stage, line);
  }
  static void copy_through_cache(std::byte* to, std::byte* stage, const std::byte* from) {
    __builtin_prefetch(to + (kRoundBytes / 2), 1);
    const __m512i line = _mm512_loadu_si512(from);
    _mm512_store_si512(to, line);
    _mm512_store_si512(stage, line);
  }
  static void fence() { _mm_sfence(); }

  // Not the BF16 extension's instruction: that one flushes subnormal numbers to zero.
  static void to_bfloat16(std::byte* to, const std::byte* from) {
    const __m512i bits = _mm512_loadu_si512(from);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
    const __m512i rounded = _mm512_srli_epi32(_mm512_add_epi32(bits, bias), 16);
    const __mmask16 nan = _mm512_cmpgt_epi32_mask(
        _mm512_and_si512(bits, _mm512_set1_epi32(0x7fffffff)), _mm512_set1_epi32(0x7f800000));
    store_half(to, _mm512_cvtepi32_epi16(_mm512_mask_set1_epi32(rounded, nan, 0x7fc0)));
  }
  static void from_bfloat16(std::byte* to, const std::byte* from) {
    _mm512_storeu_si512(to, _mm512_slli_epi32(_mm512_cvtepu16_epi32(load_half(from)), 16));
  }
  static void to_float16(std::byte* to, const std::byte* from) {
    store_half(to, _mm512_cvtps_ph(_mm512_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
  }
  static void from_float16(std::byte* to, const std::byte* from) {
    _mm512_storeu_ps(to, _mm512_cvtph_ps(load_half(from)));
  }

  using Floats = __m512;
  static constexpr int64_t kRows = 8;
  static Floats spread(float value) { return _mm512_set1_ps(value); }
  static Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
};

}  // namespace

constinit const Kernels kAvx512Kernels = vector_kernels<Avx512>("avx512");
// One core of a Skylake server is slow both at streaming stores and at any single stream. It gets
// further with several at once, of which half go through the cache.
constinit const Kernels kSkylakeKernels = vector_kernels<Avx512, kBlocksAtOnce>("skylake");

}  // namespace shardkeep
