// The kernels for any processor, and the reference that the others are tested against.
#include "kernels/minifloat.h"
#include "kernels/vector_loops.h"

namespace shardkeep {
namespace {

struct PlainLine {
  static void copy(std::byte* to, std::byte* stage, const std::byte* from) {
    std::memcpy(stage, from, 64);
    std::memcpy(to, stage, 64);
  }
  static void fence() {}
};

struct PlainFloats {
  using Floats = float;
  static constexpr int64_t kRows = 4;
  static Floats spread(float value) { return value; }
  static Floats fused(Floats a, Floats b, Floats c) { return __builtin_fmaf(a, b, c); }
};

template <DType To>
void narrow(std::byte* to, const std::byte* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    float value = 0;
    std::memcpy(&value, from + (i * 4), 4);
    const uint16_t code = encode_minifloat(To, value);
    std::memcpy(to + (i * 2), &code, 2);
  }
}

template <DType From>
void widen(std::byte* to, const std::byte* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t code = 0;
    std::memcpy(&code, from + (i * 2), 2);
    const float value = decode_minifloat(From, code);
    std::memcpy(to + (i * 4), &value, 4);
  }
}

void scale_e4m3(float* to, const std::byte* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i)
    to[i] = decode_minifloat(DType::kFloat8E4M3, static_cast<uint8_t>(from[i])) * scale;
}

}  // namespace

constinit const Kernels kPortableKernels = {
    "portable",
    xxh3,
    xxh3_in_sequence<PlainLine>,
    copy_and_xxh3<PlainLine>,
    gather_and_xxh3<PlainLine>,
    narrow<DType::kBFloat16>,
    widen<DType::kBFloat16>,
    narrow<DType::kFloat16>,
    widen<DType::kFloat16>,
    scale_e4m3,
    add_product_loop<PlainFloats>,
    sum_of_squares_loop,
};

}  // namespace shardkeep
