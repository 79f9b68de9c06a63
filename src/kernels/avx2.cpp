// The kernels for x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "kernels/vector_loops.h"

namespace shardkeep {
namespace {

__m128i load_half(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
__m256i load(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
void store(std::byte* to, __m128i value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), value);
}
void store(std::byte* to, __m256i value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value);
}

struct Avx2 {
  static constexpr int64_t kLanes = 8;

  static void copy(std::byte* to, std::byte* stage, const std::byte* from) {
    const __m256i low = load(from);
    const __m256i high = load(from + 32);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), high);
    store(stage, low);
    store(stage + 32, high);
  }
  static void fence() { _mm_sfence(); }

  static void to_bfloat16(std::byte* to, const std::byte* from) {
    const __m256i bits = load(from);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    const __m256i nan = _mm256_cmpgt_epi32(_mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff)),
                                           _mm256_set1_epi32(0x7f800000));
    const __m256i codes = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7fc0), nan);
    store(to, _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1)));
  }
  static void from_bfloat16(std::byte* to, const std::byte* from) {
    store(to, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(from)), 16));
  }
  static void to_float16(std::byte* to, const std::byte* from) {
    store(to, _mm256_cvtps_ph(_mm256_castsi256_ps(load(from)), _MM_FROUND_TO_NEAREST_INT));
  }
  static void from_float16(std::byte* to, const std::byte* from) {
    store(to, _mm256_castps_si256(_mm256_cvtph_ps(load_half(from))));
  }

  using Floats = __m256;
  static constexpr int64_t kRows = 4;
  static Floats spread(float value) { return _mm256_set1_ps(value); }
  static Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
};

}  // namespace

constinit const Kernels kAvx2Kernels = vector_kernels<Avx2>("avx2");

}  // namespace shardkeep
