// Every kernel set against the portable one. It needs nothing but them, so that a build for another
// processor can run it alone.
#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/isa.h"

namespace shardkeep::testing {
namespace {

class KernelSet : public ::testing::TestWithParam<const Kernels*> {};
INSTANTIATE_TEST_SUITE_P(All, KernelSet,
                         ::testing::ValuesIn(supported_kernels().begin(),
                                             supported_kernels().end()),
                         [](const auto& set) { return set.param->name; });

#ifdef __aarch64__
TEST(KernelSets, EndWithNeon) { EXPECT_STREQ(supported_kernels().back()->name, "neon"); }
#endif

std::vector<std::byte> squares(size_t count) {
  std::vector<std::byte> bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = static_cast<std::byte>(i * i / 7 % 251);
  return bytes;
}

// The sums are those of the xxhash package for Python.
TEST_P(KernelSet, ChecksumsWithXxh3) {
  const std::vector<std::byte> bytes = squares(70000);
  EXPECT_EQ(GetParam()->checksum(bytes.data(), 0), 0x2d06800538d394c2U);
  EXPECT_EQ(GetParam()->checksum(bytes.data(), 200), 0x64a45695d45a99f2U);
  EXPECT_EQ(GetParam()->checksum(bytes.data(), 1024), 0x3d1b7f3908c6bd58U);
  EXPECT_EQ(GetParam()->checksum(bytes.data(), 65536), 0x1c0e3dd5a55382d9U);
  EXPECT_EQ(GetParam()->checksum(bytes.data(), 70000), 0x79854a3740903fe7U);
}

std::vector<uint64_t> checksums_of(const std::byte* bytes, int64_t size, int64_t count) {
  std::vector<uint64_t> checksums(static_cast<size_t>(count));
  for (uint64_t& checksum : checksums) {
    checksum = kPortableKernels.checksum(std::exchange(bytes, bytes + size), size);
  }
  return checksums;
}

TEST_P(KernelSet, CopiesAndChecksumsAtAnySizeAndAlignment) {
  const std::vector<std::byte> from = squares(19 << 16);
  std::vector<std::byte> room(20 << 16);
  std::byte* const to = room.data() + (-reinterpret_cast<uintptr_t>(room.data()) % 4096);
  int64_t skipped = 0;
  for (const int64_t size : {0, 1, 16, 240, 241, 1024, 4095, 4096, 4097, 8192, 65536, 131077}) {
    for (const int64_t shift : {0, 1, 32, 64}) {
      for (const int64_t count : {1, 3, 4, 9}) {
        std::memset(to, 0x5a, static_cast<size_t>(shift + (count * size) + 1));
        const std::byte* source = from.data() + ((skipped += 23) % 64);
        const std::vector<uint64_t> expected = checksums_of(source, size, count);
        ASSERT_EQ(GetParam()->checksum(source, size), expected[0]);
        ASSERT_EQ(GetParam()->checksum_in_sequence(source, size), expected[0]);
        std::vector<uint64_t> found(expected.size());
        GetParam()->copy_and_checksum(to + shift, source, size, count, found.data());
        ASSERT_EQ(found, expected);
        ASSERT_EQ(std::memcmp(to + shift, source, static_cast<size_t>(count * size)), 0);
        ASSERT_EQ(to[shift + (count * size)], std::byte{0x5a});
      }
    }
  }
}

TEST_P(KernelSet, GathersStretchesFromAnywhere) {
  const std::vector<std::byte> from = squares(3 << 16);
  std::vector<std::byte> room(10 << 16);
  std::byte* const to = room.data() + (-reinterpret_cast<uintptr_t>(room.data()) % 4096);
  for (const int64_t size : {1024, 2048, 17 * 1024, 65536}) {
    for (const int64_t count : {1, 3, 4, 9}) {
      std::memset(room.data(), 0x5a, room.size());
      std::vector<const std::byte*> stretches;
      std::vector<std::byte> joined;
      for (int64_t i = 0; i < count * size / kRoundBytes; ++i) {
        stretches.push_back(from.data() + (i * 77'773 % (2 << 16)));
        joined.insert(joined.end(), stretches.back(), stretches.back() + kRoundBytes);
      }
      std::vector<uint64_t> found(static_cast<size_t>(count));
      GetParam()->gather_and_checksum(to, stretches.data(), size, count, found.data());
      ASSERT_EQ(found, checksums_of(joined.data(), size, count));
      ASSERT_EQ(std::memcmp(to, joined.data(), joined.size()), 0);
      ASSERT_EQ(to[joined.size()], std::byte{0x5a});
    }
  }
}

// While it lives, this thread rounds upwards, and on aarch64 also flushes subnormal numbers, has
// only one NaN, and uses Arm's other float16.
class OddFloatingPoint {
 public:
  OddFloatingPoint() {
    std::fegetenv(&before_);
    std::fesetround(FE_UPWARD);
#ifdef __aarch64__
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    asm volatile("msr fpcr, %0" ::"r"(mode | (7U << 24U)));
#endif
  }
  ~OddFloatingPoint() { std::fesetenv(&before_); }
  OddFloatingPoint(const OddFloatingPoint&) = delete;
  OddFloatingPoint& operator=(const OddFloatingPoint&) = delete;

 private:
  std::fenv_t before_{};
};

std::vector<float> uneven_floats(int64_t count, int64_t seed) {
  std::vector<float> values;
  for (int64_t i = seed; i < seed + count; ++i)
    values.push_back(static_cast<float>((i * i * 7919 % 2003) - 1001) / 997.0F);
  return values;
}

TEST_P(KernelSet, AddsAProductWithTheStatedRoundings) {
  constexpr int64_t kPanels = 3;
  constexpr int64_t kStride = (kPanels * kPanelColumns) + 5;
  constexpr float kScale = 0.3F;
  for (const int64_t rank : {1, 5, 64}) {
    const std::vector<float> left = uneven_floats(kBandRows * rank, 1);
    const std::vector<float> right = uneven_floats(kPanels * rank * kPanelColumns, 50);
    std::vector<float> band = uneven_floats(kBandRows * kStride, 900);
    std::vector<float> expected = band;
    for (int64_t row = 0; row < kBandRows; ++row) {
      for (int64_t column = 0; column < kPanels * kPanelColumns; ++column) {
        const float* a = left.data() + (row * rank);
        const float* b = right.data() + (column / kPanelColumns * rank * kPanelColumns) +
                         (column % kPanelColumns);
        float sum = 0;
        for (int64_t k = 0; k < rank; ++k) sum = std::fma(a[k], b[k * kPanelColumns], sum);
        const volatile float scaled = sum * kScale;  // It is not to be fused with the addition.
        expected[static_cast<size_t>((row * kStride) + column)] += scaled;
      }
    }
    GetParam()->add_product(band.data(), kStride, left.data(), right.data(), rank, kPanels, kScale);
    EXPECT_EQ(band, expected) << "rank " << rank;
  }
}

TEST_P(KernelSet, SumsSquaresAsThePortableSetDoes) {
  const std::vector<float> values = uneven_floats(100 * kPanelColumns, 3);
  double expected = 0;
  for (const double value : values) expected += value * value;
  const double found = GetParam()->sum_of_squares(values.data(), 100);
  EXPECT_NEAR(found, expected, 1e-9);
  EXPECT_EQ(found, kPortableKernels.sum_of_squares(values.data(), 100));
}

TEST_P(KernelSet, ScalesEveryE4m3Code) {
  std::vector<std::byte> codes(256 + 37);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::byte>(i % 256);
  for (const float scale : {1.0F, -0.3F, 1e-41F, 3e36F}) {
    std::vector<float> found(codes.size());
    GetParam()->scale_e4m3(found.data(), codes.data(), std::ssize(codes), scale);
    for (size_t i = 0; i < codes.size(); ++i) {
      const int exponent = static_cast<int>(i % 128 / 8);
      const auto steps = static_cast<float>((i % 8) + (exponent > 0 ? 8 : 0));
      const float value = std::ldexp(i % 256 < 128 ? steps : -steps, std::max(exponent, 1) - 10);
      if (i % 128 == 127) {
        EXPECT_TRUE(std::isnan(found[i]));
      } else {
        EXPECT_EQ(std::bit_cast<uint32_t>(found[i]), std::bit_cast<uint32_t>(value * scale)) << i;
      }
    }
  }
}

TEST_P(KernelSet, CastsAsThePortableSetDoes) {
  // Every upper half of a float32, with the lower halves at which rounding turns.
  std::vector<uint32_t> wide;
  std::vector<uint16_t> narrow;
  for (uint32_t high = 0; high < 0x10000; ++high) {
    narrow.push_back(static_cast<uint16_t>(high));
    for (const uint32_t low :
         {0U, 1U, 0xfffU, 0x1000U, 0x1001U, 0x3000U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      wide.push_back((high << 16U) | low);
    }
  }
  const auto check = [](CastKernel Kernels::* kernel, const auto& input, size_t to_size) {
    const size_t count = input.size() - 3;  // Leaves a tail that fills no vector.
    const auto cast_by = [&](const Kernels& set) {
      std::string result((count * to_size) + 1, '\0');
      (set.*kernel)(reinterpret_cast<std::byte*>(result.data()) + 1,
                    reinterpret_cast<const std::byte*>(input.data()), static_cast<int64_t>(count));
      return result;
    };
    const std::string expected = cast_by(kPortableKernels);
    EXPECT_TRUE(cast_by(*GetParam()) == expected);
    const OddFloatingPoint odd;
    EXPECT_TRUE(cast_by(*GetParam()) == expected);
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
  };
  check(&Kernels::float32_to_bfloat16, wide, 2);
  check(&Kernels::float32_to_float16, wide, 2);
  check(&Kernels::bfloat16_to_float32, narrow, 4);
  check(&Kernels::float16_to_float32, narrow, 4);
}

}  // namespace
}  // namespace shardkeep::testing
