// The kernels for aarch64, where every processor has NEON.
#include <arm_neon.h>

#include "kernels/vector_loops.h"

namespace shardkeep {
namespace {

// As bytes, which need no alignment.
uint8x16_t load(const std::byte* from) { return vld1q_u8(reinterpret_cast<const uint8_t*>(from)); }
void store(std::byte* to, uint8x16_t value) { vst1q_u8(reinterpret_cast<uint8_t*>(to), value); }

// A store past the cache, for which there is no intrinsic.
void stream(std::byte* to, uint8x16_t low, uint8x16_t high) {
  asm("stnp %q1, %q2, %0" : "=Q"(*reinterpret_cast<std::byte(*)[32]>(to)) : "w"(low), "w"(high));
}

// Not the BF16 extension's instruction, which many processors lack.
uint16x4_t round_to_bfloat16(uint8x16_t floats) {
  const uint32x4_t bits = vreinterpretq_u32_u8(floats);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  const uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
  const uint32x4_t nan =
      vcgtq_u32(vandq_u32(bits, vdupq_n_u32(0x7fffffff)), vdupq_n_u32(0x7f800000));
  return vshrn_n_u32(vbslq_u32(nan, vdupq_n_u32(0x7fc00000), rounded), 16);
}

struct Neon {
  static constexpr int64_t kLanes = 8;

  static void copy(std::byte* to, std::byte* stage, const std::byte* from) {
    for (int half = 0; half < 64; half += 32) {
      const uint8x16_t low = load(from + half);
      const uint8x16_t high = load(from + half + 16);
      stream(to + half, low, high);
      store(stage + half, low);
      store(stage + half + 16, high);
    }
  }
  static void fence() {}  // These stores are ordered as any others are.

  static void to_bfloat16(std::byte* to, const std::byte* from) {
    const uint16x4_t low = round_to_bfloat16(load(from));
    store(to, vreinterpretq_u8_u16(vcombine_u16(low, round_to_bfloat16(load(from + 16)))));
  }
  static void from_bfloat16(std::byte* to, const std::byte* from) {
    const uint16x8_t codes = vreinterpretq_u16_u8(load(from));
    store(to, vreinterpretq_u8_u32(vshll_n_u16(vget_low_u16(codes), 16)));
    store(to + 16, vreinterpretq_u8_u32(vshll_high_n_u16(codes, 16)));
  }
  static void to_float16(std::byte* to, const std::byte* from) {
    const float16x4_t low = vcvt_f16_f32(vreinterpretq_f32_u8(load(from)));
    store(to, vreinterpretq_u8_f16(vcvt_high_f16_f32(low, vreinterpretq_f32_u8(load(from + 16)))));
  }
  static void from_float16(std::byte* to, const std::byte* from) {
    const float16x8_t codes = vreinterpretq_f16_u8(load(from));
    store(to, vreinterpretq_u8_f32(vcvt_f32_f16(vget_low_f16(codes))));
    store(to + 16, vreinterpretq_u8_f32(vcvt_high_f32_f16(codes)));
  }

  using Floats = float32x4_t;
  static constexpr int64_t kRows = 8;
  static Floats spread(float value) { return vdupq_n_f32(value); }
  static Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
};

// The conversions of float16 obey the thread's rounding mode, and its settings for NaN and for
// subnormal numbers. So they run with all of those at their defaults.
template <CastKernel Cast>
void in_default_mode(std::byte* to, const std::byte* from, int64_t count) {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  if (mode != 0) asm volatile("msr fpcr, xzr" ::: "memory");
  Cast(to, from, count);
  if (mode != 0) asm volatile("msr fpcr, %0" ::"r"(mode) : "memory");
}

constexpr Kernels neon_kernels() noexcept {
  constexpr Kernels kPlain = vector_kernels<Neon>("neon");
  Kernels set = kPlain;
  set.float32_to_float16 = in_default_mode<kPlain.float32_to_float16>;
  set.float16_to_float32 = in_default_mode<kPlain.float16_to_float32>;
  return set;
}

}  // namespace

constinit const Kernels kNeonKernels = neon_kernels();

}  // namespace shardkeep
